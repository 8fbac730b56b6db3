"""stowage import of the storage folder of a real distribution."""

import contextlib
import json

import pytest

from archives import referrer_of, results
from harness import BINARY, DOCKER, MIB, make_image, make_index
from harness.disk import Volume


def stored(registry, part):
    digits = part.digest.partition(":")[2]
    return registry.folder / "data/docker/registry/v2/blobs/sha256" / digits[:2] / digits / "data"


def snapshot(folder):
    return {path: (info.st_mode, info.st_uid, info.st_mtime_ns,
                   path.is_file() and path.read_bytes())
            for path in folder.rglob("*") for info in [path.stat()]}


def test_everything_is_imported_and_the_source_stays(make_server, make_registry, origin):
    old = make_registry(users={"ci": "secret"})
    index = old.push("team/app", make_index(types=DOCKER), "v1")
    replaced = old.push("team/app", make_image(), "latest")
    sbom = old.push("team/app", referrer_of(index))
    images = [
        index, replaced.at("team/app"), sbom, old.push("team/app", make_image(), "latest"),
        old.push("team/app/nested", index, "v1"), old.push("untagged", make_image()),
        old.push("origin.test/base", make_image(), "v1"),
        old.push("other.test/base", make_image(), "v1")]
    deleted = old.push("team/app", make_image(), "deleted")
    old.delete(deleted).expect(202)
    catalog = old.get("/v2/_catalog").json()
    old.stop()
    before = snapshot(old.folder / "data")

    server = make_server(origin)
    lines = results(server, "import", old.folder / "data")
    assert {line["repository"]: (line["tags"], line["manifests"]) for line in lines} == {
        "team/app": (2, 6), "team/app/nested": (1, 3), "untagged": (0, 1),
        "origin.test/base": (1, 1), "other.test/base": (1, 1)}
    server.restart()
    for image in images:
        server.pull(image)
    server.get(deleted).expect(404)
    assert server.get("/v2/_catalog").json() == catalog
    referrers = server.get(f"/v2/team/app/referrers/{index.digest}").json()["manifests"]
    assert [entry["digest"] for entry in referrers] == [sbom.digest]
    assert not origin.requests()

    server.command("verify", check=True)
    server.command("rm", f"{server.address}/team/app:latest", check=True)
    assert snapshot(old.folder / "data") == before


def test_a_server_on_the_old_volume_names_the_command_and_links_the_files(registry, make_stowage):
    image = registry.push("app", make_image([MIB]), "v1")
    registry.stop()
    volume = registry.folder / "data"
    server = make_stowage(data_dir=volume)
    command = server.wait_for_log(r"run stowage (import \S+),")[1].split()

    assert "0 B copied" in server.command(*command, check=True).stdout
    status = server.get("/api/v1/status").json()
    assert not status["pulls"] and not status["failures"]
    assert [line["pulls"] for line in server.get("/api/v1/images").json()["images"]] == [0]
    server.pull(image)
    assert server.metrics()["stowage_pushed_bytes_total"] == 0
    (volume / "docker").rename(registry.folder / "gone")
    server.restart()
    server.pull(image)
    assert "stowage import" not in server.log


def test_files_on_another_filesystem_are_copied(registry, make_stowage, new_folder, cleanup):
    volume = cleanup.enter_context(contextlib.closing(Volume(new_folder("v"), 32 * MIB, "tmpfs")))
    image = registry.push("app", make_image([MIB]), "v1")
    server = make_stowage(data_dir=volume.path / "data")
    assert "1.0 MiB copied" in server.command("import", registry.folder / "data", check=True).stdout
    server.pull(image)


def test_a_second_run_follows_the_old_registry_but_not_over_a_new_push(registry, make_server):
    server = make_server()
    for tag in "moves", "taken":
        registry.push("app", make_image(), tag)
    results(server, "import", registry.folder / "data")
    images = [registry.push("app", make_image(), "moves"),
              registry.push("app", make_image(), "new"),
              server.push("app", make_image(), "taken")]

    (line,) = results(server, "import", registry.folder / "data")
    assert [warning.split(": ")[0] for warning in line["warnings"]] == ["app:taken"]
    for image in images:
        server.pull(image)


@pytest.mark.long
def test_an_import_goes_on_after_the_server_was_killed(registry, make_stowage, spawn):
    images = [registry.push(f"app{n}", make_index(), "v1") for n in range(4)]
    server = make_stowage()
    first = spawn(BINARY, "import", registry.folder / "data", "--server", server.url)
    first.wait_for_log("imported app0")
    server.kill()
    first.wait()

    server.serve()
    results(server, "import", registry.folder / "data")
    for image in images:
        server.pull(image)
    server.stop()
    assert "/v2/app0/blobs/uploads" not in server.log


@pytest.mark.parametrize("damage", [pytest.param("missing", marks=pytest.mark.long), "changed"])
def test_damage_is_named_and_the_rest_is_imported(registry, make_stowage, damage):
    server = make_stowage()
    broken, good = (registry.push("app", make_image(), tag) for tag in ("broken", "good"))
    partial = registry.push("app", make_index(), "partial")
    stored(registry, partial.children[1]).unlink()
    file = stored(registry, broken.layers[0])
    file.unlink()
    if damage == "changed":
        file.write_bytes(bytes(broken.layers[0].size))

    done = server.command("import", registry.folder / "data", "--json")
    line = json.loads(done.stdout)
    assert done.returncode == 1 and f"app:broken: {broken.layers[0].digest}" in done.stderr
    assert line["warnings"] == ["app:partial: the folder lacks some of its platforms"]
    assert server.get("/v2/app/tags/list").json()["tags"] == ["good", "partial"]
    server.get(broken).expect(404)
    server.pull(good)
    server.pull(partial.children[0])


@pytest.mark.long
def test_a_server_that_refuses_all_changes_is_named_once(registry, make_stowage):
    registry.push("app", make_index(), "v1")
    server = make_stowage(env={"REGISTRY_STORAGE_MAINTENANCE_READONLY_ENABLED": "true"})
    done = server.command("import", registry.folder / "data")
    assert done.returncode == 1 and done.stderr.count("read-only") == 1
