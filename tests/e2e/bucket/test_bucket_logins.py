"""Where the keys come from. Services that hand out keys are mocks; the keys are MinIO's own."""

import contextlib
import re
import time
from urllib.parse import parse_qsl

import pytest

from harness import Reply, make_blob, wait_until
from harness.s3 import KEY, SECRET
from harness.wire import Server

pytestmark = pytest.mark.parametrize("store", ["minio"], indirect=True)


class KeyService(Server):
    """STS, a container's agent and the instance metadata service, on loopback."""

    def __init__(self, store):
        self.store, self.log, self.issued = store, [], {}
        self.token, self.lifetime, self.broken = "first", 3600, False
        super().__init__()

    def issue(self):
        key, secret, token = self.store.temporary_keys()
        self.issued[key] = int(time.time()) + self.lifetime
        return {"AccessKeyId": key, "SecretAccessKey": secret, "Token": token,
                "Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.issued[key]))}

    def answer(self, request):
        self.log.append(request)
        form = dict(parse_qsl(request.body.decode()))
        roles = "/latest/meta-data/iam/security-credentials/"
        if self.broken:
            return Reply(500)
        if form.get("WebIdentityToken") == self.token and \
                form["RoleArn"] == "arn:aws:iam::1:role/r":
            keys = "".join(f"<{name}>{value}</{name}>".replace("Token>", "SessionToken>")
                           for name, value in self.issue().items())
            return Reply(200, '<AssumeRoleWithWebIdentityResponse xmlns="https://sts.test/">'
                              f"<AssumeRoleWithWebIdentityResult><Credentials>{keys}</Credentials>"
                              "</AssumeRoleWithWebIdentityResult>"
                              "</AssumeRoleWithWebIdentityResponse>")
        if request.path == "/container" and request.headers["Authorization"] == self.token:
            return Reply(200, self.issue())
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            assert request.headers["X-aws-ec2-metadata-token-ttl-seconds"]
            return Reply(200, self.token)
        if request.path.startswith(roles) and \
                request.headers["X-aws-ec2-metadata-token"] == self.token:
            return Reply(200, self.issue() if request.path == roles + "role" else "role")
        return Reply(400, "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error>"
                          "</ErrorResponse>")


@pytest.fixture
def service(store, cleanup):
    return cleanup.enter_context(contextlib.closing(KeyService(store)))


@pytest.fixture
def start(make_stowage, proxy, service, tmp_path):
    """Starts a server that has no keys in its config, and only the mock to ask for any."""
    def start(env, **settings):
        return make_stowage(
            s3=proxy.settings(access_key=None, secret_key=None, **settings),
            env={"HOME": tmp_path, "AWS_EC2_METADATA_SERVICE_ENDPOINT": service.url,
                 "AWS_ENDPOINT_URL_STS": service.url} | env)

    return start


def last_key(proxy):
    return re.search("Credential=([^/]+)", proxy.log[-1].headers["Authorization"])[1]


def test_the_variables(start, store):
    key, secret, token = store.temporary_keys()
    server = start({"AWS_ACCESS_KEY_ID": key + "\n", "AWS_SECRET_ACCESS_KEY": secret + "\n",
                    "AWS_SESSION_TOKEN": token})
    server.delete(server.push("app", make_blob())).expect(202)
    assert secret not in server.log and token not in server.log


def test_the_credentials_file_is_read_again(start, proxy, store, tmp_path):
    path = tmp_path / ".aws/credentials"
    path.parent.mkdir()
    path.write_text("[default]\r\naws_access_key_id = wrong\r\naws_secret_access_key = wrong\r\n"
                    f"[ci]\r\naws_access_key_id={KEY}\r\naws_secret_access_key={SECRET}\r\n",
                    "utf-8-sig")
    server = start({"AWS_PROFILE": "ci"})
    blob = server.push("app", make_blob())

    key, secret, token = store.temporary_keys()
    path.write_text(f"[ci]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"
                    f"aws_session_token={token}\n")
    wait_until(lambda: server.get(blob).expect(200) and last_key(proxy) == key, "the new key")


@pytest.mark.parametrize("source", ["web identity", "container", "instance"])
def test_keys_are_renewed_before_they_expire(start, proxy, service, tmp_path, source):
    token_file = tmp_path / "token"
    token_file.write_text("first\n")
    service.lifetime = 12
    server = start({
        "web identity": {"AWS_WEB_IDENTITY_TOKEN_FILE": token_file,
                         "AWS_ROLE_ARN": "arn:aws:iam::1:role/r"},
        "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": service.url + "/container",
                      "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": token_file},
        "instance": {},
    }[source], instance_role=source == "instance")
    server.wait_for_log("bucket ready")
    first = next(iter(service.issued))

    def ask():
        time.sleep(0.2)  # spares the CPU
        return server.get("/v2/app/manifests/v1").expect(404)

    # The old keys stay in use while a renewal fails.
    service.broken = True
    wait_until(lambda: ask() and "keys were not renewed" in server.log, "an attempt to renew")
    token_file.write_text("second")
    service.token, service.lifetime, service.broken = "second", 3600, False
    wait_until(lambda: ask() and last_key(proxy) != first, "the new key")
    server.push("app", make_blob())
    assert len(service.issued) == 2


def test_the_instance_role_is_used_only_when_asked_for(start, service):
    server = start({})
    assert "s3.instance_role" in server.post("/v2/app/blobs/uploads/").expect(503).message
    assert not service.log


def test_a_refused_web_identity_is_explained(start, tmp_path):
    (tmp_path / "token").write_text("a-refused-token")
    server = start({"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token", "AWS_ROLE_ARN": "arn"})
    server.wait_for_log("cannot get keys from web identity.*400 InvalidIdentityToken")
    assert "a-refused-token" not in server.log
