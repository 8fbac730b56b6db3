"""containerd pulls and unpacks a real layer: zstd through Stowage, gzip through distribution."""

import gzip
import json
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..client import Repository, get, pull, push_image
from ..content import Descriptor, Image, digest_of_stream, files_of_size, read_through
from ..lab import Lab, in_turn
from ..network import inside, new_namespace
from ..process import Process, eventually, require, run, timed
from ..servers import Distribution, Server, Stowage
from ..tools import version

PARALLEL = """
    [plugins."io.containerd.transfer.v1.local"]
    max_concurrent_unpacks = 4
"""


@dataclass(frozen=True)
class Case:
    """One way to get the image, and the layers that containerd has to end up with."""

    subject: str
    server: Server
    layers: Sequence[Descriptor]
    unpigz: bool = True
    config: str = ""


def diff_id(path: Path) -> str:
    with gzip.open(path) as tar:
        return digest_of_stream(tar)


def real_image(lab: Lab) -> Image:
    require(os.geteuid() == 0, "containerd needs root")
    layer = lab.layer
    return lab.library.image(
        layer, lab.library.remembered("diff-id", layer.path, lambda: diff_id(layer.path)))


def convert(repository: Repository, image: Image, release: str) -> list[Descriptor]:
    """Pulls the image once, and waits for the zstd layers that the tag then leads to."""
    def manifest() -> bytes:
        return get(repository, repository.manifest(image.tag),
                   {"User-Agent": f"containerd/v{release}"})

    manifest()
    for blob in image.config, *image.layers:
        pull(repository, blob)
    require(eventually(lambda: manifest() != image.manifest, 900, 0.5), "no zstd variant appeared")
    layers = json.loads(manifest())["layers"]
    require(all(layer["mediaType"].endswith("+zstd") for layer in layers),
            "the variant has a layer that is not zstd")
    return [Descriptor(layer["digest"], layer["size"]) for layer in layers]


def pull_and_unpack(lab: Lab, case: Case, image: Image, folder: Path) -> float:
    """Seconds for a new containerd, which itself checks the digest and the diff ID."""
    repository = case.server.repository
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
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
        """ + case.config)
        # containerd hands gzip to the faster of these programs that the node has.
        daemon = Process(["env", "CONTAINERD_DISABLE_IGZIP=true",
                          f"CONTAINERD_DISABLE_PIGZ={not case.unpigz}", "containerd",
                          "--config", config], lab.logs / "containerd.log")
        stack.callback(daemon.stop)
        daemon.wait_until(address.exists)
        ctr = "ctr", "--address", str(address)
        run(*ctr, "version")
        os.sync()

        name = f"{repository.url.removeprefix('http://')}/{repository.name}:{image.tag}"
        seconds = timed(lambda: run(*ctr, "images", "pull", "--plain-http", name))
        content = run(*ctr, "content", "ls", "--quiet")
        require(all(layer.digest in content for layer in case.layers),
                f"containerd did not pull the expected layers of {name}")
        require(run(*ctr, "snapshots", "ls").count("Committed") == len(case.layers),
                f"containerd did not unpack {name}")
    return seconds


def compare(lab: Lab, name: str, cases: Sequence[Case], image: Image, folder: Path,
            rounds: int) -> None:
    for case in in_turn(cases, rounds):
        for layer in case.layers:
            for path in files_of_size(case.server.data, layer.size):
                read_through(path)  # into the page cache
        lab.record(name, "s", case.subject, pull_and_unpack(lab, case, image, folder))


def serve_both_ways(lab: Lab, image: Image, setting: str, result: str) -> tuple[Case, Case]:
    """Stowage with `setting` on and its variant made, and distribution with the original."""
    release = version("containerd", "--version")
    stowage = Stowage(lab, lab.origin(image), upstream={setting: True})
    layers: list[Descriptor] = []
    seconds = timed(lambda: layers.extend(convert(stowage.repository, image, release)))
    lab.record(f"First pull and conversion to {result}", "s", stowage.name, seconds)
    distribution = Distribution(lab)
    push_image(distribution.repository, image)
    return Case(stowage.name, stowage, layers), Case(distribution.name, distribution, image.layers)


def measure(lab: Lab) -> None:
    image = real_image(lab)
    cases = serve_both_ways(lab, image, "zstd", "zstd")
    for case in cases:
        lab.record("Layer size as served", "MB", case.subject, case.layers[0].size / 1e6)
    compare(lab, f"Pull and unpack, containerd {version('containerd', '--version')[0]}.x",
            [*cases, replace(cases[1], subject="distribution, no unpigz", unpigz=False)],
            image, lab.settings.unpack_in or lab.scratch, lab.settings.slow_rounds)


def split(lab: Lab) -> None:
    """In a network of its own, so that its loopback can be capped."""
    release = tuple(map(int, re.findall(r"\d+", version("containerd", "--version"))[:3]))
    require(release >= (2, 2, 3), "parallel unpacking needs containerd 2.2.3: pass --containerd")
    lab.enter_context(inside(lab.enter_context(new_namespace())))
    image, settings = real_image(lab), lab.settings
    serial, original = serve_both_ways(lab, image, "split_layers", "split layers")
    require(len(serial.layers) > 1, f"the layer was not split: see {serial.server.log}")
    lab.record("Split layer: parts", "parts", serial.subject, len(serial.layers))
    lab.record("Split layer: size as served", "MB", serial.subject,
               sum(layer.size for layer in serial.layers) / 1e6)
    lab.record("Split layer: peak memory", "MiB", serial.subject, serial.server.process.peak_mib())

    cases = [original, serial, replace(serial, subject="stowage, parallel", config=PARALLEL)]
    compare(lab, "Split pull and unpack, tmpfs", cases, image, settings.tmpfs, settings.rounds)
    compare(lab, "Split pull and unpack, disk", cases, image, lab.scratch, settings.slow_rounds)
    run("tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "2gbit", "burst", "1mb",
        "latency", "50ms")
    compare(lab, "Split pull and unpack, tmpfs behind 2 Gbit/s", cases, image, settings.tmpfs,
            settings.slow_rounds)
