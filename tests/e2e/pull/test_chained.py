"""Stowage as another Stowage's upstream, as for racks within a site."""

import time

import pytest

from harness import (
    KIB, MIB, Reply, basic, in_parallel, make_image, reserve_port, write_htpasswd,
)


def test_racks_share_the_sites_one_copy(origin, make_stowage):
    site = make_stowage(origin)
    racks = [make_stowage(upstreams={origin.name: site.upstream()}) for _ in range(2)]
    image = origin.add_image("team/app", layers=(MIB, KIB))

    in_parallel(lambda rack: rack.pull(image), racks * 3)

    for blob in image.blobs:
        assert origin.bytes_sent(blob) == blob.size
        site.wait_until_stored(blob)
    asked = len(origin.requests("blobs"))
    site.pull(image)
    assert len(origin.requests("blobs")) == asked


def test_a_layer_streams_through_both_while_it_arrives(origin, make_stowage):
    site = make_stowage(origin)
    rack = make_stowage(upstreams={origin.name: site.upstream()})
    blob = origin.add_blob("team/app", 20 * MIB)  # more than one ranged piece
    gate = origin.pause_at(blob, MIB)

    pull = rack.start_pull(blob)
    pull.await_bytes(512 * KIB)
    gate.open()

    pull.verify(blob)
    assert origin.bytes_sent(blob) == blob.size


def test_a_pattern_with_a_url_leaves_the_choice_of_hosts_to_the_site(make_origin, make_stowage):
    one, other = make_origin("one.test"), make_origin("other.test:5000")
    site = make_stowage(one, other)
    rack = make_stowage(upstreams={"*": site.upstream()})

    for origin in one, other:
        image = origin.add_image("team/app")
        reply = rack.get(f"/v2/team/app/manifests/latest?ns={origin.name}").expect(200)
        assert reply.body == image.data
        rack.pull(image.at(f"{origin.name.replace(':', '_')}/team/app", "latest"))

    rack.get("/v2/team/app/manifests/latest?ns=unlisted.test").expect(404)
    site.wait_for_log(r"status=404 .*unlisted\.test")
    rack.pull(rack.push("team/app", make_image(), "latest"))


def test_a_rack_caches_what_was_pushed_to_the_site(make_stowage):
    site = make_stowage(tls={"names": ["site.test"]})
    rack = make_stowage(upstreams={"site.test": site.upstream()})
    image = site.push("team/app", make_image(), "v1").at("site.test/team/app", "v1")

    rack.pull(image)
    for blob in image.blobs:
        rack.wait_until_stored(blob)
    site.stop()
    rack.pull(image)


def test_a_rack_logs_in_to_the_site_over_tls(origin, make_stowage, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"rack": "secret"})
    site = make_stowage(origin, auth={"htpasswd": users}, tls={"required": True})
    rack = make_stowage(upstreams={"*": {"url": f"https://{site.address}", "ca_file": site.ca_file,
                                         "username": "rack", "password": "secret"}})
    rack.pull(origin.add_image("team/app"))
    assert not any("Authorization" in request.headers for request in origin.log)


@pytest.mark.concurrent
@pytest.mark.parametrize("key", ["origin.test", "*"])
@pytest.mark.parametrize("length", [1, 2])
def test_a_loop_is_refused_at_once(origin, make_stowage, cleanup, length, key):
    ports = [cleanup.enter_context(reserve_port()).getsockname()[1] for _ in range(length)]
    # No timeout can end the loop before the test gives up.
    ring = [make_stowage(listen=f"127.0.0.1:{port}", limits={"upstream_timeout": "1h"},
                         upstreams={key: {"url": f"http://127.0.0.1:{following}"}})
            for port, following in zip(ports, ports[1:] + ports[:1])]
    image = origin.add_image("team/app")
    paths = [image.tag_path, image.path, image.config.path, f"/v2/{image.name}/tags/list"]

    for path in paths:
        started = time.monotonic()
        reply = ring[0].get(path)
        assert "came back to the cache that sent it" in reply.expect(508).message
        assert time.monotonic() - started < 10
    for server in ring:
        server.stop()
    hops = sum(server.log.count("request method=") for server in ring)
    assert hops == len(paths) * (length + 1)


@pytest.mark.concurrent
@pytest.mark.parametrize("kind", ["manifest", "tags", "referrers", "login", "blob"])
def test_a_loop_is_refused_when_both_are_asked_at_once(make_origin, make_stowage, kind):
    """Each server's request is held on its way, until the other has sent its own."""
    links = [make_origin(), make_origin()]
    ring = [make_stowage(upstreams={"origin.test": link.upstream(passthrough=kind == "login")},
                         limits={"upstream_timeout": "1h"}) for link in links]
    gates = [link.pause() for link in links]
    for link, server in zip(links, reversed(ring)):
        link.hook(lambda request, server=server: relay(request, server))
    image = make_image().at("origin.test/team/app", "v1")
    path = {"tags": f"/v2/{image.name}/tags/list", "blob": image.config.path,
            "referrers": f"/v2/{image.name}/referrers/{image.digest}"}.get(kind, image.tag_path)

    pulls = [server.start_pull(path, timeout=10, headers=basic("u", "p")) for server in ring]
    for gate in gates:
        gate.await_hits()
    for gate in gates:
        gate.open()

    for pull in pulls:
        assert "508" in pull.response().expect(508).message


def relay(request, server):
    reply = server.request(request.method, request.target,
                           headers={"Via": request.headers["Via"]} | basic("u", "p"))
    return Reply(reply.status, reply.body)
