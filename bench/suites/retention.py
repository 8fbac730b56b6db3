"""`du`, `prune` and a sorted page over 100,000 tags against 10,000, and pulls meanwhile."""

import json
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from ..client import Session, get, load
from ..content import MIB, Image
from ..lab import Lab, in_turn
from ..process import require, run, timed
from ..servers import Stowage

BLOB_SIZE = 256
BASE_LAYERS = 4  # each is shared by a quarter of the images
KEPT = 10
NAME = "ci/app"
RULE = {"repositories": ["ci/*"], "keep_last": KEPT}


class Registry:
    """One repository of images with a tag each, on tmpfs, where no fsync hides the index."""

    def __init__(self, lab: Lab, name: str, count: int) -> None:
        self.lab, self.name, self.count = lab, name, count
        self.stowage = Stowage(lab, parent=lab.settings.tmpfs,
                               settings={"retention": [RULE], "retention_interval": "0s"})
        *blobs, layer = lab.library.slices([BLOB_SIZE] * (BASE_LAYERS + count) + [MIB])
        self.push(NAME, [Image(blobs[BASE_LAYERS + n], [blobs[n % BASE_LAYERS]], f"build-{n}")
                         for n in range(count)])

        repository = self.stowage.repository
        self.push(repository.name, [Image(blobs[0], [layer])])
        self.pulls = {"manifest": repository.manifest("latest"), "layer": repository.blob(layer)}
        self.stowage.stop()
        self.full = self.stowage.data.rename(self.stowage.data.with_name("full"))
        self.refill()

    def push(self, name: str, images: list[Image]) -> None:
        sent = set()
        with closing(Session(replace(self.stowage.repository, name=name))) as session:
            for image in images:
                for blob in [image.config, *image.layers]:
                    if blob.digest not in sent:
                        session.ask("POST", f"/v2/{name}/blobs/uploads/?digest={blob.digest}",
                                    blob.read())
                    sent.add(blob.digest)
                session.put_manifest(image)

    def refill(self) -> None:
        """Starts the server on a copy of the full folder."""
        data = self.stowage.data
        if data.exists():
            self.stowage.stop()
            run("rm", "-r", data)
        run("cp", "-al", self.full, data)
        shutil.rmtree(data / "index")
        shutil.copytree(self.full / "index", data / "index")
        self.stowage.start()

    def command(self, *arguments: str) -> str:
        return run(self.lab.settings.binary, *arguments, "--server", self.stowage.address)

    def du(self) -> None:
        require(f"{NAME} ({self.count} images)" in self.command("du"), "du missed some images")

    def prune(self, *flags: str) -> None:
        """Tags that were pushed in the same millisecond are kept together."""
        removed = int(self.command("prune", *flags).rsplit(" tags and ", 1)[0].rsplit(" ", 1)[1])
        require(KEPT <= self.count - removed <= 3 * KEPT, f"prune removed {removed} tags")

    def dry_run(self) -> None:
        self.prune("--dry-run")

    def sorted_page(self) -> None:
        page = json.loads(get(self.stowage.repository, "/api/v1/images?sort=size&limit=50"))
        require(page["total"] == self.count + 1, "the list missed some images")

    def time_pulls(self, case: str) -> None:
        for kind, path in self.pulls.items():
            rate = load(self.stowage.repository, [path], 1, 1).per_second
            self.lab.record(f"Pulling a {kind} beside 100,000 tags", "µs", case, 1e6 / rate)

    def time_pulls_during(self, case: str, work: Callable[[], None], repeats: bool) -> None:
        done = threading.Event()

        def keep_working() -> None:
            work()
            while repeats and not done.is_set():
                work()

        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(keep_working)
            try:
                self.time_pulls(case)
                require(not working.done() or self.lab.reduced, "the work ended before the pulls")
            finally:
                done.set()
            working.result()


def measure(lab: Lab) -> None:
    count = lab.settings.blobs
    lab.reduced = count < 100_000
    tenth, full = Registry(lab, "a tenth", count // 10), Registry(lab, "all tags", count)

    for registry in in_turn([tenth, full], 3 * lab.settings.rounds):
        for name, work in [("du", registry.du), ("prune --dry-run", registry.dry_run),
                           ("A page sorted by size", registry.sorted_page)]:
            lab.record(f"{name} over 100,000 tags", "s", registry.name, timed(work))
    for registry in in_turn([tenth, full], lab.settings.rounds):
        lab.record("prune over 100,000 tags", "s", registry.name, timed(registry.prune))
        registry.refill()
    tenth.stowage.close()

    for round_number in range(lab.settings.slow_rounds):
        if round_number:
            full.refill()
        full.time_pulls("idle")
        full.time_pulls_during("during du", full.du, True)
        full.time_pulls_during("during prune", full.prune, False)
    lab.record("Peak memory of du and prune over 100,000 tags", "MiB", "stowage",
               full.stowage.process.peak_mib())
