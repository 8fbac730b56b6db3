"""Asking a server for zstd variants, as a node would."""

import json
import os
from pathlib import Path

from harness import KIB, MIB, Blob, Manifest, digest_of, run, wait_until

NODE = {"User-Agent": "containerd/v1.7.20"}
ZSTD = "application/vnd.oci.image.layer.v1.tar+zstd"
SOURCE = "vnd.stowage.source.digest"
LARGE = MIB + 64 * KIB
CONVERTED = "layer converted to zstd"

# Parallel unpacking needs containerd 2.2.3, which no Debian release has. To test it too, set this
# to a folder that holds containerd and ctr.
NEW_CONTAINERD = os.environ.get("STOWAGE_NEW_CONTAINERD")


def use_new_containerd(node):
    """For a node that has not been started."""
    node.folder = Path(NEW_CONTAINERD)
    node.env["PATH"] = f"{node.folder}:{node.env['PATH']}"
    return node


def repack(layer, data, media_type=None):
    """Other bytes that claim to unpack to the same tar file."""
    other = Blob(data, media_type or layer.media_type)
    other.files, other.tar, other.diff_id = layer.files, layer.tar, layer.diff_id
    return other


def edited(manifest, change):
    document = json.loads(manifest.data)
    change(document)
    result = Manifest(document, manifest.blobs, manifest.children)
    result.platform = manifest.platform
    return result


def resolve(server, image, headers=None):
    """What the tag means to a node."""
    response = server.get(image.tag_path, headers=NODE | (headers or {})).expect(200)
    assert response.headers["Docker-Content-Digest"] == digest_of(response.body)
    return _placed(response, image.name)


def _placed(response, name):
    manifest = Blob(response.body, response.headers["Content-Type"]).at(name)
    manifest.route, manifest.document = "manifests", response.json()
    return manifest


def child(server, index, position):
    digest = index.document["manifests"][position]["digest"]
    return _placed(server.get(f"/v2/{index.name}/manifests/{digest}").expect(200), index.name)


def await_variant(server, image, other_than=None, headers=None):
    known = (other_than or image).digest, image.digest
    wait_until(lambda: resolve(server, image, headers).digest not in known, "a zstd variant")
    return resolve(server, image, headers)


def convert(server, image):
    server.pull(image)
    return await_variant(server, image)


def await_idle(server, origin):
    """Images are converted in turn, so all that came before this one have been looked at."""
    convert(server, origin.add_image("marker", layers=[LARGE]))


def layer_path(variant, position=0):
    return f"/v2/{variant.name}/blobs/{variant.document['layers'][position]['digest']}"


def unpacked(server, variant, position=0):
    entry = variant.document["layers"][position]
    body = server.get(layer_path(variant, position)).expect(200).body
    assert (entry["mediaType"], entry["digest"], entry["size"]) == (
        ZSTD, digest_of(body), len(body))
    path = server.folder / "layer"
    path.with_suffix(".zst").write_bytes(body)
    run("zstd", "-qdf", path.with_suffix(".zst"))
    return path.read_bytes()


def file_of(server, entry):
    digits = entry["digest"].partition(":")[2]
    return server.data_dir / "blobs/sha256" / digits[:2] / digits
