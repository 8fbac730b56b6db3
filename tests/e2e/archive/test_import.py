"""stowage import of OCI layouts and docker save archives."""

import json
import os
import tarfile

import pytest

from archives import (
    blobs_in, docker_save, layout, listed, pack, parts_of, path_of, referrer_of, results,
    signature_tag, special, unpack,
)
from harness import (
    DOCKER, MIB, Manifest, basic, make_image, make_index, make_layer, run, wait_until,
    write_htpasswd, write_layout,
)
from harness.fleet import Fleet

CUDA = "nvcr.test/nvidia/cuda"


def manifest_of(server, name, tag):
    return server.get(f"/v2/{name}/manifests/{tag}").expect(200).json()


def test_images_are_served_under_their_own_names(make_server, origin, tmp_path):
    server = make_server(origin, default_upstream=origin.name)
    index, hub = make_index(), make_image(types=DOCKER)
    own = make_image(algorithm="sha512")
    sbom, signature = referrer_of(index), make_image()
    archive = pack(tmp_path / "a.tar", layout({
        "origin.test/app:v1": index, f"origin.test/app:{signature_tag(index)}": signature,
        None: sbom, "ubuntu:24.04": hub, "localhost/team/app:v2": own}))

    lines = results(server, "import", archive)
    assert [(line["image"], line["digest"]) for line in lines if not line["attachment"]] == [
        ("origin.test/app:v1", index.digest), ("docker.io/library/ubuntu:24.04", hub.digest),
        (f"{server.address}/team/app:v2", own.digest)]
    assert lines[0]["platforms"] == ["linux/amd64", "linux/arm64"]

    server.restart()
    server.pull(index.at("origin.test/app", "v1"))
    server.pull(signature.at("origin.test/app", signature_tag(index)))
    server.pull(hub.at("docker.io/library/ubuntu", "24.04"))
    server.pull(index.at("app", "v1"))
    server.pull(own.at("team/app", "v2"))
    assert server.get("/v2/library/ubuntu/manifests/24.04?ns=docker.io").body == hub.data
    referrers = server.get(f"/v2/app/referrers/{index.digest}?ns=origin.test").json()["manifests"]
    assert [entry["digest"] for entry in referrers] == [sbom.digest]
    assert server.get("/v2/_catalog").json()["repositories"] == [
        "docker.io/library/ubuntu", "origin.test/app", "team/app"]
    doctor = server.post("/api/v1/doctor?ns=origin.test",
                         headers={"Content-Type": "application/json"},
                         body=b'{"name": "app", "reference": "v1", "platform": "arm64"}')
    assert {step["status"] for step in doctor.json()["steps"]} == {"ok"}
    assert not origin.requests()

    # The upstream still has the name's other tags, and the imported one again after `rm`.
    server.pull(origin.add_image("app", "v2"))
    upstream = origin.add_image("app", "v1")
    server.pull(index.at("origin.test/app", "v1"))
    server.command("rm", "origin.test/app:v1", check=True)
    server.pull(upstream)


def test_an_imported_image_is_not_evicted_and_rm_frees_it(make_stowage, origin, tmp_path):
    server = make_stowage(origin, max_size="8MiB", env={"REGISTRY_STORAGE_DELETE_ENABLED": "false"})
    image = make_image([2 * MIB])
    results(server, "import", pack(tmp_path / "a.tar", layout({"origin.test/app:v1": image})))
    for _ in range(4):
        filler = origin.add_blob("filler", 2 * MIB)
        server.pull(filler)
        server.wait_until_stored(filler)
    server.pull(image.at("origin.test/app", "v1"))

    server.command("rm", "origin.test/app:v1", check=True)
    server.push("other", make_layer(5 * MIB))
    assert not server.blob_file(image.layers[0]).exists()


def test_every_compression_and_standard_input(stowage, tmp_path):
    for program in ["cat", "gzip", "zstd", "bzip2", "lz4", "xz"]:
        image = make_image()
        plain = pack(tmp_path / "a.tar", layout({f"{CUDA}:{program}": image}))
        run("sh", "-c", f"{program} < {plain} > {plain}.packed")
        with open(f"{plain}.packed") as file:
            results(stowage, "import", "-", stdin=file)
        stowage.pull(image.at(CUDA, program))


def test_an_old_docker_save_archive_keeps_its_config_and_layers(make_server, tmp_path):
    server = make_server()
    layer = make_layer()
    image = make_image([layer, MIB, layer])
    files = docker_save(image, f"{CUDA}:12", f"{CUDA}:latest")
    files[f"{2:064x}/layer.tar"] = special(tarfile.SYMTYPE, f"../{0:064x}/layer.tar")
    files["manifest.json"] = b"\xef\xbb\xbf" + files["manifest.json"] + b"\r\n"

    first, second = results(server, "import", pack(tmp_path / "a.tar", files))
    assert first["digest"] == second["digest"]
    manifest = manifest_of(server, CUDA, "12")
    assert manifest["config"]["digest"] == image.config.digest
    assert [entry["digest"] for entry in manifest["layers"]] == [x.diff_id for x in image.layers]
    assert server.get(f"/v2/{CUDA}/blobs/{layer.diff_id}").body == layer.tar


def test_compressed_layers_keep_their_type_when_the_server_has_them(stowage, tmp_path):
    image = make_image()
    stowage.push("other", image)
    listing = [{"Config": path_of(image.config), "RepoTags": [f"{CUDA}:12"],
                "Layers": [path_of(layer) for layer in image.layers]}]
    files = {path_of(blob): blob.data for blob in image.blobs}
    results(stowage, "import",
            pack(tmp_path / "a.tar", files | {"manifest.json": json.dumps(listing).encode()}))
    assert manifest_of(stowage, CUDA, "12")["layers"] == image.document["layers"]


def test_platforms_may_come_in_separate_archives(make_server, tmp_path):
    server = make_server()
    index = make_index()
    amd64, arm64 = index.children

    # Docker leaves in the manifest of a platform that it has not pulled.
    (line,) = results(server, "import",
                      pack(tmp_path / "a.tar", layout({f"{CUDA}:12": index}, arm64.blobs)))
    assert (line["digest"], line["platforms"]) == (index.digest, ["linux/amd64"])
    server.get(arm64.at(CUDA)).expect(404)
    assert " complete " in server.command("ls", check=True).stdout

    results(server, "import", pack(tmp_path / "b.tar", layout({f"{CUDA}:12": index}, amd64.walk())))
    server.pull(index.at(CUDA, "12"))
    assert listed(server) == {f"{CUDA}:12"}


def test_a_folder_without_names_needs_one(stowage, tmp_path):
    index = make_index()
    folder = write_layout(tmp_path / "layout", index)
    refused = stowage.command("import", folder)
    assert refused.returncode == 1 and "--name" in refused.stderr
    results(stowage, "import", folder, "--name", f"{CUDA}:12")
    stowage.pull(index.at(CUDA, "12"))


def test_a_layout_may_be_packed_with_its_folder(stowage, tmp_path):
    image = make_image()
    files = {f"./images/{path}": data for path, data in layout({f"{CUDA}:12": image}).items()}
    results(stowage, "import", pack(tmp_path / "a.tar", files))
    stowage.pull(image.at(CUDA, "12"))


def broken_archives(good, image, outside):
    """(files, what the error says). `good` is whole, and must not be imported either."""
    def both(other=image, **options):
        return layout({"good.test/app:v1": good, f"{CUDA}:12": other}, **options)

    layer, old = image.layers[0], docker_save(image, f"{CUDA}:12")
    wrong_size = image.document | {"layers": [layer.descriptor() | {"size": 1}]}
    nested = image
    for _ in range(10):
        nested = make_index([nested])
    index = make_index()
    return [
        (both() | {path_of(layer): os.urandom(layer.size)},
         f"{path_of(layer)}: the file is damaged"),
        (both(without=[layer]), f"lacks {path_of(layer)}"),
        (both(index, without=index.children[1].layers[:1]), "the archive lacks"),
        (both(index, without=index.children), "none of the platforms"),
        (both(Manifest(wrong_size, image.blobs)), "but its manifest says 1"),
        (both(nested), "nest deeper"),
        (both() | {"index.json": b"{"}, "index.json: the manifest is not JSON"),
        (both() | {"index.json": b" " * 5 * MIB}, "larger than the limit"),
        (both() | {"../" * 20 + str(outside): b"x"}, "leads out of the archive"),
        (both() | {"more/index.json": b"{}"}, "one layout at a time"),
        (both() | {str(outside): b"x"}, "leads out of the archive"),
        (both() | {"blobs/x": special(tarfile.SYMTYPE, outside)}, "outside the archive"),
        (both() | {"blobs/x": special(tarfile.LNKTYPE, "../x")}, "outside the archive"),
        (both() | {"\x1b[2Jpipe": special(tarfile.FIFOTYPE)}, "?[2Jpipe is not a file"),
        (both() | {path_of(layer): special(tarfile.LNKTYPE, path_of(layer))}, "lacks"),
        (layout({"good.test/app:v1": good, "a.test/../../x:v1": image}), "wrong name"),
        (old | {f"{0:064x}/layer.tar": b"other"}, "hashes to"),
        (old | {"manifest.json": b'[{"Config": "/etc/passwd"}]'}, "which the archive lacks"),
        ({"notes.txt": b"hello"}, "is not an image archive"),
    ]


def test_a_broken_archive_is_explained_and_leaves_nothing(stowage, tmp_path):
    def refuse(path, reason):
        done = stowage.command("import", path)
        assert (done.returncode, done.stdout) == (1, "") and reason in done.stderr, done.stderr
        assert not listed(stowage) and not outside.exists()

    outside, image = tmp_path / "outside", make_image()
    for files, reason in broken_archives(make_image(), image, outside):
        refuse(pack(tmp_path / "a.tar", files), reason)

    cut = pack(tmp_path / "a.tar", layout({f"{CUDA}:12": make_image([2 * MIB])}))
    os.truncate(cut, MIB)
    refuse(cut, "cut short")
    cut.write_text("<html>Not found</html>" * 100)
    refuse(cut, "not a tar file")
    refuse(tmp_path / "missing", "No such file")
    refuse(tmp_path, "has no index.json")
    wait_until(lambda: not stowage.files("blobs") + stowage.files("tmp"), "the uploads to go")


@pytest.mark.long
def test_a_damaged_layer_does_not_reach_the_bucket(make_stowage, bucket, tmp_path):
    server = make_stowage(s3=bucket.settings())
    server.wait_for_log("bucket ready")
    image = make_image()
    layer = image.layers[1]
    files = layout({f"{CUDA}:12": image}) | {path_of(layer): os.urandom(layer.size)}
    assert "damaged" in server.command("import", pack(tmp_path / "a.tar", files)).stderr
    assert not bucket.has(layer) and not bucket.keys("repositories/")


def test_an_archive_that_does_not_fit_says_so(make_stowage, tmp_path):
    server = make_stowage(max_size="8MiB")
    archive = pack(tmp_path / "a.tar", layout({f"{CUDA}:12": make_image([MIB, 12 * MIB])}))
    done = server.command("import", archive)
    assert done.returncode == 1 and "raise max_size" in done.stderr, done.stderr
    assert not listed(server)


def test_a_refused_tag_takes_its_platforms_with_it(make_server, tmp_path):
    server = make_server(immutable_tags=[{"repositories": ["team/*"], "tags": ["v*"]}])
    image = server.push("team/app", make_image(), "v1")
    archive = pack(tmp_path / "a.tar", layout({"localhost/team/app:v1": make_index()}))
    done = server.command("import", archive)
    assert done.returncode == 1 and "immutable" in done.stderr
    assert listed(server) == {f"{server.address}/team/app:v1"}
    server.pull(image)


def test_import_is_for_admins_and_export_for_those_who_may_pull(make_stowage, tmp_path):
    def command(user, *arguments):
        return server.command(*arguments, env={"STOWAGE_USER": user, "STOWAGE_PASSWORD": "pw"})

    users = write_htpasswd(tmp_path / "users", dict.fromkeys(["ops", "dev", "guest"], "pw"))
    server = make_stowage(auth={"htpasswd": users, "rules": [
        {"users": ["ops"], "allow": ["admin"]},
        {"users": ["dev"], "repositories": ["nvcr.test/*", "team/*"], "allow": ["push"]}]})
    image = make_image()
    archive = pack(tmp_path / "a.tar", layout({f"{CUDA}:12": image, "localhost/team/a:1": image}))

    assert "lacks the admin right" in command("dev", "import", archive).stderr
    assert command("ops", "import", archive).returncode == 0
    for name in [f"{CUDA}:12", "localhost/team/a:1"]:
        assert command("dev", "export", name, "--output", archive).returncode == 0
        assert command("guest", "export", name, "--output", archive).returncode == 1
    for name in [CUDA, "team/a"]:
        server.get(f"/v2/{name}/blobs/{image.config.digest}?import=1",
                   headers=basic("guest", "pw")).expect(403)
    server.post(f"/v2/team/b/blobs/uploads/?import=1&mount={image.config.digest}",
                headers=basic("dev", "pw")).expect(403)
    for reference, status in [("1", 403), (image.digest, 405)]:
        server.delete(f"/v2/team/a/manifests/{reference}?import=1",
                      headers=basic("ops", "pw")).expect(status)


def test_another_replica_of_the_bucket_serves_an_import(make_stowage, bucket, origin, tmp_path):
    first, second = (make_stowage(origin, s3=bucket.settings()) for _ in range(2))
    for server in first, second:
        server.wait_for_log("bucket ready")
    index = make_index()
    second.get(f"/v2/{CUDA}/manifests/12").expect(404)
    results(first, "import", pack(tmp_path / "a.tar", layout({f"{CUDA}:12": index})))
    first.stop()
    second.pull(index.at(CUDA, "12"))
    results(second, "export", f"{CUDA}:12", "--output", tmp_path / "b.tar")
    assert blobs_in(unpack(tmp_path / "b.tar")) == parts_of(index)


@pytest.mark.long
def test_another_member_of_a_fleet_serves_an_import(make_stowage, origin, cleanup, tmp_path):
    fleet = Fleet(make_stowage, tmp_path, 2, origin)
    cleanup.callback(fleet.close)
    fleet[1].pull(origin.add_image("app", "v1"))
    index = make_index()
    results(fleet[0], "import", pack(tmp_path / "a.tar", layout({"origin.test/app:v1": index})))
    fleet[1].pull(index.at("origin.test/app", "v1"))


def test_an_import_keeps_to_quotas_and_immutable_tags(make_server, tmp_path):
    server = make_server(quotas=[{"repositories": ["nvcr.test/*"], "max_size": "1MiB"}],
                         immutable_tags=[{"repositories": [CUDA]}])
    image = make_image([MIB // 2])

    def import_as(tag, content):
        archive = pack(tmp_path / "a.tar", layout({f"{CUDA}:{tag}": content}))
        return server.command("import", archive)

    assert [import_as("12", image).returncode for _ in range(2)] == [0, 0]
    assert "is immutable" in import_as("12", make_image()).stderr
    assert "the quota of 1.0 MiB" in import_as("13", make_image([MIB // 2])).stderr
    server.pull(image.at(CUDA, "12"))
