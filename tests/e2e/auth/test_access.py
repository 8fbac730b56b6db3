"""Who may do what: the defaults, users, rules, tokens and passthrough upstreams."""

import base64
import re
import resource

import pytest
from harness import basic, bearer, make_blob, make_image, run_stowage, wait_until, write_htpasswd

USERS = {"alice": "wonder:land", "bob": "builder", "root": "toor"}
RULES = [
    {"users": ["alice"], "repositories": ["team/*"], "allow": ["push", "delete"]},
    {"users": ["bob"], "repositories": ["bob/*"], "allow": ["push"]},
    {"users": ["*"], "repositories": ["public/*", "origin.test/library/*"], "allow": ["pull"]},
    {"users": ["root"], "allow": ["pull", "push", "delete", "admin"]},
]


@pytest.fixture
def make_guarded(make_stowage, origin, tmp_path):
    htpasswd = write_htpasswd(tmp_path / "users", USERS)

    def make(upstreams=None, **auth):
        return make_stowage(origin, auth={"htpasswd": htpasswd} | auth, upstreams=upstreams or {})

    return make


def as_user(stowage, user):
    return stowage.client(basic(user, USERS[user]))


def token_for(stowage, scope="repository:team/app:pull", **options):
    return bearer(stowage.get(f"/token?scope={scope}", **options).expect(200).json()["token"])


def pull_through_a_forged_manifest(client, origin, layer):
    """The status for `layer` in a repository whose manifest names it, but which lacks it."""
    forged = origin.add("library/forged", make_image([layer]), "latest")
    origin.remove("library/forged", layer)
    client.get(forged.tag_path).expect(200)
    return client.start_pull(forged.layers[0]).status


def test_with_no_config_anyone_pulls_and_only_loopback_changes(sealed, make_stowage):
    sealed.add_address("10.99.0.1")
    stowage = make_stowage(listen=":0")
    image = stowage.push("app", make_image(), "v1")
    strangers = [stowage.client(host="10.99.0.1")] + [
        stowage.client({header: "x"})
        for header in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Origin")]

    for stranger in strangers:
        stranger.pull(image)
        refusal = stranger.post("/v2/app/blobs/uploads/").expect(403)
        assert "auth.anonymous: push" in refusal.message and "auth.htpasswd" in refusal.message
        stranger.put_manifest("app", image, "v2").expect(403)
        stranger.delete(image).expect(403)
    stowage.delete(image).expect(202)


@pytest.mark.parametrize("anonymous, pull, push", [
    (None, 401, 401), ("pull", 200, 401), ("push", 200, 202)])
def test_anonymous_rights_beside_users(make_guarded, anonymous, pull, push):
    stowage = make_guarded(**({"anonymous": anonymous} if anonymous else {}))
    image = as_user(stowage, "bob").push("team/app", make_image(), "v1")

    stowage.get(image).expect(pull)
    stowage.get("/v2/_catalog").expect(pull)
    stowage.post("/v2/team/app/blobs/uploads/").expect(push)
    stowage.delete(image).expect(401)
    stowage.get("/healthz").expect(200)


def test_anonymous_push_without_users_does_not_include_delete(make_stowage):
    stowage = make_stowage(auth={"anonymous": "push"})
    stranger = stowage.client({"X-Forwarded-For": "10.0.0.1"})

    stranger.delete(stranger.push("app", make_image(), "v1")).expect(403)


def test_rules_grant_by_user_and_pattern(make_guarded, origin):
    stowage = make_guarded(rules=RULES)
    alice, bob, root = (as_user(stowage, user) for user in USERS)
    team, own = alice.push("team/app", make_image(), "v1"), bob.push("bob/app", make_image(), "v1")
    bob.pull(root.push("public/base", make_image(), "v1"))
    bob.pull(origin.add_image("library/base"))

    for path in (team.path, team.config.path, "/v2/team/app/tags/list", "/v2/team/none/tags/list",
                 f"/v2/team/app/referrers/{team.digest}", origin.add_image("secret/app").path):
        assert "auth.rules" in bob.get(path).expect(403).message
    bob.post("/v2/public/base/blobs/uploads/").expect(403)
    bob.delete(own).expect(403)
    assert bob.get("/v2/_catalog").json()["repositories"] == ["bob/app", "public/base"]
    assert bob.get("/v2/_catalog?n=1&last=bob/app").headers["Link"] is None
    assert not origin.requests(lambda request: request.repo == "secret/app")
    alice.delete(team).expect(202)


@pytest.mark.parametrize("source", ["&from=team/app", ""])
def test_mount_needs_the_right_to_pull_its_source(make_guarded, source):
    stowage = make_guarded(rules=RULES)
    secret = as_user(stowage, "alice").push("team/app", make_blob())
    bob = as_user(stowage, "bob")

    bob.post(f"/v2/bob/app/blobs/uploads/?mount={secret.digest}{source}").expect(202)

    bob.get(secret.at("bob/app")).expect(404)


def test_manifest_upstream_is_no_key_to_a_layer_that_rules_guard(make_guarded, origin):
    stowage = make_guarded(rules=RULES)
    layer = as_user(stowage, "alice").push("team/app", make_blob())

    assert pull_through_a_forged_manifest(as_user(stowage, "bob"), origin, layer) == 404


def test_upload_belongs_to_its_user(make_guarded):
    stowage = make_guarded()
    location = as_user(stowage, "alice").start_upload("team/app")

    as_user(stowage, "bob").patch(location, body=b"x").expect(404)


def test_challenge_leads_to_a_token(make_guarded):
    stowage = make_guarded(anonymous="pull")
    for tls, scheme in ((False, "http"), (True, "https")):
        challenge = stowage.get("/v2/", tls=tls).expect(401).headers["WWW-Authenticate"]
        assert challenge == f'Bearer realm="{scheme}://{stowage.address}/token",service="stowage"'

    anonymous = stowage.client(token_for(stowage))
    anonymous.get("/v2/").expect(200)
    refusal = anonymous.post("/v2/team/app/blobs/uploads/").expect(401)
    assert refusal.headers["WWW-Authenticate"].endswith(
        'scope="repository:team/app:pull,push",error="insufficient_scope"')

    form = b"grant_type=password&username=alice&password=wonder%3Aland"
    token = stowage.post("/token", body=form).expect(200).json()["access_token"]
    anonymous.pull(stowage.client(bearer(token)).push("team/app", make_image(), "v1"))


def test_login_meant_for_an_upstream_still_pulls_anonymously(make_guarded):
    stowage = make_guarded(anonymous="pull")
    hub_login = basic("hub-user", "secret")

    stowage.client(token_for(stowage, headers=hub_login)).get("/v2/").expect(200)
    stowage.get("/token", headers=hub_login).expect(401)
    stowage.get("/token?scope=repository:a:pull", headers=basic("bob", "wrong")).expect(401)


def test_token_cannot_be_forged_and_ends_with_its_password(make_guarded, tmp_path):
    stowage = make_guarded()
    token = token_for(as_user(stowage, "bob"))
    sealed = bytearray(base64.b64decode(token["Authorization"][7:]))
    sealed[-3] ^= 1
    for forged in (base64.b64encode(sealed).decode(), "", "AAAA", "%%%"):
        stowage.get("/v2/", headers=bearer(forged)).expect(401)
    stowage.restart()
    stowage.get("/v2/", headers=token).expect(200)
    as_user(stowage, "bob").get("/v2/").expect(200)

    write_htpasswd(tmp_path / "users", {"bob": "changed", "carol": "new"})

    assert "invalid_token" in stowage.get("/v2/", headers=token).headers["WWW-Authenticate"]
    for user, password, status in (("bob", "builder", 401), ("bob", "changed", 200),
                                   ("carol", "new", 200), ("root", "toor", 401)):
        stowage.get("/v2/", headers=basic(user, password)).expect(status)


def test_token_carries_only_its_scopes(make_guarded):
    stowage = make_guarded()
    root = as_user(stowage, "root")
    app, other = root.push("team/app", make_image(), "v1"), root.push("other", make_image(), "v1")
    reader = stowage.client(token_for(root, "repository:team/app:pull"))

    reader.pull(app)
    reader.get("/v2/").expect(200)
    for refusal, scope in (
            (reader.get(other), "repository:other:pull"),
            (reader.post("/v2/team/app/blobs/uploads/"), "repository:team/app:pull,push"),
            (reader.delete(app), "repository:team/app:delete"),
            (reader.get("/v2/_catalog"), "registry:catalog:*")):
        assert refusal.expect(401).headers["WWW-Authenticate"].endswith(
            f'scope="{scope}",error="insufficient_scope"')
    for scope in "repository:team/app:*", "registry:catalog:*", "nonsense":
        holder = stowage.client(token_for(root, scope))
        for path in "/api/v1/images", "/metrics", other.path:
            holder.get(path).expect(401)
        holder.post("/api/v1/verify", body=b"{}",
                    headers={"Content-Type": "application/json"}).expect(401)

    catalog = stowage.get("/v2/_catalog", headers=token_for(root, "registry:catalog:*"))
    assert catalog.json()["repositories"] == ["other", "team/app"]
    stowage.delete(app, headers=token_for(root, "repository:team/app:*")).expect(202)


def test_scopes_in_every_spelling_and_for_a_mount(make_guarded):
    stowage = make_guarded()
    root = as_user(stowage, "root")
    blob = root.push("base", make_blob())
    push, pull = "repository:app:push,pull", "repository(plugin):base:pull"
    form = f"grant_type=password&username=root&password=toor&scope={push}"

    def by_form(text):
        return bearer(stowage.post("/token", body=text).expect(200).json()["access_token"])

    def mount(token):
        return stowage.post(f"/v2/app/blobs/uploads/?mount={blob.digest}&from=base", headers=token)

    mount(token_for(root, push)).expect(202)
    mount(by_form(form)).expect(202)
    mount(by_form(f"{form}+{pull}")).expect(201)
    for separator in "&scope=", "%20", "+":
        mount(token_for(root, push + separator + pull)).expect(201)
    assert "4.0 KiB" in root.get("/token?scope=" + "a" * 5000).expect(400).message


def test_scope_grants_nothing_that_the_user_lacks(make_guarded):
    stowage = make_guarded(rules=RULES)
    token = token_for(as_user(stowage, "bob"), "repository:team/app:pull,push")

    stowage.post("/v2/team/app/blobs/uploads/", headers=token).expect(403)


@pytest.mark.parametrize("fault", ["missing", "a folder", "out of descriptors"])
def test_unreadable_htpasswd_refuses_logins_until_it_can_be_read(make_guarded, tmp_path, fault):
    stowage, users = make_guarded(), tmp_path / "users"
    token, connection = token_for(as_user(stowage, "bob")), stowage.connection()
    limits = resource.prlimit(stowage.pid, resource.RLIMIT_NOFILE)

    def status(headers):
        connection.request("GET", "/v2/", headers=headers)
        reply = connection.getresponse()
        reply.read()
        return reply.status

    alice, bob = (basic(user, USERS[user]) for user in ("alice", "bob"))
    assert status(bob) == 200
    users.unlink()
    if fault == "a folder":
        users.mkdir()
    if fault == "out of descriptors":
        write_htpasswd(users, {"alice": USERS["alice"]})
        resource.prlimit(stowage.pid, resource.RLIMIT_NOFILE, (3, limits[1]))

    assert [status(login) for login in (bob, bob, token, alice)] == [401] * 4
    assert stowage.log.count("logins are refused until") == 1

    resource.prlimit(stowage.pid, resource.RLIMIT_NOFILE, limits)
    if fault == "a folder":
        users.rmdir()
    if not users.exists():
        write_htpasswd(users, {"alice": USERS["alice"]})
    assert [status(login) for login in (bob, token, alice)] == [401, 401, 200]


@pytest.mark.parametrize("tls_required", [False, True])
def test_whoever_can_read_the_data_folder_administers(make_guarded, tls_required):
    stowage = make_guarded(rules=RULES[:1])
    as_user(stowage, "alice").push("team/app", make_image(), "v1")
    stowage.restart(tls={"required": tls_required})
    beside = {"STOWAGE_CONFIG": stowage.config_path}

    assert stowage.command("ls").returncode == 1
    assert "team/app" in run_stowage("ls", env=beside, check=True).stdout
    stowage.command("rm", f"{stowage.address}/team/app:v1",
                    "--server", f"https://{stowage.address}",
                    "--ca", stowage.ca_file, env={"STOWAGE_DATA_DIR": stowage.data_dir}, check=True)

    assert "team/app" not in run_stowage("ls", env=beside, check=True).stdout
    assert (stowage.data_dir / "admin.key").stat().st_mode & 0o077 == 0
    stowage.wait_for_log("path=/api/v1/remove .*user=\"?local:admin")


def test_commands_follow_listen_without_an_admin_key(make_guarded, tmp_path):
    stowage = make_guarded()
    as_user(stowage, "root").push("team/app", make_image(), "v1")
    env = {"STOWAGE_LISTEN": stowage.address, "STOWAGE_DATA_DIR": tmp_path / "no-key"}

    assert "STOWAGE_USER" in run_stowage("ls", env=env).stderr
    env |= {"STOWAGE_USER": "root", "STOWAGE_PASSWORD": USERS["root"]}
    assert "team/app" in run_stowage("ls", env=env, check=True).stdout


def test_admin_token_opens_no_other_server_and_cannot_be_relayed(make_guarded, origin):
    stowage, other = make_guarded(), make_guarded()
    beside = {"STOWAGE_CONFIG": stowage.config_path}

    assert other.command("ls", env=beside).returncode == 1
    run_stowage("ls", "--server", origin.url, env=beside)

    overheard = origin.log[-1].headers["Stowage-Admin"]
    ordinary = token_for(as_user(stowage, "root"))["Authorization"][7:]
    for token in overheard, ordinary, (stowage.data_dir / "admin.key").read_text():
        stowage.get("/api/v1/images", headers={"Stowage-Admin": token}).expect(401)


def test_replicas_with_one_key_take_each_others_tokens(make_guarded, tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef0123456789abcdef\n")
    first, second = (make_guarded(token_key_file=tmp_path / "key") for _ in range(2))
    stranger = make_guarded()

    token = token_for(as_user(first, "bob"))

    second.get("/v2/", headers=token).expect(200)
    stranger.get("/v2/", headers=token).expect(401)


def test_push_outlives_its_token(make_guarded):
    stowage = make_guarded(token_ttl="1s")
    client = stowage.client(token_for(as_user(stowage, "bob"), "repository:team/app:pull,push"))
    blob = make_blob()
    location = client.start_upload("team/app")
    wait_until(lambda: client.get("/v2/").status == 401)

    client.patch(location, body=blob.data).expect(202)
    client.finish_upload(location, blob.digest).expect(201)


@pytest.mark.concurrent
@pytest.mark.parametrize("user", ["bob", "nobody"])
def test_guessing_is_slowed_for_one_address_and_user(make_guarded, user):
    stowage = make_guarded()
    as_user(stowage, "bob").get("/v2/").expect(200)

    pulls = [stowage.start_pull("/v2/", headers=basic(user, f"hunter{i}")) for i in range(30)]
    statuses = [pull.response().status for pull in pulls]

    assert set(statuses) == {401, 429} and 8 <= statuses.count(401) <= 12
    as_user(stowage, "alice").get("/v2/").expect(200)
    as_user(stowage, "bob").get("/v2/", source="127.0.0.2").expect(200)
    assert "hunter" not in stowage.log


def test_htpasswd_as_people_save_it(make_guarded, tmp_path):
    stowage = make_guarded()
    lines = (tmp_path / "users").read_text().replace("\n", "\r\n")
    (tmp_path / "users").write_text(f"\ufeff# users\r\n\r\nold:$apr1$x$y\r\n{lines}")

    as_user(stowage, "bob").get("/v2/").expect(200)

    stowage.wait_for_log("users:3 is ignored.*htpasswd -B")


def test_tls_required(make_stowage):
    stowage = make_stowage(tls={"required": True})

    assert "https://" in stowage.get("/v2/").expect(403).message
    stowage.get("/token").expect(403)
    stowage.get("/v2/", tls=True).expect(200)
    for path in ("/healthz", "/readyz", "/ca.crt"):
        stowage.get(path).expect(200)


class TestPassthrough:
    SECRET = "pull-secret-of-carol"

    @pytest.fixture
    def stowage(self, origin, make_stowage):
        origin.require_token({"carol": self.SECRET, "dave": "his own"}, public=["team/public"])
        return make_stowage(upstreams={origin.name: origin.upstream(passthrough=True)},
                            log={"level": "debug"})

    @pytest.fixture
    def private(self, origin, stowage):
        """Pulled by carol."""
        image = origin.add_image("team/private")
        stowage.pull(image, headers=basic("carol", self.SECRET))
        for blob in image.blobs:
            stowage.wait_until_stored(blob)
        return image

    def test_cached_image_is_refused_without_a_secret(self, stowage, private):
        paths = [private.tag_path, private.path, private.layers[0].path,
                 f"/v2/{private.name}/tags/list", f"/v2/{private.name}/referrers/{private.digest}"]
        for headers in ({}, basic("carol", "wrong"), token_for(stowage)):
            for path in paths:
                assert "Bearer" in stowage.get(path, headers=headers).expect(401).headers[
                    "WWW-Authenticate"]
                stowage.head(path, headers=headers).expect(401)

    def test_second_secret_is_checked_once_and_shares_the_cache(self, origin, stowage, private):
        asked = len(origin.requests("blobs"))
        dave = token_for(stowage, f"repository:{private.name}:pull",
                         headers=basic("dave", "his own"))

        for blob in private.blobs:
            stowage.pull(blob, headers=dave)

        assert {request.method for request in origin.requests("blobs")[asked:]} == {"HEAD"}
        assert [request.status for request in origin.requests("blobs")[asked:]].count(200) == 1

    def test_secret_in_a_token_serves_only_its_scopes(self, stowage, private):
        token = token_for(stowage, "repository:other:pull", headers=basic("carol", self.SECRET))

        challenge = stowage.get(private.tag_path, headers=token).expect(401).headers

        assert f'{private.name}:pull",error="insufficient_scope"' in challenge["WWW-Authenticate"]

    def test_public_repository_needs_no_secret_and_reveals_nothing_private(self, origin, stowage,
                                                                           private):
        public = origin.add_image("team/public")
        stowage.pull(public)
        stowage.pull(public, headers=basic("carol", "wrong"))

        stowage.get(private.layers[0].at(public.name)).expect(404)
        stowage.client({"X-Forwarded-For": "x"}).get(private.layers[0].at("local")).expect(404)

    def test_wrong_secret_is_not_tried_again_for_each_layer(self, origin, stowage):
        public, wrong = origin.add_image("team/public"), basic("carol", "wrong")
        stowage.head(public.tag_path, headers=wrong).expect(200)
        logins = len(origin.requests("token"))

        stowage.pull(public, headers=wrong)

        assert len(origin.requests("token")) == logins

    def test_in_an_outage_only_verified_clients_pull(self, origin, stowage, private):
        origin.close()

        stowage.pull(private, headers=basic("carol", self.SECRET))
        for headers, status in ({}, 401), (basic("dave", "his own"), 502):
            stowage.get(private.tag_path, headers=headers).expect(status)
            stowage.get(private.layers[0], headers=headers).expect(status)

    def test_in_an_outage_a_public_repository_ignores_an_unverified_secret(self, origin, stowage):
        public = origin.add_image("team/public")
        stowage.pull(public)
        origin.fail(503)

        stowage.pull(public, headers=basic("dave", "his own"))

    @pytest.mark.parametrize("stored", [False, True])
    def test_manifest_elsewhere_is_no_key_to_a_private_layer(self, origin, make_origin, stowage,
                                                             stored):
        lax = make_origin("lax.test")
        stowage.restart(upstreams=stowage.config["upstreams"] | {lax.name: lax.upstream()})
        layer = origin.add_blob("team/private")
        gate = origin.pause_at(layer, 10)
        pull = stowage.start_pull(layer, headers=basic("carol", self.SECRET))
        pull.await_bytes(10)
        if stored:
            gate.open()
            stowage.wait_until_stored(layer)

        assert pull_through_a_forged_manifest(stowage, lax, layer) == 404

    def test_old_check_stands_in_an_outage_but_not_after_a_refusal(self, origin, stowage, private):
        stowage.restart(auth={"token_ttl": "1s"})
        carol, layer = stowage.client(basic("carol", self.SECRET)), private.layers[0]
        carol.pull(layer)
        dave = stowage.client(basic("dave", "his own"))
        dave.pull(layer)

        del origin.tokens.users["dave"]
        origin.tokens.revoke()
        wait_until(lambda: dave.get(layer).status == 401)
        outage = origin.fail(503)

        carol.pull(layer)
        assert outage.hits > 0
        dave.get(layer).expect(502)

    def test_secret_is_never_stored_or_logged(self, stowage, private):
        token = token_for(stowage, f"repository:{private.name}:pull",
                          headers=basic("carol", self.SECRET))
        stowage.pull(private, headers=token)
        stowage.stop()

        forms = [self.SECRET, basic("carol", self.SECRET)["Authorization"][6:],
                 token["Authorization"][7:]]
        written = b"".join(path.read_bytes() for path in stowage.files()) + stowage.log.encode()
        assert not re.search("|".join(map(re.escape, forms)).encode(), written)
        assert self.SECRET.encode() not in base64.b64decode(token["Authorization"][7:])

    def test_users_own_password_never_goes_upstream(self, origin, make_guarded):
        origin.require_basic("bob", USERS["bob"])
        stowage = make_guarded({origin.name: origin.upstream(passthrough=True)}, anonymous="pull")

        as_user(stowage, "bob").get(origin.add_image("team/private").tag_path).expect(401)

        assert not any("Authorization" in request.headers for request in origin.log)


def test_a_team_removes_its_own_images_without_being_an_admin(make_guarded, origin):
    stowage = make_guarded(rules=RULES)
    root = as_user(stowage, "root")
    own, other = (root.push(name, make_image(), "v1") for name in ("team/app", "bob/app"))
    root.pull(origin.add_image("library/base"))

    def command(user, *words):
        return stowage.command(*words, env={"STOWAGE_USER": user, "STOWAGE_PASSWORD": USERS[user]})

    for user in "alice", "bob":
        assert "delete right" in command(user, "rm", f"{stowage.address}/bob/app:v1").stderr
    assert "admin right" in command("alice", "rm", "origin.test/library/base:latest").stderr
    assert "admin right" in command("alice", "verify").stderr
    assert command("alice", "rm", f"{stowage.address}/team/app:v1").returncode == 0

    root.get(own.tag_path).expect(404)
    root.pull(other)
