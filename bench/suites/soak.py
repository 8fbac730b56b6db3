"""Pulls, ranges, tags, pushes and deletes, with four times more content than fits."""

import http.client
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

from ..client import Repository, Session
from ..content import KIB, MIB, Image, digest_of, disk_usage
from ..lab import Lab
from ..process import Failure, require
from ..servers import Stowage

MAX_SIZE = 256 * MIB
CLIENTS = 8
SIZES = [4 * KIB, 64 * KIB, 300 * KIB, MIB, 2 * MIB, 4 * MIB, 20 * MIB]


def pull_image(session: Session, image: Image) -> None:
    repository = session.repository
    manifest = session.ask("GET", repository.manifest(image.tag)).body
    require(manifest == image.manifest, "a tag gave the wrong manifest")
    for blob in image.config, *image.layers:
        body = session.ask("GET", repository.blob(blob)).body
        require(digest_of(body) == blob.digest, "a pull gave the wrong bytes")


def pull_range(session: Session, image: Image) -> None:
    layer = image.layers[0]
    start = layer.size // 2
    reply = session.ask("GET", session.repository.blob(layer), None, {"Range": f"bytes={start}-"})
    require(reply.body == layer.read()[start:], "a range gave the wrong bytes")


def push_and_delete(session: Session, image: Image) -> None:
    blobs = image.config, *image.layers
    for blob in blobs:
        session.ask("PUT", session.open_upload(blob), blob.read(),
                    {"Content-Type": "application/octet-stream"})
    session.put_manifest(image)
    pull_image(session, image)
    session.ask("DELETE", session.repository.manifest(image.digest))
    for blob in blobs:  # a server may have dropped them with the manifest
        session.start("DELETE", session.repository.blob(blob)).read()


def work(number: int, cached: Repository, images: Sequence[Image],
         stop: threading.Event) -> Counter[str]:
    """One client. Counts its operations by what went wrong, "" for nothing."""
    source = random.Random(number)
    local = replace(cached, name=f"bench/pushed-{number}")
    outcomes: Counter[str] = Counter()
    while not stop.is_set():
        action, repository = source.choices(
            [(pull_image, cached), (pull_range, cached), (push_and_delete, local)], [7, 2, 1])[0]
        try:
            with closing(Session(repository)) as session:
                action(session, source.choice(images))
            outcomes[""] += 1
        except (Failure, OSError, http.client.HTTPException) as problem:
            outcomes[repr(problem)] += 1
            stop.wait(0.1)
    return outcomes


def usage(stowage: Stowage) -> int:
    used = disk_usage(stowage.data)
    if used <= MAX_SIZE:
        return used
    # A walk can count both an evicted file and the one that took its room.
    with stowage.process.frozen():
        return disk_usage(stowage.data)


def measure(lab: Lab) -> None:
    lab.reduced = lab.settings.soak_seconds < 600
    sizes = SIZES * (4 * MAX_SIZE // sum(SIZES))
    blobs = lab.library.slices(sizes + [KIB] * len(sizes))
    images = [Image(blobs[len(sizes) + index], [blobs[index]], f"v{index}")
              for index in range(len(sizes))]
    stowage = Stowage(lab, lab.origin(*images), max_size=MAX_SIZE)

    stop = threading.Event()
    resident: list[float] = []
    used: list[int] = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(work, number, stowage.repositories["TLS" if number % 2 else "HTTP"],
                               images, stop) for number in range(CLIENTS)]
        try:
            end = time.monotonic() + lab.settings.soak_seconds
            while time.monotonic() < end or len(resident) < 4:
                time.sleep(0.1)
                resident.append(stowage.process.resident_mib())
                used.append(usage(stowage))
        finally:
            stop.set()
    require(max(used) > 0.8 * MAX_SIZE, "the store never filled: raise --soak-seconds")

    outcomes = sum((client.result() for client in clients), Counter[str]())
    lab.record("Soak: operations", "operations", stowage.name, outcomes.pop("", 0))
    lab.record_errors("Soak: errors", "operations", stowage.name, outcomes)
    quarter = len(resident) // 4
    for name, part in ("second", resident[quarter:2 * quarter]), ("last", resident[-quarter:]):
        lab.record("Soak: memory", "MiB", f"{name} quarter", statistics.median(part))
    lab.record("Soak: highest disk usage", "MiB", stowage.name, max(used) / MIB)
    lab.record("Soak: highest disk usage", "MiB", "max_size", MAX_SIZE / MIB)
