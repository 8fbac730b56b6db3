"""Image archives as dicts of {path: bytes}, so that a test can damage them before it packs them."""

import io
import json
import tarfile

from harness import OCI, digest_of, make_image

SBOM = "application/spdx+json"


def path_of(part):
    return "blobs/" + part.digest.replace(":", "/")


def layout(images, without=()):
    """An OCI layout of {name: image}, less the parts in `without`. A name may be None."""
    files = {path_of(part): part.data for image in images.values() for part in image.walk()}
    for part in without:
        del files[path_of(part)]
    entries = [image.descriptor()
               | ({"annotations": {"io.containerd.image.name": name}} if name else {})
               for name, image in images.items()]
    index = {"schemaVersion": 2, "mediaType": OCI.index, "manifests": entries}
    return files | {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
                    "index.json": json.dumps(index).encode()}


def docker_save(image, *names):
    """What `docker save` wrote before Docker 25."""
    config = image.config.digest.partition(":")[2] + ".json"
    layers = {f"{i:064x}/layer.tar": layer.tar for i, layer in enumerate(image.layers)}
    listing = [{"Config": config, "RepoTags": names, "Layers": list(layers)}]
    return layers | {config: image.config.data, "manifest.json": json.dumps(listing).encode()}


def special(kind, target=""):
    """An entry that is no regular file."""
    entry = tarfile.TarInfo()
    entry.type, entry.linkname = kind, str(target)
    return entry


def pack(path, files):
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry = content if isinstance(content, tarfile.TarInfo) else tarfile.TarInfo()
            entry.name = name
            entry.size = 0 if entry is content else len(content)
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return path


def unpack(path):
    """The files of an exported tar file, whose blobs must all have their digests."""
    with tarfile.open(path) as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    for name, data in files.items():
        if name.startswith("blobs/"):
            assert name == "blobs/" + digest_of(data, name.split("/")[1]).replace(":", "/")
    return files


def blobs_in(files):
    return {name for name in files if name.startswith("blobs/")}


def parts_of(*images):
    return {path_of(part) for image in images for part in image.walk()}


def referrer_of(subject):
    return make_image(subject=subject.descriptor(), artifactType=SBOM)


def signature_tag(subject):
    return subject.digest.replace(":", "-") + ".sig"


def results(server, *arguments, **options):
    """What a command that must succeed prints with --json."""
    done = server.command(*arguments, "--json", check=True, **options)
    return [json.loads(line) for line in done.stdout.splitlines()]


def listed(server):
    return {image["image"] for image in server.get("/api/v1/images").expect(200).json()["images"]}
