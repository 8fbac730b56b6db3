"""Removing 10,000 images against 1,000: the cost of one must not grow with their number."""

import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ..client import Session, pull_many
from ..content import Image
from ..lab import Lab
from ..process import eventually, require
from ..servers import UPSTREAM, Stowage

COUNTS = (1_000, 10_000)
BLOB_SIZE = 256
BASE_LAYERS = 4  # each is shared by a quarter of the images


def push_all(stowage: Stowage, images: Sequence[tuple[str, Image]]) -> None:
    with closing(Session(stowage.repository)) as session:
        for name, image in images:
            session.repository = replace(stowage.repository, name=name)
            for blob in [image.config, *image.layers]:
                session.ask("POST", f"/v2/{name}/blobs/uploads/?digest={blob.digest}", blob.read())
            session.put_manifest(image)


def cache_all(stowage: Stowage, images: Sequence[tuple[str, Image]]) -> None:
    paths = []
    for name, image in images:
        paths.append(f"/v2/{UPSTREAM}/{name}/manifests/{image.tag}")
        paths += [f"/v2/{UPSTREAM}/{name}/blobs/{blob.digest}"
                  for blob in [image.config, *image.layers]]
    pull_many(stowage.repository, paths, 4)


def file_count(stowage: Stowage) -> int:
    return sum(1 for _ in stowage.data.glob("blobs/*/*/*"))


def remove_all(stowage: Stowage, names: Sequence[str]) -> float:
    """Seconds for the requests that `stowage rm` would send."""
    with closing(Session(stowage.repository)) as session:
        start = time.perf_counter()
        for name in names:
            session.ask("POST", "/api/v1/remove", json.dumps({"image": name}).encode(),
                        {"Content-Type": "application/json"})
        return time.perf_counter() - start


def measure_one(lab: Lab, count: int, pushed: bool, spread: bool) -> None:
    """The store is on tmpfs, where no fsync hides the index."""
    blobs = lab.library.slices([BLOB_SIZE] * (count + BASE_LAYERS))
    images = [(f"app{n}" if spread else "app",
               Image(blobs[BASE_LAYERS + n], [blobs[n % BASE_LAYERS]], f"v{n}"))
              for n in range(count)]
    origin = None if pushed else lab.origin(*(image for _, image in images))
    case = ", ".join(["pushed" if pushed else "cached",
                      "a repository each" if spread else "one repository"])

    with closing(Stowage(lab, origin, parent=lab.settings.tmpfs)) as stowage:
        (push_all if pushed else cache_all)(stowage, images)
        require(eventually(lambda: file_count(stowage) == 2 * count + BASE_LAYERS, 60, 0.5),
                "not every image was stored")
        host = stowage.address if pushed else UPSTREAM
        cpu = stowage.process.cpu_seconds()
        seconds = remove_all(stowage, [f"{host}/{name}:{image.tag}" for name, image in images])
        require(eventually(lambda: file_count(stowage) == 0, 600, 0.5), "files were left behind")
        cpu = stowage.process.cpu_seconds() - cpu

    subject = f"{count:,} images"
    lab.record(f"Removing an image: {case}", "µs", subject, 1e6 * seconds / count)
    lab.record(f"Server CPU to remove and collect an image: {case}", "µs", subject,
               1e6 * cpu / count)


def measure(lab: Lab) -> None:
    for _ in range(lab.settings.slow_rounds):
        for pushed in (True, False):
            for spread in (False, True):
                for count in COUNTS:
                    measure_one(lab, count, pushed, spread)
