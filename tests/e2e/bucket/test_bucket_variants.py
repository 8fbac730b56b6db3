"""Variants of images that are pushed to a bucket, which every replica must be able to serve."""

import json
import shutil

import pytest

from derive.layers import filler, layer_of
from derive.variants import (
    CONVERTED, LARGE, NODE, SOURCE, await_variant, child, layer_path, resolve, unpacked,
)
from harness import KIB, MIB, OCI, Blob, digest_of, make_image, make_index, wait_until
from harness.s3 import blob_key, s3_error

READY = "zstd variant ready"


@pytest.fixture
def converter(make_replica):
    return make_replica(zstd_pushed=True)


def pull_all(server, manifest):
    """By digest, as a node does once it has the tag. Returns the keys of all that it got."""
    assert server.get(manifest).expect(200).body == manifest.data
    keys = {blob_key(manifest)}
    for position in range(len(manifest.document.get("manifests", []))):
        keys |= pull_all(server, child(server, manifest, position))
    if "config" in manifest.document:
        for part in manifest.document["config"], *manifest.document["layers"]:
            body = server.get(f"/v2/{manifest.name}/blobs/{part['digest']}").expect(200).body
            assert digest_of(body) == part["digest"]
            keys.add(blob_key(Blob(body)))
    return keys


def test_a_pull_of_a_variant_by_digest_is_a_pull_of_its_source(converter, replica):
    def pulls():
        return replica.get("/api/v1/images").json()["images"][0]["pulls"]

    image = converter.push("app", make_image([LARGE]), "v1")
    converter.wait_for_log(READY)
    digest = converter.head(image.tag_path, headers=NODE).headers["Docker-Content-Digest"]
    assert digest != image.digest and pulls() == 0
    replica.get(f"/v2/app/manifests/{digest}").expect(200)
    wait_until(lambda: pulls() == 1, "the pull to be counted")


def test_any_replica_serves_a_variant_until_its_source_is_deleted(bucket, collector, converter,
                                                                  make_replica):
    small = make_image([KIB], platform="linux/arm64")
    index = converter.push("app", make_index([make_image([LARGE, KIB]), small]), "v1")
    converter.wait_for_log(READY)
    converter.kill()
    shutil.rmtree(converter.data_dir)
    other, plain = make_replica(zstd_pushed=True), collector.server
    collector.proxy.age_everything()
    collector.run()

    variant = resolve(other, index)
    assert variant.document["annotations"] == {SOURCE: index.digest}
    assert variant.document["manifests"][1]["digest"] == small.digest
    platform = child(plain, variant, 0)
    assert unpacked(plain, platform) == index.children[0].layers[0].tar
    assert pull_all(plain, variant) | set(map(blob_key, index.walk())) == set(bucket.keys("blobs/"))
    assert resolve(plain, index).digest == index.digest
    assert other.get(index.tag_path).body == index.data
    assert [item["tag"] for item in other.get("/api/v1/images").json()["images"]] == ["v1"]
    assert CONVERTED not in other.log
    other.get(variant.at("elsewhere")).expect(404)
    other.delete(layer_path(platform)).expect(405)

    # skopeo deletes the digest that the tag resolves to.
    other.delete(variant).expect(202)
    for gone in variant, index, index.tag_path:
        plain.get(gone).expect(404)
    for image in index.children:
        other.delete(image).expect(202)
    plain.get(platform).expect(404)
    collector.proxy.age_everything()
    collector.run()
    assert not bucket.keys("blobs/") + bucket.keys("_stowage/variants/")


def test_an_earlier_push_is_split_and_pulls_while_the_bucket_is_down(converter, make_replica,
                                                                     proxy):
    image = converter.push("app", make_image([layer_of(filler())]), "v1")
    whole = await_variant(converter, image)
    splitter = make_replica(via=proxy, split_layers_pushed=True, limits={"min_part_size": "360KiB"})

    variant = await_variant(splitter, image)

    assert len(variant.document["layers"]) == 3
    pull_all(converter, variant)
    assert resolve(converter, image).digest == whole.digest
    pull_all(splitter, variant)
    proxy.stop()
    assert resolve(splitter, image).digest == variant.digest
    pull_all(splitter, variant)


def test_a_variant_that_is_pushed_becomes_an_image_of_its_own(bucket, collector, converter):
    image = converter.push("app", make_image([LARGE]), "v1")
    variant, other = await_variant(converter, image), collector.server

    other.put_manifest("app", variant, "copy").expect(201)
    other.delete(variant).expect(202)
    other.delete(variant).expect(404)
    other.pull(image)

    converter.put_manifest("app", image, "v1").expect(201)
    await_variant(converter, image)
    index = Blob(json.dumps({"schemaVersion": 2, "mediaType": OCI.index,
                             "manifests": [variant.descriptor()]}).encode(), OCI.index)
    other.put_manifest("app", index, "all").expect(201)
    other.delete(image).expect(202)
    collector.proxy.age_everything()
    collector.run()
    assert not bucket.has(image.layers[0])
    pull_all(other, variant)


def test_an_annotation_alone_makes_no_variant(converter):
    image = converter.push("app", make_image(), "v1")
    claimant = converter.push("other", make_image(annotations={SOURCE: image.digest}))

    converter.get(claimant.at("app")).expect(404)
    converter.delete(claimant.at("app")).expect(404)
    converter.get(f"/v2/app/manifests/{image.layers[0].digest}").expect(404)


def test_no_variant_is_offered_in_part_or_outlives_its_source(bucket, make_replica, proxy, replica):
    server, image = make_replica(via=proxy, zstd_pushed=True), make_image([LARGE])
    replica.push("app", image, "v1")

    proxy.hook = lambda r, forward: \
        s3_error(500, "InternalError") if r.method == "PUT" and "/_layers/" in r.key else forward(r)
    resolve(server, image.at("app", "v1"))
    server.wait_for_log("zstd conversion failed")
    assert resolve(server, image.at("app", "v1")).digest == image.digest

    def delete_first(request, forward):
        if request.method == "PUT" and "/_layers/" in request.key:
            replica.delete(image.at("app")).expect(202)
        return forward(request)

    proxy.hook = delete_first
    proxy.log.clear()
    server.put_manifest("app", image, "v1").expect(201)
    wait_until(lambda: sum(r.method == "DELETE" and "/pushing/" in r.key for r in proxy.log) == 2,
               "the conversion to end")
    assert not bucket.keys("_stowage/variants/")


def test_what_distribution_deletes_is_not_offered(bucket, collector, converter):
    """It knows nothing of variants, so it collects their blobs, or leaves them without a source."""
    image = converter.push("app", make_image([LARGE]), "v1")
    variant = await_variant(converter, image)
    converter.wait_for_log(READY)
    for key in pull_all(converter, variant) - set(map(blob_key, image.walk())):
        bucket.request("DELETE", key)

    assert converter.get(image.tag_path, headers=NODE).body == image.data
    pull_all(collector.server, await_variant(converter, image))

    for key in bucket.keys("repositories/app/_manifests/"):
        bucket.request("DELETE", key)
    converter.get(variant).expect(404)
    collector.proxy.age_everything()
    collector.run()
    assert bucket.has(variant) and not bucket.keys("_stowage/variants/")
    collector.run()
    assert not bucket.keys("blobs/")


def test_an_image_that_is_too_large_is_not_fetched_for_conversion(make_replica, proxy):
    server = make_replica(via=proxy, zstd_pushed=True, max_size="12MiB")
    image = server.push("app", make_image([7 * MIB]), "v1")

    server.wait_for_log("zstd conversion failed.*raise max_size")
    assert not any(r.method == "GET" and r.key == blob_key(image.layers[0]) for r in proxy.log)
