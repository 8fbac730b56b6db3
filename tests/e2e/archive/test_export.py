"""stowage export, and what comes back when its output is imported."""

import json
import signal

import pytest

from archives import (
    blobs_in, layout, pack, parts_of, path_of, referrer_of, results, signature_tag, unpack,
)
from harness import BINARY, MIB, Manifest, make_image, make_index, read_tree, run, wait_until
from harness.content import NATIVE

APP = "origin.test/app"
PLATFORMS = [NATIVE, "linux/s390x", "linux/ppc64le"]


def test_chosen_platforms_cross_with_their_attachments(stowage, make_server, origin, tmp_path):
    index = origin.add("app", make_index(PLATFORMS), "v1")
    native, s390x, left_out = index.children
    sbom, of_s390x, unwanted = (origin.add("app", referrer_of(subject))
                                for subject in (index, s390x, left_out))
    signatures = [origin.add_image("app", signature_tag(subject)) for subject in (index, sbom)]
    attachments = [sbom, of_s390x, *signatures]

    archive = tmp_path / "a.tar"
    (line,) = results(stowage, "export", f"{APP}:v1", "--platform", f"{NATIVE},s390x",
                      "--output", archive)
    assert (line["digest"], line["platforms"], line["attachments"]) == (
        index.digest, PLATFORMS[:2], 4)
    assert blobs_in(unpack(archive)) == {path_of(index)} | parts_of(native, s390x, *attachments)

    offline = make_server()
    results(offline, "import", archive)
    assert offline.get(index.tag_path).body == index.data
    for content in native, s390x, *attachments:
        offline.pull(content)
    offline.get(unwanted).expect(404)

    # What was imported is exported whole by default, and the same images give the same file.
    results(offline, "export", f"{APP}:v1", "--output", tmp_path / "b.tar")
    assert (tmp_path / "b.tar").read_bytes() == archive.read_bytes()
    missing = offline.command("export", f"{APP}:v1", "--platform=ppc64le", "--output", archive)
    assert "linux/ppc64le is not available" in missing.stderr


def test_an_upstreams_image_has_this_platform_and_its_attestation(stowage, origin, tmp_path):
    images = [make_image(platform=platform)
              for platform in [*PLATFORMS[:2], *["unknown/unknown"] * 2]]
    document = make_index(images).document
    for entry, image in zip(document["manifests"][2:], images):
        entry["annotations"] = {"vnd.docker.reference.digest": image.digest}
    index = origin.add("app", Manifest(document, children=images), "v1")
    origin.add("app", referrer_of(index))

    results(stowage, "export", f"{APP}:v1", "--no-attachments", "--output", tmp_path / "out")
    assert blobs_in(read_tree(tmp_path / "out")) == {path_of(index)} | parts_of(*images[::2])


def test_pushed_images_share_layers_and_keep_their_names(make_server, tmp_path):
    server = make_server()
    index = server.push("team/a", make_index(), "v1")
    image = server.push("team/b", make_image(index.children[0].layers), "v1")
    sbom = server.push("team/b", make_image(algorithm="sha512", subject=image.descriptor()))
    names = [f"{server.address}/team/a:v1", f"{server.address}/team/b:v1",
             f"{server.address}/team/b@{image.digest}"]
    (tmp_path / "images.txt").write_text("\r\n".join(names))

    results(server, "export", "--file", tmp_path / "images.txt", "--output", tmp_path / "a.tar")
    files = unpack(tmp_path / "a.tar")
    assert blobs_in(files) == parts_of(index, image, sbom)
    assert [entry["annotations"].get("org.opencontainers.image.ref.name")
            for entry in json.loads(files["index.json"])["manifests"]] == [*names[:2], None, None]
    assert "was pushed here" in server.command("export", "team/a:v1", "--output", "-").stderr


@pytest.mark.long
def test_an_outage_is_a_warning_about_attachments(stowage, origin, tmp_path):
    stowage.pull(origin.add_image("app", "v1"))
    origin.fail(503)
    done = stowage.command("export", f"{APP}:v1", "--output", tmp_path / "a.tar", check=True)
    assert "may lack signatures" in done.stderr


def test_a_failure_leaves_the_output_as_it_was(stowage, origin, new_folder):
    def refuse(reason, output, *arguments):
        done = stowage.command("export", *arguments, "--output", folder / output)
        assert done.returncode == 1 and reason in done.stderr, done.stderr
        assert list(folder.rglob("*")) == [old] and old.read_text() == "old"

    folder = new_folder("out")
    old = folder / "old.tar"
    old.write_text("old")
    origin.add("app", make_index(), "v1")
    layer = origin.add_image("app", "broken").layers[1]
    origin.remove("app", layer)
    for output in "old.tar", "new":
        refuse(f"{APP}:v2", output, f"{APP}:v1", f"{APP}:v2")
        refuse(layer.digest, output, f"{APP}:broken")
    refuse("lists linux/amd64, linux/arm64", "new", f"{APP}:v1", "--platform=s390x")
    refuse("is not empty", ".", f"{APP}:v1")
    refuse("ends in .tar", "new.tar.gz", f"{APP}:v1")


def test_a_file_that_was_damaged_on_the_server_is_not_exported(stowage, tmp_path):
    layer = stowage.push("app", make_image(), "v1").layers[0]
    stowage.blob_file(layer).write_bytes(bytes(layer.size))
    done = stowage.command("export", f"{stowage.address}/app:v1", "--output", tmp_path / "a.tar")
    assert layer.digest in done.stderr and not (tmp_path / "a.tar").exists()


def test_an_interrupted_export_removes_its_file(stowage, origin, spawn, new_folder):
    folder = new_folder("out")
    gate = origin.pause_at(origin.add_image("app", layers=[MIB]).layers[0], MIB // 2)
    export = spawn(BINARY, "export", APP, "--server", stowage.url, "--output", folder / "a.tar")
    gate.await_hits()
    wait_until(lambda: any(folder.iterdir()), "the unfinished file")
    export.popen.send_signal(signal.SIGINT)
    assert export.wait() == 1 and "interrupted" in export.log
    assert not any(folder.iterdir())


@pytest.mark.release
def test_memory_does_not_grow_with_a_layer(make_stowage, tmp_path):
    image = make_image([80 * MIB])
    archive = pack(tmp_path / "a.tar", layout({f"{APP}:v1": image}))
    server = make_stowage()
    limit = ["prlimit", f"--data={64 * MIB}", BINARY]
    for command in ["import", archive], ["export", f"{APP}:v1", "--output", archive]:
        run(*limit, *command, "--server", server.url)
    assert blobs_in(unpack(archive)) == parts_of(image)
