"""The files of the page at /, and the data that it shows. test_browser.py uses it."""

import re

import pytest

from harness import ROOT, basic, bearer, make_image, write_htpasswd

PAGE = ROOT / "registry/api/admin/page"
NAVIGATION = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
VIEW_TOKEN = "/token?scope=registry:status:view"


def status(client):
    return client.get("/api/v1/status").expect(200).json()


def test_the_page_is_its_files_under_a_strict_policy(stowage):
    for file in PAGE.rglob("*.*"):
        path = "/" if file.suffix == ".html" else f"/{file.relative_to(PAGE)}"
        reply = stowage.get(path).expect(200)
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


def test_an_image_without_an_index_has_the_platform_of_its_config(stowage):
    stowage.push("app", make_image(platform="linux/arm/v7"), "v1")
    manifest, = stowage.get("/api/v1/image?image=app:v1").expect(200).json()["manifests"]
    assert manifest["platform"] == "linux/arm/v7"


def test_the_pages_token_reads_the_status_and_nothing_else(make_stowage, tmp_path):
    server = make_stowage(auth={"htpasswd": write_htpasswd(tmp_path / "users", {"ops": "pw"})})
    ops = server.client(basic("ops", "pw"))
    image = ops.push("app", make_image(), "v1")

    def holder(client, path):
        return server.client(bearer(client.get(path).expect(200).json()["token"]))

    page = holder(holder(ops, VIEW_TOKEN), VIEW_TOKEN)
    assert page.get("/api/v1/info").expect(200).json()["user"] == "ops"
    assert len(page.get("/api/v1/images").json()["images"]) == 1
    page.get(image.tag_path).expect(401)
    page.get("/v2/_catalog").expect(401)
    page.post("/v2/app/blobs/uploads/").expect(401)
    page.post("/api/v1/verify", body=b"{}", headers={"Content-Type": "application/json"}) \
        .expect(401)
    for wider in ["/token", "/token?scope=repository:app:pull",
                  f"{VIEW_TOKEN}&scope=repository:app:pull"]:
        page.get(wider).expect(401)
    holder(ops, "/token?scope=repository:app:pull").get(VIEW_TOKEN).expect(403)


def test_only_a_browser_gets_errors_as_pages(make_stowage, origin):
    server = make_stowage(origin, path_prefix="/registry")
    origin.fail(500, body={"errors": [{"message": "<b>broken</b>"}]})

    reply = server.get("/registry/v2/origin.test/app/manifests/v1", headers=NAVIGATION).expect(502)
    assert reply.headers["Content-Type"].startswith("text/html")
    assert "&#60;b&#62;broken" in reply.text and 'href="/registry/"' in reply.text
    assert server.get("/registry", headers=NAVIGATION).expect(302).headers["Location"] \
        == "/registry/"
    java = {"Accept": "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"}
    assert server.get("/nothing", headers=java).expect(404).code

    server.restart(tls={"required": True})
    assert f'href="https://{server.address}/"' in server.get("/", headers=NAVIGATION).text
    server.get("/status.css").expect(200)


@pytest.mark.parametrize("settings, expected", [
    ({}, []),
    ({"listen": ":0"}, ["192.0.2.1:{}", "[2001:db8::1]:{}"]),
    ({"listen": "0.0.0.0:0", "tls": {"names": ["cache.test"]}}, ["cache.test:{}", "192.0.2.1:{}"]),
    ({"listen": ":0", "node_url": "https://10.96.0.9",
      "env": {"KUBERNETES_SERVICE_HOST": "192.0.2.2"}}, ["10.96.0.9"]),
    ({"external_url": "https://outer.test"}, ["outer.test"]),
    ({"external_url": "https://outer.test/registry"}, []),
], ids=["loopback", "all", "names", "pod", "proxy", "proxy with a path"])
def test_setup_offers_addresses_that_nodes_can_reach(sealed, make_netns, make_stowage, settings,
                                                     expected):
    other = make_netns()
    sealed.link(other, ["192.0.2.1/24", "2001:db8::1/64"], [])
    sealed.link(other, ["172.17.0.1/16"], [], device="docker0")
    server = make_stowage(**settings)

    offers = server.get("/api/v1/setup").expect(200).json()["addresses"]
    assert [offer["url"] for offer in offers] == [f"https://{host.format(server.port)}"
                                                  for host in expected]
