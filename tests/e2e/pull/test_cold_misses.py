"""Misses: one download for all clients, streamed as it arrives, and verified before it counts."""

import contextlib
import time

import pytest

from harness import (
    GIB, KIB, MIB, GeneratedBlob, Reply, Truncated, in_parallel, make_blob, wait_until,
)

# Below and above the size from which a blob comes in ranged pieces.
small_and_large = pytest.mark.parametrize("size", [4 * MIB, 40 * MIB], ids=["small", "large"])


def start_pulls(stowage, targets):
    """Starts a pull of each, and returns once the server has had the chance to read them all."""
    pulls = [stowage.start_pull(target) for target in targets]
    stowage.get("/healthz").expect(200)
    return pulls


def assert_no_complete_body(pull):
    with contextlib.suppress(Truncated):
        response = pull.response()
        assert response.status >= 500, response


def test_manifest_does_not_wait_for_layers(origin, stowage):
    image = origin.add_image("team/app")
    gate = origin.pause("blobs")
    layer = stowage.start_pull(image.layers[0])
    gate.await_hits()

    assert stowage.get(image.tag_path).expect(200).body == image.data

    gate.open()
    assert layer.finish() == image.layers[0].data


@small_and_large
@pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])
def test_client_holds_half_when_the_upstream_pauses_halfway(origin, stowage, size, tls):
    blob = origin.add_blob("team/app", size)
    gate = origin.pause_at(blob, size // 2)

    pull = stowage.start_pull(blob, tls=tls)
    pull.await_bytes(size // 2 - 128 * KIB)
    gate.open()

    assert pull.finish() == blob.data


@pytest.mark.concurrent
@small_and_large
def test_download_outlives_its_only_client(origin, stowage, size):
    blob = origin.add_blob("team/app", size)
    gate = origin.pause_at(blob, size // 5)
    pull = stowage.start_pull(blob)

    pull.await_bytes(size // 10)
    pull.disconnect()
    gate.open()
    stowage.wait_until_stored(blob)
    stowage.pull(blob)

    assert origin.bytes_sent(blob) == size


def test_slow_steady_blob_outlasts_every_timeout(origin, make_stowage):
    timeouts = ("header_timeout", "idle_timeout", "upstream_timeout", "upload_timeout")
    stowage = make_stowage(origin, limits=dict.fromkeys(timeouts, "2s"))
    blob = origin.add_blob("team/app", 500 * KIB)
    origin.rate = 100 * KIB

    started = time.monotonic()
    pulls = [stowage.start_pull(blob), stowage.start_pull(blob, tls=True)]
    in_parallel(lambda pull: pull.verify(blob), pulls)

    assert time.monotonic() - started > 4
    assert len(origin.requests(blob, "GET")) == 1


@pytest.mark.concurrent
def test_fifty_clients_share_one_download(origin, stowage):
    # Larger than the slow client's socket buffers, and than the first ranged piece.
    blob = origin.add_blob("team/app", 20 * MIB)
    gate = origin.pause_at(blob, 2 * MIB)

    slow = stowage.start_pull(blob)
    early = [stowage.start_pull(blob) for _ in range(29)]
    for pull in slow, *early:
        pull.await_bytes(KIB)
    late = [stowage.start_pull(blob, tls=number % 5 == 0) for number in range(20)]
    for pull in late:
        pull.await_bytes(MIB)
    gate.open()

    in_parallel(lambda pull: pull.verify(blob), early + late)
    stowage.wait_until_stored(blob)
    slow.verify(blob)
    assert origin.bytes_sent(blob) == blob.size


@pytest.mark.concurrent
def test_clients_that_arrive_as_a_download_ends_start_no_other(origin, stowage):
    blobs = [origin.add_blob("team/app", 20 * KIB) for _ in range(20)]

    in_parallel(lambda _: [stowage.pull(blob) for blob in blobs for _ in range(2)], range(6))

    assert [origin.bytes_sent(blob) for blob in blobs] == [20 * KIB] * 20


@small_and_large
@pytest.mark.parametrize("ranges", [True, False], ids=["ranged-upstream", "plain-upstream"])
def test_range_in_the_middle_of_a_cold_blob(origin, stowage, size, ranges):
    blob = origin.add_blob("team/app", size)
    origin.ranges = ranges
    first, last = size // 2 + 1, size // 2 + 100 * KIB

    response = stowage.get(blob, headers={"Range": f"bytes={first}-{last}"})

    assert response.expect(206).body == blob.data[first:last + 1]
    assert response.headers["Content-Range"] == f"bytes {first}-{last}/{size}"
    stowage.wait_until_stored(blob)
    origin.stop()
    stowage.pull(blob)


def test_upstream_that_declares_no_length(origin, stowage):
    image = origin.add_image("team/app", layers=[MIB])
    origin.ranges, origin.chunked = False, True

    stowage.pull(image)
    stowage.wait_until_stored(image.layers[0])

    assert stowage.head(image.layers[0]).headers["Content-Length"] == str(image.layers[0].size)


@pytest.mark.release
@pytest.mark.timeout(400)
def test_5_gb_blob_in_64_mib_of_memory(origin, stowage):
    blob = origin.add("team/app", GeneratedBlob(5 * 10**9))

    stowage.pull(blob)
    stowage.wait_until_stored(blob)

    assert origin.bytes_sent(blob) == blob.size
    assert stowage.head(blob).headers["Content-Length"] == str(blob.size)
    for first in 4 * GIB - 500, 4 * GIB + 12345, blob.size - 1000:
        for tls in False, True:
            part = stowage.get(blob, headers={"Range": f"bytes={first}-{first + 999}"}, tls=tls)
            assert part.expect(206).body == blob.read(first, first + 1000)
    assert stowage.proc_status("VmHWM") < 64 * MIB


def flip_first(origin, blob):
    origin.flip_at(blob, 0, times=None)


def flip_last(origin, blob):
    origin.flip_at(blob, blob.size - 1, times=None)


def flip_with_no_length(origin, blob):
    origin.ranges, origin.chunked = False, True
    origin.flip_at(blob, blob.size // 2, times=None)


def cut_every_time(origin, blob):
    origin.cut_at(blob, blob.size // 2, times=None)


def pass_off_half_as_whole(origin, blob):
    origin.hook(lambda _: Reply(200, blob.data[:blob.size // 2]), blob)


def pass_off_nothing_as_whole(origin, blob):
    origin.hook(lambda _: Reply(200), blob)


def add_a_byte(origin, blob):
    origin.hook(lambda _: Reply(200, blob.data + b"x"), blob)


@pytest.mark.parametrize("damage", [
    flip_first, pytest.param(flip_last, marks=pytest.mark.concurrent), flip_with_no_length,
    cut_every_time, pass_off_half_as_whole, pass_off_nothing_as_whole, add_a_byte,
])
def test_damaged_blob_is_never_delivered_whole_or_stored(origin, stowage, damage):
    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause(blob)
    damage(origin, blob)

    pulls = [stowage.start_pull(blob), stowage.start_pull(blob, tls=True),
             stowage.start_pull(blob, headers={"Range": "bytes=0-"})]
    gate.await_hits()
    gate.open()
    in_parallel(assert_no_complete_body, pulls)

    assert stowage.files("blobs") == []
    stowage.wait_for_log(r"warn (download|upstream) failed .*origin\.test")
    origin.clear_faults()
    stowage.pull(blob)
    stowage.wait_until_stored(blob)
    wait_until(lambda: not stowage.files("tmp"), "the partial files to go")


def test_flipped_byte_in_a_later_piece(origin, stowage):
    blob = origin.add_blob("team/app", 40 * MIB)
    origin.flip_at(blob, 30 * MIB, times=None)

    assert_no_complete_body(stowage.start_pull(blob))

    assert stowage.files("blobs") == []
    origin.clear_faults()
    stowage.pull(blob)


@pytest.mark.parametrize("by", ["path", "tag_path"])
def test_damaged_manifest_is_refused(origin, stowage, by):
    image = origin.add_image("team/app")
    origin.flip_at(image, image.data.index(image.config.digest.encode()) + 10, times=None)

    assert stowage.get(getattr(image, by)).status == 502

    origin.clear_faults()
    stowage.pull(image)


@pytest.mark.concurrent
@pytest.mark.parametrize("by", ["path", "tag_path"])
def test_concurrent_manifest_misses_merge(origin, stowage, by):
    image = origin.add_image("team/app")
    gate = origin.pause("manifests")

    pulls = start_pulls(stowage, [getattr(image, by)] * 20)
    gate.await_hits()
    gate.open()

    assert [pull.finish() for pull in pulls] == [image.data] * 20
    assert len(origin.requests("manifests", "GET")) == 1


@pytest.mark.concurrent
def test_concurrent_token_misses_merge(origin, stowage):
    tokens = origin.require_token()
    blobs = [origin.add_blob("team/app") for _ in range(10)]
    gate = origin.pause("token")

    pulls = start_pulls(stowage, blobs)
    gate.await_hits()
    gate.open()

    assert [pull.finish() for pull in pulls] == [blob.data for blob in blobs]
    assert len(tokens.issued) == 1


@pytest.mark.concurrent
def test_failed_miss_wakes_every_waiter_and_is_not_remembered(origin, stowage):
    blob = make_blob().at("origin.test/team/app")
    gate = origin.pause("blobs")

    pulls = start_pulls(stowage, [blob] * 10)
    gate.await_hits()
    gate.open()

    assert [pull.response().code for pull in pulls] == ["BLOB_UNKNOWN"] * 10
    stowage.pull(origin.add("team/app", blob))
