"""The page at /, and the data that it shows."""

import re

import pytest

from harness import KIB, MIB, ROOT, basic, make_image, wait_until, write_htpasswd
from harness.browser import Browser

MARKUP = "<marquee>boo</marquee>"


@pytest.fixture
def browser(sealed, cleanup, spawn, new_folder):
    browser = Browser(spawn, new_folder("chromium"))
    cleanup.callback(browser.close)
    return browser


def status(client):
    return client.get("/api/v1/status").expect(200).json()


def test_the_page_is_its_files_under_a_strict_policy(stowage):
    for file in (ROOT / "registry/api/admin/page").iterdir():
        reply = stowage.get("/" if file.suffix == ".html" else f"/{file.name}").expect(200)
        policy = reply.headers["Content-Security-Policy"]
        assert reply.body == file.read_bytes()
        assert policy.startswith("default-src 'none';") and not re.search(r"unsafe|\*|:", policy)


def test_a_viewer_sees_only_what_they_may_pull(make_stowage, origin, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"ops": "pw", "dev": "pw"})
    server = make_stowage(origin, auth={"htpasswd": users, "rules": [
        {"users": ["ops"], "allow": ["pull"]},
        {"users": ["dev"], "repositories": ["origin.test/open/*"], "allow": ["pull"]},
    ]})
    ops, dev = (server.client(basic(user, "pw")) for user in ["ops", "dev"])
    for name in ["open/app", "secret/app"]:
        image = origin.add_image(name)
        ops.get(image.tag_path).expect(200)
        origin.pause_at(image.layers[0], 10)
        ops.start_pull(image.layers[0]).await_headers()
    origin.fail(500, "manifests", body={"errors": [{"message": "secret/plan is broken"}]})
    ops.get("/v2/origin.test/secret/plan/manifests/v1").expect(502)

    for path in ["/api/v1/setup", "/api/v1/status", "/api/v1/images", "/api/v1/info"]:
        assert server.get(path).expect(401).headers["WWW-Authenticate"].startswith("Basic")
        assert "secret" not in dev.get(path).expect(200).text
    assert [entry["repository"] for entry in status(dev)["downloads"]] == ["origin.test/open/app"]
    assert status(dev)["upstreams"][0]["state"] == "down"
    assert len(status(ops)["downloads"]) == 2
    assert "secret/plan" in status(ops)["upstreams"][0]["last_error"]


def test_a_passthrough_upstreams_images_are_for_the_operator(make_stowage, origin):
    server = make_stowage(upstreams={origin.name: origin.upstream(passthrough=True)})
    server.pull(origin.add_image("private"))

    def check():
        assert "private" in server.get("/api/v1/images").text
        for stranger in [{"X-Forwarded-For": "192.0.2.1"}, {"Host": "rebound.test"}]:
            assert server.get("/api/v1/images", headers=stranger).json()["images"] == []

    check()
    server.restart(upstreams={})
    check()


@pytest.mark.release
def test_chromium_shows_the_state_and_keeps_text_as_text(stowage, origin, browser):
    image = origin.add_image("team/app", layers=[MIB])
    stowage.command("pin", "origin.test/team/app", check=True)
    for _ in range(3):
        stowage.pull(image)
    stowage.push("mine", make_image(), "v1")
    slow = origin.add_blob("team/slow", MIB)
    origin.pause_at(slow, 512 * KIB)
    for _ in range(2):
        stowage.start_pull(slow).await_bytes(512 * KIB)
    origin.fail(500, "manifests", body={"errors": [{"message": MARKUP}]})
    stowage.get("/v2/origin.test/bad/manifests/v1").expect(502)
    wait_until(lambda: status(stowage)["bytes"]["served_upstream"] > 3 * MIB)

    browser.call("Page.navigate", url=stowage.url)
    browser.await_text("live", "Bandwidth saved 1.5 MiB", "origin.test/team/slow 2 clients",
                       "512 KiB of 1.0 MiB", "origin.test down", MARKUP, "pinned", "2 of 2 images",
                       f"containerd --write / --server {stowage.url}")
    assert browser.evaluate("document.querySelector('marquee')") is None
    wait_until(lambda: browser.evaluate("$('line-served').getAttribute('d')"), "the plot")

    browser.evaluate("$('search').focus()")
    browser.call("Input.insertText", text="MINE")
    browser.await_text("1 of 2 images", f"{stowage.address}/mine:v1")
    browser.call("Emulation.setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1,
                 mobile=False)
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360
    assert f"source: {stowage.url}" not in browser.process.log  # an error, or a policy violation

    stowage.kill()
    browser.await_text("no connection")
