"""Bytes, downloads and pulls as they happen, and what sets their pace."""

import json

import pytest

from harness import KIB, MIB, GeneratedBlob, in_parallel, make_blob, make_image, wait_until
from harness.disk import FaultyDisk, await_rest
from harness.status import await_item, blob_bytes, from_node, name_of, status

# More than the sockets between the server and a client hold.
LARGE = 24 * MIB


def await_pace(server, pace):
    """For a pull that is being held up. The metric grows only when a reply ends."""
    return await_item(server, "pulls", state="running", pace=pace)


def waited(server, cause):
    return server.metrics()[f'stowage_blob_wait_seconds_total{{cause="{cause}"}}']


@pytest.mark.parametrize("tls", [False, True])
def test_bytes_count_while_a_stored_blob_is_sent(stowage, tls):
    blob = stowage.push("app", GeneratedBlob(LARGE))
    pull = stowage.start_pull(blob, tls=tls)
    pull.await_bytes(2 * MIB)

    wait_until(lambda: status(stowage)["bytes"]["served_local"] >= 2 * MIB)
    assert stowage.metrics()['stowage_served_bytes_total{origin="local"}'] < LARGE
    pull.verify(blob)
    wait_until(lambda: status(stowage)["bytes"]["served_local"] == LARGE)


def test_savings_agree_with_the_hit_rate_and_outlive_a_restart(stowage, origin):
    assert status(stowage)["savings"]["hit_rate"] is None
    blob = origin.add_blob("app", MIB)
    gate = origin.pause_at(blob, MIB // 2)
    pulls = [stowage.start_pull(blob) for _ in range(4)]
    for pull in pulls:
        pull.await_bytes(MIB // 2)

    # Each of the four missed the cache, but only one needed a download.
    wait_until(lambda: status(stowage)["savings"]["served"] == 2 * MIB)
    assert status(stowage)["savings"]["hit_rate"] == 0.75
    gate.open()
    for pull in pulls:
        pull.verify(blob)
    stowage.wait_until_stored(blob)
    since = status(stowage)["savings"]["since"]

    stowage.restart().pull(blob)

    expected = {"since": since, "served": 5 * MIB, "fetched": MIB, "saved": 4 * MIB,
                "hit_rate": 0.8}
    wait_until(lambda: status(stowage)["savings"] == expected)
    assert status(stowage)["bytes"]["served_upstream"] == MIB


def test_every_download_is_listed_with_its_clients(make_stowage, origin):
    server = make_stowage(origin, limits={"upstream_connections": 2})
    blobs = [origin.add_blob("app") for _ in range(120)]
    origin.pause(lambda request: request.method == "GET")

    for blob in blobs + blobs[:1]:
        server.start_pull(blob)

    totals = {"count": 120, "rate": 0, "clients": 121}
    wait_until(lambda: status(server)["download_totals"] == totals)
    downloads = {item["digest"]: item for item in status(server)["downloads"]}
    assert downloads.keys() == {blob.digest for blob in blobs}
    assert downloads[blobs[0].digest]["clients"] == 2
    wait_until(lambda: [item["pace"] for item in status(server)["downloads"]].count("queue") == 118)


def test_a_download_has_a_rate_and_a_time_left(stowage, origin):
    blob = origin.add_blob("app", 4 * MIB)
    origin.rate = 500 * KIB
    stowage.start_pull(blob).await_bytes(400 * KIB)

    download = await_item(stowage, "downloads", size=blob.size, clients=1, source="upstream",
                          source_name="origin.test", pace="upstream")

    assert 0 < download["rate"] < 1.3 * origin.rate
    assert abs(download["seconds_left"] - (blob.size - download["arrived"]) / download["rate"]) < 1
    origin.rate = None


def test_pulls_are_listed_by_node_and_image_with_their_sources(stowage, origin):
    image = origin.add_image("app", "v1", layers=[64 * KIB, 8 * KIB])
    size, nothing = blob_bytes(image), dict.fromkeys(["store", "upstream", "peer", "bucket"], 0)
    stowage.pull(image, source="127.0.0.2")
    await_rest(stowage)
    from_node(stowage, "203.0.113.9, 10.0.0.3").pull(image)

    whole = {"image": name_of(image), "state": "done", "layers": 3, "bytes": size, "size": size}
    await_item(stowage, "pulls", node="127.0.0.2", sources=nothing | {"upstream": size}, **whole)
    await_item(stowage, "pulls", node="10.0.0.3", sources=nothing | {"store": size}, **whole)
    await_item(stowage, "rollouts", image=name_of(image), nodes=2, done=2, bytes=2 * size)
    assert status(stowage)["pull_count"] == 2


def test_a_pull_by_containerd_is_one_pull(containerd, stowage, origin):
    image = origin.add_image("app", "v1")
    containerd.mirror(origin.name, stowage.url)

    containerd.pull(name_of(image))

    await_item(stowage, "pulls", image=name_of(image), state="done", bytes=blob_bytes(image))
    assert (status(stowage)["pull_count"], status(stowage)["failures"]) == (1, [])


def test_a_resumed_layer_makes_up_for_the_one_that_was_cut(stowage):
    blob = stowage.push("app", GeneratedBlob(LARGE))
    pull = stowage.start_pull(blob)
    pull.await_bytes(KIB)
    pull.disconnect()
    await_item(stowage, "pulls", state="failed", size=LARGE)

    stowage.get(blob, headers={"Range": f"bytes={KIB}-"}).expect(206)

    await_item(stowage, "pulls", state="done", layers=1)


def test_a_slow_upstream_sets_the_pace(stowage, origin):
    blob = origin.add_blob("app", MIB)
    gate = origin.pause_at(blob, 100 * KIB)
    pull = stowage.start_pull(blob)

    shown = await_pace(stowage, "upstream")

    assert shown["size"] == MIB and shown["bytes"] <= 100 * KIB
    gate.open()
    pull.verify(blob)
    wait_until(lambda: waited(stowage, "upstream") >= 0.2)


def test_the_queue_sets_the_pace(make_stowage, origin):
    server = make_stowage(origin, limits={"upstream_connections": 1})
    first, second = origin.add_blob("first"), origin.add_blob("second")
    gate = origin.pause(first)
    server.start_pull(first)
    gate.await_hits()
    pull = server.start_pull(second)

    assert await_pace(server, "queue")["image"] == "origin.test/second"

    await_item(server, "pulls", image="origin.test/first", pace="upstream")
    gate.open()
    pull.verify(second)
    wait_until(lambda: waited(server, "queue") >= 0.2)


@pytest.mark.parametrize("tls", [False, True])
def test_slow_reads_from_the_disk_set_the_pace(make_stowage, tls):
    server = make_stowage(start=False)
    disk = FaultyDisk(server)
    blob = server.serve().push("app", make_blob(MIB))

    with disk.slow(read=60):
        pull = server.start_pull(blob, tls=tls)
        await_pace(server, "disk")

    pull.verify(blob)
    await_item(server, "pulls", bytes=MIB, pace="disk")
    wait_until(lambda: waited(server, "disk") >= 0.2)


def test_slow_writes_to_the_disk_set_the_pace(make_stowage, origin):
    server = make_stowage(origin, start=False)
    disk = FaultyDisk(server)
    blob = origin.add_blob("app", 2 * MIB)
    server.serve()

    with disk.slow(write=60):
        server.pull(blob)

    await_item(server, "pulls", bytes=blob.size, pace="disk")


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_slow_client_sets_the_pace(stowage, origin, is_stored):
    blob = origin.add("app", GeneratedBlob(LARGE))
    if is_stored:
        from_node(stowage, "10.0.0.1").pull(blob)
        await_rest(stowage)
    pull = from_node(stowage, "10.0.0.2").start_pull(blob)

    shown = await_item(stowage, "pulls", node="10.0.0.2", state="running", pace="client")

    assert 0 < shown["bytes"] < shown["size"] == LARGE
    pull.verify(blob)
    wait_until(lambda: waited(stowage, "client") >= 0.2)


def test_the_command_prints_the_same(stowage, origin):
    done = origin.add_image("done", "v1")
    stowage.pull(done)
    slow = origin.add_image("slow", "v2", layers=[make_blob(MIB)])
    origin.pause_at(slow.layers[0], 256 * KIB)
    for address in "10.0.0.1", "10.0.0.2":
        node = from_node(stowage, address)
        node.get(slow.tag_path).expect(200)
        node.start_pull(slow.layers[0]).await_bytes(256 * KIB)
    stowage.get("/v2/origin.test/app/manifests/typo").expect(404)
    await_item(stowage, "pulls", image=name_of(done), state="done")
    await_item(stowage, "rollouts", pace="upstream")

    rows = [" ".join(line.split()) for line in stowage.command("status").stdout.splitlines()]

    def has_row(start, end=""):
        return any(row.startswith(start) and row.endswith(end) for row in rows)

    assert has_row("origin.test up"), rows
    assert has_row("origin.test/app:typo 127.0.0.1 1") and has_row("Fix: check the image's name")
    assert has_row(f"origin.test/slow@{slow.layers[0].digest[:19]} 256.0 KiB of 1.0 MiB",
                   "2 origin.test upstream"), rows
    assert has_row("origin.test/slow:v2 0 of 2 0 512.0 KiB of 2.0 MiB upstream 100% upstream")
    assert has_row("origin.test/slow:v2 10.0.0.2 running", "upstream 100% upstream")
    assert has_row("origin.test/done:v1 127.0.0.1 done")
    assert json.loads(stowage.command("status", "--json").stdout).keys() == status(stowage).keys()
    assert stowage.command("status", "extra").returncode == 2


@pytest.mark.concurrent
def test_pulls_and_polls_may_race(stowage, origin):
    images = [origin.add_image(f"app{number}") for number in range(4)]

    def pull_and_poll(number):
        for image in images:
            from_node(stowage, f"10.0.0.{number}").pull(image)
            status(stowage)

    in_parallel(pull_and_poll, range(8))

    for image in images:
        await_item(stowage, "rollouts", image=name_of(image), nodes=8, done=8,
                   bytes=8 * blob_bytes(image))


def test_the_number_of_pulls_is_bounded_and_a_running_one_stays(stowage):
    large = stowage.push("large", GeneratedBlob(LARGE))
    image = stowage.push("app", make_image(), "v1")
    pull = stowage.start_pull(large)
    pull.await_bytes(KIB)
    connection = stowage.connection()

    for number in range(2100):
        connection.request("HEAD", image.tag_path,
                           headers={"X-Forwarded-For": f"10.0.{number // 256}.{number % 256}"})
        assert connection.getresponse().read() == b""

    await_item(stowage, "pulls", image="large", state="running")
    assert (status(stowage)["pull_count"], len(status(stowage)["pulls"])) == (2048, 200)
    pull.verify(large)
