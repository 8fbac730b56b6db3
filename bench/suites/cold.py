"""Misses. Each sample has a new server with an empty store."""

import shutil
from contextlib import closing

from ..client import pull, verify
from ..content import GIB, read_through
from ..lab import Lab, clients_text, in_turn
from ..network import inside, link, new_namespace
from ..process import require
from ..servers import Distribution, Stowage
from ..tools import openssl_speed

CACHES: list[type[Stowage] | type[Distribution]] = [Stowage, Distribution]
CUTS = 20


def loopback(lab: Lab) -> None:
    origin = lab.origin(lab.image)
    for cache in CACHES:
        with closing(cache(lab, origin)) as server:
            verify(server.repository, lab.layer)
            origin.take_count()
    for _ in range(lab.settings.rounds):
        lab.record("Cold time, 1 client", "s", "SHA-256 alone",
                   lab.layer.size / 1e9 / openssl_speed("sha256"))
    for clients in 1, 8:
        for cache in in_turn(CACHES, lab.settings.rounds):
            with closing(cache(lab, origin)) as server:
                seconds = pull(server.repository, lab.layer, clients)
                copies = origin.take_count() / lab.layer.size
                case = clients_text(clients)
                lab.record(f"Cold time, {case}", "s", server.name, seconds)
                lab.record(f"Cold upstream traffic, {case}", "copies", server.name, copies)
                lab.record(f"Cold peak memory, {case}", "MiB", server.name,
                           server.process.peak_mib())


def memory(lab: Lab) -> None:
    origin = lab.origin()
    size = lab.layer.size
    require(shutil.disk_usage(lab.scratch).free > 11 * size,
            f"the work folder needs {11 * size / GIB:.1f} GiB free")
    for cache in CACHES:
        with closing(cache(lab, origin)) as server:
            lab.record("Idle memory", "MiB", server.name, server.process.resident_mib())
    for subject, factor in ("layer", 1), ("ten times the layer", 10):
        blob = lab.library.zeros(factor * size)
        origin.add_blobs([blob])
        with closing(Stowage(lab, origin)) as stowage:
            verify(stowage.repository, blob)
            stowage.file_of(blob)
            pull(stowage.repository, blob)
            lab.record("Peak memory by blob size", "MiB", subject, stowage.process.peak_mib())


def uplink(lab: Lab) -> None:
    site, internet = lab.enter_context(new_namespace()), lab.enter_context(new_namespace())
    _, address = link(site, internet, 0, megabits=1000)
    with inside(internet):
        origin = lab.origin(lab.image, host=address)
    lab.enter_context(inside(site))
    read_through(lab.layer.path)

    name = "Cold time behind 1 Gbit/s, 8 clients"
    for _ in range(lab.settings.slow_rounds):
        lab.record(name, "s", "one direct download", pull(origin.repository, lab.layer, hashed=1))
        origin.take_count()
        for cache in CACHES if lab.settings.slow_peers else CACHES[:1]:
            with closing(cache(lab, origin)) as server:
                lab.record(name, "s", server.name, pull(server.repository, lab.layer, 8, hashed=1))
                lab.record("Cold upstream traffic behind 1 Gbit/s, 8 clients", "copies",
                           server.name, origin.take_count() / lab.layer.size)


def capped(lab: Lab) -> None:
    origin = lab.origin(lab.image, rate=50e6)
    read_through(lab.layer.path)
    for connections in in_turn([4, 8, None], lab.settings.slow_rounds):
        with closing(Stowage(lab, origin, upstream={"connections": connections}) if connections
                     else Distribution(lab, origin)) as server:
            seconds = pull(server.repository, lab.layer, hashed=1)
            origin.take_count()
            lab.record("Cold throughput, 50 MB/s a connection", "MB/s",
                       f"{connections} connections" if connections else server.name,
                       lab.layer.size / 1e6 / seconds)


def cuts(lab: Lab) -> None:
    origin = lab.origin(lab.image)
    for _ in range(lab.settings.slow_rounds):
        origin.cuts = [lab.layer.size * cut // (CUTS + 1) for cut in range(1, CUTS + 1)]
        with closing(Stowage(lab, origin)) as stowage:
            seconds = pull(stowage.repository, lab.layer, hashed=1)
            require(not origin.cuts, f"{len(origin.cuts)} of the cuts were never made")
            lab.record(f"Cold time with {CUTS} cuts", "s", stowage.name, seconds)
            lab.record(f"Extra upstream traffic after {CUTS} cuts", "%", stowage.name,
                       100 * (origin.take_count() / lab.layer.size - 1))
