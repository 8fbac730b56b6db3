"""Downloads that finish: retries from the bytes held, and pieces over several connections."""

import threading

import pytest
from harness import KIB, MIB, GeneratedBlob, Reply, Truncated, wait_until

pytestmark = pytest.mark.concurrent


def large(origin, size=64 * MIB):
    return origin.add("team/app", GeneratedBlob(size))


def starts(origin, blob):
    """The offset that each GET asked for."""
    return [int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            for request in origin.requests(blob, "GET")]


@pytest.mark.parametrize("chunked", [False, True])
def test_cut_download_resumes_from_the_bytes_held(origin, stowage, chunked):
    blob = origin.add_blob("team/app", 2 * MIB)
    origin.chunked = chunked
    for offset in range(100 * KIB, 2 * MIB, 100 * KIB):
        origin.cut_at(blob, offset)

    stowage.pull(blob)

    assert starts(origin, blob) == list(range(0, 2 * MIB, 100 * KIB))
    assert origin.bytes_sent(blob) == blob.size


def test_reset_connection_is_resumed(origin, stowage):
    blob = origin.add_blob("team/app", MIB)
    reset = origin.cut_at(blob, 500 * KIB, reset=True)

    stowage.pull(blob)

    assert reset.hits == 1


def test_late_client_gets_the_written_part_and_then_the_rest(origin, stowage):
    blob = large(origin, 12 * MIB)
    gate = origin.pause_at(blob, 8 * MIB)
    first = stowage.start_pull(blob)
    first.await_bytes(8 * MIB)

    late = stowage.start_pull(blob)
    late.await_bytes(8 * MIB)
    part = stowage.get(blob, headers={"Range": f"bytes={MIB + 1}-{2 * MIB}"}).expect(206)
    gate.open()

    assert part.body == blob.read(MIB + 1, 2 * MIB + 1)
    for pull in first, late:
        pull.verify(blob)
    assert origin.bytes_sent(blob) == blob.size


def test_stalled_connection_is_replaced(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_timeout": "1s"})
    blob = origin.add_blob("team/app", MIB)
    origin.stall_at(blob, 300 * KIB)

    stowage.pull(blob)

    assert starts(origin, blob) == [0, 300 * KIB]


@pytest.mark.parametrize("status, headers", [(500, {}), (503, {}), (429, {"Retry-After": "1"})])
def test_error_in_the_middle_is_retried_and_never_taken_for_data(origin, stowage, status, headers):
    blob = origin.add_blob("team/app", MIB)
    origin.cut_at(blob, 300 * KIB)
    fault = origin.fail(status, lambda r: "307200-" in r.headers.get("Range", ""), times=2,
                        headers=headers, body=b"x" * (MIB - 300 * KIB))

    stowage.pull(blob)

    assert fault.hits == 2


def test_error_before_the_first_byte_is_retried(origin, stowage):
    blob = origin.add_blob("team/app")
    fault = origin.fail(503, blob, times=2)

    stowage.pull(blob)

    assert fault.hits == 2


def test_token_that_expires_in_the_middle_is_renewed(origin, stowage):
    tokens = origin.require_token()
    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause_at(blob, 100 * KIB)
    origin.cut_at(blob, 200 * KIB)

    pull = stowage.start_pull(blob)
    pull.await_bytes(100 * KIB)
    tokens.revoke()
    gate.open()

    pull.verify(blob)
    assert len(tokens.issued) == 2


def test_signed_url_that_expires_in_the_middle_is_asked_for_again(origin, make_origin, stowage):
    bucket = make_origin("bucket.test")
    origin.redirect_to(bucket)
    blob = origin.add_blob("team/app", MIB)
    bucket.cut_at(blob, 200 * KIB)
    used = set()

    def expire_after_one_use(request):
        if request.target in used:
            return Reply(403, "<Error>Request has expired</Error>")
        used.add(request.target)

    bucket.hook(expire_after_one_use)

    stowage.pull(blob)

    assert [request.status for request in bucket.log] == [206, 403, 206]
    assert bucket.bytes_sent(blob) == blob.size


def answer_with_range(origin, rewrite):
    """The origin serves another range than a resume asks for."""
    def hook(request):
        first = int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        if first:
            request.headers.replace_header("Range", rewrite(first))

    origin.hook(hook, "blobs")


@pytest.mark.parametrize("rewrite", [
    lambda first: "none",
    lambda first: f"bytes={first - 1000}-",
    lambda first: f"bytes={first + 1000}-",
    lambda first: f"bytes={first}-{first + 99_999}",
    lambda first: "bytes=999999999-",
], ids=["ignored", "earlier", "later", "shorter", "refused"])
def test_resume_survives_whatever_the_upstream_does_with_range(origin, stowage, rewrite):
    blob = origin.add_blob("team/app", MIB)
    cut = origin.cut_at(blob, 300 * KIB)
    answer_with_range(origin, rewrite)

    stowage.pull(blob)

    assert cut.hits == 1


def test_upstream_that_stops_honouring_range_after_the_first_piece(origin, stowage):
    blob = large(origin)
    answer_with_range(origin, lambda first: "none")

    stowage.pull(blob)

    assert len(origin.requests(blob)) <= 5


def test_range_that_was_ignored_once_is_tried_again_after_a_cut(origin, stowage):
    """As a CDN does for what it has not cached yet."""
    blob = origin.add_blob("team/app", MIB)
    origin.ranges = False
    gate = origin.pause_at(blob, 100 * KIB)
    origin.cut_at(blob, 300 * KIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(KIB)
    origin.ranges = True
    gate.open()

    pull.verify(blob)

    assert origin.bytes_sent(blob) == blob.size


def test_size_that_is_first_given_on_a_resume_counts_against_the_cap(origin, make_stowage):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(connections=1)},
                           max_size="8MiB")
    blob = large(origin, 12 * MIB)
    origin.chunked = True
    origin.cut_at(blob, 100 * KIB)
    gate = origin.pause_at(blob, 11 * MIB)

    pull = stowage.start_pull(blob)
    pull.await_bytes(11 * MIB)

    assert stowage.disk_usage() <= 8 * MIB
    gate.open()
    pull.verify(blob)


def test_upstream_without_ranges_gets_one_request(origin, stowage):
    origin.ranges = False
    blob = large(origin, 40 * MIB)

    stowage.pull(blob)

    assert len(origin.requests(blob)) == 1


@pytest.mark.parametrize("connections", [1, 2, 4])
def test_large_blob_comes_in_order_over_the_configured_connections(origin, make_stowage,
                                                                   connections):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(connections=connections)})
    blob = large(origin)
    gate = origin.pause_at(blob, MIB)

    pull = stowage.start_pull(blob)
    gate.await_hits(connections)
    pull.await_bytes(MIB)
    assert sorted(starts(origin, blob)) == [0, 16 * MIB, 24 * MIB, 32 * MIB][:connections]
    gate.open()

    pull.verify(blob)
    assert origin.bytes_sent(blob) == blob.size
    assert len({request.peer for request in origin.requests(blob)}) == connections


@pytest.mark.parametrize("connections", [1, 4])
@pytest.mark.parametrize("first", [90 * MIB, 100 * MIB - 64], ids=["resume", "last-bytes"])
def test_piece_that_a_reader_waits_for_goes_first(origin, make_stowage, connections, first):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(connections=connections)})
    blob = large(origin, 100 * MIB)
    released = threading.Event()

    def hold_the_front(request):
        def held(chunks):
            released.wait()
            yield from chunks

        reply = origin.serve(request)
        if int(request.headers.get("Range", "bytes=0-")[6:].partition("-")[0]) < 90 * MIB:
            reply.chunks = held(reply.chunks)
        return reply

    origin.hook(hold_the_front, blob)
    try:
        tail = stowage.get(blob, headers={"Range": f"bytes={first}-"}).expect(206)
    finally:
        released.set()

    assert tail.body == blob.read(first, blob.size)
    stowage.wait_until_stored(blob)
    stowage.pull(blob)


def test_upstream_that_allows_one_connection_still_delivers(origin, stowage):
    blob = large(origin, 40 * MIB)
    origin.fail(404, lambda request: request.peer != origin.log[0].peer, times=3)
    gate = origin.pause_at(blob, MIB)

    pull = stowage.start_pull(blob)
    wait_until(lambda: [request.status for request in origin.log].count(404) == 3)
    gate.open()

    pull.verify(blob)


def test_blob_connections_are_bounded_and_manifests_do_not_queue(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 2})
    blobs = [origin.add_blob("team/app", 64 * KIB) for _ in range(5)]
    image = origin.add_image("team/app")
    gates = [origin.pause_at(blob, KIB) for blob in blobs]

    pulls = [stowage.start_pull(blob) for blob in blobs]
    wait_until(lambda: sum(gate.hits for gate in gates) == 2)
    assert stowage.get(image.tag_path).body == image.data
    assert len(origin.requests("blobs")) == 2
    origin.clear_faults()

    assert [pull.finish() for pull in pulls] == [blob.data for blob in blobs]


def test_new_blob_goes_ahead_of_other_downloads_later_pieces(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 1})
    first, second = large(origin, 48 * MIB), origin.add_blob("team/app")
    gate = origin.pause_at(first, MIB)
    pull = stowage.start_pull(first)
    pull.await_bytes(MIB)
    late = stowage.start_pull(second)
    wait_until(lambda: len(stowage.get("/api/v1/status").json()["downloads"]) == 2)

    gate.open()

    assert late.finish() == second.data
    pull.verify(first)
    assert origin.log.index(origin.requests(second)[0]) <= 2


def test_failed_download_is_taken_up_by_the_next_pull(origin, stowage):
    blob = origin.add_blob("team/app", 8 * MIB)
    gate = origin.pause_at(blob, 6 * MIB)
    origin.cut_at(blob, 6 * MIB + 1)
    pull = stowage.start_pull(blob)
    pull.await_bytes(6 * MIB)
    gone = origin.fail(404, blob)
    gate.open()
    with pytest.raises(Truncated):
        pull.finish()
    gone.remove()

    stowage.pull(blob)

    assert origin.bytes_sent(blob) <= blob.size + KIB


def test_empty_blob(origin, stowage):
    blob = origin.add_blob("team/app", 0)

    assert stowage.get(blob).expect(200).body == b""
    stowage.wait_until_stored(blob)


def test_blob_that_another_repository_has_is_not_fetched_again(origin, stowage):
    blob = origin.add_blob("team/app", 100 * KIB)
    stowage.pull(blob)
    stowage.wait_until_stored(blob)

    stowage.pull(origin.add("team/other", blob))

    assert origin.bytes_sent(blob) == blob.size


@pytest.mark.parametrize("stored", [False, True], ids=["downloading", "stored"])
def test_digest_is_not_served_through_a_repository_that_lacks_it(origin, stowage, stored):
    blob = origin.add_blob("team/private", 100 * KIB)
    gate = origin.pause_at(blob, 50 * KIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(50 * KIB)
    if stored:
        gate.open()
        stowage.wait_until_stored(blob)

    for name in (f"{origin.name}/team/public", "team/private"):
        assert stowage.get(blob.at(name)).expect(404).code == "BLOB_UNKNOWN"
        stowage.head(blob.at(name)).expect(404)


def test_two_repositories_share_a_download_and_both_keep_it(origin, stowage):
    blob = origin.add_blob("team/app", 100 * KIB)
    twin = origin.add("team/other", blob)
    gate = origin.pause_at(blob, 50 * KIB)
    pulls = []
    for placed in (blob, twin):
        pulls.append(stowage.start_pull(placed))
        pulls[-1].await_bytes(50 * KIB)
    gate.open()
    assert [pull.finish() for pull in pulls] == [blob.data] * 2
    assert origin.bytes_sent(blob) == blob.size

    stowage.restart()
    origin.fail(503)

    stowage.pull(blob)
    stowage.pull(twin)


def test_client_outlasts_a_download_that_it_shared_with_another_upstream(origin, make_origin,
                                                                         make_stowage):
    sound = make_origin("sound.test")
    stowage = make_stowage(origin, sound)
    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause_at(blob, KIB)
    origin.cut_at(blob, 2 * KIB)
    stowage.start_pull(blob).await_bytes(KIB)
    pull = stowage.start_pull(sound.add("team/app", blob))
    pull.await_bytes(KIB)

    origin.fail(404)
    gate.open()

    pull.verify(blob)
    assert sound.bytes_sent(blob) == blob.size - 2 * KIB


def test_silent_upstream_is_not_waited_for_again_through_a_second_repository(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_timeout": "2s"})
    blob = origin.add_blob("team/app")
    other = origin.add_image("team/other", layers=[blob])
    stowage.get(other.tag_path).expect(200)
    hang = origin.hang()
    stowage.start_pull(blob)
    hang.await_hits()

    stowage.get(other.layers[0]).expect(504)

    assert hang.hits == 1
