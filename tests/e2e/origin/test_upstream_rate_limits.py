"""Short rate limits are waited out, and Stowage's own waits are not the upstream's fault."""

import time

import pytest

from harness import in_parallel, wait_until

UP = 'stowage_upstream_up{upstream="origin.test"}'
FAILURES = 'stowage_upstream_failures_total{upstream="origin.test"}'


def refusals(origin):
    return [request.status for request in origin.log].count(429)


def test_a_pull_within_one_request_a_second(origin, make_stowage):
    """As ECR Public does it. Each wait is longer than the upstream may be silent."""
    stowage = make_stowage(origin, limits={"upstream_timeout": "1s"})
    origin.require_token()
    origin.limit_rate(1)

    stowage.pull(origin.add_image("app"))

    assert refusals(origin) and stowage.metrics()[FAILURES] == 0


@pytest.mark.concurrent
@pytest.mark.parametrize("kind, headers", [
    ("manifests", {}), ("manifests", {"Retry-After": "1"}), ("blobs", {}), ("token", {})])
def test_many_clients_are_paced(origin, make_stowage, kind, headers):
    stowage = make_stowage(origin, limits={"upstream_timeout": "2s"})
    origin.require_token()
    origin.limit_rate(0.05, kind, headers)
    images = [origin.add_image(f"app{number}") for number in range(24)]

    in_parallel(lambda image: stowage.get(image.config if kind == "blobs" else image.tag_path)
                .expect(200), images)

    assert 0 < refusals(origin) < 1.5 * len(images)
    assert stowage.metrics()[FAILURES] == 0


def test_queued_requests_do_not_each_draw_the_challenge(origin, stowage):
    origin.require_token()
    together = origin.pause("manifests", times=4)
    origin.fail(429, "manifests", times=4)
    pulls = [stowage.start_pull(origin.add_image(f"app{number}").tag_path) for number in range(4)]
    together.await_hits(4)
    together.open()

    assert [pull.status for pull in pulls] == [200] * 4
    assert [request.status for request in origin.log].count(401) == 1


def test_a_cached_tag_does_not_wait_its_turn(origin, stowage):
    cached, uncached = origin.add_image("app"), origin.add_image("other")
    stowage.pull(cached)
    limit = origin.fail(429, times=1, headers={"Retry-After": "2"})
    waiting = stowage.start_pull(uncached.tag_path)
    stowage.wait_for_log("slowing down")
    asked = len(origin.log)

    stowage.pull(cached)

    assert len(origin.log) == asked and limit.hits == 1
    assert waiting.finish() == uncached.data


def test_a_limit_on_manifests_does_not_slow_blobs(origin, stowage):
    limit = origin.fail(429, "manifests", headers={"Retry-After": "5"})
    waiting = stowage.start_pull(origin.add_image("app").tag_path)
    limit.await_hits()

    for _ in range(5):
        stowage.pull(origin.add_blob("app"))

    assert limit.hits == 1
    waiting.disconnect()


def test_a_spent_quota_is_not_waited_for(origin, stowage):
    origin.fail(429, headers={"RateLimit-Remaining": "0;w=21600"})

    stowage.get(origin.add_image("app").tag_path).expect(429)

    assert len(origin.log) == 1


def test_a_limit_that_does_not_lift_is_passed_on(origin, stowage):
    limit = origin.fail(429)
    images = [origin.add_image(f"app{number}") for number in range(10)]

    in_parallel(lambda image: stowage.get(image.tag_path).expect(429), images)
    assert limit.hits < 2 * len(images)

    limit.remove()
    wait_until(lambda: stowage.get(images[0].tag_path).status == 200)


def test_a_long_limit_of_the_token_service_is_respected(origin, stowage):
    origin.require_token()
    limit = origin.fail(429, "token", headers={"Retry-After": "60"})

    for name in ("one", "two", "three"):
        stowage.get(origin.add_image(name).tag_path).expect(429)

    assert limit.hits == 1


@pytest.mark.concurrent
def test_a_slow_credential_helper_is_not_a_silent_upstream(origin, make_stowage, tmp_path):
    helper = tmp_path / "helper"
    helper.write_text(f"#!/bin/sh\necho >> {tmp_path}/runs\nsleep 2.5\n"
                      """echo '{"Username": "ann", "Secret": "pw"}'\n""")
    helper.chmod(0o755)
    origin.require_token({"ann": "pw"})
    stowage = make_stowage(upstreams={origin.name: origin.upstream(credential_helper=helper)},
                           limits={"upstream_timeout": "2s"})
    images = [origin.add_image(f"app{number % 10}", f"v{number}") for number in range(200)]

    pulls = [stowage.start_pull(image.tag_path) for image in images]

    assert [pull.finish() for pull in pulls] == [image.data for image in images]
    assert (tmp_path / "runs").read_text() == "\n" and len(origin.requests("token")) == 10
    assert stowage.metrics()[FAILURES] == 0


def test_a_broken_credential_helper_does_not_mark_the_upstream_down(origin, make_stowage):
    origin.require_token()
    stowage = make_stowage(upstreams={origin.name: origin.upstream(credential_helper="/bin/false")})

    assert "credential helper" in stowage.get(origin.add_image("app").tag_path).expect(502).message

    assert stowage.get("/api/v1/status").json()["upstreams"][0]["state"] == "failing"
    assert stowage.metrics()[UP] == 0 and stowage.metrics()[FAILURES] == 0


def test_a_shared_wait_for_a_silent_token_service_ends_for_all(origin, make_stowage):
    origin.require_token()
    silence = origin.hang("token")
    stowage = make_stowage(origin, limits={"upstream_timeout": "1s"})
    images = [origin.add_image("app", f"v{number}") for number in range(20)]

    in_parallel(lambda image: stowage.get(image.tag_path).expect(504), images)

    assert silence.hits <= 3 and stowage.metrics()[UP] == 0


def test_an_old_request_that_times_out_does_not_restart_an_outage(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_timeout": "2s"})
    silence = origin.hang(times=1)
    stuck = stowage.start_pull(origin.add_image("stuck").tag_path)
    silence.await_hits()
    time.sleep(0.01)  # the server's clock counts milliseconds

    stowage.get(origin.add_image("app").tag_path).expect(200)

    assert stuck.status == 504 and stowage.metrics()[UP] == 1
