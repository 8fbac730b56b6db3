"""containerd pulls and unpacks a real layer: zstd through Stowage, gzip through distribution."""

import gzip
import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ..client import Repository, get, pull, push_image, verify
from ..content import Descriptor, Image, digest_of_stream
from ..lab import Lab, in_turn
from ..process import Process, eventually, require, run, timed
from ..servers import Distribution, Stowage
from ..tools import version


def diff_id(path: Path) -> str:
    with gzip.open(path) as tar:
        return digest_of_stream(tar)


def convert(repository: Repository, image: Image, release: str) -> Descriptor:
    """Pulls the image once, and waits for the zstd layer that the tag then leads to."""
    def manifest() -> bytes:
        return get(repository, repository.manifest(image.tag),
                   {"User-Agent": f"containerd/v{release}"})

    manifest()
    for blob in image.config, *image.layers:
        pull(repository, blob)
    require(eventually(lambda: manifest() != image.manifest, 900, 0.5), "no zstd variant appeared")
    layer = json.loads(manifest())["layers"][0]
    require(layer["mediaType"].endswith("+zstd"), f"the variant's layer is {layer['mediaType']}")
    return Descriptor(layer["digest"], layer["size"])


def pull_and_unpack(lab: Lab, repository: Repository, image: Image, layer: Descriptor,
                    unpigz: bool) -> float:
    """Seconds for a new containerd, which itself checks the digest and the diff ID."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(
            tempfile.TemporaryDirectory(dir=lab.settings.unpack_in or lab.scratch)))
        # Apart from the root, since a socket's path must be short.
        address = Path(stack.enter_context(tempfile.TemporaryDirectory()), "containerd.sock")
        config = root / "config.toml"
        config.write_text(f"""
            version = 2
            root = "{root}/root"
            state = "{root}/state"
            disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt",
                                "io.containerd.nri.v1.nri"]
            [grpc]
            address = "{address}"
        """)
        # containerd hands gzip to the faster of these programs that the node has.
        daemon = Process(["env", "CONTAINERD_DISABLE_IGZIP=true",
                          f"CONTAINERD_DISABLE_PIGZ={not unpigz}", "containerd", "--config",
                          config], lab.logs / "containerd.log")
        stack.callback(daemon.stop)
        daemon.wait_until(address.exists)
        ctr = "ctr", "--address", str(address)
        run(*ctr, "version")
        os.sync()

        name = f"{repository.url.removeprefix('http://')}/{repository.name}:{image.tag}"
        seconds = timed(lambda: run(*ctr, "images", "pull", "--plain-http", name))
        require(layer.digest in run(*ctr, "content", "ls", "--quiet"),
                f"containerd did not pull the expected layer of {name}")
        require("Committed" in run(*ctr, "snapshots", "ls"), f"containerd did not unpack {name}")
    return seconds


def measure(lab: Lab) -> None:
    require(os.geteuid() == 0, "containerd needs root")
    layer = lab.layer
    image = lab.library.image(
        layer, lab.library.remembered("diff-id", layer.path, lambda: diff_id(layer.path)))
    release = version("containerd", "--version")

    stowage = Stowage(lab, lab.origin(image), upstream={"zstd": True})
    variants: list[Descriptor] = []
    seconds = timed(lambda: variants.append(convert(stowage.repository, image, release)))
    lab.record("First pull and conversion to zstd", "s", stowage.name, seconds)
    distribution = Distribution(lab)
    push_image(distribution.repository, image)

    lab.record("Layer size as served", "MB", stowage.name, variants[0].size / 1e6)
    lab.record("Layer size as served", "MB", distribution.name, layer.size / 1e6)
    cases = [(stowage, variants[0], True), (distribution, layer, True),
             (distribution, layer, False)]
    for server, served, unpigz in in_turn(cases, lab.settings.slow_rounds):
        verify(server.repository, served)
        lab.record(f"Pull and unpack, containerd {release.partition('.')[0]}.x", "s",
                   server.name if unpigz else f"{server.name}, no unpigz",
                   pull_and_unpack(lab, server.repository, image, served, unpigz))
