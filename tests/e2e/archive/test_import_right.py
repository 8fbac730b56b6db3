"""Pushing under an upstream's name."""

import pytest

from harness import basic, make_image, make_index, run, write_htpasswd

APP = "origin.test/app"


@pytest.fixture
def auth(tmp_path):
    users = write_htpasswd(tmp_path / "users", {"mirror": "pw", "dev": "pw"})
    return {"htpasswd": users, "anonymous": "pull", "rules": [
        {"users": ["dev"], "allow": ["push", "delete", "admin"]},
        {"users": ["mirror"], "repositories": ["origin.test/app", "registry.test/*"],
         "allow": ["import"]}]}


def test_by_default_no_push_can_shadow_an_upstream(make_stowage, origin, auth):
    every_right = make_stowage(origin, auth={"htpasswd": auth["htpasswd"]})
    for client in make_stowage(origin), every_right.client(basic("dev", "pw")):
        for path in f"/v2/{APP}/blobs/uploads/", "/v2/app/blobs/uploads/?ns=origin.test":
            assert "import right" in client.post(path).expect(403).message
        client.post(f"/v2/imported.stowage/{APP}/blobs/uploads/").expect(400)


def test_the_right_covers_only_its_user_and_its_names(make_server, origin, auth):
    server = make_server(origin, auth=auth)
    mirror, dev = (server.client(basic(user, "pw")) for user in ("mirror", "dev"))
    origin.add_image("app", "v1")

    server.pull(mirror.push(APP, make_index(), "v1"))
    assert not origin.requests()
    dev.put_manifest(APP, make_image(), "v1").expect(403)
    for name in "origin.test/other", "team/app":
        mirror.post(f"/v2/{name}/blobs/uploads/").expect(403)


@pytest.mark.parametrize("tool", ["skopeo", pytest.param("crane", marks=pytest.mark.long)])
def test_mirroring_tools_copy_all_though_the_upstream_has_it(skopeo, make_stowage, registry, auth,
                                                             tool, tmp_path):
    index = registry.add("app", make_index(), "v1")
    server = make_stowage(registry, auth=auth)
    server.pull(index)
    source, target = f"{registry.address}/app:v1", f"{server.address}/registry.test"

    if tool == "skopeo":
        skopeo("sync", "--all", "--src=docker", "--dest=docker", "--src-tls-verify=false",
               "--dest-tls-verify=false", "--dest-creds=mirror:pw", source, target)
    else:
        env = {"HOME": tmp_path}
        run("crane", "auth", "login", server.address, "-u", "mirror", "-p", "pw", env=env)
        run("crane", "copy", "--insecure", source, f"{target}/app:v1", env=env)
    server.restart(upstreams={})
    server.pull(index)
