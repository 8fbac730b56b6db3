"""An upstream is up only if pulls from it succeed, and each failure has its cause and its fix."""

import pytest

from harness import KIB, Truncated, make_image
from harness.status import await_item, from_node, name_of, status

UP = 'stowage_upstream_up{upstream="origin.test"}'
FAILED = 'stowage_upstream_failed_fetches_total{upstream="origin.test"}'
PAGE = {"headers": {"Content-Type": "text/html"}, "body": "<html><b>Blocked by policy</b></html>"}


def assert_fails(client, image):
    """As runtimes do, it reads each reply to its end before it judges the bytes."""
    with pytest.raises((AssertionError, Truncated)):
        for target in image.tag_path, *image.blobs:
            client.get(target).expect(200)


def state(server):
    return status(server)["upstreams"][0]["state"]


FAULTS = {
    "page with 200": (lambda origin, _: origin.fail(200, **PAGE), "other than a manifest", "proxy"),
    "page with 403": (lambda origin, _: origin.fail(403, **PAGE), "web page", "proxy"),
    "page for layers": (lambda origin, _: origin.fail(200, "blobs", **PAGE), "", "proxy"),
    "403 for layers": (lambda origin, _: origin.fail(403, "blobs", **PAGE), "web page", "proxy"),
    "corrupt layer": (lambda origin, image: origin.flip_at(image.layers[0], 9, times=None),
                      "wrong bytes", "proxy"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_upstream_that_answers_is_not_up_while_pulls_fail(stowage, origin, fault):
    cause_fault, cause, fix = FAULTS[fault]
    stowage.pull(origin.add_image("other"))
    assert state(stowage) == "up"
    image = origin.add_image("app", layers=[8 * KIB])
    cause_fault(origin, image)

    assert_fails(from_node(stowage, "10.0.0.7"), image)

    failure = await_item(stowage, "failures", image=name_of(image), node="10.0.0.7")
    assert failure["kind"] == "upstream" and cause in failure["cause"] and fix in failure["fix"]
    await_item(stowage, "pulls", image=name_of(image), state="failed")
    await_item(stowage, "upstreams", state="failing")
    assert stowage.metrics()[UP] == 0 and stowage.metrics()[FAILED] > 0

    origin.clear_faults()
    stowage.pull(image)
    await_item(stowage, "upstreams", state="up")
    assert stowage.metrics()[UP] == 1


def test_good_manifests_do_not_hide_corrupt_layers(stowage, origin):
    image = origin.add_image("app")
    origin.flip_at(image.layers[0], 9, times=None)
    assert_fails(stowage, image)
    await_item(stowage, "upstreams", state="failing")

    stowage.get(origin.add_image("other").tag_path).expect(200)

    assert state(stowage) == "failing"


@pytest.mark.parametrize("scheme", ["basic", "token"])
def test_a_refused_login_is_not_up(make_stowage, origin, tmp_path, scheme):
    if scheme == "basic":
        origin.require_basic("ci", "right")
    else:
        origin.require_token({"ci": "right"})
    (tmp_path / "password").write_text("outdated-secret")
    server = make_stowage(upstreams={
        origin.name: origin.upstream(username="ci", password_file=tmp_path / "password")})
    image = origin.add_image("app")

    assert_fails(server, image)

    failure = await_item(server, "failures", image=name_of(image), kind="upstream")
    assert "login refused" in failure["cause"] and "configured login" in failure["fix"]
    assert state(server) == "login refused" and "outdated-secret" not in str(status(server))
    assert server.metrics()[UP] == 0 and server.metrics()[FAILED] > 0


def test_a_wrong_name_is_listed_but_is_not_the_upstreams_fault(stowage, origin):
    for _ in range(3):
        stowage.head("/v2/origin.test/app/manifests/typo").expect(404)

    failure = await_item(stowage, "failures", image="origin.test/app:typo", count=3)

    assert (failure["kind"], failure["fix"]) == ("request", "check the image's name and tag")
    assert state(stowage) == "up" and stowage.metrics()[FAILED] == 0


def test_wrong_names_do_not_push_out_real_failures(stowage, origin):
    image = origin.add_image("app")
    origin.fail(200, image, **PAGE)
    assert_fails(stowage, image)
    for number in range(70):
        stowage.get(f"/v2/local/manifests/v{number}").expect(404)

    await_item(stowage, "failures", image="local:v69")

    failures = status(stowage)["failures"]
    assert len(failures) == 50 and failures[-1]["image"] == name_of(image)


def test_what_clients_ask_in_passing_is_no_failure(stowage, origin, skopeo):
    image = origin.add_image("app")
    stowage.pull(image)
    stowage.get(f"/v2/{image.name}/manifests/{image.digest.replace(':', '-')}.sig").expect(404)
    source = stowage.push("first", make_image(), "v1")

    skopeo("copy", "--src-tls-verify=false", "--dest-tls-verify=false",
           f"docker://{stowage.address}/{name_of(source)}", f"docker://{stowage.address}/second:v1")

    await_item(stowage, "pulls", image="first:v1", layers=3)
    assert status(stowage)["failures"] == []
