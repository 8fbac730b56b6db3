"""What a variant with split layers is, what stays whole, and how the parts come and go."""

import io
import json
import os
import tarfile

import pytest

from harness import (
    DOCKER, KIB, MIB, OCI, Blob, Manifest, basic, digest_of, make_image, make_index, make_layer,
    wait_until,
)
from layers import HAZARDS, entry, filler, folder, hard_link, layer_of, symlink
from variants import (
    CONVERTED, LARGE, NODE, SOURCE, ZSTD, await_idle, await_variant, child, convert, file_of,
    layer_path, repack, resolve, unpacked,
)

SPLIT = "layer split"
SOURCE_CONFIG = "vnd.stowage.source.config.digest"
LIMITS = {"min_part_size": "360KiB"}  # three parts of filler()


@pytest.fixture
def make_splitter(make_stowage, origin):
    def make(limits=LIMITS, settings=None, **config):
        upstream = origin.upstream(split_layers=True, **(settings or {}))
        return make_stowage(upstreams={origin.name: upstream}, limits=limits, **config)

    return make


@pytest.fixture
def splitter(make_splitter):
    return make_splitter()


def config_path(variant):
    return f"/v2/{variant.name}/blobs/{variant.document['config']['digest']}"


def config_of(server, variant):
    response = server.get(config_path(variant)).expect(200)
    assert variant.document["config"] == Blob(response.body, OCI.config).descriptor()
    return response.json()


def with_config(image, change):
    settings = json.loads(image.config.data)
    change(settings)
    config = Blob(json.dumps(settings).encode(), image.config.media_type)
    return Manifest(image.document | {"config": config.descriptor()}, [config, *image.layers])


def names_in(tar):
    return tarfile.open(fileobj=io.BytesIO(tar)).getnames()


def sources(variant):
    """For each layer of a variant, the digest of the layer that it is a part of, or None."""
    return [layer.get("annotations", {}).get(SOURCE) for layer in variant.document["layers"]]


# What a split variant is.

@pytest.mark.parametrize("types", [DOCKER, OCI], ids=["docker", "oci"])
def test_variant_lists_the_parts_in_its_manifest_and_config(origin, splitter, types):
    def change(settings):
        settings["history"].insert(0, {"created_by": "ENV A=b", "empty_layer": True})
        settings["history"][2]["created"] = "2024-02-02T00:00:00Z"
        settings["moby.buildkit.cache.v0"] = "e30="

    huge = layer_of(filler(), types)
    image = origin.add("app", with_config(make_image([KIB, huge, KIB], types), change), "v1")
    source = json.loads(image.config.data)

    variant = convert(splitter, image)

    config = config_of(splitter, variant)
    assert variant.document["annotations"] == {SOURCE: image.digest,
                                               SOURCE_CONFIG: image.config.digest}
    assert sources(variant) == [None, huge.digest, huge.digest, huge.digest, None]
    assert config.pop("rootfs") == {"type": "layers", "diff_ids": [
        image.layers[0].diff_id, *(digest_of(unpacked(splitter, variant, i)) for i in (1, 2, 3)),
        image.layers[2].diff_id]}
    assert config.pop("history") == [*source["history"][:3], *(
        {"created": "2024-02-02T00:00:00Z", "created_by": f"stowage split_layers: part {n} of 3"}
        for n in (2, 3)), source["history"][3]]
    assert config == {key: source[key] for key in ("os", "architecture", "created", "config")}
    assert splitter.get(image, headers=NODE).body == image.data
    assert splitter.get(image.tag_path).body == image.data
    assert CONVERTED not in splitter.log and not splitter.files("tmp")


def test_parts_are_the_original_entries_with_links_and_deletions_moved(origin, splitter):
    top, *files = filler("é")
    link, whiteout, other = hard_link("o/link", "./é/4"), entry("o/.wh.old"), folder("o", uid=7)
    layer = layer_of([top, *files, other, link, whiteout])

    variant = convert(splitter, origin.add_image("app", layers=[layer]))

    assert [unpacked(splitter, variant, i) for i in range(3)] == [
        b"".join([top, *entries, bytes(1024)]) for entries in (
            [*files[:3], other, whiteout], [*files[3:6], other, link], [*files[6:], other])]


def test_images_and_servers_share_the_parts_of_a_layer(origin, splitter, make_splitter):
    base = layer_of(filler())
    plain = repack(base, base.tar, OCI.layer[:-len("+gzip")])
    first, second = (origin.add_image(name, layers=[base, KIB]) for name in "ab")

    variants = [convert(splitter, first), convert(splitter.restart(), second)]
    assert SPLIT not in splitter.log.rpartition("listening")[2]
    variants.append(convert(splitter, origin.add_image("plain", layers=[plain])))

    assert convert(make_splitter(), second).data == variants[1].data
    for variant in variants:
        assert [digest_of(unpacked(splitter, variant, i)) for i in range(3)] == \
            config_of(splitter, variants[0])["rootfs"]["diff_ids"][:3]
    splitter.pull(origin.add_image("c"))
    for path in config_path(variants[0]), layer_path(variants[0]):
        splitter.get(path.replace("/a/", "/c/")).expect(404)


def test_image_stays_under_the_layer_limit_and_its_largest_layer_is_split(origin, splitter):
    large, largest, small = layer_of(filler()), layer_of(filler(count=12)), make_layer()

    roomy = convert(splitter, origin.add_image("a", layers=[large, largest, *[small] * 89]))
    tight = convert(splitter, origin.add_image("b", layers=[large, largest, *[small] * 90]))
    full = convert(splitter, origin.add_image("c", layers=[layer_of(filler()), *[small] * 94]))

    assert sources(roomy) == [large.digest] * 3 + [largest.digest] * 4 + [None] * 89
    assert sources(tight) == [None] + [largest.digest] * 4 + [None] * 90
    assert unpacked(splitter, tight) == large.tar
    assert sources(full) == [None] * 95
    assert "3 parts would give the image too many layers" in splitter.log


def test_no_layer_gets_more_than_twelve_parts_and_small_ones_get_none(origin, make_splitter):
    image = origin.add_image("app", layers=[layer_of(filler(count=24))])

    assert len(sources(convert(make_splitter({"min_part_size": "64KiB"}), image))) == 12
    assert sources(convert(make_splitter({}), image)) == [None]


# What stays whole.

def test_layer_whose_result_could_change_is_only_recompressed(origin, splitter):
    name_in_pax = entry("name", pax={"path": "other"})[:-512]
    global_header = tarfile.TarInfo.create_pax_global_header({"a": "b"})
    cases = [(reason, start + filler() + end) for reason, (start, end) in HAZARDS.items()]
    cases += [(reason, [*filler(), last]) for reason, last in [
        ("a hard link to no earlier file", hard_link("link", "in/a/lower/layer")),
        ("metadata of overlayfs", entry("gone", tarfile.CHRTYPE)),
        ("a hard link to a symlink", symlink("s", "data") + hard_link("link", "s")),
        ("an unusual path", entry("data/../up")),
        ("an unusual whiteout", entry(".wh.full", data=b"x")),
        ("an unusual tar header", global_header + entry("f")),
        ("an unusual tar header", name_in_pax + entry("long" * 40, gnu=True)),
        (" tar ", name_in_pax + name_in_pax + entry("f")),
        ("an unusual tar header", entry("file/", data=entry("hidden"))),
        ("an unusual tar header", entry("f", data=entry("hidden"), pax={"size": "0"})),
        ("an unusual tar header", entry("old", tarfile.GNUTYPE_SPARSE, gnu=True)),
        ("not a valid tar file", os.urandom(512)),
        ("not a valid tar file", entry("cut", size=MIB)),
        ("larger than the limit of 1", entry("f", pax={"a": "x" * 999_000})[:-512]
         + entry("long" * 20_000, gnu=True)),
    ]]
    cases.append(("nearly all of it is one file", [entry("f", data=os.urandom(LARGE)), entry("g")]))
    layers = [layer_of(entries) for _, entries in cases]
    image = origin.add_image("app", layers=layers)

    variant = convert(splitter, image)

    assert variant.document["config"] == image.config.descriptor()
    assert [layer["mediaType"] for layer in variant.document["layers"]] == [ZSTD] * len(layers)
    for (reason, _), layer in zip(cases, layers):
        [line] = [line for line in splitter.log.splitlines()
                  if "layer not split" in line and layer.digest in line]
        assert reason in line
    assert not splitter.files("tmp")


@pytest.mark.parametrize("change", [
    lambda config: config.update(os="windows"),
    lambda config: config["config"]["Labels"].update(top=config["rootfs"]["diff_ids"][0]),
], ids=["windows", "label"])
def test_image_that_depends_on_its_layers_is_only_recompressed(origin, splitter, change):
    image = origin.add("app", with_config(make_image([layer_of(filler())]), change), "v1")

    assert unpacked(splitter, convert(splitter, image)) == image.layers[0].tar


@pytest.mark.parametrize("known", [False, True], ids=["new", "split before"])
def test_new_config_does_not_hide_a_wrong_diff_id(origin, splitter, known):
    layer = layer_of(filler())
    if known:
        convert(splitter, origin.add_image("right", layers=[layer]))
    wrong = origin.add_image("wrong", layers=[repack(make_layer(), layer.data)])

    splitter.pull(wrong)
    splitter.wait_for_log("layer left as it is.*diff ID")
    await_idle(splitter, origin)

    assert resolve(splitter, wrong).digest == wrong.digest


# How parts come and go.

def test_switching_on_and_off_changes_what_the_tag_means(origin, make_cache):
    index = origin.add("app", make_index([make_image([layer_of(filler())])]), "v1")
    cache = make_cache(origin, limits=LIMITS)
    whole = convert(cache, index)

    cache.restart(upstreams={origin.name: origin.upstream(split_layers=True)})
    split = await_variant(cache, index, other_than=whole)
    assert len(sources(child(cache, split, 0))) == 3

    cache.restart(upstreams={origin.name: origin.upstream(zstd=True)})
    assert await_variant(cache, index, other_than=split).digest == whole.digest
    assert names_in(unpacked(cache, child(cache, split, 0)))[:2] == ["data", "data/0"]


def test_switching_off_withdraws_a_variant_whose_source_is_gone(origin, splitter):
    index = origin.add("app", make_index([make_image([layer_of(filler())])]), "v1")
    convert(splitter, index)
    splitter.blob_file(index.children[0].layers[0]).unlink()
    splitter.command("verify")

    splitter.restart(upstreams={origin.name: origin.upstream(zstd=True)})

    wait_until(lambda: resolve(splitter, index).digest == index.digest, "the original")


@pytest.mark.parametrize("lost", ["part", "config"])
def test_variant_that_lost_a_blob_is_withheld_and_made_again(origin, splitter, lost):
    image = origin.add_image("app", layers=[layer_of(filler())])
    variant = convert(splitter, image)
    blob = variant.document["config"] if lost == "config" else variant.document["layers"][1]
    file_of(splitter, blob).unlink()
    splitter.get(f"/v2/{image.name}/blobs/{blob['digest']}").expect(404)

    assert resolve(splitter, image).digest == image.digest
    assert await_variant(splitter, image).digest == variant.digest
    assert digest_of(unpacked(splitter, variant, 1)) == \
        config_of(splitter, variant)["rootfs"]["diff_ids"][1]


def test_parts_outlast_their_source_and_serve_a_later_image(origin, make_splitter):
    splitter, base = make_splitter(max_size="8MiB"), layer_of(filler())
    first = convert(splitter, origin.add_image("app", "v1", layers=[base]))
    for _ in range(8):
        blob = origin.add_blob("filler", MIB)
        splitter.pull(blob)
        splitter.wait_until_stored(blob)
    assert not splitter.blob_file(base).exists()

    later = origin.add_image("app", "v2", layers=[base, KIB])
    resolve(splitter, later)
    splitter.pull(later.config)

    assert await_variant(splitter, later).document["layers"][:3] == first.document["layers"]
    assert origin.bytes_sent(base) == base.size


def test_passthrough_guards_the_parts_and_the_config(origin, make_splitter):
    origin.require_token({"ann": "secret"})
    image = origin.add_image("app", layers=[layer_of(filler())])
    splitter = make_splitter(settings={"passthrough": True})
    ann = splitter.client(basic("ann", "secret"))
    variant = convert(ann, image)

    for path in config_path(variant), layer_path(variant, 2):
        splitter.restart()
        splitter.get(path).expect(401)
        ann.get(path).expect(200)


def test_rm_removes_the_parts_and_the_config(origin, splitter):
    convert(splitter, origin.add_image("app", "v1", layers=[layer_of(filler())]))

    splitter.command("rm", "origin.test/app:v1", check=True)

    wait_until(lambda: not splitter.files("blobs"), "an empty store")


def test_pushed_variant_outlasts_the_deletion_of_its_source(make_stowage):
    local = make_stowage(split_layers_pushed=True, limits=LIMITS)
    image = local.push("app", make_image([layer_of(filler())]), "v1")
    variant = await_variant(local, image)

    local.put_manifest("app", variant, "copy").expect(201)
    for source in image, image.config, image.layers[0]:
        local.delete(source).expect(202)

    assert local.get("/v2/app/manifests/copy", headers=NODE).body == variant.data
    assert [digest_of(unpacked(local, variant, i)) for i in range(3)] == \
        config_of(local, variant)["rootfs"]["diff_ids"]
