"""Logins to an upstream: where they come from, where they may go, and how tokens are kept."""

import base64
import json
import os

import pytest

from harness import Reply, basic, in_parallel, make_image, wait_until

USER, PASSWORD = "robot", "first:s3cret"
STATUS = "/api/v1/status"


def auth_entry(password=PASSWORD):
    return {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}


class Helper:
    """A docker-credential-test program, which notes its arguments and input."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "docker-credential-test"
        self.env = {"PATH": f"{folder}:{os.defpath}"}
        self.path.write_text(f'#!/bin/sh\necho "$* $(cat)" >> {folder}/calls\n. {folder}/script\n')
        self.path.chmod(0o755)
        self.answer(PASSWORD)

    def answer(self, secret, user=USER):
        self.script(f"echo '{json.dumps({'Username': user, 'Secret': secret})}'")

    def script(self, text):
        (self.folder / "script").write_text(text)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


@pytest.fixture
def helper(new_folder):
    return Helper(new_folder("helper"))


@pytest.fixture
def serve(origin, make_stowage, helper):
    """serve(**settings) starts a Stowage with those settings for `origin`."""
    return lambda **settings: make_stowage(upstreams={origin.name: origin.upstream(**settings)},
                                           env=helper.env)


def test_a_real_registry_that_offers_only_basic(make_registry, make_stowage):
    registry = make_registry(tls=True, users={USER: PASSWORD})
    stowage = make_stowage(upstreams={
        registry.name: registry.upstream(username=USER, password=PASSWORD)})

    stowage.pull(registry.add("app", make_image(), "latest"))


def test_the_challenge_is_drawn_once_and_tokens_are_kept_per_repository(origin, stowage):
    origin.require_token()

    for name in ("one", "two", "one"):
        stowage.pull(origin.add_image(name))

    assert [request.status for request in origin.log].count(401) == 1
    assert [request.query["scope"] for request in origin.requests("token")] == [
        "repository:one:pull", "repository:two:pull"]


@pytest.mark.concurrent
def test_concurrent_misses_share_one_token_request(origin, stowage):
    origin.require_token()
    blobs = [origin.add_blob("app") for _ in range(8)]
    challenges = origin.pause("blobs")

    pulls = [stowage.start_pull(blob) for blob in blobs]
    challenges.await_hits(len(blobs))
    challenges.open()

    assert [pull.finish() for pull in pulls] == [blob.data for blob in blobs]
    assert len(origin.requests("token")) == 1


def test_a_token_is_renewed_before_it_expires(origin, stowage):
    tokens = origin.require_token()
    origin.hook(lambda request: Reply(200, json.loads(tokens.issue(request).chunks[0])
                                      | {"expires_in": 1}), "token")
    image = origin.add_image("app")

    wait_until(lambda: stowage.head(image.tag_path).expect(200) and len(tokens.issued) > 1)

    assert [request.status for request in origin.log].count(401) == 1


@pytest.mark.concurrent
def test_a_refused_token_is_replaced(origin, stowage):
    tokens = origin.require_token()
    stowage.pull(origin.add_blob("app"))

    tokens.revoke()

    in_parallel(stowage.pull, [origin.add_blob("app") for _ in range(4)])
    assert len(tokens.issued) == 2


@pytest.mark.parametrize("scheme", ["basic", "token"])
@pytest.mark.parametrize("source", ["password_file", "docker_config", "credential_helper"])
def test_a_password_rotates_without_a_restart(origin, serve, helper, tmp_path, source, scheme):
    file = tmp_path / "secret"

    def rotate(password):
        file.write_text(f"{password}\r\n" if source == "password_file"
                        else json.dumps({"auths": {origin.address: auth_entry(password)}}))
        helper.answer(password)
        if scheme == "basic":
            origin.require_basic(USER, password)
        else:
            origin.require_token({USER: password})

    rotate(PASSWORD)
    stowage = serve(**{"password_file": {"username": USER, "password_file": file},
                       "docker_config": {"docker_config": file},
                       "credential_helper": {"credential_helper": "test"}}[source])
    stowage.pull(origin.add_image("app"))
    rotate("second-s3cret")
    stowage.pull(origin.add_image("app"))

    assert "s3cret" not in stowage.log
    if source == "credential_helper":
        assert helper.calls == [f"get {origin.address}"] * 2


@pytest.mark.parametrize("name, document", [
    (".dockerconfigjson", lambda host: {"auths": {f"http://{host}/v2/": auth_entry()}}),
    (".dockerconfigjson", lambda host: {"auths": {
        host: auth_entry("wrong"), f"{host}/team": {"username": USER, "password": PASSWORD}}}),
    ("config.json", lambda host: {"origin.test": auth_entry()}),
    ("config.json", lambda host: {"auths": {host: {"identitytoken": "refresh"}}}),
    ("config.json", lambda host: {"auths": {host: {}}, "credsStore": "test"}),
    ("config.json", lambda host: {"auths": {host: auth_entry("wrong")},
                                  "credHelpers": {host: "test"}}),
], ids=["url", "path", "legacy", "identitytoken", "credsStore", "credHelpers"])
def test_docker_configs_as_tools_write_them(origin, serve, new_folder, name, document):
    origin.require_token({USER: PASSWORD}, refresh_tokens=["refresh"])
    folder = new_folder("secret")
    (folder / name).write_text(json.dumps(document(origin.address)))

    serve(docker_config=folder).pull(origin.add_image("team/app"))


def test_another_hosts_login_stays_in_the_docker_config(origin, serve, tmp_path):
    origin.require_token()
    (tmp_path / "config.json").write_text(json.dumps({"auths": {"other.test": auth_entry()}}))

    serve(docker_config=tmp_path / "config.json").pull(origin.add_blob("app"))

    assert "Authorization" not in origin.requests("token")[0].headers


@pytest.mark.parametrize("script, cause", [
    ("echo s3cret; echo s3cret >&2; exit 3", "exited with status 3"),
    ("echo s3cret", "did not print JSON"),
    ("yes s3cret", "wrote more than"),
])
def test_a_broken_helper_is_named_and_not_quoted(origin, serve, helper, script, cause):
    origin.require_basic(USER, PASSWORD)
    helper.script(script)
    stowage = serve(credential_helper=helper.path)

    message = stowage.get(origin.add_image("app").tag_path).expect(502).message

    assert cause in message and "s3cret" not in message + stowage.log


def test_a_wrong_login_is_explained_and_never_repeated(origin, serve):
    origin.require_token({USER: "another"})
    origin.hook(lambda request: Reply(401, {"details": f"bad {request.headers['Authorization']}"}),
                "token")
    stowage = serve(username=USER, password=PASSWORD)

    message = stowage.get(origin.add_image("app").tag_path).expect(403).message

    assert "the token service" in message and "the configured login" in message
    assert basic(USER, PASSWORD)["Authorization"].split()[1] not in message + stowage.log


def test_a_login_never_goes_from_https_to_a_plain_token_service(make_origin, make_stowage):
    origin, issuer = make_origin(tls=True), make_origin()
    origin.require_token({USER: PASSWORD}, issuer)
    stowage = make_stowage(upstreams={
        origin.name: origin.upstream(username=USER, password=PASSWORD)})

    reply = stowage.get(origin.add_image("app").tag_path)

    assert "from HTTPS to plain HTTP" in reply.expect(502).message
    assert issuer.connections == 0


@pytest.mark.parametrize("user", [USER, "<token>"])
def test_a_login_does_not_follow_the_token_services_redirect(origin, make_origin, serve, user):
    elsewhere = make_origin()
    elsewhere.tokens = origin.require_token()
    origin.hook(lambda request: Reply(307, headers={"Location": elsewhere.url + request.target}),
                "token")

    serve(username=user, password=PASSWORD).get(origin.add_blob("app"))

    assert elsewhere.log
    assert not elsewhere.requests(lambda request: request.body or request.headers["Authorization"])


@pytest.mark.parametrize("reply", [
    Reply(200, "<html>"), Reply(200, {"token": "a\r\nX-Smuggled: 1"}), Reply(404),
    Reply(200, {"token": "x" * 200_000}), Reply(200, "[" * 4000), Reply(500, "[" * 4000),
], ids=["html", "line-break", "404", "huge", "deep", "deep-error"])
def test_a_broken_token_service_is_an_outage_and_not_a_missing_image(origin, stowage, reply):
    origin.require_token()
    origin.hook(lambda _: reply, "token")

    assert "token" in stowage.get(origin.add_image("app").tag_path).expect(502).message
    assert not origin.requests(lambda request: "Authorization" in request.headers)


def require_login(origin, scheme, password):
    if scheme == "basic":
        origin.require_basic(USER, password)
        return
    origin.clear_faults()
    origin.require_token({USER: password})

    def is_wrong(request):
        return request.kind == "token" \
            and request.headers["Authorization"] != basic(USER, password)["Authorization"]

    if scheme == "ghcr":
        origin.fail(403, is_wrong)
    elif scheme == "harbor":
        origin.hook(lambda _: Reply(200, {"token": "without-rights"}), is_wrong)


def logins_sent(origin, password):
    header = basic(USER, password)["Authorization"]
    return len(origin.requests(lambda request: request.headers["Authorization"] == header))


@pytest.mark.concurrent
@pytest.mark.parametrize("scheme", ["basic", "token", "ghcr", "harbor"])
@pytest.mark.parametrize("together", [False, True])
def test_a_changed_password_does_not_lock_the_account(origin, serve, tmp_path, scheme, together):
    file = tmp_path / "secret"
    file.write_text(PASSWORD)
    require_login(origin, scheme, PASSWORD)
    stowage = serve(username=USER, password_file=file)
    images = [origin.add_image(f"app{number}") for number in range(20)]
    in_parallel(stowage.pull, images)
    require_login(origin, scheme, "second")
    origin.log.clear()

    list((in_parallel if together else map)(stowage.pull, images))
    stowage.reload()
    stowage.wait_for_log("config reloaded")
    message = stowage.get(origin.add_image("uncached").tag_path).expect(403).message

    # Two attempts. Until HEAD is known to work, each may be a HEAD and then a GET.
    assert 2 <= logins_sent(origin, PASSWORD) <= (4 if scheme == "basic" else 3)
    assert "login refused" in message
    assert stowage.get(STATUS).json()["upstreams"][0]["state"] == "login refused"

    file.write_text("second")
    stowage.pull(origin.add_image("uncached"))
    assert stowage.get(STATUS).json()["upstreams"][0]["state"] == "up"


@pytest.mark.parametrize("scheme", ["basic", "token"])
def test_a_clients_wrong_password_is_not_repeated_and_harms_no_other(origin, serve, scheme):
    require_login(origin, scheme, PASSWORD)
    stowage = serve(passthrough=True)
    images = [origin.add_image(f"app{number}") for number in range(10)]

    for image in images:
        assert stowage.client(basic(USER, "wrong")).get(image.tag_path).status in (401, 403)

    assert 2 <= logins_sent(origin, "wrong") <= 3
    stowage.client(basic(USER, PASSWORD)).pull(images[0])


@pytest.mark.parametrize("status, names", [(401, ["typo"]), (403, ["typo1", "typo2", "typo3"])])
def test_a_refused_repository_does_not_stop_the_login(origin, serve, status, names):
    origin.require_token({USER: PASSWORD})
    fault = origin.fail(status, lambda request: "typo" in request.query.get("scope", ""))
    stowage = serve(username=USER, password=PASSWORD)

    for name in names * 3:
        stowage.get(origin.add_image(name).tag_path).expect(403)

    assert fault.hits == len(names)
    stowage.pull(origin.add_image("app"))


def test_a_prefix_is_in_paths_scopes_and_credential_keys(origin, serve, tmp_path):
    origin.require_token({USER: PASSWORD})
    (tmp_path / "config.json").write_text(json.dumps({"auths": {
        origin.address: auth_entry("wrong"), f"{origin.address}/hub/team": auth_entry()}}))
    stowage = serve(prefix="hub", docker_config=tmp_path / "config.json")
    name = f"{origin.name}/team/app"

    for tag in ("a", "b"):
        stowage.pull(origin.add_image("hub/team/app", tag).at(name, tag))
    first = stowage.get(f"/v2/{name}/tags/list?n=1").expect(200)
    second = stowage.get(first.headers["Link"][1:].partition(">")[0]).expect(200)

    assert [first.json(), second.json()] == [{"name": name, "tags": [tag]} for tag in "ab"]
    assert [request.query["scope"] for request in origin.requests("token")] == [
        "repository:hub/team/app:pull"]
    assert not origin.requests(lambda request: "ns" in request.query)
