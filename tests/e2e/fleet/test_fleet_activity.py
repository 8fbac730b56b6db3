"""Each member shows the activity of the whole fleet."""

import signal

import pytest

from harness import KIB, MIB, make_blob, wait_until
from harness.status import await_item, blob_bytes, from_node, name_of, report_node, status


def members(server):
    return {member["address"]: member for member in status(server)["peers"]["members"]}


@pytest.mark.concurrent
def test_a_rollout_is_followed_across_nodes(make_fleet, origin):
    fleet = make_fleet(3, origin)
    image = origin.add_image("app", "v1", layers=[make_blob(MIB)])
    layer, size = image.layers[0], blob_bytes(image)
    origin.rate = 20 * KIB
    pulls = []
    for number, member in enumerate(fleet):
        report_node(member, f"node-{number}").expect(200)
        member.get(image.tag_path).expect(200)
        member.pull(image.config)
        pulls.append(member.start_pull(layer))
        pulls[-1].await_bytes(KIB)

    rollout = await_item(fleet[0], "rollouts", image=name_of(image), nodes=3, running=3,
                         size=3 * size, pace="upstream")
    assert rollout["bytes"] < size and rollout["slowest"].startswith("node-")
    assert await_item(fleet[2], "downloads", source="peer")["source_name"] in fleet.addresses
    await_item(from_node(fleet[2], "10.0.0.9"), "downloads", source="peer", source_name=None)
    wait_until(lambda: [item["downloads"] for item in members(fleet[1]).values()] == [1, 1, 1])

    origin.rate = None
    for pull in pulls:
        pull.verify(layer)
    for member in fleet:
        await_item(member, "rollouts", done=3, bytes=3 * size, slowest=None,
                   sources={"store": 0, "upstream": size, "peer": 2 * size, "bucket": 0})
    assert {pull["node"] for pull in status(fleet[1])["pulls"]} == {"node-0", "node-1", "node-2"}


def test_a_pull_that_a_load_balancer_spreads_is_one_pull(make_fleet, origin):
    first, second = (from_node(member, "10.0.0.7") for member in make_fleet(2, origin))
    image = origin.add_image("app", "v1")

    first.get(image.tag_path).expect(200)
    for client, blob in zip((second, first, second), image.blobs):
        client.pull(blob)

    await_item(first, "pulls", image=name_of(image), layers=3, bytes=blob_bytes(image))
    assert status(first)["pull_count"] == 1


def test_members_show_each_others_trouble(make_fleet, origin):
    fleet = make_fleet(3, origin)
    report_node(fleet[1], "gpu-1", "restart_needed").expect(200)
    origin.fail(403, headers={"Content-Type": "text/html"}, body="<html>Blocked</html>")
    fleet[1].get("/v2/origin.test/app/manifests/v1").expect(403)

    await_item(fleet[0], "failures", image="origin.test/app:v1", node="gpu-1", kind="upstream")
    assert [node["name"] for node in status(fleet[0])["nodes"]["problems"]] == ["gpu-1"]
    assert any(member["failing_upstreams"] for member in members(fleet[0]).values())
    assert all(member["version"] for member in members(fleet[0]).values())

    fleet[2].signal(signal.SIGSTOP)
    try:
        wait_until(lambda: members(fleet[0])[fleet.addresses[2]]["state"] == "down")
        rows = [line.split()[:2] for line in fleet[0].command("status").stdout.splitlines()]
    finally:
        fleet[2].signal(signal.SIGCONT)
    assert [fleet.addresses[2], "down"] in rows and ["gpu-1", "containerd"] in rows
