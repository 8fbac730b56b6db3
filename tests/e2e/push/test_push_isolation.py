"""A push is harmed by nothing else, and harms nothing by failing."""

import os

import pytest

from harness import KIB, MIB, make_blob, make_image, make_index, wait_until
from harness.disk import CapWatch, FaultyDisk, await_rest, provoke_collection

# Room for two blobs of LAYER bytes, and not for three.
CAP, LAYER = 8 * MIB, 3 * MIB


@pytest.fixture
def capped(make_stowage, origin):
    server = make_stowage(origin, max_size=CAP)
    with CapWatch(server):
        yield server


def stored(server, *blobs):
    return [server.blob_file(blob).exists() for blob in blobs]


def fill_cache(server, origin):
    blobs = [origin.add_blob("app", LAYER) for _ in range(2)]
    for blob in blobs:
        server.pull(blob)
        server.wait_until_stored(blob)
    await_rest(server)
    return blobs


def send_head(server, location, *headers):
    sock = server.connect()
    sock.sendall("\r\n".join([f"PATCH {location} HTTP/1.1", "Host: x", *headers, "", ""]).encode())
    return sock


def partial_file(server):
    [path] = (path for path in server.files("tmp") if path.suffix == ".part")
    return path


def await_received(server, size):
    wait_until(lambda: any(path.stat().st_size >= size for path in server.files("tmp")))


def offset_of(server, location):
    return int(server.get(location).expect(204).headers["Range"].partition("-")[2]) + 1


def send_rest(server, location, blob, offset):
    server.patch(location, body=blob.data[offset:],
                 headers={"Content-Range": f"{offset}-{blob.size - 1}"}).expect(202)
    return server.finish_upload(location, blob.digest)


# Grace periods.

RELY = {
    "confirmed": lambda server, layer: server.head(layer).expect(200),
    "uploaded": lambda server, layer: server.push("app", layer),
    "mounted": lambda server, layer: server.post(
        f"/v2/app/blobs/uploads/?mount={layer.digest}&from=app").expect(201),
}


@pytest.mark.parametrize("how", RELY)
@pytest.mark.parametrize("other", ["another image", "the same layer", "a new tag", "restart"])
def test_a_layer_that_a_push_relies_on_outlives_its_image(stowage, how, other):
    old = stowage.push("app", make_image(), "v1")
    layer = old.layers[0]
    RELY[how](stowage, layer)

    if other == "a new tag":
        stowage.put_manifest("app", old, "v2").expect(201)
    elif other == "restart":
        stowage.restart()
    else:
        image = make_image([layer] if other == "the same layer" else [KIB])
        stowage.delete(stowage.push("app", image, "v2")).expect(202)
    stowage.delete(old).expect(202)
    provoke_collection(stowage)
    assert stored(stowage, *old.blobs) == [False, True, False]

    new = make_image([layer]).at("app", "v3")
    stowage.push("app", new.config)
    stowage.put_manifest("app", new, "v3").expect(201)
    stowage.pull(new)

    stowage.delete(new).expect(202)
    provoke_collection(stowage)
    assert not stowage.files("blobs")


def test_a_grace_period_outlives_a_kill_after_the_delete(stowage):
    old = stowage.push("app", make_image(), "v1")
    stowage.head(old.layers[0]).expect(200)
    stowage.delete(old).expect(202)
    stowage.kill()
    provoke_collection(stowage.serve())
    assert stored(stowage, *old.blobs) == [False, True, False]


@pytest.mark.parametrize("how", ["confirmed", "pushed"])
def test_a_platform_that_an_index_will_name_outlives_its_old_index(stowage, how):
    old = stowage.push("app", make_index(), "v1")
    kept, other = old.children
    if how == "confirmed":
        stowage.head(kept).expect(200)
    else:
        stowage.put_manifest("app", kept).expect(201)
    stowage.delete(old).expect(202)
    provoke_collection(stowage)

    assert stored(stowage, other) == [False]
    new = make_index([kept]).at("app", "v2")
    stowage.put_manifest("app", new, "v2").expect(201)
    stowage.pull(new)


def test_an_abandoned_upload_and_a_check_for_another_layer_delay_no_collection(stowage):
    old = stowage.push("app", make_image(), "v1")
    kept = stowage.push("app", make_image(), "v2")
    stowage.patch(stowage.start_upload("app"), body=b"abandoned").expect(202)
    stowage.head(kept.layers[0]).expect(200)
    stowage.head(make_blob().at("app")).expect(404)
    with send_head(stowage, stowage.start_upload("app"), "Content-Length: 100") as stalled:
        stalled.sendall(b"stalled")
        stowage.delete(old).expect(202)
        wait_until(lambda: not any(stored(stowage, *old.blobs)), "garbage collection")


def test_a_client_is_not_told_about_a_layer_whose_removal_is_being_committed(make_stowage):
    server = make_stowage(start=False)
    disk = FaultyDisk(server)
    old = server.serve().push("app", make_image(), "v1")
    server.delete(old).expect(202)
    with disk.slow(sync=60):
        push = server.start("POST", "/v2/any/blobs/uploads/",
                            headers={"Content-Length": str(1 << 60)})
        disk.await_delay()
        server.head(old.layers[0]).expect(404)
    push.response().expect(507)


def test_an_index_keeps_the_blobs_that_it_lists(stowage):
    image = make_image()
    for blob in image.blobs:
        stowage.push("app", blob)
    index = make_index([], manifests=[blob.descriptor() for blob in image.blobs]).at("app")
    stowage.put_manifest("other", index, "cache").expect(400)
    stowage.put_manifest("app", index, "cache").expect(201)

    stowage.delete(image.layers[0].at("app")).expect(405)
    provoke_collection(stowage)
    assert all(stored(stowage, *image.blobs))
    stowage.delete(index).expect(202)
    provoke_collection(stowage)
    assert not stowage.files("blobs")


# Room.

@pytest.mark.parametrize("declared", [True, False], ids=["declared", "chunked"])
def test_a_push_evicts_only_for_bytes_that_have_arrived(capped, origin, declared):
    cached = fill_cache(capped, origin)
    header = f"Content-Length: {6 * MIB}" if declared else "Transfer-Encoding: chunked"
    with send_head(capped, capped.start_upload("app"), header) as sock:
        if not declared:
            sock.sendall(b"%x\r\n" % (6 * MIB))
        sock.sendall(bytes(MIB // 2))
        await_received(capped, MIB // 2)
        assert stored(capped, *cached) == [True, True]
        sock.sendall(bytes(2 * MIB))
        await_received(capped, 5 * MIB // 2)
    capped.wait_for_log("method=PATCH")
    assert stored(capped, *cached) == [False, True]


def test_a_chunked_push_whose_range_cannot_fit_evicts_nothing(capped, origin):
    cached = fill_cache(capped, origin)
    capped.patch(capped.start_upload("app"), body=make_blob(2 * CAP).chunks(),
                 headers={"Content-Range": f"0-{2 * CAP - 1}"}).expect(507)
    assert stored(capped, *cached) == [True, True]


def test_room_that_a_push_was_promised_goes_to_nobody_else(capped, origin):
    fill_cache(capped, origin)
    blob, location = make_blob(5 * MIB).at("app"), capped.start_upload("app")
    with send_head(capped, location, f"Content-Length: {blob.size}") as sock:
        sock.sendall(blob.data[:KIB])
        await_received(capped, KIB)
        capped.post("/v2/other/blobs/uploads/", headers={"Content-Length": str(LAYER)}).expect(507)
        sock.sendall(blob.data[KIB:])
        assert b" 202 " in sock.recv(KIB)
    capped.finish_upload(location, blob.digest).expect(201)
    capped.pull(blob)


@pytest.mark.parametrize("restart", [False, True], ids=["broken off", "restarted"])
def test_an_upload_gives_way_only_to_a_push_that_then_fits(capped, origin, restart):
    blob, location = make_blob(6 * MIB).at("app"), capped.start_upload("app")
    capped.patch(location, body=blob.data[:5 * MIB]).expect(202)
    if restart:
        capped.restart()
    else:
        send_head(capped, location, "Content-Length: 100").close()
        capped.wait_for_log("method=PATCH", 2)

    capped.post("/v2/other/blobs/uploads/", headers={"Content-Length": str(CAP)}).expect(507)
    capped.pull(origin.add_blob("app", LAYER))
    assert offset_of(capped, location) == 5 * MIB

    capped.restart().push("other", make_blob(4 * MIB))
    capped.get(location).expect(404)


# Restarts.

@pytest.mark.parametrize("algorithm", ["sha256", "sha512"])
@pytest.mark.parametrize("end", ["stop", "kill"])
def test_an_upload_resumes_at_the_acknowledged_offset(make_stowage, end, algorithm):
    server = make_stowage(max_size=32 * MIB, limits={"drain_timeout": "100ms"})
    blob, location = make_blob(12 * MIB, algorithm).at("app"), server.start_upload("app")
    with CapWatch(server):
        for offset in (0, 1000, MIB):
            with send_head(server, location, f"Content-Length: {blob.size - offset}") as sock:
                sock.sendall(blob.data[offset:10 * MIB])
                await_received(server, 10 * MIB)
                getattr(server, end)()
            server.serve()
            assert offset_of(server, location) == max(offset, 1)
            server.patch(location, body=blob.data[offset:MIB if offset else 1000]).expect(202)

        server.get(location.replace("/app/", "/other/")).expect(404)
        send_rest(server, location, blob, MIB).expect(201)
    server.pull(blob)
    assert not server.files("tmp")


def test_after_a_power_cut_an_upload_resumes_at_what_was_synced(stowage):
    blob, location = make_blob(3 * KIB).at("app"), stowage.start_upload("app")
    stowage.patch(location, body=blob.data[:KIB]).expect(202)
    stowage.restart().patch(location, body=blob.data[KIB:2 * KIB]).expect(202)
    stowage.kill()
    mark = partial_file(stowage).with_suffix(".mark")
    mark.write_bytes(mark.read_bytes()[:16].ljust(mark.stat().st_size, b"x"))  # the boot id

    assert offset_of(stowage.serve(), location) == KIB
    send_rest(stowage, location, blob, KIB).expect(201)


def test_an_upload_that_nobody_resumes_expires(stowage):
    stowage.patch(stowage.start_upload("app"), body=b"data").expect(202)
    stowage.restart(limits={"upload_timeout": "100ms"})
    wait_until(lambda: not stowage.files("tmp"))


# Temporary files that someone else changes.

def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"other bytes")


def replace(path):
    size = path.stat().st_size
    path.rename(path.parent.parent / "moved")
    path.write_bytes(bytes(size))


TAMPERING = {
    "emptied": lambda path: os.truncate(path, 0),
    "shortened": lambda path: os.truncate(path, path.stat().st_size - 1),
    "refilled": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "overwritten": overwrite,
    "deleted": lambda path: path.unlink(),
    "replaced": replace,
}


@pytest.mark.parametrize("kind", TAMPERING)
@pytest.mark.parametrize("when", ["between chunks", "before the close", "while stopped"])
def test_an_upload_whose_file_was_changed_stores_nothing(stowage, kind, when):
    blob, location = make_blob(200 * KIB).at("app"), stowage.start_upload("app")
    split = blob.size if when == "before the close" else 100 * KIB
    stowage.patch(location, body=blob.data[:split]).expect(202)
    if when == "while stopped":
        stowage.stop()
    TAMPERING[kind](partial_file(stowage))
    if when == "while stopped":
        stowage.serve()

    assert stowage.finish_upload(location, blob.digest, body=blob.data[split:]).status >= 400
    assert not stowage.files("blobs") and not stowage.files("tmp")
    stowage.pull(stowage.push("app", blob))


def test_an_upload_that_is_truncated_within_a_request_stores_nothing(stowage):
    blob, location = make_blob(200 * KIB), stowage.start_upload("app")
    with send_head(stowage, location, f"Content-Length: {blob.size}") as sock:
        sock.sendall(blob.data[:KIB])
        await_received(stowage, KIB)
        os.truncate(partial_file(stowage), 0)
        sock.sendall(blob.data[KIB:])
        assert b" 500 " in sock.recv(KIB)
    stowage.wait_for_log("was truncated by another program")
    stowage.finish_upload(location, blob.digest).expect(404)
