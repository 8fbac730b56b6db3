"""The blobs and images that are pulled and pushed."""

import hashlib
import json
import os
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
REPOSITORY = "bench/layer"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def digest_of_stream(stream: Readable, algorithm: str = "sha256") -> str:
    state = hashlib.new(algorithm)
    while chunk := stream.read(256 * KIB):
        state.update(chunk)
    return f"{algorithm}:{state.hexdigest()}"


@dataclass(frozen=True)
class Descriptor:
    digest: str
    size: int


@dataclass(frozen=True)
class Blob(Descriptor):
    """A stretch of a file, so that one file of noise yields any number of distinct blobs."""

    path: Path
    offset: int = 0

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), self.size, self.offset)


@dataclass(frozen=True)
class Image:
    config: Blob
    layers: Sequence[Blob]
    tag: str = "latest"

    @property
    def manifest(self) -> bytes:
        def describe(blob: Blob, kind: str) -> dict[str, object]:
            return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": blob.digest,
                    "size": blob.size}

        return json.dumps({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": describe(self.config, "config.v1+json"),
            "layers": [describe(layer, "layer.v1.tar+gzip") for layer in self.layers],
        }).encode()

    @property
    def digest(self) -> str:
        return digest_of(self.manifest)


class Library:
    """Makes content in a folder, and keeps it and its digests for later runs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def remembered(self, name: str, path: Path, compute: Callable[[], str]) -> str:
        """A fact about a file, computed once for each version of it."""
        status = path.stat()
        version = digest_of(f"{path} {status.st_size} {status.st_mtime_ns}".encode())
        note = self.folder / f"{version[-16:]}.{name}"
        if not note.exists():
            note.write_text(compute())
        return note.read_text()

    def file(self, path: Path) -> Blob:
        with path.open("rb") as file:
            digest = self.remembered("digest", path, lambda: digest_of_stream(file))
        return Blob(digest, path.stat().st_size, path)

    def noise(self, size: int) -> Blob:
        """Incompressible, as a compressed layer is, and the same on every machine."""
        path = self.folder / f"noise-{size}"
        if not path.exists() or path.stat().st_size != size:
            source = random.Random(size)
            with path.open("wb") as file:
                for offset in range(0, size, 4 * MIB):
                    file.write(source.randbytes(min(4 * MIB, size - offset)))
                os.fsync(file.fileno())
        return self.file(path)

    def zeros(self, size: int) -> Blob:
        """A sparse file, which takes no room at the origin."""
        path = self.folder / f"zeros-{size}"
        if not path.exists():
            path.touch()
            os.truncate(path, size)
        return self.file(path)

    def slices(self, sizes: Sequence[int]) -> list[Blob]:
        """Distinct blobs of these sizes: up to a million, of up to 32 MiB."""
        source = self.noise(64 * MIB)
        data = source.read()
        return [Blob(digest_of(data[offset:offset + size]), size, source.path, offset)
                for offset, size in zip(range(0, 32 * MIB, 32), sizes)]

    def image(self, layer: Blob, diff_id: str | None = None) -> Image:
        config = json.dumps({"architecture": ARCHITECTURE, "os": "linux", "config": {},
                             "rootfs": {"type": "layers", "diff_ids": [diff_id or layer.digest]}})
        path = self.folder / f"config-{layer.digest[-16:]}"
        path.write_text(config)
        return Image(Blob(digest_of(config.encode()), len(config), path), [layer])


def entries_under(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Every file and folder below one that may be changing."""
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                yield Path(parent, name), os.lstat(os.path.join(parent, name))


def files_of_size(folder: Path, size: int) -> list[Path]:
    return [path for path, status in entries_under(folder)
            if status.st_size == size and path.is_file()]


def disk_usage(folder: Path) -> int:
    """As du counts, and so as Kubernetes does."""
    return 512 * sum({status.st_ino: status.st_blocks
                      for _, status in entries_under(folder)}.values())


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
