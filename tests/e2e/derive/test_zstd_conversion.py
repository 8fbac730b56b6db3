"""What a zstd variant is, and what is left alone."""

import gzip
import os

import pytest

from harness import (
    DOCKER, KIB, MIB, OCI, Blob, Manifest, digest_of, make_image, make_index, make_layer,
)
from variants import (
    CONVERTED, LARGE, NODE, SOURCE, ZSTD, await_idle, await_variant, child, convert, edited,
    layer_path, repack, resolve, unpacked,
)


# What a variant is.

@pytest.mark.parametrize("types", [DOCKER, OCI], ids=["docker", "oci"])
def test_tag_resolves_to_a_variant_with_the_same_config_and_files(origin, cache, types):
    image = origin.add_image("app", layers=[LARGE, KIB], types=types)

    variant = convert(cache, image)

    assert variant.media_type == variant.document["mediaType"] == OCI.manifest
    assert variant.document["annotations"] == {SOURCE: image.digest}
    assert variant.document["config"] == image.config.descriptor() | {"mediaType": OCI.config}
    assert variant.document["layers"][1] == image.layers[1].descriptor() | {"mediaType": OCI.layer}
    assert unpacked(cache, variant) == image.layers[0].tar
    head = cache.head(image.tag_path, headers=NODE).expect(200)
    assert head.headers["Docker-Content-Digest"] == variant.digest
    assert head.headers["Content-Length"] == str(variant.size)
    assert cache.get(variant).body == variant.data
    assert not origin.requests(variant)


def test_digests_and_other_clients_get_the_original(origin, cache):
    image = origin.add_image("app", layers=[LARGE])
    convert(cache, image)

    assert cache.get(image, headers=NODE).body == image.data
    for headers in ({"User-Agent": "cosign/v2.4.0"}, {"User-Agent": "docker/20.10.24 go/go1.19"},
                    NODE | {"Accept": f"{OCI.manifest}, */*"}):
        response = cache.get(image.tag_path, headers=headers)
        assert response.body == image.data
        assert response.headers["Vary"] == "Accept, User-Agent"


def test_off_by_default_and_per_upstream(origin, make_origin, make_stowage):
    other = make_origin("other.test")
    server = make_stowage(other, upstreams={origin.name: origin.upstream(zstd=True)})
    images = other.add_image("app", layers=[LARGE]), server.push("app", make_image([LARGE]), "v1")

    for image in images:
        server.pull(image, headers=NODE)
    await_idle(server, origin)

    assert server.log.count(CONVERTED) == 1
    for image in images:
        response = server.get(image.tag_path, headers=NODE)
        assert response.body == image.data and "Vary" not in response.headers


def test_plain_tar_multi_member_gzip_and_repeated_layers(origin, cache):
    plain, whole = make_layer(LARGE, compress=False), make_layer(LARGE)
    members = repack(whole, b"".join(
        gzip.compress(part, 1) for part in (whole.tar[:128 * KIB], b"", whole.tar[128 * KIB:])))
    image = origin.add_image("app", layers=[plain, members, plain])

    variant = convert(cache, image)

    assert [unpacked(cache, variant, i) for i in range(3)] == [plain.tar, whole.tar, plain.tar]
    assert cache.log.count(CONVERTED) == 2


def test_index_gains_platforms_as_they_are_pulled(origin, cache):
    amd, arm = (make_image([LARGE], DOCKER, f"linux/{name}") for name in ("amd64", "arm64"))
    index = origin.add("app", make_index([amd, arm, make_image(platform="linux/s390x")],
                                         DOCKER), "v1")
    entries = index.document["manifests"]

    resolve(cache, index)
    cache.pull(index.children[0])
    first = await_variant(cache, index)

    assert first.media_type == OCI.index
    assert first.document["manifests"][0]["platform"] == entries[0]["platform"]
    assert first.document["manifests"][1:] == entries[1:]
    assert not any(origin.requests(part) for part in arm.walk())

    cache.pull(index.children[1])
    second = await_variant(cache, index, other_than=first)

    assert second.document["manifests"][0] == first.document["manifests"][0]
    assert unpacked(cache, child(cache, second, 1)) == arm.layers[0].tar
    assert cache.get(first).body == first.data


def test_attestation_stays_and_follows_its_platform(origin, cache):
    image = make_image([LARGE])
    statement = make_image([Blob(os.urandom(LARGE), "application/vnd.in-toto+json")],
                           platform="unknown/unknown")
    notes = {"vnd.docker.reference.type": "attestation-manifest",
             "vnd.docker.reference.digest": image.digest}
    index = edited(make_index([image, statement]),
                   lambda document: document["manifests"][1].update(annotations=notes))

    platform, attestation = convert(cache, origin.add("app", index, "v1")).document["manifests"]

    assert attestation["digest"] == statement.digest
    assert attestation["annotations"]["vnd.docker.reference.digest"] == platform["digest"]


def test_shared_layer_is_converted_once_and_stays_within_its_repositories(origin, cache):
    base = make_layer(LARGE)
    first, second = (convert(cache, origin.add_image(name, layers=[base, KIB])) for name in "ab")

    assert first.document["layers"][0] == second.document["layers"][0]
    assert unpacked(cache, second) == base.tar
    assert cache.log.count(CONVERTED) == 1
    cache.pull(origin.add_image("c"))
    for path in first.path, layer_path(first):
        cache.get(path.replace("/a/", "/c/")).expect(404)


# What is left alone.

BAD_LAYERS = {
    "diff ID": lambda layer: repack(layer, make_layer(LARGE).data),
    "ends early": lambda layer: repack(layer, layer.data[:-9]),
    "not valid gzip": lambda layer: repack(layer, layer.data + b"trailing bytes"),
    "calls it a plain tar": lambda layer: repack(layer, layer.data, OCI.layer[:-len("+gzip")]),
    "100 times": lambda layer: repack(layer, gzip.compress(bytes(8 * MIB)) * 160),
}


@pytest.mark.parametrize("reason", BAD_LAYERS)
def test_bad_layer_is_left_as_it_is_and_tried_once(origin, cache, reason):
    bad = BAD_LAYERS[reason](make_layer(LARGE))

    for name in "ab":
        variant = convert(cache, origin.add_image(name, layers=[bad, LARGE]))
        assert variant.document["layers"][0] == bad.descriptor()
        assert variant.document["layers"][1]["mediaType"] == ZSTD

    [line] = [line for line in cache.log.splitlines() if "layer left as it is" in line]
    assert reason in line
    assert not cache.files("tmp")


def test_one_wrong_config_does_not_spoil_a_layer_for_others(origin, cache):
    layer = make_layer(LARGE)
    wrong = origin.add_image("wrong", layers=[repack(make_layer(), layer.data)])
    cache.pull(wrong)
    cache.wait_for_log("layer left as it is")

    assert resolve(cache, wrong).digest == wrong.digest
    assert unpacked(cache, convert(cache, origin.add_image("right", layers=[layer]))) == layer.tar


@pytest.mark.parametrize("config", [b"{}", b"[" * 100_000], ids=["empty", "deep"])
def test_platform_with_a_bad_config_does_not_hold_up_the_others(origin, cache, config):
    config, layer = Blob(config, OCI.config), make_layer(LARGE)
    bad = Manifest(make_image([layer]).document | {"config": config.descriptor()}, [config, layer])
    index = origin.add("app", make_index([bad, make_image([LARGE])]), "v1")

    variant = convert(cache, index)

    assert variant.document["manifests"][0] == bad.descriptor()
    assert cache.log.count("image left as it is") == 1


def test_artifacts_and_lazy_images_have_no_variant(origin, cache):
    lazy = {"containerd.io/snapshot/stargz/toc.digest": digest_of(b"")}
    images = [origin.add(f"app{i}", image, "v1") for i, image in enumerate([
        make_image([KIB]),
        make_image([LARGE], artifactType="application/vnd.example"),
        edited(make_image([LARGE]), lambda fields: fields["layers"][0].update(annotations=lazy)),
    ])]

    for image in images:
        cache.pull(image)
    await_idle(cache, origin)

    assert [resolve(cache, image).digest for image in images] == [i.digest for i in images]
    assert cache.log.count(CONVERTED) == 1


def test_nothing_is_fetched_or_converted_until_clients_have_pulled_it(origin, cache):
    image = origin.add_image("app", layers=[LARGE, LARGE])
    resolve(cache, image)
    cache.pull(image.config)
    cache.pull(image.layers[0])
    await_idle(cache, origin)

    assert not origin.requests(image.layers[1])
    assert cache.log.count(CONVERTED) == 1

    cache.pull(image.layers[1])
    cache.wait_for_log(f"zstd variant ready.*{image.digest}")
