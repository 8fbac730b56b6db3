"""Pulls while the upstream is away, slow or unwilling, and lists through the cache."""

import time

import pytest
from harness import OCI, Reply, make_image, make_index, wait_until

ARTIFACT = "application/vnd.example.signature+json"


@pytest.fixture
def image(origin, stowage):
    """Cached whole."""
    image = origin.add_image("team/app")
    stowage.pull(image)
    for blob in image.blobs:
        stowage.wait_until_stored(blob)
    return image


def test_restart_with_the_upstream_off(origin, stowage, image):
    origin.close()
    stowage.restart()

    stowage.pull(image)

    stowage.wait_for_log("cache=stale")


def test_content_by_digest_never_asks(origin, stowage, image):
    stowage.restart()
    asked = len(origin.log)

    stowage.pull(image.at(image.name))
    stowage.head(image.layers[0]).expect(200)

    assert len(origin.log) == asked


@pytest.mark.concurrent
def test_hung_upstream_is_waited_for_once(origin, stowage, image):
    other = origin.add_image("team/app", "other")
    stowage.pull(other)
    origin.hang()

    # The request to the upstream would end after 15 s, and these after 3.
    assert stowage.get(image.tag_path, timeout=3).body == image.data
    for later in (image, other):
        assert stowage.get(later.tag_path, timeout=1.5).body == later.data


def test_uncached_tag_fails_with_the_upstreams_name_when_it_hangs(origin, make_stowage):
    stowage = make_stowage(origin, limits={"upstream_timeout": "500ms"})
    image = origin.add_image("team/app")
    origin.hang()

    for target in (image.tag_path, image.layers[0]):
        assert origin.name in stowage.get(target).expect(504).message


@pytest.mark.parametrize("status", [500, 503, 401, 403])
def test_cached_tag_outlasts_errors_and_refusals(origin, stowage, image, status):
    fault = origin.fail(status)

    stowage.pull(image)

    assert fault.hits > 0


@pytest.mark.parametrize("status, answer", [(500, 502), (400, 403), (429, 429), (403, 403)])
def test_uncached_tag_gets_a_status_that_sends_the_client_on(origin, stowage, status, answer):
    image = origin.add_image("team/app")
    origin.fail(status)

    response = stowage.get(image.tag_path).expect(answer)

    assert origin.name in response.message and str(status) in response.message
    assert "WWW-Authenticate" not in response.headers


def test_rate_limit_is_respected_while_cached_tags_are_served(origin, stowage, image):
    uncached = origin.add_image("team/app", "uncached")
    origin.fail(429, times=1, headers={"Retry-After": "60"})
    stowage.pull(image)
    asked = len(origin.log)

    stowage.pull(image)
    refusal = stowage.get(uncached.tag_path).expect(429)

    assert len(origin.log) == asked
    assert 50 < int(refusal.headers["Retry-After"]) <= 60


def test_tag_follows_the_upstream_again_after_an_outage(origin, stowage, image):
    outage = origin.fail(503)
    stowage.pull(image)
    moved = origin.add_image("team/app")
    outage.remove()

    wait_until(lambda: stowage.get(image.tag_path).body == moved.data)


def test_deleted_tag_is_believed_and_its_digest_still_pulls(origin, stowage, image):
    origin.remove_tag("team/app", "latest")

    assert stowage.get(image.tag_path).expect(404).code == "MANIFEST_UNKNOWN"
    stowage.pull(image.at(image.name))

    origin.fail(503)
    assert "last known to be missing" in stowage.get(image.tag_path).expect(404).message


def test_layer_cached_through_another_repository_pulls_in_an_outage(origin, stowage, image):
    """The node that pulled the second image had the layer already, and never asked for it."""
    second = origin.add("team/other", make_image([image.layers[0]]), "latest")
    stowage.get(second.tag_path).expect(200)
    origin.close()

    stowage.pull(second.layers[0])


def test_captive_portal_is_not_a_manifest(origin, stowage, image):
    uncached = origin.add_image("team/app", "uncached")
    origin.hook(lambda _: Reply(200, "<html>Log in to the Wi-Fi</html>",
                                {"Content-Type": "text/html"}))

    assert stowage.get(image.tag_path).body == image.data
    assert "other than a manifest" in stowage.get(uncached.tag_path).expect(502).message


@pytest.mark.parametrize("digest", [None, "nonsense", "sha256:" + "0" * 64])
def test_missing_or_wrong_digest_header_is_replaced_by_the_hash(origin, stowage, digest):
    origin.set_headers({"Docker-Content-Digest": digest}, "manifests")
    for _ in range(2):
        image = origin.add_image("team/app")

        response = stowage.get(image.tag_path).expect(200)

        assert (response.body, response.headers["Docker-Content-Digest"]) \
            == (image.data, image.digest)


def test_tag_ttl_counts_from_the_last_check_across_a_restart(origin, make_stowage):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(tag_ttl="1h")})
    image = origin.add_image("team/app")
    stowage.get(image.tag_path).expect(200)
    stowage.restart()

    stowage.get(image.tag_path).expect(200)

    assert len(origin.log) == 1


def test_tag_list_is_paged_through_the_cache(origin, stowage):
    for tag in "abc":
        origin.add_image("team/app", tag)

    first = stowage.get(f"/v2/team/app/tags/list?n=2&ns={origin.name}").expect(200)
    second = stowage.get(first.headers["Link"].partition(">")[0][1:]).expect(200)

    assert first.json() == {"name": "team/app", "tags": ["a", "b"]}
    assert second.json()["tags"] == ["c"] and "Link" not in second.headers


def test_tag_list_falls_back_to_the_cached_tags(origin, stowage, image):
    origin.add_image("team/app", "uncached")
    origin.fail(503)

    assert stowage.get(f"/v2/{image.name}/tags/list").json()["tags"] == ["latest"]
    stowage.get(f"/v2/{origin.name}/team/other/tags/list").expect(502)


@pytest.mark.parametrize("has_api", [True, False], ids=["api", "fallback-tag"])
def test_referrers_through_the_cache(origin, stowage, has_api):
    image = origin.add_image("team/app")
    signature = make_image(subject=image.descriptor(), artifactType=ARTIFACT)
    path = f"/v2/{image.name}/referrers/{image.digest}"
    if not has_api:
        origin.fail(404, "referrers")
    assert stowage.get(path).expect(200).json()["manifests"] == []
    origin.add("team/app", signature)
    entry = signature.descriptor() | {"artifactType": ARTIFACT}
    origin.add("team/app", make_index([], manifests=[entry]), image.digest.replace(":", "-"))

    found = stowage.get(f"{path}?artifactType={ARTIFACT}").expect(200)

    assert found.json()["manifests"] == [entry]
    assert found.headers["Content-Type"] == OCI.index
    assert stowage.get(f"{path}?artifactType=other").json()["manifests"] == []


def test_slow_answers_do_not_end_the_outage(origin, stowage, image):
    slow = origin.hook(lambda _: time.sleep(2.3), "manifests")
    stowage.get(image.tag_path).expect(200)
    wait_until(lambda: origin.log[-1].status == 200)

    def served_without_waiting():
        stowage.get(image.tag_path, timeout=1.5).expect(200)
        return slow.hits == 2

    wait_until(served_without_waiting)


def test_deeply_nested_list_is_an_upstream_error(origin, stowage):
    origin.fail(200, "tags", body=b'{"tags":' + b"[" * 2000 + b"]" * 2000 + b"}")

    stowage.get(f"/v2/{origin.name}/team/app/tags/list").expect(502)
