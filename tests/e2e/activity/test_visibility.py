"""Who sees which activity, and what nodes report."""

import time

import pytest

from harness import KIB, MIB, basic, bearer, make_blob, wait_until, write_htpasswd
from harness.status import await_item, from_node, name_of, report_node, status


@pytest.fixture
def guarded(make_stowage, origin, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"root": "pw", "ann": "pw"})
    return make_stowage(origin, auth={"htpasswd": users, "rules": [
        {"users": ["root"], "repositories": ["*"], "allow": ["pull", "admin"]},
        {"users": ["ann"], "repositories": ["origin.test/open"], "allow": ["pull"]},
    ]})


def start_activity(client, origin, repo):
    """Leaves a download, a rollout with two pulls, and a failure."""
    image = origin.add_image(repo, layers=[make_blob(MIB)])
    origin.pause_at(image.layers[0], KIB)
    for address in "10.0.0.1", "10.0.0.2":
        from_node(client, address).get(image.tag_path).expect(200)
        from_node(client, address).start_pull(image.layers[0]).await_bytes(KIB)
    client.get(f"/v2/{image.name}/manifests/typo").expect(404)
    await_item(client, "failures", image=f"{image.name}:typo")


def counts(reply):
    return ([len(reply[key]) for key in ("downloads", "rollouts", "pulls", "failures")],
            reply["pull_count"], reply["download_totals"]["count"])


def test_a_user_sees_only_what_she_may_pull(guarded, origin):
    root, ann = guarded.client(basic("root", "pw")), guarded.client(basic("ann", "pw"))
    start_activity(root, origin, "open")
    start_activity(root, origin, "secret")
    ann.get("/v2/origin.test/refused/manifests/v1").expect(403)
    guarded.get("/v2/origin.test/refused/manifests/v1").expect(401)

    assert counts(status(root)) == ([2, 2, 6, 2], 6, 2) and "refused" not in str(status(root))
    assert counts(status(ann)) == ([1, 1, 3, 1], 3, 1) and "secret" not in str(status(ann))
    output = guarded.command("status", env={"STOWAGE_USER": "ann", "STOWAGE_PASSWORD": "pw"}).stdout
    assert "origin.test/open" in output and "secret" not in output
    assert "STOWAGE_USER" in guarded.command("status").stderr


def test_only_admins_see_a_passthrough_upstreams_activity(make_stowage, origin):
    server = make_stowage(upstreams={origin.name: origin.upstream(passthrough=True)})
    start_activity(server, origin, "secret")

    assert counts(status(server)) == ([1, 1, 3, 1], 3, 1)
    assert "secret" not in str(status(from_node(server, "10.0.0.9")))


def test_only_admins_see_public_addresses_and_a_nodes_details(stowage, origin):
    image = origin.add_image("app")
    visitor = from_node(stowage, "10.0.0.9")
    from_node(stowage, "2a00::7").pull(image)
    report_node(visitor, "node-9", "files_wrong", "/etc/private is read-only").expect(200)

    await_item(stowage, "pulls", node="2a00::7")
    await_item(visitor, "pulls", node="a public address")
    assert "/etc/private" in str(status(stowage)) and "/etc/private" not in str(status(visitor))


def test_an_agent_names_its_node_and_says_when_it_bypasses_the_cache(stowage, origin):
    first, second = from_node(stowage, "10.0.0.1"), from_node(stowage, "10.0.0.2")
    image = origin.add_image("app")
    first.pull(image)
    report_node(first, "gpu-1").expect(200)
    report_node(second, "gpu-2", "restart_needed").expect(200)

    await_item(stowage, "pulls", node="gpu-1", image=name_of(image))
    nodes = status(stowage)["nodes"]
    assert (nodes["count"], nodes["bypassing"], nodes["silent"]) == (2, 1, 0)
    assert [(node["name"], node["state"], node["reason"]) for node in nodes["problems"]] \
        == [("gpu-2", "bypassing", "restart_needed")]

    report_node(first, "gpu-2").expect(200)
    assert status(stowage)["nodes"]["bypassing"] == 1
    report_node(second, "gpu-2").expect(200)
    assert status(stowage)["nodes"]["problems"] == []


@pytest.mark.long
@pytest.mark.timeout(200)
def test_after_two_minutes_a_node_is_silent_and_savings_outlive_a_kill(stowage, origin):
    blob = origin.add_blob("app", MIB)
    stowage.pull(blob)
    stowage.pull(blob)
    report_node(stowage, "gpu-1").expect(200)

    [node] = wait_until(lambda: time.sleep(1) or status(stowage)["nodes"]["problems"], timeout=150)

    assert (node["name"], node["state"]) == ("gpu-1", "silent")
    assert (status(stowage)["nodes"]["silent"], status(stowage)["nodes"]["bypassing"]) == (1, 0)
    stowage.kill()
    assert status(stowage.serve())["savings"]["saved"] == MIB


def test_a_report_needs_a_login_and_a_plain_name(guarded):
    ann = guarded.client(basic("ann", "pw"))
    token = ann.get("/token?scope=registry:status:view").json()["token"]

    report_node(guarded, "node").expect(401)
    report_node(guarded, "node", headers=bearer(token)).expect(401)
    report_node(ann, "node", headers={"Origin": "http://page.test"}).expect(403)
    assert "letters" in report_node(ann, "<b>node</b>").expect(400).message
    for body in b"", b"[]", b'{"name": "node"}':
        ann.post("/api/v1/nodes", body=body).expect(400)
    assert status(ann)["nodes"]["count"] == 0


def test_the_number_of_nodes_is_bounded(stowage):
    connection = stowage.connection()
    report = '{"name": "n%d", "runtime": "crio", "uses_cache": false, "reason": "cache_down"}'
    for number in range(4096):
        connection.request("POST", "/api/v1/nodes", report % number)
        assert connection.getresponse().read().strip() == b"{}"

    assert "limit" in report_node(stowage, "one-more").expect(429).message
    report_node(stowage, "n7").expect(200)
    nodes = status(stowage)["nodes"]
    assert (nodes["count"], nodes["bypassing"], len(nodes["problems"])) == (4096, 4095, 200)


def test_messages_stay_text_in_a_terminal(stowage, origin):
    message = "a\x1b[2Jb\x9b31mc\nFAKE\td %s%n \u00e9" + "\u20ac" * 400
    origin.fail(403, body={"errors": [{"code": "DENIED", "message": message}]})
    stowage.get("/v2/origin.test/app/manifests/v1").expect(403)
    report_node(stowage, "node", "files_wrong", message).expect(200)
    await_item(stowage, "failures", image="origin.test/app:v1")

    for flags in (), ("--json",):
        output = stowage.command("status", *flags, check=True).stdout
        assert output.count("%s%n") >= 2 and "\nFAKE" not in output
        assert output.replace("\n", "").isprintable()
