"""Many TLS pulls, all under way at the same moment."""

import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from ..client import Repository, Session, push
from ..content import MIB, Blob, digest_of_stream
from ..lab import Lab
from ..process import eventually
from ..servers import Stowage


def pull_with_the_others(repository: Repository, blob: Blob, started: threading.Barrier) -> bool:
    """Reads no body until every client has its reply's headers."""
    with closing(Session(repository)) as session:
        try:
            try:
                response = session.start("GET", repository.blob(blob))
            finally:
                started.wait()
            return response.status == 200 and digest_of_stream(response) == blob.digest
        except (OSError, http.client.HTTPException):
            return False


def sample(lab: Lab, clients: int, blob: Blob) -> None:
    with closing(Stowage(lab)) as stowage:
        push(stowage.repository, blob)
        stowage.stop()
        stowage.start()
        process = stowage.process
        # The readiness probe's connection may still be closing.
        threads, descriptors = min((process.threads(), process.descriptors()) for _ in range(1000))

        started = threading.Barrier(clients, timeout=300)
        with ThreadPoolExecutor(clients) as pool:
            pulls = [pool.submit(pull_with_the_others, stowage.repositories["TLS"], blob, started)
                     for _ in range(clients)]
        eventually(lambda: process.threads() <= threads and process.descriptors() <= descriptors,
                   timeout=10)

        for name, unit, value in [
            ("errors", "pulls", sum(not pull.result() for pull in pulls)),
            ("peak memory", "MiB", process.peak_mib()),
            ("threads left over", "threads", process.threads() - threads),
            ("descriptors left over", "descriptors", process.descriptors() - descriptors),
        ]:
            lab.record(f"{clients} TLS pulls: {name}", unit, stowage.name, value)


def measure(lab: Lab) -> None:
    # Larger than a connection's socket buffers, so that the server is in the middle of them all.
    sample(lab, 64, lab.library.noise(16 * MIB))
    sample(lab, 1000, lab.library.noise(8 * MIB))
