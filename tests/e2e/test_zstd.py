"""zstd variants: who is offered one, what it holds, and what becomes of it."""

import contextlib
import gzip
import json
import os
from pathlib import Path

import pytest

from harness import (
    DOCKER, KIB, MIB, OCI, Blob, Manifest, basic, digest_of, files_of, in_parallel, make_image,
    make_index, make_layer, run, wait_until,
)
from harness.content import NATIVE

NODE = {"User-Agent": "containerd/v1.7.20"}
ZSTD = "application/vnd.oci.image.layer.v1.tar+zstd"
SOURCE = "vnd.stowage.source.digest"
LARGE = MIB + 64 * KIB
CONVERTED = "layer converted to zstd"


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


@pytest.fixture
def make_cache(make_stowage):
    def make(upstream, settings=None, **config):
        entry = upstream.upstream(zstd=True, **(settings or {}))
        return make_stowage(upstreams={upstream.name: entry}, **config)

    return make


@pytest.fixture
def cache(make_cache, origin):
    return make_cache(origin)


@pytest.fixture
def local(make_stowage):
    return make_stowage(zstd_pushed=True)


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


# Tags and rights.

def test_variant_follows_a_moved_tag_and_is_served_stale(origin, cache):
    old = convert(cache, origin.add_image("app", layers=[LARGE]))
    image = origin.add_image("app", layers=[LARGE])

    assert resolve(cache, image).digest == image.digest
    new = convert(cache, image)
    assert new.document["annotations"][SOURCE] == image.digest
    assert cache.get(old).body == old.data

    origin.fail(503)
    assert resolve(cache, image).digest == new.digest


def test_switching_off_keeps_digests_that_were_handed_out(origin, cache):
    image = origin.add_image("app", layers=[LARGE])
    variant = convert(cache, image)

    assert resolve(cache.restart(), image).digest == variant.digest
    cache.restart(upstreams={origin.name: origin.upstream()})

    assert resolve(cache, image).digest == image.digest
    assert cache.get(variant).body == variant.data
    assert unpacked(cache, variant) == image.layers[0].tar


def test_passthrough_asks_the_upstream_about_the_source(origin, make_cache):
    origin.require_token({"ann": "secret"})
    image = origin.add_image("app", layers=[LARGE])
    cache = make_cache(origin, {"passthrough": True})
    ann = cache.client(basic("ann", "secret"))
    variant = convert(ann, image)

    for path in variant.path, layer_path(variant):
        cache.restart()
        cache.get(path).expect(401)
        cache.get(path, headers=basic("ann", "wrong")).expect(401)
        ann.get(path).expect(200)
    assert not origin.requests(variant)


# Room, kills and stops.

def test_promised_variant_outlasts_its_source_under_pressure(origin, make_cache):
    cache = make_cache(origin, max_size="8MiB")
    image = origin.add_image("app", layers=[LARGE])
    variant = convert(cache, image)

    for _ in range(8):
        filler = origin.add_blob("filler", MIB)
        cache.pull(filler)
        cache.wait_until_stored(filler)

    assert not cache.blob_file(image.layers[0]).exists()
    assert cache.disk_usage() <= 8 * MIB
    assert unpacked(cache, variant) == image.layers[0].tar
    assert resolve(cache, image).digest == variant.digest


def test_variant_that_lost_a_layer_is_withheld_and_made_again(origin, cache):
    image = origin.add_image("app", layers=[LARGE])
    variant = convert(cache, image)
    file_of(cache, variant.document["layers"][0]).unlink()
    cache.get(layer_path(variant)).expect(404)

    assert resolve(cache, image).digest == image.digest
    assert await_variant(cache, image).digest == variant.digest
    assert unpacked(cache, variant) == image.layers[0].tar


def test_variant_that_keeps_being_lost_is_given_a_rest(origin, cache):
    image = origin.add_image("app", layers=[LARGE])
    cache.pull(image)

    for _ in range(2):
        variant = await_variant(cache, image)
        await_idle(cache, origin)
        file_of(cache, variant.document["layers"][0]).unlink()
        cache.get(layer_path(variant)).expect(404)
    resolve(cache, image)
    await_idle(cache, origin)

    assert resolve(cache, image).digest == image.digest


def test_image_that_cannot_fit_twice_is_kept_and_not_retried(origin, make_cache):
    cache = make_cache(origin, max_size="10MiB")
    image = origin.add_image("app", layers=[3 * MIB, 3 * MIB])

    cache.pull(image)
    cache.wait_for_log("zstd conversion failed.*raise max_size")
    for _ in range(3):
        cache.pull(image, headers=NODE)
    await_idle(cache, origin)

    assert cache.log.count("zstd conversion failed") == 1
    assert [origin.bytes_sent(layer) for layer in image.layers] == [x.size for x in image.layers]


def slow_layer():
    """Small to send and long to convert: 200 MiB in members that each hold some noise."""
    tar = os.urandom(32 * KIB) + bytes(2 * MIB)
    layer = Blob(gzip.compress(tar) * 100, OCI.layer)
    layer.diff_id = digest_of(tar * 100)
    return layer


def is_converting(server):
    """Whether the thread that recompresses is there, and has given way to the others."""
    for task in Path(f"/proc/{server.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text() == "zstd layer\n":
                return os.getpriority(os.PRIO_PROCESS, int(task.name)) == 19
    return False


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_interrupted_conversion_leaves_nothing_and_starts_again(origin, cache, end):
    image = origin.add_image("app", layers=[slow_layer()])
    cache.pull(image)

    wait_until(lambda: is_converting(cache), "the conversion to start")
    assert resolve(cache, image).digest == image.digest
    getattr(cache, end)()
    assert CONVERTED not in cache.log

    cache.serve()
    assert not cache.files("tmp")
    assert len(cache.files("blobs")) == 3
    assert await_variant(cache, image).document["layers"][0]["mediaType"] == ZSTD


@pytest.mark.release
def test_conversion_runs_in_flat_memory(origin, cache):
    image = origin.add_image("app", layers=[slow_layer()])
    await_idle(cache, origin)
    before = cache.proc_status("VmHWM")

    convert(cache, image)

    assert cache.proc_status("VmHWM") - before < 16 * MIB


@pytest.mark.concurrent
def test_many_nodes_always_get_a_whole_image(origin, cache):
    base = make_layer(LARGE)
    images = [origin.add_image(f"app{i}", layers=[base, LARGE]) for i in range(3)]

    def node(image):
        def pulls_a_variant():
            manifest = resolve(cache, image)
            for entry in manifest.document["config"], *manifest.document["layers"]:
                body = cache.get(f"/v2/{image.name}/blobs/{entry['digest']}").expect(200).body
                assert digest_of(body) == entry["digest"]
            return manifest.digest != image.digest

        wait_until(pulls_a_variant, "a zstd variant")

    in_parallel(node, images * 2)

    assert cache.log.count(CONVERTED) == 4


# Commands.

def test_warm_converts_without_a_pull(origin, cache):
    origin.add("app", make_index([make_image([LARGE])]), "v1")

    cache.command("warm", "origin.test/app:v1", check=True)

    cache.wait_for_log("zstd variant ready")


def test_pinned_tag_keeps_its_variant_when_the_upstream_drops_it(origin, cache):
    image = origin.add_image("app", "v1", layers=[LARGE])
    variant = convert(cache, image)
    cache.command("pin", "origin.test/app:v1", check=True)

    origin.remove_tag("app", "v1")

    assert resolve(cache, image).digest == variant.digest


@pytest.mark.parametrize("source", ["stored", "gone"])
def test_rm_purges_the_variant_but_not_what_another_shares(origin, cache, source):
    base = make_layer(LARGE)
    other = origin.add_image("app", "v2", layers=[base])
    kept = convert(cache, other)
    index = origin.add("app", make_index([make_image([base, LARGE])]), "v1")
    variant = convert(cache, index)
    platform = child(cache, variant, 0)
    if source == "gone":
        for layer in index.children[0].layers:
            cache.blob_file(layer).unlink()
        cache.command("verify")

    cache.command("rm", "origin.test/app:v1", check=True)

    for path in variant.path, platform.path, layer_path(platform, 1):
        cache.get(path).expect(404)
    assert resolve(cache, other).digest == kept.digest
    assert unpacked(cache, kept) == base.tar


# Pushed images.

@pytest.mark.parametrize("by", ["source", "variant"])
def test_deleting_a_pushed_image_deletes_its_variant(local, by):
    image = local.push("app", make_image([LARGE]), "v1")
    local.wait_for_log("zstd variant ready")
    variant = resolve(local, image)
    assert unpacked(local, variant) == image.layers[0].tar

    local.delete(image if by == "source" else variant).expect(202)
    local.delete(image.layers[0]).expect(202)

    for path in image.tag_path, image.path, variant.path, layer_path(variant):
        local.get(path).expect(404)
    assert local.get("/v2/_catalog").json()["repositories"] == []


def test_pushed_index_that_names_a_variant_makes_it_its_own(local):
    index = local.push("app", make_index([make_image([LARGE])]), "v1")
    variant = await_variant(local, index)
    platform = child(local, variant, 0)

    local.put_manifest("app", variant, "copy").expect(201)
    for source in index, index.children[0], index.children[0].layers[0]:
        local.delete(source).expect(202)

    assert local.get("/v2/app/manifests/copy").body == variant.data
    assert local.get(platform).body == platform.data
    assert unpacked(local, platform) == index.children[0].layers[0].tar


# Real clients.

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
