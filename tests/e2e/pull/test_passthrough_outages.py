"""Private images behind `passthrough` while the upstream is away, and without that setting."""

import re

import pytest

from harness import basic, bearer, wait_until

CAROL = basic("carol", "her secret")


@pytest.fixture
def stowage(origin, make_stowage):
    origin.require_token({"carol": "her secret", "dave": "his own"}, public=["team/public"])
    return make_stowage(upstreams={origin.name: origin.upstream(passthrough=True)})


def cache(stowage, image, headers=None):
    stowage.pull(image, headers=headers)
    for blob in image.blobs:
        stowage.wait_until_stored(blob)
    return image


@pytest.fixture
def private(origin, stowage):
    return cache(stowage, origin.add_image("team/private"), CAROL)


@pytest.mark.parametrize("fault", ["close", "hang"])
def test_containerd_is_challenged_and_then_admitted(containerd, origin, stowage, private, fault):
    containerd.mirror(origin.name, stowage.url)
    getattr(origin, fault)()
    stowage.restart()

    containerd.pull(f"{private.name}:latest", "--user", "carol:her secret")

    assert containerd.digest(f"{private.name}:latest") == private.digest
    # Waiting for the upstream to time out would take 10 s.
    assert max(map(int, re.findall(r" ms=(\d+)", stowage.log))) < 8000


def test_after_a_restart_only_what_was_allowed_is_admitted(origin, stowage, private):
    public = cache(stowage, origin.add_image("team/public"))
    other = cache(stowage, origin.add_image("team/other"), basic("dave", "his own"))
    origin.close()
    stowage.restart()

    stowage.pull(private, headers=CAROL)
    stowage.pull(public)
    stowage.pull(public, headers=basic("erin", "never seen"))
    assert "Bearer" in stowage.head(private.tag_path).expect(401).headers["WWW-Authenticate"]
    stowage.get(other.tag_path, headers=CAROL).expect(502)
    for headers in (basic("carol", "wrong"), basic("dave", "his own"),
                    bearer(stowage.get("/token").json()["token"])):
        for target in private.tag_path, private.layers[0]:
            assert origin.name in stowage.get(target, headers=headers).expect(502).message


@pytest.mark.parametrize("status, answer", [(400, 403), (401, 401), (404, 404)])
def test_a_refusal_outlives_a_restart(origin, stowage, private, status, answer):
    stowage.restart()
    refusal = origin.fail(status)
    stowage.get(private, headers=CAROL).expect(answer)
    refusal.remove()
    origin.close()
    stowage.restart()

    stowage.get(private, headers=CAROL).expect(502)


@pytest.mark.concurrent
def test_a_refusal_counts_although_it_comes_late(origin, stowage, private):
    stowage.restart()
    del origin.tokens.users["carol"]
    gate = origin.pause()
    stowage.get(private, headers=CAROL).expect(200)

    gate.open()

    wait_until(lambda: stowage.get(private, headers=CAROL).status == 401, timeout=5)


def test_a_404_that_the_login_check_drew_is_kept(origin, stowage, private):
    signature = f"/v2/{private.name}/manifests/{private.digest.replace(':', '-')}.sig"
    stowage.restart()
    stowage.get(signature, headers=CAROL).expect(404)
    origin.close()

    stowage.get(signature, headers=CAROL).expect(404)
    stowage.pull(private, headers=CAROL)


def test_a_deleted_tag_is_no_refusal_of_the_login(origin, stowage, private):
    origin.remove_tag("team/private", "latest")
    stowage.restart()
    stowage.get(private.tag_path, headers=CAROL).expect(404)
    origin.close()
    stowage.restart()

    stowage.get(private.tag_path, headers=CAROL).expect(404)
    stowage.pull(private.at(private.name), headers=CAROL)


@pytest.mark.parametrize("guard", ["require_token", "require_basic"])
def test_without_passthrough_the_log_and_the_status_name_it(origin, make_stowage, guard):
    getattr(origin, guard)(*[{"carol": "x"}] if guard == "require_token" else ["carol", "x"])
    stowage = make_stowage(origin)

    stowage.head(origin.add_image("team/private").tag_path).expect(404)

    stowage.wait_for_log("upstream failed.*passthrough: true")
    assert "passthrough: true" in stowage.get("/api/v1/status").json()["upstreams"][0]["last_error"]
