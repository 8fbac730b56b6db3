"""Replicas behind HAProxy, each behind a capped link in a network namespace of its own."""

import re
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..client import Repository, Session, pull_many
from ..content import MIB, digest_of
from ..lab import Lab, in_turn
from ..network import inside, link, new_namespace
from ..process import Process, require
from ..servers import UPSTREAM, Stowage, answers, free_port

MEGABITS = 500  # low enough that the links set the pace, and not this machine's cores
BLOBS = 300
CLIENTS = 30
SHIPPED_CONFIG = Path(__file__).parents[2] / "deploy/haproxy.cfg"


def haproxy_config(address: str, replicas: Sequence[Stowage]) -> str:
    """deploy/haproxy.cfg, with these addresses and this upstream, and without TLS."""
    servers = "".join(f"    server replica{number} {replica.address} id {number}\n"
                      for number, replica in enumerate(replicas, 1))
    text = SHIPPED_CONFIG.read_text()
    for pattern, replacement in ((r"^ +(log /dev|user|group|bind :5443).*\n", ""),
                                 (r"bind :5000", f"bind {address}"),
                                 (r"-m str docker\.io", f"-m str {UPSTREAM}"),
                                 (r"(^ +server .* id \d+\n)+", servers),
                                 (r"\S+ no-check", f"{replicas[0].address} no-check")):
        text, count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
        require(count > 0, f"{SHIPPED_CONFIG} has no line like {pattern}")
    return text


def start_haproxy(lab: Lab, replicas: Sequence[Stowage]) -> Repository:
    address = f"127.0.0.1:{free_port()}"
    config = lab.scratch / f"haproxy-{len(replicas)}.cfg"
    config.write_text(haproxy_config(address, replicas))
    haproxy = Process(["haproxy", "-db", "-f", config], lab.logs / f"{config.stem}.log")
    lab.callback(haproxy.stop)
    repository = replace(replicas[0].repository, url=f"http://{address}")
    haproxy.wait_until(lambda: answers(repository, "/v2/"))
    return repository


def measure(lab: Lab) -> None:
    blobs = lab.library.slices([MIB] * BLOBS)
    site = lab.enter_context(new_namespace())
    lab.enter_context(inside(site))
    origin = lab.origin(host="0.0.0.0")  # every link of this namespace, and no other
    origin.add_blobs(blobs)
    port = origin.url.rpartition(":")[2]

    replicas = []
    for number in range(4):
        machine = lab.enter_context(new_namespace())
        gateway, address = link(site, machine, number, MEGABITS)
        with inside(machine):
            replicas.append(Stowage(lab, origin, host=address,
                                    upstream={"url": f"http://{gateway}:{port}"}))

    fleets = {"1 replica": start_haproxy(lab, replicas[:1]),
              "3 replicas": start_haproxy(lab, replicas[1:])}
    for name, repository in fleets.items():
        with closing(Session(repository)) as session:
            for blob in blobs:
                body = session.ask("GET", repository.blob(blob)).body
                require(digest_of(body) == blob.digest, f"{name} gave the wrong bytes")
    origin.take_count()

    for name, repository in in_turn(list(fleets.items()), lab.settings.rounds):
        start = time.perf_counter()
        received = pull_many(repository, [repository.blob(blob) for blob in blobs], CLIENTS)
        lab.record("Fleet throughput", "MB/s", name, received / 1e6 / (time.perf_counter() - start))
        require(received == BLOBS * MIB, f"{name} gave {received} bytes")
        require(origin.take_count() == 0, f"{name} fetched a blob twice")
