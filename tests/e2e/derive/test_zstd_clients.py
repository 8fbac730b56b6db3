"""Real clients pull and push beside zstd variants."""

import os

import pytest

from harness import DOCKER, KIB, OCI, digest_of, files_of, make_image, make_index, make_layer
from harness.content import NATIVE
from variants import LARGE, await_variant, child


def real_image(types):
    files = {"bin/noise": os.urandom(LARGE), "etc/text": b"compresses well\n" * 50_000}
    return make_image([files, KIB, make_layer(LARGE, compress=False) if types is OCI else LARGE],
                      types)


def assert_served_the_variant(cache, image, variant):
    """Each large layer went out once as it was, to the first node, and once as zstd."""
    for position in 0, 2:
        for entry in image.document["layers"][position], variant.document["layers"][position]:
            line = rf"method=GET path=\S+/blobs/{entry['digest']}\S* status=200"
            cache.wait_for_log(line)
            assert cache.log.count(f"/blobs/{entry['digest']}") == 1


@pytest.mark.parametrize("types", [DOCKER, OCI], ids=["docker", "oci"])
def test_containerd_unpacks_the_same_files(registry, make_cache, make_containerd, types):
    image = real_image(types)
    index = registry.add("gpu/cuda", make_index([image, "linux/s390x"], types), "12")
    cache, reference = make_cache(registry), "registry.test/gpu/cuda:12"

    def pull_on_a_new_node():
        node = make_containerd()
        node.mirror(registry.name, cache.url)
        node.pull(reference, "--platform", NATIVE)
        assert node.files(reference) == files_of(image)
        return node.digest(reference)

    assert pull_on_a_new_node() == index.digest
    variant = await_variant(cache, index)
    assert pull_on_a_new_node() == variant.digest
    assert_served_the_variant(cache, image, child(cache, variant, 0))


@pytest.mark.parametrize("types", [DOCKER, OCI], ids=["docker", "oci"])
def test_podman_unpacks_the_same_files(registry, make_cache, make_podman, types):
    image = real_image(types)
    index = registry.add("gpu/cuda", make_index([image, "linux/s390x"], types), "12")
    cache = make_cache(registry)
    reference = f"{cache.address}/registry.test/gpu/cuda:12"

    def pull_on_a_new_node():
        node = make_podman()
        node.trust(cache.address, cache.ca_file)
        node("pull", reference)
        assert node.files(reference) == files_of(image)
        assert node.image_id(reference) == image.config.digest

    pull_on_a_new_node()
    variant = await_variant(cache, index)
    pull_on_a_new_node()
    assert_served_the_variant(cache, image, child(cache, variant, 0))


def test_containerd_pushes_back_the_variant_that_it_pulled(local, containerd):
    index = local.push("app", make_index([make_image([LARGE])]), "v1")
    variant = await_variant(local, index)
    name = f"{local.address}/app"

    containerd.pull(f"{name}:v1", "--plain-http")
    containerd("images", "tag", f"{name}:v1", f"{name}:v2")
    containerd.push(f"{name}:v2", "--plain-http")

    assert local.get("/v2/app/manifests/v2").body == variant.data
    assert local.get(index.tag_path).body == index.data


def test_docker_pushes_again_and_pulls_beside_a_variant(local, docker):
    image, reference = make_image([LARGE], DOCKER), f"{local.address}/app:v1"
    docker.load(image, reference)
    docker("push", reference)
    local.wait_for_log("zstd variant ready")
    pushed = local.get("/v2/app/manifests/v1").body

    assert digest_of(pushed) in docker("push", reference).stdout
    docker("rmi", reference)
    docker("pull", reference)

    assert docker.image_id(reference) == image.config.digest
    assert local.get("/v2/app/manifests/v1").body == pushed
