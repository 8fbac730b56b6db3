"""Import and export of one large image, against `skopeo copy` with the same server and files."""

import json
import os
import shutil
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..client import verify
from ..content import GIB, MANIFEST_TYPE, MIB, Blob, Image, digest_of, digest_of_stream
from ..lab import Lab, in_turn
from ..process import Command, require, run
from ..servers import Stowage

LAYERS = 5  # each of --size
NAME = "bench/image"
TOOLS = ["stowage", "skopeo"]
GZIP_MAGIC = b"\x1f\x8b\x08"  # without it, skopeo would compress the layer


def write_layout(lab: Lab, folder: Path) -> Image:
    lab.reduced = LAYERS * lab.layer.size < 10 * GIB
    blobs = folder / "blobs/sha256"
    blobs.mkdir(parents=True)

    def add(data: bytes) -> Blob:
        path = blobs / digest_of(data).partition(":")[2]
        path.write_bytes(data)
        return Blob(digest_of(data), len(data), path)

    layers = []
    for number in range(LAYERS):
        path = Path(shutil.copyfile(lab.layer.path, blobs / "new"))
        with path.open("r+b") as file:
            file.write(GZIP_MAGIC + bytes([number]))
            file.seek(0)
            digest = digest_of_stream(file)
        layers.append(Blob(digest, lab.layer.size, path.rename(blobs / digest.partition(":")[2])))
    rootfs = {"type": "layers", "diff_ids": [layer.digest for layer in layers]}
    config = {"architecture": "amd64", "os": "linux", "rootfs": rootfs}
    image = Image(add(json.dumps(config).encode()), layers)
    entry = {"mediaType": MANIFEST_TYPE, "digest": image.digest, "size": add(image.manifest).size}
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return image


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def time_command(lab: Lab, case: str, tool: str, command: Command) -> None:
    """Up to the end of a sync, so that both tools have put their result on the disk."""
    peak = lab.scratch / "peak"
    os.sync()
    start = time.perf_counter()
    run("time", "--format=%M", f"--output={peak}", *command)
    os.sync()
    lab.record(f"{case}: time", "s", tool, time.perf_counter() - start)
    lab.record(f"{case}: peak memory", "MiB", tool, int(peak.read_text()) * 1024 / MIB)


def round_trip(lab: Lab, tool: str, form: str, source: Path, image: Image) -> None:
    """Each tool imports into an empty server, and exports from that."""
    output = source.with_stem("exported")
    transport = "oci" if source.is_dir() else "oci-archive"

    with closing(Stowage(lab)) as server:
        name = f"{server.address}/{NAME}:latest"
        # skopeo always tries TLS first, so both use it.
        ours = [f"--server={server.address}", f"--ca={lab.certificate[0]}"]
        skopeo: Command = ["skopeo", "--insecure-policy", f"--tmpdir={lab.scratch}", "copy"]
        time_command(lab, f"Import of a {form}", tool, (
            [lab.settings.binary, "import", source, f"--name={name}", *ours]
            if tool == "stowage" else
            [*skopeo, "--dest-tls-verify=false", f"{transport}:{source}", f"docker://{name}"]))
        verify(replace(server.repository, name=NAME), image.layers[-1])
        time_command(lab, f"Export to a {form}", tool, (
            [lab.settings.binary, "export", name, f"--output={output}", *ours]
            if tool == "stowage" else
            [*skopeo, "--src-tls-verify=false", f"docker://{name}", f"{transport}:{output}"]))
        if tool == "stowage":
            lab.record(f"Import and export of a {form}: the server's peak memory", "MiB", tool,
                       server.process.peak_mib())

    index = ((output / "index.json").read_text() if output.is_dir()
             else run("tar", "--extract", "--to-stdout", "--file", output, "index.json"))
    require(image.digest in index, f"{tool} changed the image's digest")
    remove(output)


def folders(lab: Lab) -> None:
    folder = lab.scratch / "layout"
    image = write_layout(lab, folder)
    for tool in in_turn(TOOLS, lab.settings.slow_rounds):
        round_trip(lab, tool, "folder", folder, image)


def tar_files(lab: Lab) -> None:
    folder, tar = lab.scratch / "layout", lab.scratch / "layout.tar"
    image = write_layout(lab, folder)
    run("tar", "--create", "--remove-files", "--file", tar, "--directory", folder, "blobs",
        "index.json", "oci-layout")
    for tool in in_turn(TOOLS, lab.settings.slow_rounds):
        round_trip(lab, tool, "tar file", tar, image)
