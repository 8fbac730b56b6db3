"""Downloads that pass through memory, because the blob does not fit or the disk is slow."""

import pytest
from harness import KIB, MIB, GeneratedBlob, Truncated, in_parallel, make_blob, wait_until
from harness.disk import FaultyDisk

pytestmark = pytest.mark.concurrent

# Larger than the window and a client's socket buffers together.
LARGE = 48 * MIB


@pytest.fixture
def capped(make_stowage, origin):
    return make_stowage(origin, max_size="8MiB")


def start_together(stowage, origin, blob, count):
    gate = origin.pause_at(blob, KIB)
    pulls = [stowage.start_pull(blob) for _ in range(count)]
    for pull in pulls:
        pull.await_bytes(KIB)
    gate.open()
    return pulls


@pytest.mark.parametrize("chunked", [False, True], ids=["declared", "chunked"])
def test_eight_clients_share_a_blob_that_is_too_large_to_store(capped, origin, chunked):
    blob = origin.add("team/app", GeneratedBlob(LARGE))
    origin.chunked, origin.ranges = chunked, not chunked

    in_parallel(lambda pull: pull.verify(blob), start_together(capped, origin, blob, 8))

    assert origin.bytes_sent(blob) == blob.size
    assert not capped.files("blobs")


@pytest.mark.parametrize("ranges", [True, False], ids=["ranged-upstream", "plain-upstream"])
def test_only_the_client_that_falls_behind_fetches_alone(capped, origin, ranges):
    blob = origin.add("team/app", GeneratedBlob(LARGE))
    origin.ranges = ranges
    stalled, *others = start_together(capped, origin, blob, 4)

    in_parallel(lambda pull: pull.verify(blob), others)
    assert origin.bytes_sent(blob) == blob.size

    stalled.verify(blob)
    assert origin.bytes_sent(blob) <= 2 * blob.size


@pytest.mark.parametrize("offset", [0, LARGE - 1], ids=["before", "after"])
def test_client_that_fell_behind_is_not_sent_wrong_bytes_whole(capped, origin, offset):
    blob = origin.add("team/app", GeneratedBlob(LARGE))
    origin.flip_at(blob, offset, times=None)
    stalled, other = start_together(capped, origin, blob, 2)

    for pull in other, stalled:
        with pytest.raises(Truncated):
            pull.finish()


def test_client_that_comes_after_the_window_has_moved(capped, origin):
    blob = origin.add("team/app", GeneratedBlob(LARGE))
    first = capped.start_pull(blob)
    first.await_bytes(24 * MIB)

    capped.pull(blob)

    first.verify(blob)


def test_clients_that_stop_reading_keep_no_connection_from_others(origin, make_stowage):
    stowage = make_stowage(origin, max_size="8MiB", limits={"upstream_connections": 2})
    blobs = [origin.add("team/app", GeneratedBlob(LARGE, seed)) for seed in range(3)]
    pulls = [stowage.start_pull(blob) for blob in blobs]
    for pull in pulls:
        pull.await_bytes(KIB)

    stowage.pull(origin.add_blob("team/app", 2 * MIB))

    for pull, blob in zip(pulls, blobs):
        pull.verify(blob)


def test_download_that_cannot_be_stored_ends_with_its_last_client(capped, origin):
    blob = origin.add("team/app", GeneratedBlob(20 * LARGE))
    pull = capped.start_pull(blob)
    pull.await_bytes(MIB)

    pull.disconnect()

    wait_until(lambda: not capped.get("/api/v1/status").json()["downloads"])
    assert origin.bytes_sent(blob) < blob.size / 4 and not capped.files("tmp")


@pytest.mark.parametrize("size", [4 * MIB, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("slow", ["sync", "write"])
def test_clients_do_not_wait_for_the_disk_and_the_blob_is_stored_later(origin, make_stowage, slow,
                                                                       size):
    """The cache is full, so the download needs an eviction first. The delay outlasts the test."""
    stowage = make_stowage(origin, max_size=size + 4 * MIB, start=False)
    disk = FaultyDisk(stowage)
    old, blob = (origin.add("team/app", GeneratedBlob(size, seed)) for seed in range(2))
    stowage.serve().pull(old)
    stowage.wait_until_stored(old)
    wait_until(lambda: not stowage.get("/api/v1/status").json()["downloads"])

    with disk.slow(**{slow: 600}):
        in_parallel(stowage.pull, [blob] * 2)
        stowage.pull(origin.add_blob("team/app"))

    stowage.wait_until_stored(blob)
    assert (slow, size) == ("write", LARGE) or origin.bytes_sent(blob) == size


def test_download_that_waits_for_a_moving_queue_of_evictions_is_fetched_once(origin, make_stowage):
    stowage = make_stowage(origin, max_size=LARGE + 8 * MIB, start=False)
    disk = FaultyDisk(stowage)
    stowage.serve()
    for seed in range(12):
        old = origin.add("team/app", GeneratedBlob(4 * MIB, seed))
        stowage.pull(old)
        stowage.wait_until_stored(old)
    blob = origin.add("team/app", GeneratedBlob(LARGE, 12))

    with disk.slow(unlink=0.25):
        stowage.pull(blob)

    stowage.wait_until_stored(blob)
    assert origin.bytes_sent(blob) == LARGE


def test_layer_that_hundreds_of_manifests_share_is_served_in_an_outage(origin, stowage):
    shared = origin.add_blob("team/base", 10 * KIB)
    stowage.pull(shared)
    stowage.wait_until_stored(shared)
    images = [origin.add_image("team/app", f"v{number}", layers=[make_blob()])
              for number in range(300)]
    images.append(origin.add_image("team/app", layers=[shared]))
    in_parallel(lambda share: [stowage.get(image).expect(200) for image in images[share::4]],
                range(4))
    stowage.wait_until_stored(images[-1])
    origin.stop()

    stowage.pull(images[-1].layers[0])
