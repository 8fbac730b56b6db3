"""OIDC tokens as passwords."""

import contextlib
import json
import re
import time

import jwt
import pytest
import yaml
from harness import ROOT, basic, bearer, in_parallel, make_image, wait_until, write_htpasswd
from harness.oidc import AUDIENCE, Issuer, Key

RULE = {"issuer": "ci", "claims": {"sub": "job"}, "repositories": ["team/*"], "allow": ["push"]}
UPLOADS = "/v2/team/app/blobs/uploads/"


@pytest.fixture
def issuer(ca, cleanup):
    return cleanup.enter_context(contextlib.closing(Issuer(ca.issue())))


@pytest.fixture
def make_guarded(make_stowage, issuer):
    def make(rules=(RULE,), auth=None, **settings):
        return make_stowage(auth={"oidc": [issuer.settings(**settings)], "rules": rules}
                            | (auth or {}))

    return make


def attempt(stowage, token, path=UPLOADS):
    return stowage.post(path, headers=basic("any", token))


def exchange(stowage, token):
    return stowage.get("/token", headers=basic("any", token)).expect(200).json()


def test_a_token_logs_in_and_nothing_else_does(make_guarded, issuer):
    stowage = make_guarded()
    assert re.search(r"logins +oidc:ci\n",
                     stowage.command("check", "--config", stowage.config_path).stdout)
    assert issuer.connections == 0
    token = issuer.token()
    image = stowage.push("team/app", make_image(), "v1", basic("any", token))

    exchanged = exchange(stowage, token)["token"]
    for login in basic("", token + "\r\n"), bearer(token), bearer(exchanged):
        stowage.pull(image, headers=login)
    assert "ci:job lacks the push right" in attempt(stowage, token, "/v2/other/blobs/uploads/") \
        .expect(403).message
    anonymous = bearer(stowage.get("/token").json().get("token"))
    for login in {}, basic("any", "guess"), basic("", ""), anonymous:
        for path in image.path, "/v2/_catalog", "/metrics", "/api/v1/images":
            stowage.get(path, headers=login).expect(401)
        stowage.post(UPLOADS, headers=login).expect(401)
        stowage.post("/api/v1/remove", headers=login).expect(401)
    assert issuer.fetches == 1
    assert "user=ci:job" in stowage.log and token.split(".")[2] not in stowage.log


def test_a_bad_token_is_refused_with_its_cause(make_guarded, issuer):
    rsa, short = Key("rsa", "RS256"), Key("short", "RS256", 1024)
    issuer.keys += [rsa, short]
    stowage, now = make_guarded(), time.time()
    claims = {"iss": issuer.url, "aud": AUDIENCE, "sub": "job", "exp": now + 60}
    header, _, signature = issuer.token(sub="other").split(".")

    for cause, tokens in {
        "another audience": [issuer.token(aud=aud) for aud in ("other", ["a", "b"], None, 7)],
        "expired": [issuer.token(exp=now - 61)],
        "no expiry": [issuer.token(exp=None), issuer.token(exp="soon")],
        "not valid yet": [issuer.token(nbf=now + 600)],
        "needs a sub": [issuer.token(sub=None), issuer.token(sub="x" * 513)],
        "meet no rule": [issuer.token(sub="jobs")],
        "not signed by a current key": [
            f"{header}.{issuer.token().split('.')[1]}.{signature}", issuer.token(short),
            issuer.token()[:-8], Key("stranger").sign(claims, kid="first")],
        "RSA or ECDSA": [jwt.encode(claims, None, "none", {"kid": "rsa"}),
                         jwt.encode(claims, rsa.jwk["n"], "HS256", {"kid": "rsa"}),
                         rsa.sign(claims, crit=["exp"])],
        "issuer in auth.oidc": [issuer.token(iss=issuer.url + "/"), issuer.token(iss=None), "a.b.c",
                                issuer.token(padding="x" * 12300)],
    }.items():
        for token in tokens:
            assert cause in attempt(stowage, token).expect(401).message
    for token in issuer.token(rsa), issuer.token(aud=["a", AUDIENCE]), issuer.token(exp=now - 30):
        attempt(stowage, token).expect(202)


def test_rules_match_claims_and_a_token_cannot_pose_as_a_user(make_guarded, issuer, tmp_path):
    stowage = make_guarded([
        RULE | {"claims": {"groups": ["dev-*", "ops"], "a.io": {"pod": {"id": 7}}, "safe": "TRUE"}},
        {"issuer": "ci", "claims": {"sub": "*"}, "repositories": ["none"], "allow": ["pull"]},
        {"users": ["*"], "allow": ["push"]},
    ], {"htpasswd": write_htpasswd(tmp_path / "users", {"job": "secret"})})
    good = {"groups": ["x", "dev-1"], "a.io": {"pod": {"id": 7}}, "safe": True}

    for change in {}, {"groups": "ops"}, {"safe": "true"}:
        attempt(stowage, issuer.token(**good | change)).expect(202)
    for change in {"groups": ["dev"]}, {"groups": None}, {"a.io": {"pod": 7}}, {"safe": False}:
        attempt(stowage, issuer.token(**good | change)).expect(403)
    stowage.post(UPLOADS, headers=basic("job", "secret")).expect(202)


def test_an_exchanged_token_ends_with_the_login_or_with_its_rule(make_guarded, issuer):
    stowage = make_guarded(leeway="0s")
    brief = exchange(stowage, issuer.token(exp=int(time.time()) + 3))
    lasting = bearer(exchange(stowage, issuer.token())["token"])
    assert brief["expires_in"] <= 3
    wait_until(lambda: stowage.get("/v2/", headers=bearer(brief["token"])).status == 401)

    stowage.post(UPLOADS, headers=lasting).expect(202)
    stowage.reload(auth={"oidc": [issuer.settings(leeway="1h")],
                         "rules": [RULE | {"claims": {"sub": "new"}}]})
    wait_until(lambda: stowage.post(UPLOADS, headers=lasting).status == 401)
    attempt(stowage, issuer.token(sub="new", exp=time.time() - 3000)).expect(202)


@pytest.mark.concurrent
def test_a_new_key_works_at_once_and_unknown_keys_cost_one_fetch(make_guarded, issuer):
    stowage, old = make_guarded(), issuer.token()
    in_parallel(lambda _: attempt(stowage, old).expect(202), range(8))
    issuer.keys = [Key("second")]

    in_parallel(lambda _: attempt(stowage, issuer.token()).expect(202), range(8))

    for token in old, issuer.token(Key("third")):
        attempt(stowage, token).expect(401)
    assert issuer.fetches == 2


def test_a_withdrawn_key_ends_after_keys_ttl(make_guarded, issuer):
    stowage, token = make_guarded(keys_ttl="100ms"), issuer.token()
    attempt(stowage, token).expect(202)
    issuer.keys = []

    wait_until(lambda: attempt(stowage, token).status == 401)


def test_known_keys_outlast_an_outage_and_a_restart(make_guarded, issuer):
    stowage = make_guarded(keys_ttl="100ms")
    attempt(stowage, issuer.token()).expect(202)
    issuer.stop()

    wait_until(lambda: attempt(stowage, issuer.token()).expect(202)
               and "cannot get an issuer's keys" in stowage.log)
    stowage.restart()
    attempt(stowage, issuer.token()).expect(202)
    issuer.keys = [Key("second")]
    assert "see its log" in attempt(stowage, issuer.token()).expect(503).message

    issuer.start()
    wait_until(lambda: attempt(stowage, issuer.token()).status == 202)


@pytest.mark.long
def test_the_log_says_why_keys_cannot_be_had(make_guarded, issuer):
    stowage = make_guarded(keys_ttl="100ms")

    for discovery, cause in [({"issuer": "https://other.test"}, "calls itself https://other.test"),
                             ({"jwks_uri": f"http://{issuer.address}/keys"}, "not at an https URL"),
                             ({"jwks_uri": f"{issuer.url}/gone"}, "answered 404 for /gone")]:
        issuer.discovery = discovery
        wait_until(lambda: attempt(stowage, issuer.token()).expect(503) and cause in stowage.log)
    stowage.reload(auth={"oidc": [issuer.settings(ca_file=None, keys_ttl="100ms")],
                         "rules": [RULE]})
    wait_until(lambda: attempt(stowage, issuer.token()).expect(503) and "ca_file" in stowage.log)


def test_the_guides_rules_fit_the_tokens_of_github_and_gitlab(make_stowage, tmp_path):
    """The keys are in a file, as Windows saves it, so that neither host is contacted."""
    guide = (ROOT / "docs/security.md").read_text()
    auth = yaml.safe_load(re.search(r"## OIDC tokens.*?```yaml(.*?)```", guide, re.S)[1])["auth"]
    key, keys = Key("rsa", "RS256"), tmp_path / "keys.json"
    keys.write_text(json.dumps({"keys": [key.jwk | {"x5t": "eA", "x5c": ["eA=="]}]}, indent=1),
                    "utf-8-sig", newline="\r\n")
    auth["oidc"] = [item | {"jwks_file": keys} for item in auth["oidc"]]
    stowage = make_stowage(auth=auth)

    def github(repository, ref):
        return key.sign({"iss": "https://token.actions.githubusercontent.com", "ref": ref,
                         "aud": "registry.lan", "sub": f"repo:{repository}:ref:{ref}",
                         "repository": repository}, x5t="eA")

    def gitlab(project, protected):
        return key.sign({"iss": "https://gitlab.com", "aud": "registry.lan",
                         "sub": f"project_path:{project}:ref_type:branch:ref:main",
                         "project_path": project, "ref_protected": protected})

    for token, status in [(github("acme/app", "refs/heads/main"), 202),
                          (github("acme/app", "refs/pull/1/merge"), 401),
                          (github("acme-fake/app", "refs/heads/main"), 401),
                          (gitlab("acme/web", "true"), 202), (gitlab("acme/web", "false"), 401)]:
        attempt(stowage, token).expect(status)


def test_real_clients_log_in_with_a_token(docker, skopeo, containerd, make_guarded, issuer):
    stowage, image, token = make_guarded(), make_image(), issuer.token(Key("first"))
    name = f"{stowage.address}/team/app"
    docker.load(image, f"{name}:1")
    assert docker("push", f"{name}:1", check=False).returncode

    docker("login", "-u", "ci", "--password-stdin", stowage.address, input=token + "\n")
    docker("push", f"{name}:1")
    skopeo.trust(stowage.address, stowage.ca_file)
    skopeo("copy", f"--src-creds=ci:{token}", f"--dest-creds=ci:{token}", f"docker://{name}:1",
           f"docker://{name}:2")
    containerd.pull(f"{name}:2", "--plain-http", f"--user=ci:{token}")

    assert docker.image_id(f"{name}:1") == image.config.digest
    listed = stowage.command("ls", env={"STOWAGE_USER": "ci", "STOWAGE_PASSWORD": token})
    assert "team/app:2" in listed.stdout
