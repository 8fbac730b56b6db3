"""Attachments of every kind, for pushed and for cached images."""

from harness import make_image, make_index

SBOM = "application/spdx+json"


def cosign_tag(subject, suffix=""):
    return subject.digest.replace(":", "-") + suffix


def attach_all(add, index):
    """Attaches six things to an index through add(manifest, tag), and a list of its referrers."""
    def referrer(subject):
        return add(make_image([64], subject=subject.descriptor(), artifactType=SBOM), None)

    def tagged(subject, suffix):
        return add(make_image([64]), cosign_tag(subject, suffix))

    sbom = referrer(index)
    listing = add(make_index([sbom], manifests=[sbom.descriptor()]), cosign_tag(index))
    return [listing, sbom, tagged(index, ".sig"), tagged(sbom, ".sig"), referrer(sbom),
            referrer(index.children[0]), tagged(index.children[1], ".att")]


def push_attached(server, name, tag):
    index = server.push(name, make_index(), tag)
    return index, attach_all(lambda manifest, tag: server.push(name, manifest, tag), index)


def size_of(*contents):
    return sum({part.digest: part.size for content in contents for part in content.walk()}.values())
