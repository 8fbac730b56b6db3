"""Blobs, layers, images and indexes. Each is different from every other unless told otherwise."""

import copy
import gzip
import hashlib
import io
import json
import os
import platform as host_platform
import random
import tarfile
from collections import namedtuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

MediaTypes = namedtuple("MediaTypes", "index manifest config layer")
OCI = MediaTypes(
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.oci.image.layer.v1.tar+gzip",
)
DOCKER = MediaTypes(
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.container.image.v1+json",
    "application/vnd.docker.image.rootfs.diff.tar.gzip",
)

NATIVE = "linux/arm64" if host_platform.machine() == "aarch64" else "linux/amd64"


def digest_of(data, algorithm="sha256"):
    return f"{algorithm}:{hashlib.new(algorithm, data).hexdigest()}"


class Blob:
    """Bytes with a digest. `at` gives a copy that knows its repository, and so its URL path."""

    route = "blobs"
    name = None

    def __init__(self, data, media_type="application/octet-stream", algorithm="sha256"):
        self.data = data
        self.size = len(data)
        self.media_type = media_type
        self.digest = digest_of(data, algorithm)

    def __repr__(self):
        return f"<{type(self).__name__} {self.digest[:19]}, {self.size} bytes>"

    def at(self, name):
        placed = copy.copy(self)
        placed.name = name
        return placed

    @property
    def path(self):
        assert self.name, f"{self} is in no repository yet"
        return f"/v2/{self.name}/{self.route}/{self.digest}"

    def descriptor(self):
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}

    def chunks(self, start=0, end=None):
        """The bytes from `start` up to `end`, in pieces."""
        end = self.size if end is None else end
        for offset in range(start, end, 256 * KIB):
            yield memoryview(self.data)[offset:min(offset + 256 * KIB, end)]

    def read(self, start, end):
        return b"".join(self.chunks(start, end))


class GeneratedBlob(Blob):
    """A blob of any size that is never in memory, and so has no `data`."""

    # Odd, so that an offset cut to 32 bits reads other bytes.
    PERIOD = MIB + 7

    def __init__(self, size, seed=0, algorithm="sha256"):
        self._block = memoryview(random.Random(seed).randbytes(self.PERIOD))
        self.size = size
        self.media_type = "application/octet-stream"
        state = hashlib.new(algorithm)
        for chunk in self.chunks():
            state.update(chunk)
        self.digest = f"{algorithm}:{state.hexdigest()}"

    def chunks(self, start=0, end=None):
        end = self.size if end is None else end
        while start < end:
            chunk = self._block[start % self.PERIOD:][:end - start]
            yield chunk
            start += len(chunk)


class Manifest(Blob):
    """A manifest or index, with the `blobs` (config first) and `children` that it names."""

    route = "manifests"
    tag = None
    platform = None

    def __init__(self, document, blobs=(), children=(), media_type=None, algorithm="sha256"):
        # No JSON library writes this layout, so a server that re-encodes it changes the digest.
        data = json.dumps(document, indent=3, separators=(",", " : ")).encode() + b"\n"
        super().__init__(data, media_type or document["mediaType"], algorithm)
        self.document = document
        self.blobs = list(blobs)
        self.children = list(children)

    def at(self, name, tag=None):
        placed = super().at(name)
        placed.tag = tag
        placed.blobs = [blob.at(name) for blob in self.blobs]
        placed.children = [child.at(name) for child in self.children]
        return placed

    @property
    def config(self):
        return self.blobs[0]

    @property
    def layers(self):
        return self.blobs[1:]

    @property
    def tag_path(self):
        assert self.tag, f"{self} has no tag"
        return f"/v2/{self.name}/manifests/{self.tag}"

    def walk(self):
        """Everything that this is made of, in an order that can be pushed; itself comes last."""
        for child in self.children:
            yield from child.walk()
        yield from self.blobs
        yield self


def make_blob(size=KIB, algorithm="sha256"):
    return Blob(os.urandom(size), algorithm=algorithm)


def make_layer(files=KIB, types=OCI, algorithm="sha256", compress=True):
    """A real layer, with `files`, `tar` and `diff_id`, of {path: bytes} or of one random file."""
    if isinstance(files, int):
        files = {f"file-{os.urandom(4).hex()}": os.urandom(files)}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for path, data in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(data), 0o755
            tar.addfile(entry, io.BytesIO(data))
    plain = archive.getvalue()
    if compress:
        layer = Blob(gzip.compress(plain, 1, mtime=0), types.layer, algorithm)
    else:
        layer = Blob(plain, types.layer[:-len("+gzip")], algorithm)
    layer.files, layer.tar, layer.diff_id = files, plain, digest_of(plain)
    return layer


def _platform_fields(platform):
    return dict(zip(("os", "architecture", "variant"), platform.split("/")))


def make_image(layers=(KIB, KIB), types=OCI, platform=NATIVE, algorithm="sha256", **fields):
    """An image of `layers`: blobs, or what make_layer takes. `fields` go into the manifest."""
    layers = [item if isinstance(item, Blob) else make_layer(item, types, algorithm)
              for item in layers]
    settings = _platform_fields(platform) | {
        "created": "2024-01-01T00:00:00Z",
        "config": {"Cmd": ["/none"], "Labels": {"serial": os.urandom(8).hex()}},
        "rootfs": {
            "type": "layers",
            "diff_ids": [getattr(layer, "diff_id", layer.digest) for layer in layers],
        },
        "history": [{"created_by": "test"} for _ in layers],
    }
    config = Blob(json.dumps(settings).encode(), types.config, algorithm)
    document = {
        "schemaVersion": 2,
        "mediaType": types.manifest,
        "config": config.descriptor(),
        "layers": [layer.descriptor() for layer in layers],
    }
    image = Manifest(document | fields, blobs=[config, *layers], algorithm=algorithm)
    image.platform = platform
    return image


def make_index(children=("linux/amd64", "linux/arm64"), types=OCI, algorithm="sha256", **fields):
    """An index of `children`: manifests, or platforms to make images for."""
    children = [item if isinstance(item, Manifest)
                else make_image(types=types, platform=item, algorithm=algorithm)
                for item in children]
    entries = [child.descriptor()
               | ({"platform": _platform_fields(child.platform)} if child.platform else {})
               for child in children]
    document = {"schemaVersion": 2, "mediaType": types.index, "manifests": entries}
    return Manifest(document | fields, children=children, algorithm=algorithm)
