"""Kills, damaged files, a damaged index, and backups."""

import os
import random
import shutil

import pytest

from harness import KIB, MIB, Truncated, make_blob, make_image, need, run, wait_until
from harness.disk import CapWatch, FaultyDisk, assert_tidy, await_rest

NFS = 0x6969


def flip(path, offset=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "vanished": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "long": lambda path: os.truncate(path, path.stat().st_size + 1),
}


def refusal(server):
    assert server.launch().wait() == 1
    return server.log


def contents(server):
    return {path: path.read_bytes() for path in server.files("blobs")}


def interrupt_download(server, origin):
    """Kills the server 9 MiB into a blob, of which it has then noted at least 4."""
    blob = origin.add_blob("app", 12 * MIB)
    gate = origin.pause_at(blob, 9 * MIB)
    server.start_pull(blob).await_bytes(8 * MIB)
    wait_until(lambda: any(path.suffix == ".mark" and path.stat().st_size
                           for path in server.files("tmp")))
    server.kill()
    gate.open()
    origin.log.clear()
    return blob


def partial_file(server, suffix):
    [path] = (path for path in server.files("tmp") if path.suffix == suffix)
    return path


def test_a_kill_keeps_what_was_acknowledged(stowage):
    image = stowage.push("app", make_image(), "v1")
    blob = stowage.push("app", make_blob())
    location = stowage.start_upload("app")
    stowage.patch(location, body=bytes(MIB)).expect(202)
    stowage.kill()
    stowage.serve()
    stowage.pull(image)
    stowage.pull(blob)
    assert stowage.get(location).expect(204).headers["Range"] == f"0-{MIB - 1}"
    stowage.delete(location).expect(204)
    assert not stowage.files("tmp")


def test_a_download_resumes_after_a_kill(make_stowage, origin):
    server = make_stowage(origin, max_size=16 * MIB)
    with CapWatch(server):
        blob = interrupt_download(server, origin)
        server.serve().pull(blob)
        server.wait_until_stored(blob)
    assert origin.bytes_sent(blob) <= 8 * MIB + 1
    wait_until(lambda: not server.files("tmp"))


def test_after_a_reboot_bytes_that_were_never_synced_are_not_trusted(stowage, origin):
    blob = interrupt_download(stowage, origin)
    flip(partial_file(stowage, ".mark"), 16)  # the boot id
    flip(partial_file(stowage, ".part"))
    stowage.serve().pull(blob)


def test_a_damaged_partial_file_costs_one_failed_pull(stowage, origin):
    blob = interrupt_download(stowage, origin)
    flip(partial_file(stowage, ".part"))
    with pytest.raises(Truncated):
        stowage.serve().get(blob)
    await_rest(stowage)
    stowage.pull(blob)


def test_a_partial_file_goes_when_the_cap_is_lowered(stowage, origin):
    interrupt_download(stowage, origin)
    stowage.serve(max_size=4 * MIB)
    assert not stowage.files("tmp")


def test_damaged_cached_files_are_fetched_again(stowage, origin):
    for number, damage in enumerate(DAMAGE.values()):
        image = origin.add_image(f"app{number}")
        stowage.pull(image)
        await_rest(stowage)
        for part in image.walk():
            damage(stowage.blob_file(part))
        stowage.pull(image)
        await_rest(stowage)
        assert all(stowage.blob_file(part).read_bytes() == part.data for part in image.walk())


def test_a_flipped_manifest_is_never_served(stowage, origin):
    cached, pushed = origin.add_image("app"), stowage.push("app", make_image(), "v1")
    stowage.pull(cached)
    for image in (cached, pushed):
        flip(stowage.blob_file(image), 20)
    stowage.pull(cached)
    assert "push it again" in stowage.get(pushed.tag_path).expect(404).message
    stowage.pull(stowage.push("app", pushed, "v1"))


@pytest.mark.parametrize("damage", [flip, *DAMAGE.values()], ids=["flipped", *DAMAGE])
def test_damage_to_a_manifest_is_noticed_although_it_was_just_read(stowage, damage):
    image = stowage.push("app", make_image(), "v1")
    file = stowage.blob_file(image)
    read_at = file.stat().st_ctime_ns
    stowage.pull(image)

    # Most kernels date a change by the timer's tick.
    clock = stowage.folder / "clock"
    wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > read_at)
    damage(file)
    assert "push it again" in stowage.get(image.tag_path).expect(404).message


def test_a_manifest_that_was_just_read_stays_within_its_repository(stowage):
    image = stowage.push("app", make_image(), "v1")
    stowage.push("other", make_image(), "v1")
    stowage.pull(image)
    stowage.get(f"/v2/other/manifests/{image.digest}").expect(404)
    stowage.delete(f"/v2/app/manifests/{image.digest}").expect(202)
    stowage.get(f"/v2/app/manifests/{image.digest}").expect(404)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_pushed_file_is_reported_and_a_push_mends_it(stowage, kind):
    image = stowage.push("app", make_image(), "v1")
    layer = image.layers[0]
    DAMAGE[kind](stowage.blob_file(layer))
    assert "push it again" in stowage.get(layer).expect(404).message
    stowage.head(layer).expect(404)
    stowage.wait_for_log(f"damaged blob.*{layer.digest}")
    stowage.push("app", layer)
    stowage.pull(image)


def test_verify_takes_flipped_blobs_out_of_service(stowage, origin):
    cached, pushed = origin.add_blob("app"), stowage.push("app", make_blob())
    stowage.pull(cached)
    await_rest(stowage)
    for blob in (cached, pushed):
        flip(stowage.blob_file(blob), 500)
    assert stowage.command("verify").returncode == 1
    stowage.pull(cached)
    assert "push it again" in stowage.get(pushed).expect(404).message
    assert len(stowage.files("aside")) == 1
    stowage.push("app", pushed)
    assert stowage.command("verify").returncode == 0


def test_the_background_scrub_finds_a_flipped_bit(make_stowage, origin):
    server = make_stowage(origin, start=False)
    FaultyDisk(server).orders.hurry = True
    blob = origin.add_blob("app")
    server.serve().pull(blob)
    await_rest(server)
    flip(server.blob_file(blob))
    server.wait_for_log("scrub finished.*damaged=1")
    server.pull(blob)


def scramble(path, start):
    data = path.read_bytes()
    path.write_bytes(data[:start] + random.Random(1).randbytes(len(data) - start))


INDEX_DAMAGE = {
    "no folder": lambda path: shutil.rmtree(path.parent),
    "no file": lambda path: path.unlink(),
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, 3 * 4 * KIB),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "noise": lambda path: scramble(path, 0),
    "noise after the header": lambda path: scramble(path, 8 * KIB),
    "one letter": lambda path: path.write_bytes(path.read_bytes().replace(b"stable", b"stabld")),
}


@pytest.mark.parametrize("kind", INDEX_DAMAGE)
def test_a_bad_index_stops_the_start_and_deletes_nothing(stowage, kind):
    image = stowage.push("app", make_image(), "stable")
    stowage.stop()
    index, blobs = stowage.data_dir / "index/data.mdb", contents(stowage)
    backup = index.read_bytes()
    INDEX_DAMAGE[kind](index)
    for _ in range(2):
        assert "restore index/ from a backup" in refusal(stowage)
    assert contents(stowage) == blobs
    index.write_bytes(backup)
    stowage.serve().pull(image)


def test_the_other_way_out_of_a_bad_index_works(stowage):
    image = stowage.push("app", make_image(), "v1")
    stowage.stop()
    scramble(stowage.data_dir / "index/data.mdb", 0)
    assert "move index/ and blobs/ out" in refusal(stowage)
    for name in ("index", "blobs"):
        (stowage.data_dir / name).rename(stowage.folder / name)
    stowage.serve().pull(stowage.push("app", image, "v1"))


def test_an_older_index_sets_newer_blobs_aside(stowage):
    old = stowage.push("app", make_image(), "v1")
    index = stowage.data_dir / "index/data.mdb"
    backup = index.read_bytes()
    new = stowage.push("app", make_image(), "v2")
    stowage.stop()
    index.write_bytes(backup)
    stowage.serve().wait_for_log("aside holds 4 ")
    stowage.pull(old)
    stowage.get(new.tag_path).expect(404)
    assert {path.read_bytes() for path in stowage.files("aside")} == {p.data for p in new.walk()}


def test_a_newer_format_is_refused_by_name(stowage):
    stowage.stop()
    index = stowage.data_dir / "index/data.mdb"
    run(need("mdb_load"), "-T", "-s", "meta", index.parent, input="format\n\\07\\00\\00\\00\n")
    before = index.read_bytes()
    assert "format version 7" in refusal(stowage)
    assert index.read_bytes() == before


def test_nfs_is_refused_by_name(make_stowage):
    server = make_stowage(start=False)
    FaultyDisk(server).orders.filesystem = NFS
    assert "is on NFS" in refusal(server)


def test_a_second_server_is_kept_out_of_the_folder(stowage, make_stowage):
    location = stowage.start_upload("app")
    second = make_stowage(data_dir=stowage.data_dir, start=False)
    assert "in use by another stowage" in refusal(second)
    blob = make_blob()
    stowage.finish_upload(location, blob.digest, body=blob.data).expect(201)


def test_a_backup_of_a_running_server_restores(stowage, origin, make_stowage, new_folder):
    """The steps of docs/storage.md, with a push between each two."""
    data, backup = stowage.data_dir, new_folder("backup")
    (backup / "index").mkdir()
    cached = origin.add_image("app")
    stowage.pull(cached)
    await_rest(stowage)
    before = stowage.push("app", make_image(), "before")
    run("cp", "-au", data / "blobs", data / "tls", backup)
    during = stowage.push("app", make_image(), "during")
    run(need("mdb_copy"), "-c", data / "index", backup / "index")
    after = stowage.push("app", make_image(), "after")
    run("cp", "-au", data / "blobs", backup)

    origin.fail(503)
    restored = make_stowage(origin, data_dir=backup)
    for image in (before, during, cached):
        restored.pull(image)
    restored.get("/v2/", tls=stowage.tls_context()).expect(200)
    restored.get(after.tag_path).expect(404)
    shutil.rmtree(backup / "aside")
    assert_tidy(restored.restart())
