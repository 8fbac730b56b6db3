"""An upstream and nodes on equal links, with a Stowage on each node or with one for all."""

import hashlib
import json
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

from .client import Repository, Session
from .content import KIB, REPOSITORY, Blob, Image
from .lab import Lab
from .network import Bridge, inside
from .process import eventually, require
from .servers import UPSTREAM, Server

MEGABITS = 20  # low enough that 64 links set the pace, and not this machine's cores
PORT = 5000
LAYERS_AT_ONCE = 3

bytes_of = cache(Blob.read)


def pull_image(machine: int, repository: Repository, image: Image) -> float:
    """Pulls as containerd does, and returns the clock's time at the end.

    It compares every byte with the original, which takes less CPU time than a hash.
    """
    def fetch(blob: Blob) -> None:
        original, offset = bytes_of(blob), 0
        with inside(machine), closing(Session(repository)) as session:
            response = session.start("GET", repository.blob(blob))
            require(response.status == 200, f"{blob.digest} gave {response.status}")
            while chunk := response.read(256 * KIB):
                require(original.startswith(chunk, offset), f"{blob.digest} has wrong bytes")
                offset += len(chunk)
        require(offset == blob.size, f"{blob.digest} ended after {offset} bytes")

    with inside(machine), closing(Session(repository)) as session:
        head = session.ask("HEAD", repository.manifest(image.tag))
        digest = head.headers["Docker-Content-Digest"]
        require(session.ask("GET", repository.manifest(digest)).body == image.manifest,
                "the manifest has wrong bytes")
    with ThreadPoolExecutor(LAYERS_AT_ONCE) as pool:
        list(pool.map(fetch, [image.config, *image.layers]))
    return time.perf_counter()


def member_name(number: int) -> str:
    return f"{Bridge.address(number)}:{PORT}"


class Node(Server):
    """A machine with a Stowage for its own pulls, which has peers if `members` is above 0."""

    name = "node"

    def __init__(self, cluster: "Cluster", number: int, members: int,
                 megabits: float = MEGABITS) -> None:
        super().__init__(cluster.lab)
        cluster.callback(self.close)
        self.member = member_name(number)
        self.machine = cluster.bridge.add(number, megabits)
        self.listen("HTTP", f"127.0.0.1:{PORT}", f"{UPSTREAM}/{REPOSITORY}")
        config, key = self.folder / "config.yaml", self.folder / "peer.key"
        key.write_text(cluster.key)
        peers = {"members": [member_name(other) for other in range(members)], "key_file": str(key)}
        config.write_text(json.dumps({
            "listen": f"0.0.0.0:{PORT}",
            "data_dir": str(self.data),
            "upstreams": {UPSTREAM: {"url": cluster.origin.url}},
            **({"peers": peers} if members else {}),
        }))
        with inside(self.machine):
            self.launch([self.lab.settings.binary, "serve", "--config", config], "/readyz", "HTTP")

    def sources(self, blob: Blob) -> list[str]:
        """Where the log says that it has fetched from: "peer" or "upstream", in order."""
        return [found[1] for line in self.log.read_text().splitlines()
                if "download source" in line and "failed" not in line and blob.digest in line
                and (found := re.search(r'\b(peer|upstream)"?[=:]', line))]

    def await_source(self, blob: Blob) -> None:
        require(eventually(lambda: self.sources(blob), 30), f"no source was found: see {self.log}")

    def score(self, blob: Blob) -> int:
        """As in registry/origin/peer/peers.c. The member with the highest is the coordinator."""
        def hash_of(text: str) -> int:
            return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

        mixed = hash_of(self.member) ^ hash_of(f"{blob.digest} ")
        for _ in range(2):
            mixed = mixed * 0x9e3779b97f4a7c15 % 2**64
            mixed ^= mixed >> 32
        return mixed

    def kill(self) -> None:
        for process in self.processes.values():
            process.child.kill()
            process.child.wait()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


class Cluster(ExitStack):
    """Room for `size` machines, and an upstream that has the image."""

    def __init__(self, lab: Lab, image: Image, size: int) -> None:
        super().__init__()
        self.lab = lab
        self.image = image
        self.key = secrets.token_hex(32)
        # It is left last, because a pull may end only when its server does.
        self.clients = self.enter_context(ThreadPoolExecutor(size))
        self.bridge = Bridge(self, size + 1)
        with inside(self.bridge.add(size, MEGABITS)):
            self.origin = lab.origin(image, host=Bridge.address(size))
        for blob in image.layers:
            bytes_of(blob)

    def start_pulls(self, nodes: Sequence[Node]) -> list[Future[float]]:
        return [self.clients.submit(pull_image, node.machine, node.repository, self.image)
                for node in nodes]

    def pull(self, nodes: Sequence[Node]) -> float:
        """Seconds until every node has the image."""
        start = time.perf_counter()
        return max(pull.result() for pull in self.start_pulls(nodes)) - start

    def pull_from(self, repository: Repository, machines: Sequence[int]) -> float:
        start = time.perf_counter()
        return max(self.clients.map(lambda machine: pull_image(machine, repository, self.image),
                                    machines)) - start

    def take_copies(self) -> float:
        """How often the upstream has sent the image since the last call."""
        return self.origin.take_count() / sum(blob.size
                                              for blob in [self.image.config, *self.image.layers])
