"""Several ranges at once, files that shrink under a reply, hang-ups, and reasons for failures."""

import email
import os
import re

import pytest

from harness import KIB, MIB, GeneratedBlob, Truncated, make_blob, wait_until

MAX_RANGES = 1024

both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])


def asking(ranges):
    return {"Range": "bytes=" + ",".join(f"{first}-{last}" for first, last in ranges)}


def assert_parts(response, blob, ranges):
    kind = response.expect(206).headers["Content-Type"]
    assert kind.startswith("multipart/byteranges; boundary=")
    assert response.headers["Content-Length"] == str(len(response.body))
    message = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + response.body)
    parts = message.get_payload()
    assert not message.defects
    assert [part["Content-Range"] for part in parts] == [
        f"bytes {first}-{last}/{blob.size}" for first, last in ranges]
    for part, (first, last) in zip(parts, ranges):
        assert part.get_payload(decode=True) == blob.read(first, last + 1)


@pytest.mark.parametrize("state", ["stored", "cold", "cold, upstream without ranges", "unstorable"])
def test_several_ranges_come_as_parts_in_the_order_asked(origin, make_stowage, state):
    stowage = make_stowage(origin, **({"max_size": "4MiB"} if state == "unstorable" else {}))
    blob = origin.add_blob("team/app", 20 * MIB)
    origin.ranges = "without" not in state
    if state == "stored":
        stowage.pull(blob)
        stowage.wait_until_stored(blob)
    ranges = [(19 * MIB, 19 * MIB + 300 * KIB), (0, 99), (100, 199), (5000, 5000),
              (blob.size - 7, blob.size - 1)]

    for tls in False, True:
        assert_parts(stowage.get(blob, headers=asking(ranges), tls=tls), blob, ranges)


def test_ranges_are_limited_in_number_and_in_sum(stowage):
    blob = stowage.push("app", make_blob(MIB))
    many = [(start, start + 9) for start in range(0, 1000 * (MAX_RANGES + 1), 1000)]

    assert_parts(stowage.get(blob, headers=asking(many[:-1])), blob, many[:-1])
    for ranges in many, [(0, MIB - 2)] * 2:
        assert stowage.get(blob, headers=asking(ranges)).expect(200).body == blob.data


def test_ranges_past_the_end_are_left_out(stowage):
    blob = stowage.push("app", make_blob(1000))

    one = stowage.get(blob, headers=asking([(2000, 2999), (5, 9)])).expect(206)

    assert (one.headers["Content-Range"], one.body) == ("bytes 5-9/1000", blob.data[5:10])
    stowage.get(blob, headers=asking([(2000, 2999), (1000, 1001)])).expect(416)


@both_schemes
@pytest.mark.parametrize("headers", [{}, asking([(0, 9), (20, 30 * MIB)])], ids=["whole", "parts"])
def test_blob_truncated_while_it_is_sent_ends_the_reply_and_is_fetched_again(origin, stowage, tls,
                                                                             headers):
    blob = origin.add("team/app", GeneratedBlob(32 * MIB))
    stowage.pull(blob)
    stowage.wait_until_stored(blob)
    stowage.restart()
    pull = stowage.start_pull(blob, tls=tls, headers=headers)
    pull.await_bytes(1)

    os.truncate(stowage.blob_file(blob), MIB)

    with pytest.raises(Truncated):
        pull.finish()
    stowage.wait_for_log("damaged blob")
    stowage.wait_for_log("request .*was truncated while it was being sent")
    stowage.pull(blob)


@pytest.mark.concurrent
@both_schemes
@pytest.mark.parametrize("stage", ["headers", "body"])
def test_clients_that_hang_up_while_they_wait_are_freed(origin, make_stowage, tls, stage):
    stowage = make_stowage(origin, limits={"upstream_timeout": "1m"})
    blob = origin.add_blob("team/app", MIB)
    if stage == "body":
        origin.pause_at(blob, KIB)
    else:
        origin.hang("blobs")
    stayer = stowage.start_pull(blob)
    wait_until(lambda: origin.requests("blobs"))
    threads = stowage.proc_status("Threads")
    pulls = [stowage.start_pull(blob, tls=tls) for _ in range(10)]
    wait_until(lambda: stowage.get("/api/v1/status").json()["downloads"][0]["clients"] == 11)

    for pull in pulls:
        pull.disconnect()

    stowage.wait_for_log("the connection was cut", 10, timeout=8)
    wait_until(lambda: stowage.proc_status("Threads") <= threads, timeout=8)
    assert not re.search(r"status=5\d\d", stowage.log)
    stayer.disconnect()


def test_failed_head_of_a_manifest_gives_its_reason_in_the_status_line(origin, stowage):
    image = origin.add_image("team/app")
    origin.stop()

    pull = stowage.start("HEAD", image.tag_path)

    assert pull.status == 502 and pull.headers["Docker-Distribution-API-Version"]
    assert re.fullmatch(r"Bad Gateway \(Stowage: .*origin\.test.*\)", pull.await_headers().reason)


@pytest.mark.parametrize("version", ["1.6", "1.7", "2"])
def test_containerd_reports_the_reason(make_containerd, origin, stowage, version):
    origin.add_image("team/app", "v1")
    origin.stop()
    node = make_containerd(version)
    node.mirror(origin.name, f"https://{stowage.address}", stowage.ca_file, fallback=origin.url)

    failure = node.pull("origin.test/team/app:v1", check=False)

    assert re.search(r"Stowage: .*origin\.test.*cannot reach", failure.stderr.splitlines()[-1])
