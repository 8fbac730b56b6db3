"""A store of many small cached blobs and tags, against one a tenth as large."""

import time
from collections.abc import Sequence
from contextlib import closing

from ..client import Session, load, pull_many
from ..content import KIB, Blob, Image, digest_of, disk_usage
from ..lab import Lab, in_turn
from ..process import require, timed
from ..servers import Stowage

BLOB_SIZE = 4 * KIB
BLOBS_PER_TAG = 10
MISSES = 200  # in one sample of evictions


class Store:
    """A Stowage filled through its API. It is kept on tmpfs, where no fsync hides the index."""

    def __init__(self, lab: Lab, name: str, blobs: Sequence[Blob], spare: Sequence[Blob]) -> None:
        self.name = name
        self.spare = list(spare)
        images = [Image(blobs[first], blobs[first + 1:first + BLOBS_PER_TAG], f"v{first}")
                  for first in range(0, len(blobs), BLOBS_PER_TAG)]
        self.origin = lab.origin(*images)
        self.origin.add_blobs(spare)
        self.stowage = Stowage(lab, self.origin, upstream={"tag_ttl": "24h"},
                               parent=lab.settings.tmpfs)
        self.repository = self.stowage.repository
        self.paths = {"Blob": [self.repository.blob(blob) for blob in blobs],
                      "Tag": [self.repository.manifest(image.tag) for image in images]}
        pull_many(self.repository, self.paths["Blob"] + self.paths["Tag"], 8)
        self.origin.take_count()

    def restart(self, max_size: int | None = None) -> float:
        self.stowage.stop()
        return timed(lambda: self.stowage.start(max_size))

    def files(self) -> set[str]:
        return {path.name for path in self.stowage.data.glob("blobs/*/*/*")}

    def miss(self, blobs: Sequence[Blob]) -> float:
        """Seconds to pull new blobs one after another."""
        with closing(Session(self.repository)) as session:
            start = time.perf_counter()
            bodies = [session.ask("GET", self.repository.blob(blob)).body for blob in blobs]
            seconds = time.perf_counter() - start
        require([digest_of(body) for body in bodies] == [blob.digest for blob in blobs],
                "a miss gave the wrong bytes")
        return seconds

    def evicting_miss(self) -> float:
        """The mean, so that evictions made in batches are paid for too."""
        before = self.files()
        seconds = self.miss([self.spare.pop() for _ in range(MISSES)])
        evicted = len(before - self.files())
        require(evicted >= MISSES / 2, f"{MISSES} misses at the cap evicted only {evicted} blobs")
        return seconds / MISSES


def measure(lab: Lab) -> None:
    count, rounds = lab.settings.blobs, lab.settings.rounds
    require(20_000 <= count <= 900_000, "--blobs must be between 20000 and 900000")
    lab.reduced = count < 100_000
    blobs = lab.library.slices([BLOB_SIZE] * (count + MISSES * rounds))
    stores = [Store(lab, "a tenth", blobs[:count // 10], blobs[count:]),
              Store(lab, "full store", blobs[:count], blobs[count:])]

    for store in in_turn(stores, rounds):
        lab.record("Ready after a clean stop", "s", store.name, store.restart())
    for store in in_turn(stores, rounds):
        for kind, paths in store.paths.items():
            rate = load(store.repository, paths, 1, lab.settings.seconds).per_second
            lab.record(f"{kind} lookup", "µs", store.name, 1e6 / rate)
        require(store.origin.take_count() == 0, "a lookup went upstream")

    for store in stores:
        store.restart(max_size=disk_usage(store.stowage.data))
    for store in in_turn(stores, rounds):
        lab.record("Miss that evicts one blob", "µs", store.name, 1e6 * store.evicting_miss())
