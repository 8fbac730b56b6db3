"""The upstream registry of cold pulls. It counts what it sends, and can be slow or flaky."""

import fcntl
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

from .client import Repository
from .content import KIB, MANIFEST_TYPE, MIB, REPOSITORY, Blob, Image, digest_of
from .process import eventually, require

SIOCOUTQNSD = 0x894B  # the bytes that a socket has taken and not yet sent


class Origin(ThreadingTCPServer):
    """Serves from the moment it is made, in the network namespace of the thread that made it."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str = "127.0.0.1", rate: float | None = None) -> None:
        super().__init__((host, 0), Connection)
        self.url = f"http://{host}:{self.socket.getsockname()[1]}"
        self.repository = Repository(self.url, REPOSITORY)
        self.rate = rate  # bytes a second, for each connection
        self.blobs: dict[str, Blob] = {}
        self.manifests: dict[str, bytes] = {}
        self.cuts: list[int] = []  # a connection is cut when `sent` reaches the first of these
        self.sent = 0
        self.sending = 0
        self.tag_requests = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def add_blobs(self, blobs: Iterable[Blob]) -> None:
        self.blobs.update((blob.digest, blob) for blob in blobs)

    def add_image(self, image: Image) -> None:
        self.add_blobs([image.config, *image.layers])
        self.manifests[image.tag] = self.manifests[image.digest] = image.manifest

    def take_count(self) -> int:
        """The blob bytes sent since the last call, once the transfers under way have ended."""
        require(eventually(lambda: not self.sending, 600), "a download from the origin never ended")
        with self.lock:
            sent, self.sent = self.sent, 0
        return sent


class Connection(StreamRequestHandler):
    """Just enough HTTP/1.1: http.server would be the slowest part of 100,000 small misses."""

    server: Origin
    connection: socket.socket
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            while request := self.rfile.readline().decode().split():
                wanted = None
                while header := self.rfile.readline().strip():
                    wanted = re.fullmatch(rb"(?i)range: *bytes=(\d+)-(\d*)", header) or wanted
                self.answer(request[0] == "GET", request[1].partition("?")[0], wanted)

    def answer(self, with_body: bool, path: str, wanted: re.Match[bytes] | None) -> None:
        route, _, reference = path.rpartition("/")
        if route.endswith("/blobs") and (blob := self.server.blobs.get(reference)):
            self.answer_blob(with_body, blob, wanted)
        elif route.endswith("/manifests") and (body := self.server.manifests.get(reference)):
            with self.server.lock:
                self.server.tag_requests += ":" not in reference
            self.send_head("200 OK", len(body), f"Content-Type: {MANIFEST_TYPE}",
                           f"Docker-Content-Digest: {digest_of(body)}")
            self.connection.sendall(body if with_body else b"")
        else:
            self.send_head("200 OK" if path == "/v2/" else "404 Not Found", 0)

    def answer_blob(self, with_body: bool, blob: Blob, wanted: re.Match[bytes] | None) -> None:
        status, start, end = "200 OK", 0, blob.size
        headers = ["Content-Type: application/octet-stream", "Accept-Ranges: bytes",
                   f"Docker-Content-Digest: {blob.digest}"]
        if wanted:
            status, start = "206 Partial Content", int(wanted[1])
            end = min(end, int(wanted[2] or end) + 1)
            headers.append(f"Content-Range: bytes {start}-{end - 1}/{blob.size}")
        if start >= end:
            self.send_head("416 Range Not Satisfiable", 0, f"Content-Range: bytes */{blob.size}")
            return
        self.send_head(status, end - start, *headers)
        if not with_body:
            return
        with self.server.lock:
            self.server.sending += 1
        try:
            with blob.path.open("rb", buffering=0) as file:
                self.send_body(file.fileno(), blob.offset + start, blob.offset + end)
        finally:
            with self.server.lock:
                self.server.sending -= 1

    def send_head(self, status: str, length: int, *headers: str) -> None:
        lines = [f"HTTP/1.1 {status}", f"Content-Length: {length}", *headers, "", ""]
        self.connection.sendall("\r\n".join(lines).encode())

    def send_body(self, file: int, offset: int, end: int) -> None:
        rate = self.server.rate
        due = time.monotonic()
        while offset < end:
            length = min(end - offset, 256 * KIB if rate or self.server.cuts else 4 * MIB)
            if rate:
                # Each piece is paid for before it leaves. A burst at the start of a request, as
                # nginx's limit_rate allows, would flatter a cache that asks for short ranges.
                due = max(due, time.monotonic() - length / rate) + length / rate
                time.sleep(max(0, due - time.monotonic()))
            length = os.sendfile(self.connection.fileno(), file, offset, length)
            offset += length
            self.count(length, may_cut=offset < end)

    def count(self, length: int, may_cut: bool) -> None:
        origin = self.server
        with origin.lock:
            origin.sent += length
            if not (may_cut and origin.cuts and origin.sent >= origin.cuts[0]):
                return
            origin.cuts.pop(0)
            by_reset = len(origin.cuts) % 2
        if by_reset:
            self.reset()
        raise ConnectionAbortedError

    def reset(self) -> None:
        # A reset drops what is still queued, and that has been counted as sent.
        eventually(lambda: not any(fcntl.ioctl(self.connection, SIOCOUTQNSD, bytes(4))), 10)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.rfile.close()
        self.connection.close()
