"""A data folder that release 0.1.0 wrote, and formats from the future.

The archive holds that folder as `data`, and in contents.json the digest that each URL path gave.
It has pushed, cached and pinned images, a referrer, two zstd variants, and a CA made for it alone.
"""

import errno
import json
import struct
import zlib
from pathlib import Path

import pytest

from harness import digest_of, make_image, need, run, wait_until
from harness.disk import FaultyDisk, assert_tidy

ARCHIVE = Path(__file__).parent / "fixtures/data-0.1.0.tar.gz"


def unpack(server):
    run("rm", "-rf", server.data_dir)
    run("tar", "-xzf", ARCHIVE, "--no-same-owner", "-C", server.folder)
    return json.loads((server.folder / "contents.json").read_text())


@pytest.fixture
def old(make_stowage, origin):
    """A server on that folder, not started yet, whose upstream is down."""
    origin.fail(503)
    server = make_stowage(upstreams={origin.name: origin.upstream(zstd=True)}, zstd_pushed=True,
                          start=False)
    server.contents = unpack(server)
    return server


def assert_whole(server):
    for path, digest in server.contents["paths"].items():
        assert digest_of(server.get(path).expect(200).body, digest.partition(":")[0]) == digest


def is_stored(server, digest):
    return any(path.name == digest.partition(":")[2] for path in server.files("blobs"))


def meta_entry(server, key):
    lines = run(need("mdb_dump"), "-s", "meta", server.data_dir / "index").stdout.split()
    return bytes.fromhex(lines[lines.index(key.hex()) + 1])


def format_of(server):
    return struct.unpack("<I", meta_entry(server, b"format"))[0]


def test_retention_counts_old_images_as_pushed_at_the_upgrade(old):
    def expiring(**rule):
        old.restart(retention=[{"repositories": ["*"]} | rule])
        return old.get("/api/v1/prune").expect(200).json()["tags"]

    old.serve()
    assert expiring(keep_used_within="1h", untagged_after="1h") == 0
    count = len(old.get("/v2/team/app/tags/list").json()["tags"])
    old.push("team/app", make_image(), "first")
    assert expiring(keep_last=2) == 0
    old.push("team/app", make_image(), "second")
    assert expiring(keep_last=2) == count


def test_a_folder_from_the_first_release_opens_whole(old):
    images, ca = old.contents["images"], old.ca_file.read_bytes()
    assert format_of(old) == 1
    old.serve().wait_for_log("migrating the index.*from=1 to=2")

    for _ in ("migrated", "restarted"):
        assert_whole(old)
        assert_tidy(old)
        listed = old.get("/api/v1/images").expect(200).json()["images"]
        assert all(image["complete"] for image in listed)
        assert [image["digest"] for image in listed if image["pinned"]] == [
            images["pinned"]["digest"]]
        referrers = old.get(f"/v2/team/app/referrers/{images['pushed']['digest']}").json()
        assert [entry["digest"] for entry in referrers["manifests"]] == [
            images["referrer"]["digest"]]
        for variant in old.contents["variants"].values():
            reply = old.get(variant["tag_path"], headers={"User-Agent": "containerd/v1.7.20"})
            assert digest_of(reply.body) == variant["digest"]
        assert old.ca_file.read_bytes() == ca
        assert old.command("verify").returncode == 0
        old.restart()
    assert "migrating" not in old.log and format_of(old) == 2


def test_migrated_images_are_removed_with_what_only_they_need(old):
    images = old.contents["images"]
    sibling = set(images["cached_sibling"]["parts"])
    old.serve().command("rm", "origin.test/app:one", "origin.test/big:latest",
                        f"{old.address}/team/big:v1", check=True)

    assert {part for part in images["cached"]["parts"] if is_stored(old, part)} == (
        sibling & set(images["cached"]["parts"])) != set()
    assert all(is_stored(old, part) for part in sibling)
    for variant in old.contents["variants"].values():
        assert not is_stored(old, variant["digest"])
        wait_until(lambda: not is_stored(old, variant["layer"]), "garbage collection")


@pytest.mark.parametrize("error", [
    pytest.param(FaultyDisk.KILL, id="SIGKILL", marks=pytest.mark.release),
    pytest.param(errno.ENOSPC, id="ENOSPC")])
def test_a_fault_at_each_write_of_a_migration_loses_nothing(old, error):
    disk, formats = FaultyDisk(old), set()
    for call in ("write", "fdatasync", "fsync"):
        for nth in range(1, 100):
            unpack(old)
            disk.fail(call, error, nth)
            old.launch()
            wait_until(lambda: "listening" in old.log or not old.process.running)
            hit = disk.mend()
            old.kill()
            if not hit:
                break
            formats.add(format_of(old))
            assert_whole(old.serve())
            old.stop()
    assert formats == {1, 2}


def load_entry(server, table, key, value):
    text = "".join("".join(f"\\{byte:02x}" for byte in part) + "\n" for part in (key, value))
    run(need("mdb_load"), "-T", "-s", table, server.data_dir / "index", input=text)


def test_a_later_release_may_add_tables_and_fields_without_a_new_version(stowage):
    image = stowage.push("app", make_image(), "v1")
    stowage.stop()
    totals = meta_entry(stowage, b"totals")
    [checksum] = struct.unpack("<Q", meta_entry(stowage, b"checksum"))
    checksum += zlib.crc32(b"laterkeyvalue") - zlib.crc32(b"metatotals" + totals) \
        + zlib.crc32(b"metatotals" + totals + b"a new field")
    load_entry(stowage, "later", b"key", b"value")
    load_entry(stowage, "meta", b"totals", totals + b"a new field")
    load_entry(stowage, "meta", b"checksum", struct.pack("<Q", checksum))

    stowage.serve().pull(image)
    second = stowage.push("app", make_image(), "v2")
    stowage.restart().pull(second)
