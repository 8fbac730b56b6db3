"""Who gets an upstream's connections, and what the clients that wait for one are told."""

import threading
import time

import pytest
from harness import KIB, MIB, GeneratedBlob, in_parallel, make_blob, wait_until


def upstream_status(stowage):
    return stowage.get("/api/v1/status").json()["upstreams"][0]


def downloads(stowage):
    return stowage.get("/api/v1/status").json()["downloads"]


def hold_connection(origin, stowage, size=4 * MIB):
    """Starts a pull whose download keeps a connection until the gate that is returned opens."""
    blob = origin.add_blob("team/app", size)
    gate = origin.pause_at(blob, KIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(KIB)
    return blob, pull, gate


def test_time_in_the_queue_is_not_upstream_silence(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 8, "upstream_timeout": "3s"})
    blobs = [origin.add_blob("team/app", 2 * KIB) for _ in range(200)]
    origin.rate = 10 * KIB

    pulls = [stowage.start_pull(blob) for blob in blobs]

    assert [pull.finish() for pull in pulls] == [blob.data for blob in blobs]
    assert len(origin.requests("blobs", "GET")) == 200
    assert "upstream failed" not in stowage.log
    assert upstream_status(stowage)["state"] == "up"


def test_queued_client_has_its_headers_before_containerd_gives_up(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 1, "upstream_timeout": "1m"})
    _, _, gate = hold_connection(origin, stowage)
    blob = origin.add_blob("team/app", 2 * MIB)

    started = time.monotonic()
    pull = stowage.start_pull(blob, timeout=30)

    assert (pull.status, pull.headers["Content-Length"]) == (200, str(blob.size))
    assert time.monotonic() - started < 30 and not origin.requests(blob, "GET")
    gate.open()
    pull.verify(blob)


def test_queued_client_hears_of_a_missing_blob(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 1, "upstream_timeout": "1m"})
    hold_connection(origin, stowage)

    stowage.get(make_blob().at(f"{origin.name}/team/app")).expect(404)


@pytest.mark.concurrent
def test_small_blob_takes_a_connection_from_a_large_one(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 1, "upstream_timeout": "1m"})
    large, pull, gate = hold_connection(origin, stowage)

    stowage.pull(origin.add_blob("team/app", 10 * KIB))

    gate.open()
    pull.verify(large)


@pytest.mark.concurrent
def test_first_connection_comes_before_anyones_second(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 4, "upstream_timeout": "1m"})
    large, pull, gate = hold_connection(origin, stowage, 48 * MIB)
    gate.await_hits(4)

    for _ in range(3):
        hold_connection(origin, stowage)

    gate.open()
    pull.verify(large)


@pytest.mark.concurrent
def test_pull_comes_before_warm(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 2, "upstream_timeout": "1m"})
    image = origin.add_image("team/app", layers=[make_blob(4 * MIB) for _ in range(4)])
    gates = [origin.pause_at(layer, KIB) for layer in image.layers]
    results = []
    warm = threading.Thread(
        target=lambda: results.append(stowage.command("warm", f"{origin.name}/team/app")))
    warm.start()
    wait_until(lambda: sum(gate.hits for gate in gates) >= 2)

    stowage.pull(origin.add_blob("team/app", 8 * MIB))

    origin.clear_faults()
    warm.join()
    assert results[0].returncode == 0, results[0].stderr


@pytest.mark.concurrent
@pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])
def test_clients_that_hang_up_in_the_queue_leave_nothing_behind(origin, make_stowage, tls):
    stowage = make_stowage(origin, limits={"upstream_connections": 1, "upstream_timeout": "1m"})
    held, _, _ = hold_connection(origin, stowage)
    threads = stowage.proc_status("Threads")
    blobs = [origin.add_blob("team/app", 2 * MIB) for _ in range(20)]
    pulls = [stowage.start_pull(blob, tls=tls) for blob in blobs + [held] * 10]
    wait_until(lambda: sum(download["clients"] for download in downloads(stowage)) == 31)

    for pull in pulls:
        pull.disconnect()

    wait_until(lambda: [download["clients"] for download in downloads(stowage)] == [1], timeout=10)
    # One more thread looks after the idle upstream connections.
    wait_until(lambda: stowage.proc_status("Threads") <= threads + 1, timeout=10)
    assert len(origin.requests("blobs", "GET")) == 1


@pytest.mark.concurrent
def test_download_waits_for_an_upstream_that_fetches_before_it_answers(origin, make_stowage):
    """As Nexus does. The client gives up, and its retry finds the blob."""
    stowage = make_stowage(origin, limits={"upstream_timeout": "1s"})
    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause(blob)
    for _ in range(2):
        assert "goes on waiting" in stowage.get(blob).expect(504).message

    gate.open()
    stowage.wait_until_stored(blob)

    origin.stop()
    stowage.pull(blob)


@pytest.mark.concurrent
@pytest.mark.parametrize("connections", [1, 32])
def test_request_that_is_never_answered_does_not_hold_up_the_retry(origin, make_stowage,
                                                                   connections):
    stowage = make_stowage(origin, limits={"upstream_connections": connections,
                                           "upstream_timeout": "2s"})
    blob = origin.add_blob("team/app", MIB)
    origin.hang(blob, times=1)
    stowage.get(blob).expect(504)

    stowage.pull(blob)


def test_silent_upstream_fails_queued_clients_too(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 1, "upstream_timeout": "1s"})
    blobs = [origin.add("team/app", GeneratedBlob(MIB, seed)) for seed in range(8)]
    origin.hang()

    in_parallel(lambda blob: stowage.get(blob).expect(504), blobs)
