"""Redirects, rate limits and odd replies from an upstream."""

import email.utils
import itertools
import re
import time

import pytest

from harness import KIB, MIB, Reply, wait_until


def redirect(location, status=307):
    return Reply(status, "moved", {"Location": location})


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_storage_gets_the_signed_query_and_no_authorization(origin, make_origin, stowage, status):
    storage = make_origin()
    origin.require_token()
    origin.redirect_to(storage, status=status)

    stowage.pull(origin.add_blob("app"))

    request, = storage.log
    assert request.target.endswith("%2F%3d") and request.headers["Range"].startswith("bytes=0-")
    assert "Authorization" not in request.headers


def test_a_storage_error_is_quoted_without_its_signature(origin, make_origin, stowage):
    storage = make_origin()
    origin.redirect_to(storage, "manifests")
    storage.hook(lambda request: Reply(
        403, f"<Error><Code>AccessDenied</Code><Request>{request.target}</Request></Error>"))

    message = stowage.get(origin.add_image("app").tag_path).expect(502).message

    assert f"{storage.address} answered 403 (AccessDenied)" in message
    assert storage.log[0].query["signature"][:12] not in message + stowage.log


@pytest.mark.parametrize("hops, status", [(10, 200), (11, 502)])
def test_ten_redirects_are_followed(origin, stowage, hops, status):
    def step(request):
        hop = int(request.query.get("hop", 0))
        return redirect(f"{request.path}?hop={hop + 1}") if hop < hops else None

    origin.hook(step)

    stowage.get(origin.add_image("app")).expect(status)


@pytest.mark.parametrize("scheme", ["file", "ftp", "gopher"])
def test_only_http_and_https_are_followed(origin, make_origin, stowage, scheme):
    target = make_origin()
    origin.hook(lambda _: redirect(f"{scheme}://{target.address}/x?signature=s3cret"))

    message = stowage.get(origin.add_image("app").tag_path).expect(502).message

    assert "cannot be followed" in message and "s3cret" not in message + stowage.log
    assert target.connections == 0


def test_only_content_by_digest_follows_a_redirect_down_to_http(make_origin, make_stowage):
    origin, storage = make_origin(tls=True), make_origin()
    origin.require_basic("robot", "s3cret")
    origin.redirect_to(storage, None)
    stowage = make_stowage(upstreams={
        origin.name: origin.upstream(username="robot", password="s3cret")})
    image = origin.add_image("app")

    assert "from HTTPS to plain HTTP" in stowage.get(image.tag_path).expect(502).message
    assert not storage.log
    stowage.pull(image.layers[0])

    stowage.wait_for_log(f"warn.*from HTTPS to plain HTTP.*target=.?{storage.address}")
    assert "Authorization" not in storage.log[0].headers


def test_a_registry_behind_a_redirect_gets_only_an_anonymous_token(origin, make_origin,
                                                                   make_stowage):
    real = make_origin()
    tokens = real.require_token()
    origin.require_basic("robot", "s3cret")
    origin.redirect_to(real, None)
    stowage = make_stowage(upstreams={
        origin.name: origin.upstream(username="robot", password="s3cret")})

    stowage.pull(origin.add_image("app"))

    assert len(tokens.issued) == 1 and "Authorization" not in real.requests("token")[0].headers


@pytest.mark.parametrize("retry_after", [
    lambda: "120", lambda: email.utils.formatdate(time.time() + 120, usegmt=True),
], ids=["seconds", "date"])
def test_retry_after_holds_back_manifests_but_not_blobs(origin, stowage, retry_after):
    origin.fail(429, "manifests", times=1, headers={"Retry-After": retry_after()})

    stowage.get(origin.add_image("one").tag_path).expect(429)
    message = stowage.get(origin.add_image("two").tag_path).expect(429).message

    assert 100 < int(re.search(r"ends in (\d+) s", message)[1]) <= 120
    assert len(origin.log) == 1
    stowage.pull(origin.add_blob("app"))


def test_a_429_without_retry_after_is_a_short_pause(origin, stowage):
    origin.fail(429, times=1)
    image = origin.add_image("app")

    wait_until(lambda: stowage.head(image.tag_path).status == 200, timeout=10)

    assert origin.log[0].status == 429


def test_a_429_for_one_blob_holds_back_nothing_else(origin, stowage):
    blob = origin.add_blob("app")
    fault = origin.fail(429, blob, headers={"Retry-After": "3600"})
    stowage.start_pull(blob)
    stowage.wait_for_log("upstream failed.*429")

    stowage.pull(origin.add_image("app"))

    assert fault.hits == 1
    stowage.kill()


@pytest.mark.parametrize("headers", [
    {"Content-Range": None}, {"Content-Range": "bytes 0-99/1024"},
    {"Content-Range": "bytes 0-1023/1000"}, {"Content-Length": ["1024", "1000"]},
], ids=["no-range", "other-length", "past-the-end", "two-lengths"])
def test_a_reply_of_doubtful_extent_is_not_used(origin, stowage, headers):
    origin.set_headers(headers, times=1)

    stowage.pull(origin.add_blob("app", KIB))

    assert re.search("upstream failed.*Content-(Range|Length)", stowage.log)


def test_endless_headers_and_error_bodies_are_cut_off(origin, stowage):
    origin.set_headers({"X-Filler": ["x" * KIB] * 100}, lambda request: request.repo == "headers")
    origin.hook(lambda _: Reply(500, itertools.repeat(b"x " * KIB)), lambda r: r.repo == "body")

    assert "of headers" in stowage.get(origin.add_image("headers").tag_path).expect(502).message
    assert "answered 500" in stowage.get(origin.add_image("body").tag_path).expect(502).message


@pytest.mark.parametrize("tls", [None, True], ids=["plain", "tls"])
@pytest.mark.parametrize("chunked", [False, True], ids=["length", "chunked"])
def test_bodies_of_every_size_arrive_over_one_connection(make_origin, make_stowage, tls, chunked):
    origin = make_origin(tls=tls)
    origin.chunked = chunked
    stowage = make_stowage(upstreams={origin.name: origin.upstream(connections=1)})

    for size in (1, 16 * KIB, 128 * KIB, 128 * KIB + 1, MIB, 5 * MIB + 3):
        blob = origin.add_blob("app", size)
        stowage.pull(blob)
        stowage.wait_until_stored(blob)

    assert (origin.connections, len(origin.log)) == (1, 6), "\n".join(map(repr, origin.log))


def test_a_body_is_never_decoded(origin, stowage):
    origin.set_headers({"Content-Encoding": "gzip"}, "blobs")

    stowage.pull(origin.add_image("app").layers[0])

    assert origin.log[0].headers["Accept-Encoding"] == "identity"


@pytest.mark.concurrent
def test_blobs_share_the_connections_and_manifests_do_not_queue(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_connections": 2})
    blobs = [origin.add_blob("app") for _ in range(4)]
    gate = origin.pause("blobs")
    pulls = [stowage.start_pull(blob) for blob in blobs]
    gate.await_hits(2)

    stowage.get(origin.add_image("app").tag_path).expect(200)

    assert gate.hits == 2
    gate.open()
    assert [pull.finish() for pull in pulls] == [blob.data for blob in blobs]
