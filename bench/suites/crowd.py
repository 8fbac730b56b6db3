"""Many TLS pulls, all under way at the same moment."""

import http.client
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from ..client import Repository, Session, push, tls_context
from ..content import MIB, Blob, digest_of_stream
from ..lab import Lab
from ..process import eventually
from ..servers import Stowage


def connect(repository: Repository) -> socket.socket:
    """With Ethernet's segment size.

    Loopback's is 64 KiB, for which the kernel gives each connection megabytes of send buffer.
    A thousand of those exhaust TCP's memory for the whole machine, whatever the server is.
    """
    address = urlsplit(repository.url)
    with socket.socket() as plain:
        plain.settimeout(120)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        plain.connect((address.hostname, address.port))
        return tls_context(repository.ca_file).wrap_socket(plain, server_hostname=address.hostname)


def pull_with_the_others(repository: Repository, blob: Blob, started: threading.Barrier) -> str:
    """Reads no body until every client has its reply's headers. Returns what went wrong."""
    with closing(Session(repository)) as session:
        try:
            try:
                session.connection.sock = connect(repository)
                response = session.start("GET", repository.blob(blob))
            finally:
                started.wait()
            if response.status != 200:
                return f"status {response.status}"
            return "" if digest_of_stream(response) == blob.digest else "a short or wrong body"
        except (OSError, http.client.HTTPException) as problem:
            return repr(problem)


def sample(lab: Lab, clients: int, blob: Blob) -> None:
    with closing(Stowage(lab)) as stowage:
        push(stowage.repository, blob)
        stowage.stop()
        stowage.start()
        process = stowage.process
        # The readiness probe's connection may still be closing.
        threads, descriptors = min((process.threads(), process.descriptors()) for _ in range(1000))

        tls_context(lab.certificate[0])  # once, and not in every thread
        started = threading.Barrier(clients, timeout=300)
        with ThreadPoolExecutor(clients) as pool:
            pulls = [pool.submit(pull_with_the_others, stowage.repositories["TLS"], blob, started)
                     for _ in range(clients)]
        eventually(lambda: process.threads() <= threads and process.descriptors() <= descriptors,
                   timeout=10)

        lab.record_errors(f"{clients} TLS pulls: errors", "pulls", stowage.name,
                          Counter(filter(None, (pull.result() for pull in pulls))))
        for name, unit, value in [
            ("peak memory", "MiB", process.peak_mib()),
            ("threads left over", "threads", process.threads() - threads),
            ("descriptors left over", "descriptors", process.descriptors() - descriptors),
        ]:
            lab.record(f"{clients} TLS pulls: {name}", unit, stowage.name, value)


def sample_idle(lab: Lab, clients: int) -> None:
    with closing(Stowage(lab)) as stowage, ExitStack() as stack:
        for _ in range(clients):
            stack.enter_context(closing(Session(stowage.repositories["TLS"]))).ask("GET", "/v2/")
        name, process = f"{clients} idle TLS clients", stowage.process
        lab.record(f"{name}: threads", "threads", stowage.name, process.threads())
        lab.record(f"{name}: memory", "MiB", stowage.name, process.resident_mib())


def measure(lab: Lab) -> None:
    sample_idle(lab, 200)
    # Larger than a connection's socket buffers, so that the server is in the middle of them all.
    sample(lab, 64, lab.library.noise(16 * MIB))
    sample(lab, 1000, lab.library.noise(8 * MIB))
