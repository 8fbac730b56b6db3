"""SIGHUP."""

import signal

import pytest

from harness import KIB, MIB, basic, make_blob, make_image, write_htpasswd


@pytest.mark.concurrent
def test_upstreams_are_swapped_under_a_running_download(stowage, origin, make_origin):
    other = make_origin("other.test")
    blob, later = origin.add_blob("app", MIB), other.add_blob("app")
    gate = origin.pause_at(blob, 64 * KIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(KIB)
    stowage.get(later).expect(404)

    stowage.reload(upstreams={other.name: other.upstream()})
    stowage.wait_for_log("config reloaded")
    stowage.pull(later)
    stowage.get("/v2/app/manifests/latest?ns=origin.test").expect(404)
    assert not origin.requests("manifests")
    assert [name for name in stowage.metrics() if "upstream_up" in name] == [
        'stowage_upstream_up{upstream="other.test"}']

    gate.open()
    pull.verify(blob)
    assert origin.bytes_sent(blob) == blob.size


@pytest.mark.concurrent
def test_rules_are_swapped_under_a_running_pull(make_stowage, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"ann": "pw", "bob": "pw"})

    def only(user):
        return {"htpasswd": users, "rules": [{"users": [user], "allow": ["pull", "push"]}]}

    server = make_stowage(auth=only("ann"))
    ann, bob = (server.client(basic(user, "pw")) for user in ["ann", "bob"])
    blob = ann.push("app", make_blob(16 * MIB))  # more than the sockets hold
    pull = ann.start_pull(blob, tls=True)
    pull.await_bytes(KIB)
    bob.head(blob).expect(403)

    server.reload(auth=only("bob"))
    server.wait_for_log("config reloaded")
    ann.head(blob).expect(403)
    bob.head(blob).expect(200)
    pull.verify(blob)


REQUESTS = 'stowage_upstream_requests_total{upstream="%s"}'


@pytest.mark.parametrize("key", ["origin.test", "*.test"])
def test_a_rate_limit_and_the_counters_outlive_a_reload(make_stowage, origin, key):
    stowage = make_stowage(upstreams={key: origin.upstream()})
    image = origin.add_image("app")
    origin.fail(429, times=1, headers={"Retry-After": "120"})
    stowage.get(image.tag_path).expect(429)

    stowage.reload(upstreams={key: origin.upstream(tag_ttl="5m")})
    stowage.wait_for_log("config reloaded")

    assert int(stowage.get(image.tag_path).expect(429).headers["Retry-After"]) > 100
    assert len(origin.log) == 1 and stowage.metrics()[REQUESTS % key] == 1


@pytest.mark.parametrize("change", ["url", "login"])
def test_a_rate_limit_ends_with_the_server_or_the_account(stowage, origin, make_origin, change):
    origin.fail(429, times=1, headers={"Retry-After": "120"})
    stowage.get(origin.add_image("app").tag_path).expect(429)
    new = make_origin() if change == "url" else origin
    login = {"username": "ann", "password": "pw"} if change == "login" else {}

    stowage.reload(upstreams={origin.name: new.upstream(**login)})
    stowage.wait_for_log("config reloaded")

    stowage.get(new.add_image("app").tag_path).expect(200)
    assert stowage.metrics()[REQUESTS % origin.name] == 2


def test_a_token_outlives_a_reload_unless_its_login_changes(make_stowage, origin, tmp_path):
    tokens, file = origin.require_token(), tmp_path / "secret"
    file.write_text("first")
    stowage = make_stowage(upstreams={
        origin.name: origin.upstream(username="ann", password_file=file)})
    stowage.pull(origin.add_blob("app"))

    for count, password in enumerate(["first", "second"], 1):
        file.write_text(password)
        stowage.reload()
        stowage.wait_for_log("config reloaded", count)
        stowage.pull(origin.add_blob("app"))
        assert len(tokens.issued) == count


def test_an_upload_goes_on_after_a_reload(stowage):
    blob, location = make_blob(), stowage.start_upload("app")
    location = stowage.patch(location, body=blob.data[:100]).expect(202).headers["Location"]
    stowage.reload(upstreams={})
    stowage.wait_for_log("config reloaded")
    stowage.finish_upload(location, blob.digest, body=blob.data[100:]).expect(201)


@pytest.mark.parametrize("addition, cause", [
    ("max_sise: 1GiB\n", r"stowage.yaml:\d+: .*max_sise"),
    ("auth: [\n", r"stowage.yaml:\d+"),
    ("auth: {htpasswd: missing.htpasswd}\n", "missing.htpasswd"),
])
def test_a_bad_file_keeps_the_old_config(stowage, origin, addition, cause):
    stowage.write_config(upstreams={})
    stowage.config_path.write_text(stowage.config_path.read_text() + addition)
    stowage.signal(signal.SIGHUP)
    stowage.wait_for_log(f"reload failed; the old config stays.*{cause}")
    stowage.pull(origin.add_image("app"))
    stowage.push("app", make_image())

    stowage.reload()
    stowage.wait_for_log("config reloaded")
    assert stowage.get("/api/v1/info").json()["upstreams"] == []


def test_a_change_that_needs_a_restart_says_so(stowage):
    stowage.reload(listen="127.0.0.1:0", max_size="5MiB")
    stowage.wait_for_log("a change waits for a restart key=max_size")
    assert stowage.metrics()["stowage_disk_limit_bytes"] != 5 * MIB
