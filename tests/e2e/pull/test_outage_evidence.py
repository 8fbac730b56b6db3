"""When a kept answer is served, and when a client waits for the upstream instead."""

import json
import time

import pytest

from harness import Reply, in_parallel, wait_until

EVIDENCE_LIFETIME = 5


def state_of(stowage):
    return stowage.get("/api/v1/status").json()["upstreams"][0]["state"]


def delay(origin, seconds):
    return origin.hook(lambda _: time.sleep(seconds))


@pytest.fixture
def image(origin, stowage):
    image = origin.add_image("team/app")
    stowage.get(image.tag_path).expect(200)
    return image


def test_an_old_failure_is_no_reason_to_serve_an_old_tag(origin, stowage, image):
    outage = origin.fail(503)
    stowage.get(image.tag_path).expect(200)
    outage.remove()
    moved = origin.add_image("team/app")
    delay(origin, 0.4)
    time.sleep(EVIDENCE_LIFETIME + 0.5)
    assert state_of(stowage) == "down"

    assert stowage.get(image.tag_path).body == moved.data


@pytest.mark.concurrent
def test_a_request_stuck_in_the_outage_does_not_prolong_it(origin, stowage, image):
    outage = origin.hang()
    stowage.get(image.tag_path).expect(200)
    outage.remove()
    moved = origin.add_image("team/app")

    # The stuck request would end after 15 s.
    wait_until(lambda: stowage.get(image.tag_path).body == moved.data, timeout=5)
    assert state_of(stowage) == "up"


@pytest.mark.concurrent
def test_everything_at_hand_is_answered_at_once_in_a_known_outage(origin, stowage, image):
    base = f"/v2/{image.name}"
    resolved = origin.add_image("team/app", "resolved")
    answers = [("GET", f"{base}/tags/list", 200), ("GET", f"{base}/referrers/{image.digest}", 200),
               ("GET", f"{base}/manifests/missing", 404), ("HEAD", resolved.tag_path, 200),
               ("GET", f"{base}/manifests/sha256:{'0' * 64}", 404), ("HEAD", image.tag_path, 200)]
    for method, path, status in answers:
        stowage.request(method, path).expect(status)
    origin.hang()
    stowage.get(image.tag_path).expect(200)

    for method, path, status in answers:
        stowage.request(method, path, timeout=1.5).expect(status)

    assert "only what is cached" in stowage.get(f"{base}/tags/list").headers["Warning"]


def test_a_slow_tag_list_is_waited_for(origin, stowage, image):
    origin.add_image("team/app", "uncached")
    delay(origin, 2.5)

    assert stowage.get(f"/v2/{image.name}/tags/list").json()["tags"] == ["latest", "uncached"]
    assert state_of(stowage) == "up"


def test_a_kept_404_ends_when_the_tag_appears(origin, stowage):
    path = f"/v2/{origin.name}/team/app/manifests/v1"
    stowage.get(path).expect(404)
    outage = origin.fail(503)
    stowage.restart()
    assert "503" in stowage.get(path).expect(404).message
    stowage.get(path + "-never-asked").expect(502)
    outage.remove()
    image = origin.add_image("team/app", "v1")
    stowage.restart()

    assert stowage.get(path).body == image.data
    stowage.command("rm", f"{image.name}:v1", check=True)
    origin.fail(503)
    stowage.get(path).expect(502)


@pytest.mark.concurrent
def test_a_hung_upstream_is_not_sent_a_request_for_every_cached_tag(origin, stowage, image):
    paths = [origin.add("team/app", image, f"v{number}").tag_path for number in range(60)]
    for path in paths:
        stowage.head(path).expect(200)
    hang = origin.hang()
    stowage.head(image.tag_path).expect(200)
    started = time.monotonic()

    in_parallel(lambda path: stowage.head(path).expect(200), paths[:6])
    for path in paths[6:]:
        stowage.head(path).expect(200)

    assert hang.hits <= 1 + 16 * (1 + (time.monotonic() - started) // 2)


def test_a_slow_credential_helper_is_not_the_upstreams_fault(origin, make_stowage, tmp_path):
    origin.require_basic("u", "p")
    helper = tmp_path / "docker-credential-slow"
    helper.write_text(f"#!/bin/sh\n[ -e {tmp_path}/slow ] && sleep 2.5\n"
                      f"echo '{json.dumps({'Username': 'u', 'Secret': 'p'})}'\n")
    helper.chmod(0o755)
    stowage = make_stowage(upstreams={origin.name: origin.upstream(credential_helper=helper)})
    stowage.get(origin.add_image("team/app").tag_path).expect(200)
    (tmp_path / "slow").touch()
    moved = origin.add_image("team/app")
    stowage.restart()

    assert stowage.get(moved.tag_path).body == moved.data
    assert state_of(stowage) == "up"


@pytest.mark.concurrent
def test_clients_that_hang_up_leave_nothing_behind(origin, stowage):
    idle = stowage.proc_status("Threads")
    hang = origin.hang()
    base = f"/v2/{origin.name}/team/app"
    paths = [f"{base}/tags/list", f"{base}/referrers/sha256:{'0' * 64}",
             *(f"{base}/manifests/v{number}" for number in range(8))]
    pulls = [stowage.start_pull(path) for path in paths * 2]
    hang.await_hits(len(paths))

    for pull in pulls:
        pull.disconnect()

    # The upstream's silence would end them after 15 s.
    wait_until(lambda: stowage.proc_status("Threads") <= idle + 1, timeout=5)
    assert state_of(stowage) != "down"


@pytest.mark.concurrent
def test_a_client_that_hangs_up_does_not_fail_one_that_stays(origin, stowage):
    image = origin.add_image("team/app")
    gate = origin.pause()
    leaving = stowage.start_pull(image.tag_path)
    gate.await_hits()
    staying = stowage.start_pull(image.tag_path)

    leaving.disconnect()
    stowage.wait_for_log("the connection was cut")
    gate.open()

    assert staying.finish() == image.data
    assert gate.hits == 1


def test_a_refusal_of_a_cached_tag_is_passed_on_with_its_reason(origin, stowage, image):
    origin.hook(lambda _: Reply(412, {"errors": [{"code": "X", "message": "it has 3 CVEs"}]}))

    assert "3 CVEs" in stowage.get(image.tag_path).expect(403).message
