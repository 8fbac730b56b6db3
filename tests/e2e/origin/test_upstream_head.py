"""Registries that mishandle HEAD, and refusals that are passed on."""

import pytest

from harness import Reply, basic
from harness.wire import Hangup


def is_head(request):
    return request.method == "HEAD"


def hang_up(_):
    raise Hangup()


@pytest.mark.parametrize("fault", [400, 401, 403, 404, 405, 500, 501, "hang-up", "signed"])
def test_a_registry_that_mishandles_head_works(origin, make_origin, stowage, fault):
    origin.require_token()
    if fault == "signed":
        storage = make_origin()
        storage.fail(403, is_head)
        origin.redirect_to(storage, lambda request: request.kind in ("manifests", "blobs"))
    elif fault == "hang-up":
        origin.hook(hang_up, is_head)
    else:
        origin.fail(fault, is_head)
    blob, old = origin.add_blob("app", 5000), origin.add_image("app")

    assert stowage.head(blob).expect(200).headers["Content-Length"] == "5000"
    assert stowage.head(old.tag_path).expect(200).headers["Docker-Content-Digest"] == old.digest
    stowage.pull(old)
    moved = origin.add_image("app")

    assert stowage.get(moved.tag_path).body == moved.data
    stowage.head(f"/v2/{origin.name}/app/manifests/missing").expect(404)
    assert stowage.metrics()['stowage_upstream_up{upstream="origin.test"}'] == 1


def test_a_broken_head_is_not_tried_for_every_blob(origin, stowage):
    fault = origin.fail(405, is_head)

    for _ in range(3):
        stowage.head(origin.add_blob("app")).expect(200)

    assert fault.hits == 1 and origin.bytes_sent("blobs") == 3


@pytest.mark.parametrize("size", [0, 5000])
def test_a_head_that_always_says_zero_bytes(origin, stowage, size):
    origin.hook(lambda _: Reply(200, b""), is_head)

    reply = stowage.head(origin.add_blob("app", size)).expect(200)

    assert reply.headers["Content-Length"] == str(size)


def test_a_401_for_head_alone_is_not_a_refused_password(origin, make_stowage):
    origin.require_basic("ann", "pw")
    origin.fail(401, is_head, headers={"WWW-Authenticate": 'Basic realm="test"'})
    stowage = make_stowage(upstreams={origin.name: origin.upstream(username="ann", password="pw")})

    for name in ("one", "two", "three"):
        stowage.head(origin.add_blob(name)).expect(200)

    assert origin.log[-1].headers["Authorization"] == basic("ann", "pw")["Authorization"]


@pytest.mark.parametrize("status", [401, 404, 500])
def test_docker_hubs_head_is_believed(make_origin, make_stowage, status):
    hub = make_origin("docker.io")
    image, stowage = hub.add_image("library/app"), make_stowage(hub)
    stowage.pull(image)
    gets = len(hub.requests("manifests", "GET"))
    fault = hub.fail(status, "manifests")

    stowage.head(image.tag_path)

    assert fault.hits and len(hub.requests("manifests", "GET")) == gets


def test_a_head_that_has_worked_is_believed(origin, stowage):
    stowage.head(origin.add_blob("app")).expect(200)

    stowage.head(f"/v2/{origin.name}/app/blobs/sha256:{'0' * 64}").expect(404)

    assert not origin.requests(method="GET")


@pytest.mark.parametrize("kind", ["manifests", "blobs"])
@pytest.mark.parametrize("status", [400, 403, 410, 412, 451])
def test_a_refusal_is_passed_on_at_once_with_its_reason(origin, stowage, status, kind):
    reason = "current image with 3 vulnerabilities cannot be pulled due to configured policy"
    image = origin.add_image("app")
    origin.fail(status, body={"errors": [{"code": "PROJECTPOLICYVIOLATION", "message": reason}]})

    reply = stowage.get(image.tag_path if kind == "manifests" else image.config).expect(403)

    assert reply.code == "DENIED" and f"answered {status} ({reason})" in reply.message
    assert len(origin.log) == 1
    assert stowage.metrics()['stowage_upstream_up{upstream="origin.test"}'] == 1


def test_a_403_for_a_good_login_keeps_its_reason_and_is_not_repeated(origin, make_stowage):
    origin.require_basic("ann", "pw")
    stowage = make_stowage(upstreams={origin.name: origin.upstream(username="ann", password="pw")})
    stowage.pull(origin.add_blob("app"))
    image = origin.add_image("blocked")
    fault = origin.fail(403, lambda request: "Authorization" in request.headers,
                        body={"errors": [{"message": "blocked by policy"}]})

    assert "blocked by policy" in stowage.get(image.tag_path).expect(403).message
    assert fault.hits == 1


@pytest.mark.parametrize("status", [400, 405, 406, 415, 501])
def test_a_missing_referrers_route_is_no_failure(origin, stowage, status):
    image = origin.add_image("app")
    fault = origin.fail(status, "referrers")

    stowage.get(f"/v2/{origin.name}/app/referrers/{image.digest}")

    assert fault.hits == 1
    assert stowage.metrics()['stowage_upstream_failures_total{upstream="origin.test"}'] == 0
