"""The well-known registries, each as a script of its documented behaviour.

The scripts answer to the real host names, in a network namespace that has no way out, so that the
settings here are those of docs/upstreams.md.
"""

import itertools
import json
from urllib.parse import parse_qs

import pytest

from harness import DOCKER, OCI, Reply, bearer, make_index


@pytest.fixture
def host(sealed, make_origin, ca):
    """host(name) is an origin at https://NAME."""
    lines, numbers = [], itertools.count(2)

    def make(name):
        address = f"127.0.0.{next(numbers)}"
        lines.append(f"{address} {name}\n")
        sealed.write_etc("hosts", "".join(lines))
        origin = make_origin(name, tls=ca.issue(name), host=address, port=443)
        origin.url = f"https://{name}"
        return origin

    return make


@pytest.fixture
def serve(sealed, make_stowage, ca):
    return lambda name, **settings: make_stowage(upstreams={name: settings}, netns=sealed,
                                                 env={"SSL_CERT_FILE": ca.cert})


def token_service(origin, issuer, path, **options):
    """A token service whose realm has the given path."""
    tokens = origin.require_token(issuer=issuer, **options)
    tokens.realm = issuer.url + path
    issuer.hook(tokens.issue, lambda request: request.path == path)
    return tokens


def challenge(header):
    return Reply(401, "<html>401</html>", {"WWW-Authenticate": header})


def test_docker_hub(host, serve, tmp_path):
    hub, auth, cdn = host("registry-1.docker.io"), host("auth.docker.io"), host("cdn.test")
    token_service(hub, auth, "/token", service="registry.docker.io", users={"me": "pat"})
    hub.redirect_to(cdn)
    hub.set_headers({"ratelimit-limit": "100;w=21600", "ratelimit-remaining": "76;w=21600"},
                    "manifests")
    hub.hook(lambda _: challenge(f'Bearer realm="{auth.url}/token",error="insufficient_scope"'),
             lambda request: request.repo == "library/missing")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(
        {"auths": {"https://index.docker.io/v1/": {"username": "me", "password": "pat"}}}))
    stowage = serve("docker.io", docker_config=config)
    image = hub.add_image("library/ubuntu").at("docker.io/ubuntu", "latest")

    stowage.pull(image)
    counted = len(hub.requests("manifests", "GET"))
    stowage.pull(image)

    assert len(hub.requests("manifests", "GET")) == counted
    assert auth.log[0].query == {"service": "registry.docker.io",
                                 "scope": "repository:library/ubuntu:pull"}
    assert not hub.requests(lambda request: "ns" in request.query)
    assert 76 in [value for name, value in stowage.metrics().items() if "remaining" in name]
    assert "does not exist" in stowage.get("/v2/docker.io/missing/manifests/latest").message


def test_nvcr_whose_expired_token_draws_a_useless_realm(host, serve):
    nvcr = host("nvcr.io")
    tokens = token_service(nvcr, nvcr, "/proxy_auth", service=None, users={"$oauthtoken": "key"})
    nvcr.hook(lambda request: tokens.challenge(request)
              and challenge('Bearer realm="https://nvcr.io/useless"'),
              lambda request: request.repo and "Authorization" in request.headers)
    stowage = serve("nvcr.io", username="$oauthtoken", password="key")

    stowage.pull(nvcr.add_image("nvidia/cuda"))
    tokens.revoke()
    stowage.pull(nvcr.add_image("nvidia/cuda"))

    logins = nvcr.requests("other")
    assert [(request.path, list(request.query)) for request in logins] \
        == [("/proxy_auth", ["scope"])] * 2


def test_ghcr_with_no_expiry_and_a_403_from_the_realm(host, serve):
    ghcr = host("ghcr.io")
    ghcr.fail(403, lambda request: "private" in request.query.get("scope", ""))
    tokens = token_service(ghcr, ghcr, "/token", expires_in=None)
    stowage = serve("ghcr.io")

    stowage.pull(ghcr.add_image("org/app"))
    reply = stowage.get(ghcr.add_image("org/private").tag_path)

    assert len(tokens.issued) == 1
    assert reply.status in (401, 403, 404) and "needs a login" in reply.message


def test_quay_with_long_tokens_and_a_cdn(host, serve):
    quay, cdn = host("quay.io"), host("cdn01.quay.io")
    token_service(quay, quay, "/v2/auth", padding=12_000)
    quay.redirect_to(cdn, status=302)

    serve("quay.io").pull(quay.add_image("org/app", types=DOCKER))

    assert cdn.log and not cdn.requests(lambda request: "Authorization" in request.headers)


def test_registry_k8s_io_redirects_manifests_too(host, serve):
    front, backend = host("registry.k8s.io"), host("us-west1-docker.pkg.dev")
    front.redirect_to(backend, None)
    backend.hook(lambda _: Reply.error(404, "MANIFEST_UNKNOWN"), lambda request:
                 request.kind == "manifests" and OCI.index not in request.headers["Accept"])
    stowage = serve("registry.k8s.io")

    stowage.pull(front.add("pause", make_index(), "3.10"))

    stowage.get("/v2/registry.k8s.io/pause/manifests/missing").expect(404)


def test_public_ecr_with_its_own_scope_and_no_blob_head(host, serve):
    ecr = host("public.ecr.aws")
    ecr.hook(lambda request: Reply(200, {"token": "t"}) if request.query["scope"] == "aws"
             else Reply(400), lambda request: request.path == "/token/")
    ecr.hook(lambda _: challenge(f'Bearer realm="{ecr.url}/token/",scope="aws"'), lambda request:
             request.headers["Authorization"] != bearer("t")["Authorization"]
             or (request.kind, request.method) == ("blobs", "HEAD"))
    ecr.set_headers({"Docker-Content-Digest": None})
    stowage = serve("public.ecr.aws")
    blob = ecr.add_blob("org/other", 5000)

    stowage.pull(ecr.add_image("org/app"))

    assert stowage.head(blob).expect(200).headers["Content-Length"] == "5000"


def test_private_ecr_with_basic_and_s3(host, serve, tmp_path):
    ecr, s3 = host("1234.dkr.ecr.eu-west-1.amazonaws.com"), host("layers.s3.amazonaws.com")
    ecr.require_basic("AWS", "p" * 2000)
    ecr.redirect_to(s3)
    ecr.set_headers({"Docker-Content-Digest": None})
    s3.fail(400, lambda request: "Authorization" in request.headers)
    s3.fail(403, lambda request: request.method == "HEAD")
    helper = tmp_path / "docker-credential-ecr-login"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': 'AWS', 'Secret': 'p' * 2000})}'")
    helper.chmod(0o755)
    stowage = serve(ecr.name, credential_helper=helper)

    stowage.pull(ecr.add_image("app"))

    assert stowage.head(ecr.add_blob("app", 5000)).expect(200).headers["Content-Length"] == "5000"


def test_artifact_registry_with_a_json_key_and_a_relative_redirect(host, serve, tmp_path):
    gar, key = host("us-docker.pkg.dev"), json.dumps({"type": "service_account"}, indent=2)
    token_service(gar, gar, "/v2/token", users={"_json_key": key})
    gar.hook(lambda request: Reply(302, headers={"Location": f"/downloads{request.path}"}),
             lambda request: request.kind == "blobs" and request.path.startswith("/v2/"))
    (tmp_path / "key.json").write_text(key + "\n")
    stowage = serve(gar.name, username="_json_key", password_file=tmp_path / "key.json")

    stowage.pull(gar.add_image("project/repo/app"))

    assert gar.log[-1].path.startswith("/downloads/")


def test_acr_trades_a_refresh_token(host, serve):
    acr = host("corp.azurecr.io")
    token_service(acr, acr, "/oauth2/token", users={}, service=acr.name, refresh_tokens=["a+b&c"])
    stowage = serve(acr.name, username="00000000-0000-0000-0000-000000000000", password="a+b&c")

    stowage.pull(acr.add_image("app"))

    post, = acr.requests(method="POST")
    assert post.headers["Content-Type"] == "application/x-www-form-urlencoded"
    assert parse_qs(post.body.decode()) == {
        "grant_type": ["refresh_token"], "refresh_token": ["a+b&c"], "client_id": ["stowage"],
        "service": [acr.name], "scope": ["repository:app:pull"]}


def test_mcr_is_anonymous(host, serve):
    mcr, data = host("mcr.microsoft.com"), host("westus.data.mcr.microsoft.com")
    mcr.redirect_to(data)

    serve(mcr.name).pull(mcr.add_image("dotnet/runtime"))

    assert len(data.log) == 3


def test_gitlab_with_an_empty_scope(host, serve):
    registry, gitlab = host("registry.gitlab.com"), host("gitlab.com")
    token_service(registry, gitlab, "/jwt/auth", users={"deploy": "token"})
    registry.set_headers({"WWW-Authenticate": f'Bearer realm="{gitlab.url}/jwt/auth",scope=""'})

    serve(registry.name, username="deploy", password="token").pull(registry.add_image("group/app"))


def test_harbor_with_a_robot_and_several_challenges(host, serve):
    harbor = host("harbor.test")
    token_service(harbor, harbor, "/service/token", users={"robot$ci": "s"}, field="access_token")
    harbor.set_headers({"WWW-Authenticate": [
        "Negotiate", 'Basic realm="harbor"',
        f'bearer realm="{harbor.url}/service/token", scope="repository:a/b:pull,push other:c:d"']})

    serve(harbor.name, username="robot$ci", password="s").pull(harbor.add_image("a/b"))

    assert parse_qs(harbor.requests("other")[0].target.partition("?")[2])["scope"] \
        == ["repository:a/b:pull,push", "other:c:d"]


@pytest.mark.parametrize("path", ["/artifactory/api/docker/remote", "/repository/docker"])
def test_artifactory_and_nexus_under_a_path(host, serve, path):
    server = host("repo.test")
    token_service(server, server, f"{path}/v2/token")

    serve("repo.test", url=f"https://repo.test{path}/v2/").pull(server.add_image("app"))

    assert all(request.path.startswith(f"{path}/v2/") for request in server.log)
