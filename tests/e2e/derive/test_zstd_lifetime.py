"""How zstd variants follow tags, rights, eviction, kills and deletion."""

import contextlib
import gzip
import os
from pathlib import Path

import pytest

from harness import (
    KIB, MIB, OCI, Blob, basic, digest_of, in_parallel, make_image, make_index, make_layer,
    wait_until,
)
from variants import (
    CONVERTED, LARGE, NODE, SOURCE, ZSTD, await_idle, await_variant, child, convert, file_of,
    layer_path, resolve, unpacked,
)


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


def test_rm_of_a_variants_digest_means_the_pushed_image(local):
    image = local.push("app", make_image([LARGE]), "v1")
    name = f"{local.address}/app@{convert(local, image).digest}"
    local.command("pin", name, check=True)
    assert "pinned" in local.command("rm", name).stderr
    local.command("unpin", name, check=True)
    local.command("rm", name, check=True)
    local.get(image.tag_path).expect(404)
