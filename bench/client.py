"""The clients: curl for layers, wrk for request rates, http.client for everything else."""

import fcntl
import http.client
import json
import mmap
import os
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from .content import KIB, MANIFEST_TYPE, MIB, Blob, Descriptor, Image, digest_of_stream
from .process import require, run, timed

HERE = Path(__file__).parent
ACCEPT = ", ".join([MANIFEST_TYPE, "application/vnd.oci.image.index.v1+json",
                    "application/vnd.docker.distribution.manifest.v2+json",
                    "application/vnd.docker.distribution.manifest.list.v2+json"])
# curl and wrk offer a single TLS 1.3 cipher, so that every server does the same work.
CLIENT_ENV = {"OPENSSL_CONF": str(HERE / "openssl.cnf")}


@dataclass(frozen=True)
class Repository:
    url: str
    name: str
    ca_file: Path | None = None
    authorization: str = ""

    def blob(self, blob: Descriptor) -> str:
        return f"/v2/{self.name}/blobs/{blob.digest}"

    def manifest(self, reference: str) -> str:
        return f"/v2/{self.name}/manifests/{reference}"


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


@cache
def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


class Session:
    """One kept-alive connection."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        address = urlsplit(repository.url)
        self.connection = (
            http.client.HTTPSConnection(address.netloc, timeout=120,
                                        context=tls_context(repository.ca_file))
            if address.scheme == "https"
            else http.client.HTTPConnection(address.netloc, timeout=120))

    def close(self) -> None:
        self.connection.close()

    def start(self, method: str, path: str, body: bytes | None = None,
              headers: Mapping[str, str] | None = None) -> http.client.HTTPResponse:
        fields = {"Accept": ACCEPT, **(headers or {})}
        if self.repository.authorization:
            fields["Authorization"] = self.repository.authorization
        self.connection.request(method, path, body, fields)
        return self.connection.getresponse()

    def ask(self, method: str, path: str, body: bytes | None = None,
            headers: Mapping[str, str] | None = None) -> Reply:
        """Any status but success is a failure."""
        response = self.start(method, path, body, headers)
        reply = Reply(response.status, response.headers, response.read())
        require(reply.status < 300, f"{method} {path} gave {reply.status}: {reply.body[:300]!r}")
        return reply

    def open_upload(self, blob: Descriptor) -> str:
        """Returns the path to PUT the blob to."""
        path = f"/v2/{self.repository.name}/blobs/uploads/"
        place = urlsplit(urljoin(path, self.ask("POST", path).headers["Location"]))
        return f"{place.path}?{place.query}{'&' if place.query else ''}digest={blob.digest}"

    def put_manifest(self, image: Image) -> None:
        self.ask("PUT", self.repository.manifest(image.tag), image.manifest,
                 {"Content-Type": MANIFEST_TYPE})


def get(repository: Repository, path: str, headers: Mapping[str, str] | None = None) -> bytes:
    with closing(Session(repository)) as session:
        return session.ask("GET", path, None, headers).body


class Curl:
    """One curl process, which writes a line to stderr for each transfer."""

    def __init__(self, repository: Repository, *arguments: str | Path, keep: bool = False) -> None:
        trust = ["--cacert", str(repository.ca_file)] if repository.ca_file else []
        self.report = tempfile.TemporaryFile("w+")
        self.child = subprocess.Popen(
            ["curl", "-q", "--no-progress-meter", "--http1.1", "--globoff", "--location",
             "--speed-time", "120", "--header", "@-", *trust,
             "--write-out", "%{stderr}%{http_code} %{size_download}\n", *arguments],
            env={**os.environ, **CLIENT_ENV}, stdin=subprocess.PIPE, stderr=self.report,
            stdout=subprocess.PIPE if keep else subprocess.DEVNULL)
        assert self.child.stdin
        with self.child.stdin as headers:  # not as arguments, which other users can read
            headers.write(f"Accept: {ACCEPT}\nAuthorization: {repository.authorization}\n".encode())

    def digest(self, algorithm: str) -> str:
        assert self.child.stdout
        with self.child.stdout as body:
            fcntl.fcntl(body, fcntl.F_SETPIPE_SZ, MIB)
            return digest_of_stream(body, algorithm)

    def finish(self, status: int) -> int:
        """Waits, requires that status of every transfer, and returns the bytes received."""
        self.child.wait()
        self.report.seek(0)
        lines = self.report.read().splitlines()
        wrong = [line for line in lines if not line.startswith(f"{status} ")]
        require(self.child.returncode == 0 and not wrong, f"a transfer failed: {wrong[:3]}")
        return sum(int(line.split()[1]) for line in lines)

    def close(self) -> None:
        self.child.kill()
        self.child.wait()
        self.report.close()


def pull(repository: Repository, blob: Descriptor, clients: int = 1, hashed: int = 0) -> float:
    """Seconds until all clients have the blob.

    Each one's status and length are checked, and the digest of the first `hashed`. Hashing is
    slower than a server on loopback, so only untimed pulls and those over slow links ask for it.
    """
    url = repository.url + repository.blob(blob)
    algorithm = blob.digest.partition(":")[0]
    with ThreadPoolExecutor(clients) as pool, ExitStack() as stack:
        start = time.perf_counter()
        curls = [stack.enter_context(closing(Curl(repository, url, keep=index < hashed)))
                 for index in range(clients)]
        digests = list(pool.map(Curl.digest, curls[:hashed], [algorithm] * hashed))
        sizes = [curl.finish(200) for curl in curls]
        seconds = time.perf_counter() - start
    require(sizes == [blob.size] * clients, f"{url} gave {sizes} bytes, not {blob.size}")
    require(digests == [blob.digest] * hashed, f"{url} gave the wrong bytes")
    return seconds


def discard_reply(repository: Repository, blob: Descriptor) -> None:
    address = urlsplit(repository.url)
    with ExitStack() as stack:
        place = address.hostname, address.port or 0
        sock = stack.enter_context(socket.create_connection(place, 120))
        if repository.ca_file:
            context = tls_context(repository.ca_file)
            secured = context.wrap_socket(sock, server_hostname=address.hostname)
            sock = stack.enter_context(secured)
            require("AES_128_GCM" in str(secured.cipher()), f"the cipher is {secured.cipher()}")
        sock.sendall(f"GET {repository.blob(blob)} HTTP/1.1\r\nHost: {address.netloc}\r\n"
                     "Connection: close\r\n\r\n".encode())
        start = sock.recv(64 * KIB)
        head, _, body = start.partition(b"\r\n\r\n")
        require(head.startswith(b"HTTP/1.1 200 ")
                and f"content-length: {blob.size}\r\n".encode() in head.lower() + b"\r\n",
                f"{repository.url} answered {head[:300]!r}")
        # With MSG_TRUNC the kernel drops the bytes instead of copying them to the buffer.
        received, buffer = len(body), mmap.mmap(-1, 16 * MIB)
        while count := socket.socket.recv_into(sock, buffer, 0, socket.MSG_TRUNC):
            received += count
    # TLS adds its framing to the count.
    require(blob.size <= received <= blob.size * (1.02 if repository.ca_file else 1),
            f"{repository.url} sent {received} bytes for a blob of {blob.size}")


def discard(repository: Repository, blob: Descriptor, clients: int = 1) -> float:
    """As `pull`, but the clients neither copy nor decrypt, so the server is the limit."""
    with ThreadPoolExecutor(clients) as pool:
        return timed(lambda: list(pool.map(discard_reply, [repository] * clients,
                                           [blob] * clients)))


def verify(repository: Repository, blob: Descriptor) -> None:
    pull(repository, blob, hashed=1)


def pull_many(repository: Repository, paths: Sequence[str], clients: int) -> int:
    """Fetches each path once, so many at a time, and returns the bytes received."""
    with tempfile.NamedTemporaryFile("w") as listing:
        listing.writelines(f"url = {repository.url}{path}\n" for path in paths)
        listing.flush()
        with closing(Curl(repository, "--parallel", "--parallel-immediate", "--parallel-max",
                          str(clients), "--config", listing.name)) as curl:
            return curl.finish(200)


@contextmanager
def streaming(repository: Repository, blob: Descriptor, clients: int) -> Iterator[None]:
    """Keeps clients pulling a blob over and over."""
    urls = [repository.url + repository.blob(blob)] * 1000
    with ExitStack() as stack:
        curls = [stack.enter_context(closing(Curl(repository, "--fail", "--fail-early", *urls)))
                 for _ in range(clients)]
        yield
        require(all(curl.child.poll() is None for curl in curls), "a layer stream ended early")


def push(repository: Repository, blob: Blob, clients: int = 1) -> float:
    """Seconds until all clients have pushed a whole file as containerd does: POST, then PUT."""
    with closing(Session(repository)) as session, ExitStack() as stack:
        start = time.perf_counter()
        urls = [repository.url + session.open_upload(blob) for _ in range(clients)]
        curls = [stack.enter_context(closing(Curl(
            repository, "--header", "Content-Type: application/octet-stream", "--header", "Expect:",
            "--upload-file", blob.path, url))) for url in urls]
        for curl in curls:
            curl.finish(201)
        seconds = time.perf_counter() - start
    return seconds


def push_in_two_steps(repository: Repository, blob: Blob) -> float:
    """The same as docker does it, which names the digest only after it has sent the bytes."""
    path = f"/v2/{repository.name}/blobs/uploads/"
    with closing(Session(repository)) as session, tempfile.NamedTemporaryFile("r") as headers:
        start = time.perf_counter()
        url = urljoin(repository.url, session.ask("POST", path).headers["Location"])
        with closing(Curl(repository, "--header", "Content-Type: application/octet-stream",
                          "--header", "Expect:", "--request", "PATCH", "--upload-file", blob.path,
                          "--dump-header", headers.name, url)) as curl:
            curl.finish(202)
        place = urlsplit(next(line.split()[1] for line in headers if line.startswith("Location:")))
        session.ask("PUT", f"{place.path}?{place.query}{'&' if place.query else ''}"
                           f"digest={blob.digest}")
        return time.perf_counter() - start


def push_image(repository: Repository, image: Image) -> None:
    for blob in [image.config, *image.layers]:
        push(repository, blob)
    with closing(Session(repository)) as session:
        session.put_manifest(image)


@dataclass(frozen=True)
class Load:
    per_second: float
    p99_ms: float


def load(repository: Repository, paths: Sequence[str], connections: int, seconds: int) -> Load:
    """Requests the paths in random order for a time. One bad reply is a failure."""
    with tempfile.NamedTemporaryFile("w") as listing:
        listing.writelines(path + "\n" for path in paths)
        listing.flush()
        output = run("wrk", "--threads", "1", "--connections", str(connections), "--duration",
                     str(seconds), "--timeout", "30", "--script", HERE / "load.lua",
                     repository.url, "--", listing.name,
                     env={**CLIENT_ENV, "BENCH_ACCEPT": ACCEPT,
                          "BENCH_AUTHORIZATION": repository.authorization})
    result = json.loads(output.splitlines()[-1])
    require(result["requests"] and not result["errors"], f"{repository.url} under load: {result}")
    return Load(result["requests"] / result["microseconds"] * 1e6, result["p99"] / 1000)
