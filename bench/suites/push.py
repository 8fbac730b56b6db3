"""Pushes. Both servers sync a blob to disk before they acknowledge it."""

from contextlib import closing

from ..client import push, verify
from ..content import entries_under, read_through
from ..lab import Lab, in_turn
from ..servers import Distribution, Stowage

REGISTRIES: list[type[Stowage] | type[Distribution]] = [Stowage, Distribution]


def measure(lab: Lab) -> None:
    read_through(lab.layer.path)
    for registry in in_turn(REGISTRIES, lab.settings.rounds):
        with closing(registry(lab)) as server:
            seconds = push(server.repository, lab.layer)
            lab.record("Push throughput", "GB/s", server.name, lab.layer.size / 1e9 / seconds)
            lab.record("Push peak memory", "MiB", server.name, server.process.peak_mib())
            if registry is Stowage:
                lab.record("Push peak memory by blob size", "MiB", "layer",
                           server.process.peak_mib())
            verify(server.repository, lab.layer)

    small = lab.library.noise(lab.layer.size // 10)
    for _ in range(lab.settings.rounds):
        with closing(Stowage(lab)) as stowage:
            push(stowage.repository, small)
            lab.record("Push peak memory by blob size", "MiB", "a tenth of the layer",
                       stowage.process.peak_mib())

    with closing(Stowage(lab)) as stowage:
        push(stowage.repository, small, clients=16)
        verify(stowage.repository, small)
        files = [path for folder in ("blobs", "tmp")
                 for path, _ in entries_under(stowage.data / folder) if path.is_file()]
        lab.record("Files left by 16 pushes of one blob", "files", stowage.name, len(files))
