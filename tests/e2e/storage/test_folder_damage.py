"""What operators do to the data folder while the server runs, and disks that are slow to write."""

import contextlib
import os
import random
import shutil

import pytest

from harness import KIB, MIB, Truncated, in_parallel, make_blob, make_image, run, wait_until
from harness.disk import FaultyDisk, Volume, await_rest


def cache(server, content):
    server.pull(content)
    for part in content.walk() if hasattr(content, "walk") else [content]:
        server.wait_until_stored(part)
    await_rest(server)
    return content


def try_push(server):
    blob = make_blob()
    return server.post(f"/v2/app/blobs/uploads/?digest={blob.digest}", body=blob.data)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def assert_out_of_order(server, origin, words):
    assert words in try_push(server).expect(500).message
    assert words in server.get("/readyz").expect(503).text
    server.wait_for_log(f"out of order.*{words}")
    server.get("/healthz").expect(200)
    server.pull(origin.add_image("app"))


@pytest.mark.parametrize("path", ["index/data.mdb", "index/lock.mdb", "index", "tmp", "lock"])
@pytest.mark.parametrize("then", ["push", "stop"])
def test_deleted_bookkeeping_is_put_back(stowage, origin, path, then):
    images = [stowage.push("app", make_image(), "v1"), cache(stowage, origin.add_image("app"))]
    remove(stowage.data_dir / path)
    if then == "push":
        images.append(stowage.push("app", make_image(), "v2"))
        stowage.get("/readyz").expect(200)
        stowage.kill()
    else:
        stowage.stop()

    origin.fail(503)
    stowage.serve()
    for image in images:
        stowage.pull(image)


def test_a_deleted_lock_is_taken_again(stowage, make_stowage):
    remove(stowage.data_dir / "lock")
    stowage.get("/readyz").expect(200)
    second = make_stowage(data_dir=stowage.data_dir, start=False)
    assert second.launch().wait() == 1 and "in use by another stowage" in second.log


def test_a_truncated_lock_file_of_the_index_is_mended(stowage):
    image = stowage.push("app", make_image(), "v1")
    os.truncate(stowage.data_dir / "index/lock.mdb", 0)
    assert stowage.get(image).status in (200, 500)
    wait_until(lambda: stowage.get("/readyz").status == 200)
    stowage.pull(image)
    stowage.pull(stowage.push("app", make_image(), "v2"))


@pytest.mark.parametrize("path", ["blobs", "blobs/sha256", "*", "."])
def test_the_server_goes_on_after_its_content_is_deleted(stowage, origin, path):
    pushed, cached = stowage.push("app", make_image(), "v1"), origin.add_image("app", layers=[MIB])
    cache(stowage, cached)
    for doomed in list(stowage.data_dir.iterdir()) if path == "*" else [stowage.data_dir / path]:
        # The server may put a folder back while this is under way.
        with contextlib.suppress(OSError):
            remove(doomed)

    stowage.wait_for_log("stored files were deleted.*cached=3 pushed_or_pinned=4")
    stowage.get("/readyz").expect(200)
    assert "push it again" in stowage.get(pushed.tag_path).expect(404).message
    stowage.push("app", pushed, "v1")
    cache(stowage, cached)
    stowage.restart()
    origin.fail(503)
    for image in (pushed, cached):
        stowage.pull(image)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 0), remove],
                         ids=["truncated", "deleted"])
def test_a_download_whose_file_is_damaged_stores_no_wrong_bytes(stowage, origin, damage):
    blob = origin.add_blob("app", 4 * MIB)
    gate = origin.pause_at(blob, 2 * MIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(MIB)
    wait_until(lambda: any(path.stat().st_size >= MIB for path in stowage.files("tmp")))
    [partial] = stowage.files("tmp")
    damage(partial)
    gate.open()

    with contextlib.suppress(Truncated):
        assert pull.finish() == blob.data
    await_rest(stowage)
    assert not stowage.files("blobs")
    cache(stowage, blob)
    assert stowage.blob_file(blob).read_bytes() == blob.data


def test_emptying_aside_gives_its_room_back(make_stowage):
    server = make_stowage(max_size=8 * MIB)
    blob = server.push("app", make_blob(3 * MIB))
    os.truncate(server.blob_file(blob), blob.size - 1)
    server.get(blob).expect(404)
    wait_until(lambda: server.files("aside"))
    again = f"/v2/app/blobs/uploads/?digest={blob.digest}"
    server.post(again, body=blob.data).expect(507)
    remove(server.data_dir / "aside")
    wait_until(lambda: server.post(again, body=blob.data).status == 201)


def rewrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)


INDEX_DAMAGE = {
    "emptied": lambda path, _: os.truncate(path, 0),
    "cut to its header": lambda path, _: os.truncate(path, 8 * KIB),
    "cut by a page": lambda path, _: os.truncate(path, path.stat().st_size - 4 * KIB),
    "zeroed": lambda path, _: rewrite(path, bytes(path.stat().st_size)),
    "noise": lambda path, _: rewrite(path, random.Random(1).randbytes(path.stat().st_size)),
    "an older copy": lambda path, older: path.write_bytes(older),
}


@pytest.mark.parametrize("kind", INDEX_DAMAGE)
def test_a_damaged_index_stops_pushes_and_not_the_server(stowage, origin, kind):
    index = stowage.data_dir / "index/data.mdb"
    older = index.read_bytes()
    cached = cache(stowage, origin.add_image("app"))
    pushed = stowage.push("app", make_image(), "v1")
    backup, files = index.read_bytes(), set(stowage.files("blobs"))
    INDEX_DAMAGE[kind](index, older)

    assert stowage.get(pushed.tag_path).status in (200, 500)
    stowage.pull(cached)
    assert_out_of_order(stowage, origin, "restore index/ from a backup")
    assert "truncated or overwritten" in stowage.get(pushed.tag_path).expect(500).message
    stowage.stop()

    assert set(stowage.files("blobs")) == files
    index.write_bytes(backup)
    stowage.serve().pull(pushed)


@pytest.mark.concurrent
def test_an_index_that_is_truncated_under_load_ends_no_process(stowage):
    image = stowage.push("app", make_image(), "v1")

    def client(number):
        for turn in range(60):
            if (number, turn) == (0, 20):
                os.truncate(stowage.data_dir / "index/data.mdb", 8 * KIB)
            assert stowage.get(image.tag_path).status in (200, 500)

    in_parallel(client, range(4))
    stowage.get("/readyz").expect(503)


def test_a_replaced_index_is_left_alone(stowage, origin):
    image = stowage.push("app", make_image(), "v1")
    index, other = stowage.data_dir / "index/data.mdb", stowage.folder / "copy"
    shutil.copy(index, other)
    other.rename(index)
    before = index.read_bytes()

    assert_out_of_order(stowage, origin, "was replaced while in use")
    stowage.pull(image)
    assert index.read_bytes() == before
    index.unlink()
    wait_until(lambda: stowage.get("/readyz").status == 200)
    stowage.restart().pull(image)


def test_a_damaged_index_never_lets_an_upstream_answer_for_a_pushed_name(make_stowage, origin):
    server = make_stowage(origin, default_upstream=origin.name)
    origin.add_image("app", "v1")
    pushed = server.push("app", make_image(), "v1")
    os.truncate(server.data_dir / "index/data.mdb", 0)
    server.get(pushed.tag_path).expect(500)


def test_files_that_were_deleted_while_stopped_stop_counting(stowage, origin):
    cache(stowage, origin.add_image("app"))
    stowage.stop()
    remove(stowage.data_dir / "blobs")
    stowage.serve().wait_for_log("stored files were deleted.*cached=4 pushed_or_pinned=0")


def test_a_file_in_the_place_of_a_folder_is_reported(stowage, origin):
    while not (stowage.data_dir / "tmp").is_file():  # the server may put the folder back first
        remove(stowage.data_dir / "tmp")
        (stowage.data_dir / "tmp").touch()
    assert_out_of_order(stowage, origin, "tmp must be a folder")
    remove(stowage.data_dir / "tmp")
    try_push(stowage).expect(201)


def test_an_index_that_is_deleted_from_a_full_disk_is_put_back(
        cleanup, new_folder, make_stowage, origin):
    volume = cleanup.enter_context(
        contextlib.closing(Volume(new_folder("volume"), 16 * MIB, "tmpfs")))
    server = make_stowage(origin, data_dir=volume.path / "data")
    pushed = server.push("app", make_image(), "v1")
    cache(server, origin.add_blob("app", 4 * MIB))
    volume.fill()
    remove(server.data_dir / "index")

    server.wait_for_log("has been written back")
    server.restart().pull(pushed)


def test_a_moved_data_folder_is_not_written_until_it_is_back(stowage, origin):
    image = stowage.push("app", make_image(), "v1")
    moved = stowage.data_dir.rename(stowage.folder / "moved")
    assert_out_of_order(stowage, origin, "was moved")
    stowage.pull(image)
    moved.rename(stowage.data_dir)
    try_push(stowage).expect(201)
    stowage.get("/readyz").expect(200)


@pytest.fixture
def few_inodes(cleanup, new_folder):
    volume = cleanup.enter_context(
        contextlib.closing(Volume(new_folder("volume"), 64 * MIB, "tmpfs")))
    run("mount", "-o", "remount,nr_inodes=64", volume.path)
    return volume.path


def take_all_inodes(folder):
    with contextlib.suppress(OSError):
        for number in range(100):
            (folder / f"ballast{number}").touch()


def test_the_cache_gives_way_when_inodes_run_out(few_inodes, make_stowage, origin):
    server = make_stowage(origin, data_dir=few_inodes / "data")
    blobs = [cache(server, origin.add_blob("app")) for _ in range(70)]
    assert not server.blob_file(blobs[0]).exists() and server.blob_file(blobs[-5]).exists()

    take_all_inodes(few_inodes)
    server.pull(server.push("app", make_image(), "v1"))
    server.get("/readyz").expect(200)


def test_no_inodes_and_nothing_to_evict_is_reported(few_inodes, make_stowage, origin):
    server = make_stowage(origin, data_dir=few_inodes / "data")
    kept, spare = (server.push(name, make_image(), "v1") for name in "ab")
    take_all_inodes(few_inodes)

    assert "no inodes left" in try_push(server).expect(507).message
    assert "no inodes left" in server.get("/readyz").expect(503).text
    server.pull(kept)
    server.pull(origin.add_image("app"))
    server.delete(spare).expect(202)
    wait_until(lambda: try_push(server).status == 201)


def test_a_cap_larger_than_the_disk_draws_a_warning(few_inodes, make_stowage):
    server = make_stowage(data_dir=few_inodes / "data", max_size=1024 * MIB)
    server.wait_for_log(r"max_size \(1(\.0)? GiB\) is larger than the disk")
    assert "larger than the disk" not in server.restart(max_size=32 * MIB).log


@pytest.mark.parametrize("slow", ["sync", "write"])
def test_reads_of_stored_content_wait_for_no_write(make_stowage, origin, slow):
    server = make_stowage(origin, start=False)
    disk = FaultyDisk(server)
    pushed = server.serve().push("app", make_image(), "v1")
    cached, lost = cache(server, origin.add_image("app")), server.push("app", make_blob())
    elsewhere = origin.add("other", cached.layers[0])
    os.truncate(server.blob_file(lost), 1)

    with disk.slow(**{slow: 600}):
        delete = server.start("DELETE", pushed.tag_path)
        disk.await_delay()
        for content in [*pushed.walk(), *cached.walk(), cached.tag_path, elsewhere]:
            server.head(content, timeout=5).expect(200)
            server.get(content, timeout=5).expect(200)
        server.get(lost, timeout=5).expect(404)
        for path in ("/v2/app/tags/list", f"/v2/app/referrers/{pushed.digest}", "/v2/_catalog",
                     "/metrics", "/api/v1/images", "/healthz"):
            server.get(path, timeout=5).expect(200)
    delete.response().expect(202)


def test_a_full_cache_evicts_while_a_commit_is_stuck(make_stowage, origin):
    server = make_stowage(origin, max_size=8 * MIB, start=False)
    disk = FaultyDisk(server)
    pushed = server.serve().push("app", make_image(), "v1")
    old, used, new = (origin.add_blob("app", 3 * MIB) for _ in range(3))
    for blob in (used, old, used):
        cache(server, blob)

    with disk.slow(sync=600):
        server.start("DELETE", pushed.tag_path).disconnect()
        disk.await_delay()
        server.pull(new, timeout=5)
        wait_until(lambda: not server.blob_file(old).exists(), "an eviction")
        server.kill()

    server.serve().pull(old)
    assert origin.bytes_sent(used) == used.size and "damaged" not in server.log
