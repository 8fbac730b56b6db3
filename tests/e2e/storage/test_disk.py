"""The cap, eviction, and disks that are full, failing, read-only or hung."""

import contextlib
import errno
import os
import time

import pytest

from harness import KIB, MIB, Truncated, in_parallel, make_blob, make_image, wait_until
from harness.disk import CapWatch, FaultyDisk, Volume, await_rest

# Room for two blobs of LAYER bytes, and not for three.
CAP, LAYER = 8 * MIB, 3 * MIB


@pytest.fixture
def capped(make_stowage, origin):
    server = make_stowage(origin, max_size=CAP)
    with CapWatch(server):
        yield server


@pytest.fixture
def make_volume(cleanup, new_folder):
    return lambda *arguments: cleanup.enter_context(
        contextlib.closing(Volume(new_folder("volume"), *arguments)))


def cache(server, *contents):
    for content in contents:
        server.pull(content)
        await_rest(server)


def stored(server, *blobs):
    return [server.blob_file(blob).exists() for blob in blobs]


def abort_upload(server, size):
    location = server.start_upload("app")
    with server.connect() as sock:
        sock.sendall(f"PATCH {location} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n"
                     .encode())
        with contextlib.suppress(ConnectionError):
            sock.sendall(bytes(size // 2))


@pytest.mark.concurrent
def test_the_cap_holds_under_a_crowd(make_stowage, origin):
    server = make_stowage(origin, max_size=CAP)
    blobs = [origin.add_blob("app", (1 + n % 4) * 600 * KIB) for n in range(16)]

    def client(number):
        for blob in (blobs[number:] + blobs[:number])[::2]:
            server.pull(blob)

    pushed = server.push("app", make_image([make_blob(MIB)]), "v1")
    with CapWatch(server) as watch:
        in_parallel(client, range(6))
    assert watch.peak > CAP / 2
    server.pull(pushed)


def test_the_index_counts_against_the_cap(make_stowage):
    server = make_stowage(max_size=4 * MIB)
    image = server.push("app", make_image([make_blob(2 * MIB)]))
    with CapWatch(server):
        for batch in range(200):
            tags = "&".join(f"tag={batch:060}{n:060}" for n in range(60))
            reply = server.put(f"{image.path}?{tags}", body=image.data)
            if reply.status != 201:
                break
    reply.expect(507)
    server.delete(image).expect(202)


def test_least_recently_used_goes_and_pushed_stays(capped, origin):
    pushed = capped.push("app", make_image([make_blob(100 * KIB)]), "v1")
    a, b, c = (origin.add_image(name, layers=[make_blob(LAYER)]) for name in "abc")
    cache(capped, a, b, a, c)
    assert stored(capped, a.layers[0], b.layers[0], c.layers[0]) == [True, False, True]
    for image in (a, c, pushed):
        capped.pull(image)
    assert origin.bytes_sent(a.layers[0]) == origin.bytes_sent(c.layers[0]) == LAYER


def test_an_image_that_shares_a_layer_with_an_evicted_one_is_whole(capped, origin):
    shared = make_blob(LAYER)
    a, b = (origin.add_image(name, layers=[shared, make_blob()]) for name in "ab")
    cache(capped, a, b, origin.add_blob("c", LAYER), origin.add_blob("d", LAYER))
    assert stored(capped, shared) == [False]
    capped.pull(b)


def test_a_cached_blob_that_is_also_pushed_stays(capped, origin):
    blob = origin.add_blob("app", LAYER)
    cache(capped, blob)
    pushed = capped.push("app", make_image([blob]), "v1")
    cache(capped, *(origin.add_blob("app", LAYER) for _ in range(2)))
    capped.pull(pushed)


def test_reads_do_not_write_to_the_index(capped, origin):
    image = origin.add_image("app")
    cache(capped, image)
    index = (capped.data_dir / "index/data.mdb").read_bytes()
    for _ in range(10):
        capped.pull(image)
    assert (capped.data_dir / "index/data.mdb").read_bytes() == index


@pytest.mark.parametrize("fate", ["evicted", "deleted"])
def test_a_blob_that_is_being_read_finishes_and_counts(make_stowage, origin, fate):
    server = make_stowage(origin, max_size=32 * MIB)
    # Larger than the sockets' buffers, so that the reader holds the file.
    old, new = origin.add_blob("app", 24 * MIB), origin.add_blob("app", 10 * MIB)
    if fate == "deleted":
        old = server.push("app", old)
    cache(server, old)
    with CapWatch(server):
        reader = server.start_pull(old)
        reader.await_bytes(1)
        if fate == "deleted":
            server.delete(old).expect(202)
        server.pull(new)
        assert stored(server, new) == [False]
        reader.verify(old)
        # Closing a deleted file frees its blocks, which takes time. The log line follows that.
        server.wait_for_log(f"method=GET.*{old.digest}", 2)
        await_rest(server)
        cache(server, new)
    assert stored(server, old, new) == [False, True]


def test_aborted_transfers_stay_under_the_cap_and_keep_nobody_out(capped, origin):
    for _ in range(20):
        blob = origin.add_blob("app", 2 * MIB)
        gate = origin.pause_at(blob, MIB)
        pull = capped.start_pull(blob)
        pull.await_bytes(1)
        pull.disconnect()
        abort_upload(capped, 2 * MIB)
        gate.open()
    capped.wait_for_log("method=PATCH", 20)
    wait_until(lambda: capped.post(
        f"/v2/app/blobs/uploads/?digest={blob.digest}", body=blob.data).status == 201)


def test_five_retries_of_a_download_hold_one_copy(stowage, origin):
    blob = origin.add_blob("app", 2 * MIB)
    origin.pause_at(blob, MIB)
    for _ in range(5):
        pull = stowage.start_pull(blob)
        pull.await_bytes(MIB // 2)
        pull.disconnect()
    assert stowage.disk_usage("tmp") < 1.1 * blob.size


def test_five_retries_of_a_push_fit_where_one_copy_does(capped):
    for attempt in range(5):
        abort_upload(capped, 5 * MIB)
        capped.wait_for_log("method=PATCH", attempt + 1)
    capped.pull(capped.push("app", make_blob(5 * MIB)))
    assert capped.disk_usage() < 6 * MIB


@pytest.mark.concurrent
@pytest.mark.parametrize("declared", [True, False], ids=["declared", "chunked"])
def test_a_blob_over_the_cap_is_streamed(capped, origin, declared):
    small, large = origin.add_blob("app", MIB), origin.add_blob("app", CAP + MIB)
    cache(capped, small)
    origin.chunked, origin.ranges = not declared, declared
    in_parallel(capped.pull, [large] * 3)
    capped.wait_for_log("blob not stored.*max_size")
    wait_until(lambda: not capped.files("tmp"))
    assert stored(capped, large) == [False]
    if declared:
        assert stored(capped, small) == [True]
        part = capped.get(large, headers={"Range": f"bytes={CAP}-{CAP + 9}"}).expect(206)
        assert part.body == large.read(CAP, CAP + 10)


@pytest.mark.parametrize("offset", [0, CAP + MIB - 1])
def test_wrong_bytes_never_complete_although_nothing_is_stored(capped, origin, offset):
    blob = origin.add_blob("app", CAP + MIB)
    fault = origin.flip_at(blob, offset, times=None)
    with pytest.raises(Truncated):
        capped.get(blob)
    fault.remove()
    capped.pull(blob)


@pytest.mark.parametrize("flipped", [False, True], ids=["sound", "flipped"])
@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EIO], ids=errno.errorcode.get)
def test_a_download_outlives_its_disk(make_stowage, origin, error, flipped):
    server = make_stowage(origin, start=False)
    disk = FaultyDisk(server)
    blob = origin.add_blob("app", 4 * MIB)
    gate = origin.pause_at(blob, 2 * MIB)
    if flipped:
        origin.flip_at(blob, 100)
    pull = server.serve().start_pull(blob)
    pull.await_bytes(MIB)
    disk.fail("write", error, lasting=True)
    gate.open()
    with pytest.raises(Truncated) if flipped else contextlib.nullcontext():
        assert pull.finish() == blob.data
    server.pull(blob)
    assert disk.mend() and stored(server, blob) == [False]
    await_rest(server)
    cache(server, blob)
    assert stored(server, blob) == [True]


def test_a_declared_push_that_cannot_fit_is_refused_before_its_body(capped, origin):
    pushed, cached = capped.push("app", make_blob(LAYER)), origin.add_blob("app", LAYER)
    cache(capped, cached)
    reply = capped.patch(capped.start_upload("app"), headers={"Content-Length": str(2 * LAYER)})
    assert "max_size" in reply.expect(507).message
    assert stored(capped, pushed, cached) == [True, True]
    capped.push("app", make_blob(LAYER))


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_chunked_push_that_cannot_fit_is_refused_and_gives_its_room_back(capped, tls):
    pushed = capped.push("app", make_blob(LAYER))
    reply = capped.patch(capped.start_upload("app"), body=make_blob(2 * LAYER).chunks(), tls=tls)
    assert "max_size" in reply.expect(507).message
    assert not capped.files("tmp")
    capped.pull(pushed)
    capped.push("app", make_blob(LAYER))


def test_a_lowered_cap_takes_effect_at_start(make_stowage, origin):
    server = make_stowage(origin, max_size=4 * CAP)
    blobs = [origin.add_blob("app", LAYER) for _ in range(4)]
    cache(server, *blobs, blobs[0])
    server.restart(max_size=CAP)
    assert stored(server, *blobs) == [True, False, False, True]
    assert server.disk_usage() <= CAP


def test_a_cap_below_what_was_pushed_loses_nothing(make_stowage, origin):
    server = make_stowage(origin)
    image = server.push("app", make_image([make_blob(2 * LAYER)]), "v1")
    server.restart(max_size=4 * MIB).wait_for_log("nothing more can be stored.*max_size")
    server.pull(image)
    server.pull(origin.add_image("app"))
    server.post("/v2/app/blobs/uploads/").expect(507)
    server.delete(image).expect(202)
    server.push("app", make_image(), "v2")


def test_without_a_cap_a_tenth_of_the_filesystem_stays_free(make_volume, make_stowage, origin):
    volume = make_volume(16 * MIB, "tmpfs")
    server = make_stowage(origin, data_dir=volume.path / "data")
    blobs = [origin.add_blob("app", MIB) for _ in range(18)]
    for blob in blobs:
        cache(server, blob)
        assert volume.free > 1.5 * MIB
    assert stored(server, blobs[0], *blobs[-10:]) == [False] + [True] * 10


@pytest.mark.parametrize("kind", ["ext4", "tmpfs"])
def test_a_full_filesystem(make_volume, make_stowage, origin, kind):
    volume = make_volume(24 * MIB, kind)
    server = make_stowage(origin, data_dir=volume.path / "data", max_size=1024 * MIB)
    kept, spare = (server.push(name, make_image([make_blob(2 * MIB)]), "v1") for name in "ab")
    ballast = volume.fill()

    for _ in ("running", "restarted"):
        server.pull(kept)
        server.pull(origin.add_image("app", layers=[MIB]))
        reply = server.post("/v2/c/blobs/uploads/", headers={"Content-Length": str(MIB)})
        assert "enlarge the volume" in reply.expect(507).message
        server.get("/readyz").expect(200)
        server.kill()
        server.serve()

    server.delete(spare).expect(202)
    server.pull(server.push("c", make_blob(100 * KIB)))
    ballast.unlink()
    server.pull(server.push("c", make_blob(4 * MIB)))
    server.pull(kept)


def test_the_cache_gives_way_on_a_filesystem_that_others_fill(make_volume, make_stowage, origin):
    volume = make_volume(24 * MIB)
    server = make_stowage(origin, data_dir=volume.path / "data", max_size=1024 * MIB)
    cached = origin.add_blob("app", 4 * MIB)
    cache(server, cached)
    volume.fill()
    server.pull(server.push("app", make_blob(MIB)))
    assert stored(server, cached) == [False]


def test_a_read_only_folder_fails_readyz_and_still_serves(make_volume, make_stowage, origin):
    volume = make_volume(24 * MIB)
    server = make_stowage(origin, data_dir=volume.path / "data")
    pushed = server.push("app", make_image(), "v1")
    server.get("/readyz").expect(200)
    volume.turn_read_only()
    wait_until(lambda: server.get("/readyz").status == 503)
    assert os.strerror(errno.EROFS) in server.get("/readyz").text
    server.get("/healthz").expect(200)
    server.pull(pushed)
    server.pull(origin.add_image("app"))
    assert os.strerror(errno.EROFS) in server.post("/v2/app/blobs/uploads/").expect(500).message


def test_a_hung_folder_fails_readyz_but_not_healthz(make_volume, make_stowage, origin):
    volume = make_volume(24 * MIB)
    server = make_stowage(origin, data_dir=volume.path / "data")
    origin.hang()
    with volume.frozen():
        push = server.start("POST", "/v2/app/blobs/uploads/")
        assert "hang" in server.get("/readyz").expect(503).text
        started = time.monotonic()
        for _ in range(10):
            server.get("/readyz").expect(503)
            server.get("/healthz").expect(200)
        assert time.monotonic() - started < 10, "each probe waited out a timeout of its own"
        server.get("/healthz", tls=True).expect(200)
    push.response().expect(202)
    wait_until(lambda: server.get("/readyz").status == 200)
