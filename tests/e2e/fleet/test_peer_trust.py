"""Who may use the peer route, and what clients may have through peers."""

import re
import socket
import threading

import pytest

from harness import KIB, basic, run_stowage, wait_until
from harness.fleet import KEY, received_from_peers

CAROL, DAVE = basic("carol", "her secret"), basic("dave", "his own")


def cache(member, image, **options):
    member.pull(image, **options)
    for blob in image.blobs:
        member.wait_until_stored(blob)
    return image


def test_the_route_exists_only_in_a_fleet_and_needs_the_key(make_fleet, stowage, origin):
    member, = make_fleet(1, origin)

    stowage.post("/peer/v1", body=b"").expect(404)
    for body in b"", b'{"op": "images"}', b"QUJD" * 40:
        assert "members of a fleet" in member.post("/peer/v1", body=body).expect(403).message


def test_a_member_with_another_key_learns_nothing_and_still_pulls(make_fleet, origin, tmp_path):
    fleet, blob = make_fleet(2, origin), origin.add_blob("app")
    (tmp_path / "other.key").write_text("a key that the others do not have")
    fleet[1].restart(peers=fleet[1].config["peers"] | {"key_file": tmp_path / "other.key"})
    fleet[0].pull(blob)

    fleet[1].pull(blob)

    assert received_from_peers(fleet[1]) == 0
    other, = [member for member in fleet[1].get("/api/v1/status").json()["peers"]["members"]
              if member["state"] != "self"]
    assert other["state"] == "down" and "the same peers.key_file" in other["problem"]
    assert fleet[1].metrics()["stowage_peer_members_down"] == 1


@pytest.mark.parametrize("saved", ["\ufeff" + KEY, KEY.strip(), KEY.replace("\n", " \r\n\r\n")],
                         ids=["BOM", "no newline", "CRLF"])
def test_a_key_file_as_editors_save_it_is_the_same_key(make_fleet, origin, tmp_path, saved):
    fleet, blob = make_fleet(2, origin), origin.add_blob("app")
    (tmp_path / "saved.key").write_bytes(saved.encode())
    fleet[1].restart(peers=fleet[1].config["peers"] | {"key_file": tmp_path / "saved.key"})

    for member in fleet:
        member.pull(blob)

    assert origin.bytes_sent(blob) == blob.size


def test_a_captured_request_shows_nothing_and_cannot_be_used_again(make_fleet, origin):
    captured = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        def capture():
            with listener.accept()[0] as connection:
                captured.append(connection.recv(64 * KIB))

        fleet, blob = make_fleet(2, origin, start=False), origin.add_blob("secret-project")
        fleet[0].serve()
        fleet[1].serve(peers=fleet[1].config["peers"]
                       | {"members": ["%s:%d" % listener.getsockname()]})
        thread = threading.Thread(target=capture)
        thread.start()
        fleet[1].pull(blob)
        thread.join()

    body = captured[0].partition(b"\r\n\r\n")[2]
    assert body and not re.search(rb"secret-project|sha256|members of a test", captured[0])
    # The first copy is answered with a sealed refusal, since it was meant for another member.
    fleet[0].post("/peer/v1", body=body).expect(200)
    fleet[0].post("/peer/v1", body=body).expect(403)
    assert fleet[0].get("/api/v1/status").json()["peers"]["sent"] == 0


def test_members_use_tls_with_a_shared_ca(make_fleet, origin, ca):
    fleet = make_fleet(2, origin, tls={"ca_cert": ca.cert, "ca_key": ca.key}, peers={"tls": True})
    blob = origin.add_blob("app")

    for member in fleet:
        member.pull(blob)

    assert origin.bytes_sent(blob) == blob.size
    assert "peers.tls" in fleet[0].post("/peer/v1", body=b"").expect(403).message
    assert fleet[0].metrics()['stowage_connections_total{transport="user_tls"}'] > 0


@pytest.mark.parametrize("peers, message", [
    ("{members: [a.lan]}", "members needs key_file"),
    ("{key_file: peer.key}", "key_file needs members"),
    ("{members: [a.lan], key_file: peer.key, tls: true}", "a common CA"),
    ("{members: [a.lan/v1], key_file: peer.key}", "a member has no path"),
    ("{members: [a.lan], key_file: peer.key, zone: 'a b'}", "no name of a zone"),
])
def test_a_wrong_setting_is_named(tmp_path, peers, message):
    (tmp_path / "peer.key").write_text(KEY)
    (tmp_path / "config.yaml").write_text(f"peers: {peers}\n")

    done = run_stowage("check", "--config", tmp_path / "config.yaml")

    assert done.returncode == 2 and message in done.stderr


def test_a_blob_is_not_served_through_a_repository_that_lacks_it(make_fleet, origin):
    fleet, blob = make_fleet(2, origin), origin.add_blob("app")
    fleet[0].pull(blob)
    fleet[0].wait_until_stored(blob)

    fleet[1].get(blob.at(f"{origin.name}/other")).expect(404)
    fleet[1].head(blob.at(f"{origin.name}/other")).expect(404)
    fleet[1].pull(origin.add("copy", blob))

    assert origin.bytes_sent(blob) == blob.size


@pytest.fixture
def private_fleet(make_fleet, origin):
    origin.require_token({"carol": "her secret", "dave": "his own"}, public=["team/public"])
    return make_fleet(3, upstreams={origin.name: origin.upstream(passthrough=True)})


def test_passthrough_checks_each_client_on_each_member(private_fleet, origin):
    image = cache(private_fleet[0], origin.add_image("team/private"), headers=CAROL)
    layer, member = image.layers[0], private_fleet[1]

    for headers in None, basic("carol", "wrong"):
        for target in image.tag_path, layer:
            member.get(target, headers=headers).expect(401)
    member.get(layer.at(f"{origin.name}/team/public")).expect(404)
    member.pull(image, headers=DAVE)

    assert origin.bytes_sent(layer) == layer.size


def test_in_an_outage_a_login_counts_on_every_member_until_it_was_refused(private_fleet, origin):
    first, second, third = private_fleet
    image = cache(first, origin.add_image("team/private"), headers=CAROL)
    first.pull(image, headers=DAVE)
    del origin.tokens.users["dave"]
    origin.tokens.revoke()
    for member in private_fleet:
        member.restart()
    first.stop()
    second.get(image.tag_path, headers=DAVE).expect(401)
    first.serve()
    wait_until(lambda: second.metrics()["stowage_peer_members_down"] == 0, "the member")
    origin.close()

    third.pull(image, headers=CAROL)
    for member in private_fleet:
        for headers in DAVE, basic("carol", "wrong"):
            assert member.get(image.layers[0], headers=headers).status in (401, 502)
    assert "her secret" not in "".join(member.log for member in private_fleet)


def test_dns_lists_the_members_and_changes_are_followed(sealed, make_stowage, origin, tmp_path):
    (tmp_path / "peer.key").write_text(KEY)
    sealed.write_etc("hosts", "127.0.0.2 fleet.test\n")
    sealed.write_etc("host.conf", "multi on\n")
    members = [make_stowage(origin, listen=f"127.0.0.{number}:5000", netns=sealed,
                            peers={"members": "fleet.test", "key_file": tmp_path / "peer.key"})
               for number in (2, 3)]
    assert [member.metrics()["stowage_peer_members"] for member in members] == [1, 2]

    sealed.write_etc("hosts", "".join(f"127.0.0.{n} fleet.test\n" for n in range(2, 22)))

    wait_until(lambda: all(member.metrics()["stowage_peer_members"] == 20 for member in members),
               "the new members")
    blob = origin.add_blob("app")
    for member in members:
        member.pull(blob)
    assert origin.bytes_sent(blob) == blob.size


def test_when_all_packets_are_dropped_the_fleet_is_left_alone_until_it_is_back(
        sealed, make_fleet, origin):
    fleet = make_fleet(6, origin)
    ports = ", ".join(str(member.port) for member in fleet[1:])
    sealed.run("nft", f"table inet t {{ chain c {{ type filter hook input priority 0; "
                      f"tcp dport {{ {ports} }} drop; }}; }}")

    fleet[0].pull(origin.add_image("app"))

    assert fleet[0].metrics()["stowage_peer_members_down"] >= 2
    sealed.run("nft", "flush ruleset")
    wait_until(lambda: fleet[0].metrics()["stowage_peer_members_down"] == 0, "the members")
    image = cache(fleet[1], origin.add_image("next"))
    fleet[0].pull(image)
    assert received_from_peers(fleet[0]) > 0


def test_members_that_are_gone_do_not_hide_those_that_answer(sealed, make_fleet, origin):
    fleet = make_fleet(8, origin)
    ports = [str(member.port) for member in fleet[1:]]

    def drop(ports):
        sealed.run("nft", "flush ruleset; table inet t { chain c { type filter hook input "
                          f"priority 0; tcp dport {{ {', '.join(ports)} }} drop; }}; }}")

    drop(ports)
    for number in range(8):
        fleet[0].get(f"/v2/{origin.name}/app/manifests/{number}").expect(404)
    first_lost = re.findall(r"peer is down.*? peer=\S+:(\d+)", fleet[0].log)[:2]
    drop(first_lost)

    wait_until(lambda: [member["state"] for member in
                        fleet[0].get("/api/v1/status").json()["peers"]["members"]].count("up")
               > 0, "a member that answers")
