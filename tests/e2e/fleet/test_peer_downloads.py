"""Members pass a blob to each other while it arrives, and survive each other's failures."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import KIB, MIB, GeneratedBlob, Truncated, make_image, wait_until
from harness.fleet import received_from_peers

SIZE = 4 * MIB
PROBE_RANGE = f"bytes=0-{256 * KIB - 1}"


def start_chain(fleet, origin, blob, members=None):
    """Each member in turn gets the first half of the blob. Returns the gate and their pulls."""
    gate = origin.pause_at(blob, blob.size // 2)
    # A member without bytes for a second probes the upstream, and leaves the chain if it is fast.
    origin.pause(lambda request: request.headers.get("Range") == PROBE_RANGE)
    pulls = []
    for member in members or fleet:
        pulls.append(member.start_pull(blob))
        wait_until(lambda: [download["arrived"] for download in downloads(member)]
                   == [blob.size // 2], "the first half")
    return gate, pulls


def downloads(member):
    return member.get("/api/v1/status").json()["downloads"]


def pull_everywhere(members, content):
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(lambda member: member.pull(content), members))


@pytest.mark.concurrent
def test_a_herd_costs_one_copy_and_few_questions(make_fleet, origin):
    fleet = make_fleet(6, origin, peers={"tag_ttl": "1m"})
    image = origin.add_image("app", layers=[SIZE, KIB, MIB])

    pull_everywhere(fleet, image)

    assert [origin.bytes_sent(blob) for blob in image.blobs] == [blob.size for blob in image.blobs]
    assert len(origin.requests("manifests")) <= 3


@pytest.mark.concurrent
def test_members_form_a_chain_while_the_blob_arrives(make_fleet, origin):
    fleet, blob = make_fleet(4, origin), origin.add_blob("app", SIZE)

    gate, pulls = start_chain(fleet, origin, blob)

    assert [fleet.source_of(member, blob) for member in fleet] == [None, *fleet[:3]]
    pulls[-1].await_bytes(SIZE // 2)
    gate.open()
    assert [pull.finish() for pull in pulls] == [blob.data] * 4
    assert origin.bytes_sent(blob) == SIZE
    assert [received_from_peers(member) for member in fleet] == [0, SIZE, SIZE, SIZE]


def test_a_member_prefers_its_own_zone(make_fleet, origin):
    fleet, blob = make_fleet(4, origin, start=False), origin.add_blob("app", SIZE)
    for member, zone in zip(fleet, "abab"):
        member.env["STOWAGE_PEERS_ZONE"] = zone
        member.serve()

    start_chain(fleet, origin, blob)

    # The branch at the first member becomes one chain that crosses between the zones once.
    wait_until(lambda: [fleet.source_of(member, blob) for member in fleet]
               == [None, fleet[2], fleet[0], fleet[1]], "one chain")


@pytest.mark.concurrent
@pytest.mark.parametrize("lost", [[0], [1], [0, 2]], ids=str)
def test_a_download_goes_on_from_its_offset_when_members_die(make_fleet, origin, lost):
    fleet, blob = make_fleet(5, origin), origin.add_blob("app", SIZE)
    gate, pulls = start_chain(fleet, origin, blob)

    for index in lost:
        fleet[index].kill()
    survivors = [index for index in range(5) if index not in lost]
    wait_until(lambda: all(fleet.source_of(fleet[index], blob) not in [fleet[i] for i in lost]
                           for index in survivors), "new sources")
    gate.open()

    assert [pulls[index].finish() for index in survivors] == [blob.data] * len(survivors)
    resumed = [request.headers["Range"] for request in origin.requests(blob, "GET")[1:]]
    assert [asked for asked in resumed if asked != PROBE_RANGE] \
        == ([f"bytes={SIZE // 2}-"] if 0 in lost else [])
    assert all(received_from_peers(fleet[index]) <= SIZE for index in survivors)


def test_a_source_that_hangs_is_left(make_fleet, origin):
    fleet, blob = make_fleet(3, origin), origin.add_blob("app", SIZE)
    gate, pulls = start_chain(fleet, origin, blob)

    fleet[1].signal(signal.SIGSTOP)
    gate.open()
    try:
        assert pulls[2].finish() == blob.data
    finally:
        fleet[1].signal(signal.SIGCONT)

    assert fleet.source_of(fleet[2], blob) is fleet[0]
    assert pulls[1].finish() == blob.data


def test_a_late_member_takes_no_upstream_bytes_even_if_all_have_restarted(make_fleet, origin):
    fleet, image = make_fleet(3, origin), origin.add_image("app")
    fleet[0].pull(image)
    for blob in image.blobs:
        fleet[0].wait_until_stored(blob)
    for member in fleet:
        member.restart()
    origin.log.clear()

    pull_everywhere(fleet[1:], image)

    assert not origin.requests(method="GET") and not origin.requests("blobs")


@pytest.mark.parametrize("fault", ["close", "hang"])
def test_what_any_member_holds_is_pulled_on_all_in_an_outage(make_fleet, origin, fault):
    fleet, image = make_fleet(4, origin), origin.add_image("app")
    fleet[0].pull(image)
    for blob in image.blobs:
        fleet[0].wait_until_stored(blob)
    for member in fleet[1:]:
        member.stop()
        member.serve(data_dir="empty")
    getattr(origin, fault)()

    for member in fleet[1:]:
        member.head(image.layers[0]).expect(200)
        member.pull(image)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["close", "hang"])
def test_an_outage_reaches_holders_beyond_those_asked_first(make_fleet, origin, fault):
    fleet = make_fleet(24, origin)
    images = [origin.add_image(f"app{number}") for number in range(12)]
    alone = fleet[0].config["peers"]
    fleet[0].restart(peers=None)
    for image in images:
        fleet[0].pull(image)
    fleet[0].restart(peers=alone)
    getattr(origin, fault)()

    for image in images:
        fleet[1].pull(image)


def test_a_moved_tag_is_seen_on_every_member(make_fleet, origin):
    fleet = make_fleet(3, origin, peers={"tag_ttl": "0s"})
    pull_everywhere(fleet, origin.add_image("app"))

    moved = origin.add_image("app")
    pull_everywhere(fleet, moved)
    origin.remove_tag("app", "latest")

    for member in fleet:
        member.get(moved.tag_path).expect(404)


def test_a_head_costs_the_fleet_one_head(make_fleet, origin):
    fleet, image = make_fleet(3, origin, peers={"tag_ttl": "1m"}), origin.add_image("app")

    for member in fleet:
        assert member.head(image.tag_path).headers["Docker-Content-Digest"] == image.digest

    assert [request.method for request in origin.requests("manifests")] == ["HEAD"]


@pytest.mark.concurrent
def test_a_blob_larger_than_the_folders_passes_through(make_fleet, origin):
    fleet = make_fleet(3, origin, max_size="8MiB")
    blob = origin.add("app", GeneratedBlob(48 * MIB))
    gate = origin.pause(blob)
    pulls = []
    for member in fleet:
        pulls.append(member.start_pull(blob))
        member.wait_for_log("download source")

    gate.open()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda pull: pull.verify(blob), pulls))

    assert origin.bytes_sent(blob) == blob.size
    assert not fleet.holders(blob)


def damage(member, blob):
    member.pull(blob)
    member.wait_until_stored(blob)
    with member.blob_file(blob).open("r+b") as file:
        file.write(bytes([blob.read(0, 1)[0] ^ 1]))


@pytest.mark.concurrent
def test_wrong_bytes_drop_their_supplier_and_never_reach_the_client(make_fleet, origin):
    fleet, blob = make_fleet(2, origin), origin.add_blob("app", 256 * KIB)
    damage(fleet[0], blob)

    fleet[1].pull(blob)

    fleet[1].wait_for_log(f"{fleet[0].address} sent wrong bytes")
    wait_until(lambda: fleet.holders(blob) == [fleet[1]], "the damaged copy to go")
    fleet[0].pull(blob)
    assert origin.bytes_sent(blob) == 2 * blob.size


def test_a_large_blob_with_wrong_bytes_is_cut_off_and_fetched_again(make_fleet, origin):
    fleet, blob = make_fleet(2, origin), origin.add("app", GeneratedBlob(65 * MIB))
    damage(fleet[0], blob)

    with pytest.raises(Truncated):
        fleet[1].start_pull(blob).finish()

    fleet[1].wait_until_stored(blob)
    fleet[1].pull(blob)


def test_a_missing_blob_is_a_404_on_every_member(make_fleet, origin):
    fleet, blob = make_fleet(3, origin), origin.add_blob("app")
    origin.remove("app", blob)

    pulls = [member.start_pull(blob) for member in fleet]

    assert [pull.status for pull in pulls] == [404] * 3


def test_containerd_pulls_through_a_member_that_has_only_peers(make_containerd, registry,
                                                               make_fleet):
    fleet, image = make_fleet(2, registry), registry.add("app", make_image([MIB, KIB]), "1")

    for member in fleet:
        node = make_containerd()
        node.mirror(registry.name, member.url)
        node.pull(f"{image.name}:1")
        assert node.digest(f"{image.name}:1") == image.digest
        registry.stop()
