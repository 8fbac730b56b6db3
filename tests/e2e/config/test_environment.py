"""A server with no config file, as in a container, and what supervises it."""

import os
import re
import signal
import socket
import time

import pytest

from harness import (
    BINARY, MIB, basic, make_image, reserve_port, run_stowage, write_htpasswd,
)
from harness.launch import await_server
from harness.process import PATIENCE


@pytest.fixture
def serve(spawn, cleanup, tmp_path):
    """serve(VARIABLE=value...) is a Client with a `process`. It must stop cleanly."""
    def finish(server):
        server.disconnect_all()
        assert server.process.stop() == 0, server.process.log

    def start(**env):
        assert {"STOWAGE_UPSTREAMS", "REGISTRY_PROXY_REMOTEURL"} & set(env)
        process = spawn(BINARY, "serve", env={"STATE_DIRECTORY": tmp_path / "state"} | env)
        server = await_server(process)
        server.process = process
        cleanup.callback(finish, server)
        return server

    return start


def test_stowage_variables_are_enough(serve, origin, tmp_path):
    server = serve(STOWAGE_LISTEN="127.0.0.1:0", STOWAGE_DATA_DIR=tmp_path / "data",
                   STOWAGE_MAX_SIZE="64Mi", STOWAGE_UPSTREAMS=origin.url,
                   STOWAGE_DEFAULT_UPSTREAM=origin.address, STOWAGE_TLS_NAMES="a.test,b.test",
                   STOWAGE_ANONYMOUS="pull", STOWAGE_LOG_FORMAT="json")
    server.ca_file = tmp_path / "data/tls/ca.crt"

    server.pull(origin.add_image("team/app").at("team/app", "latest"), tls=True)
    server.connect(tls=True, server_name="b.test").close()
    server.post("/v2/mine/blobs/uploads/").expect(403)
    assert all(line.startswith("{") for line in server.process.log.splitlines())
    assert not (tmp_path / "state").exists()


def test_a_registry_2_mirror_keeps_its_variables_and_its_volume(serve, make_registry, ca,
                                                                tmp_path):
    upstream = make_registry(users={"mirror": "upstream-secret"})
    image = upstream.push("team/app", make_image(), "v1")
    old_file = tmp_path / "volume/docker/registry/v2/blobs/sha256/00/data"
    old_file.parent.mkdir(parents=True)
    old_file.write_text("registry:2 wrote this")
    certificate = ca.issue()

    server = serve(
        REGISTRY_HTTP_ADDR="127.0.0.1:0",
        REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY=tmp_path / "volume",
        REGISTRY_PROXY_REMOTEURL=upstream.url,
        REGISTRY_PROXY_USERNAME="mirror", REGISTRY_PROXY_PASSWORD="upstream-secret",
        REGISTRY_HTTP_TLS_CERTIFICATE=certificate.cert, REGISTRY_HTTP_TLS_KEY=certificate.key,
        REGISTRY_AUTH="htpasswd", REGISTRY_AUTH_HTPASSWD_REALM="Registry Realm",
        REGISTRY_AUTH_HTPASSWD_PATH=write_htpasswd(tmp_path / "users", {"ci": "secret"}))
    server.ca_file = ca.cert

    server.get(image.tag_path, tls=True).expect(401)
    server.pull(image, tls=True, headers=basic("ci", "secret"))
    assert (tmp_path / "volume/index").is_dir() and old_file.read_text() == "registry:2 wrote this"
    assert " warn " not in server.process.log and "upstream-secret" not in server.process.log


def test_other_variables_draw_a_warning_and_service_links_none(serve):
    services = "STOWAGE", "REGISTRY", "STOWAGE_TLS", "REGISTRY_AUTH", "REGISTRY_STORAGE"
    links = {f"{service}_{suffix}": value for service in services
             for suffix, value in {
                 "PORT": "tcp://10.96.0.50:5000", "PORT_5000_TCP": "tcp://10.96.0.50:5000",
                 "PORT_5000_TCP_ADDR": "10.96.0.50", "PORT_5000_TCP_PORT": "5000",
                 "PORT_5000_TCP_PROTO": "tcp", "SERVICE_HOST": "10.96.0.50",
                 "SERVICE_PORT": "5000", "SERVICE_PORT_REGISTRY": "5000"}.items()}
    server = serve(STOWAGE_LISTEN="127.0.0.1:0", STOWAGE_UPSTREAMS="none", **links,
                   REGISTRY_HTTP_SECRET="not-for-logs", STOWAGE_MAXSIZE="1GiB",
                   REGISTRY_AUTH_FILE="/podman.json", REGISTRY_STORAGE="filesystem",
                   REGISTRY_STORAGE_CACHE_BLOBDESCRIPTOR="inmemory", REGISTRY_HTTP_NET="tcp",
                   REGISTRY_STORAGE_DELETE_ENABLED="true", REGISTRY_STORAGE_S3_BUCKET="",
                   REGISTRY_HTTP_TLS_MINIMUMTLS="tls1.2")

    server.pull(server.push("team/app", make_image(), "v1"))
    warned = re.findall(r" warn .*?((?:STOWAGE|REGISTRY)_\w+)", server.process.log)
    assert sorted(warned) == ["REGISTRY_AUTH_FILE", "REGISTRY_HTTP_SECRET",
                              "REGISTRY_STORAGE_CACHE_BLOBDESCRIPTOR", "STOWAGE_MAXSIZE"]
    assert "not-for-logs" not in server.process.log


@pytest.mark.parametrize("name, value", [
    ("REGISTRY_HTTP_ADDR", "tcp://10.96.0.50:5000"),
    ("REGISTRY_AUTH", "token"),
    ("REGISTRY_AUTH_HTPASSWD_REALM", "Registry Realm"),
    ("REGISTRY_PROXY_PASSWORD", "secret"),
    ("STOWAGE_MAX_SIZE", "plenty"),
])
def test_a_wrong_variable_is_named(name, value, tmp_path):
    done = run_stowage("check", env={name: value, "STOWAGE_DATA_DIR": tmp_path})
    assert done.returncode == 2 and name in done.stderr


def test_a_variable_that_guards_access_or_places_data_stops_the_start(tmp_path):
    settings = {
        "REGISTRY_AUTH": "token", "REGISTRY_AUTH_TOKEN_ISSUER": "x",
        "REGISTRY_AUTH_SILLY_REALM": "x", "REGISTRY_AUTH_HTPASSWD": "{path: /users}",
        "REGISTRY_HTTP_TLS_CLIENTCAS": "[/ca.pem]", "REGISTRY_HTTP_TLS_CLIENTCA": "/ca.pem",
        "REGISTRY_HTTP_TLS_CLIENTAUTH": "require-and-verify-client-cert",
        "REGISTRY_HTTP_TLS_LETSENCRYPT_EMAIL": "a@b.test", "REGISTRY_HTTP_NET": "unix",
        "REGISTRY_HTTP_TLS_MINIMUMTLS": "tls1.3", "REGISTRY_HTTP_TLS_CIPHERSUITES": "[x]",
        "REGISTRY_HTTP": "{tls: {clientcas: [/ca.pem]}}", "REGISTRY_STORAGE": "s3",
        "REGISTRY_STORAGE_S3_SECRETKEY": "not-for-logs", "REGISTRY_STORAGE_AZURE_CONTAINER": "x",
        "REGISTRY_STORAGE_GCS_BUCKET": "x", "REGISTRY_STORAGE_INMEMORY": "{}",
        "REGISTRY_STORAGE_FILESYSTEM": "{rootdirectory: /x}",
        "REGISTRY_STORAGE_DELETE_ENABLED": "maybe", "REGISTRY_MIDDLEWARE_STORAGE": "[{name: x}]",
        "REGISTRY_VALIDATION_MANIFESTS_URLS_DENY": "[x]", "REGISTRY_CATALOG_MAXENTRIES": "0",
        "REGISTRY_CONFIGURATION_PATH": "/config.yml", "STOWAGE_HTPASSWD_PATH": "/users",
    }
    base = {"STOWAGE_DATA_DIR": tmp_path / "data", "STOWAGE_UPSTREAMS": "none",
            "STOWAGE_LISTEN": "127.0.0.1:0",
            "STOWAGE_HTPASSWD": write_htpasswd(tmp_path / "users", {"ci": "secret"})}

    for name, value in settings.items():
        done = run_stowage("serve", env=base | {name: value}, timeout=PATIENCE)

        assert done.returncode == 2 and f"{name}: " in done.stderr, name
        assert "not-for-logs" not in done.stderr
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("name, value, push", [
    ("REGISTRY_STORAGE_DELETE_ENABLED", "False", 202),
    ("REGISTRY_STORAGE_MAINTENANCE_READONLY_ENABLED", '"true"', 405),
    ("REGISTRY_STORAGE_MAINTENANCE_READONLY", '{"enabled":true}', 405),
])
def test_registry_2_switches_for_deleting_and_pushing_are_honoured(stowage, name, value, push):
    image = stowage.push("app", make_image(), "v1")
    stowage.env[name] = value
    stowage.restart()

    assert stowage.delete(image).expect(405).message.count(name[:24]) == 1
    stowage.post("/v2/app/blobs/uploads/").expect(push)
    stowage.pull(image)


def test_health_finds_the_server_as_serve_does(make_stowage):
    server = make_stowage(tls={"required": True})
    server.write_config()
    proxy = {"HTTP_PROXY": "http://127.0.0.1:9", "STOWAGE_SERVER": "http://127.0.0.1:9"}

    for arguments, env in ((["--config", server.config_path], {}),
                           (["--listen", server.address], {}),
                           ([], {"STOWAGE_CONFIG": server.config_path}),
                           ([], {"REGISTRY_HTTP_ADDR": f"0.0.0.0:{server.port}"}),
                           ([], {"STOWAGE_LISTEN": f":{server.port}"})):
        assert run_stowage("health", *arguments, env=env | proxy, check=True).stdout == "ok\n"


def test_health_fails_with_the_cause(stowage):
    (stowage.data_dir / "tmp").rmdir()
    (stowage.data_dir / "tmp").touch()
    done = run_stowage("health", "--listen", stowage.address)
    assert done.returncode == 1 and "tmp must be a folder" in done.stderr

    with reserve_port() as closed:
        done = run_stowage("health", "--listen", "%s:%d" % closed.getsockname())
    assert done.returncode == 1 and "no answer from http://127.0.0.1:" in done.stderr


@pytest.mark.parametrize("is_abstract", [False, True])
def test_the_service_manager_hears_of_each_change(make_stowage, origin, cleanup, tmp_path,
                                                  is_abstract):
    name = f"@stowage-{os.urandom(8).hex()}" if is_abstract else str(tmp_path / "notify")
    manager = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(name.replace("@", "\0", 1) if is_abstract else name)
    manager.settimeout(PATIENCE)

    server = make_stowage(origin, env={"NOTIFY_SOCKET": name})
    assert manager.recv(100) == b"READY=1"

    for size, outcome in ("plenty", "reload failed"), (None, "config reloaded"):
        before = time.monotonic()
        server.reload(max_size=size)
        moment = re.fullmatch(rb"RELOADING=1\nMONOTONIC_USEC=(\d+)", manager.recv(100))[1]
        assert before - 0.001 <= int(moment) / 1e6 <= time.monotonic()
        assert manager.recv(100) == b"READY=1" and outcome in server.log

    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause_at(blob, MIB // 2)
    pull = server.start_pull(blob)
    pull.await_bytes(1)
    server.signal(signal.SIGTERM)
    assert manager.recv(100) == b"STOPPING=1"
    gate.open()
    pull.verify(blob)
    assert server.wait() == 0


@pytest.mark.parametrize("name", ["{folder}/gone", "relative", "/" + "long" * 40])
def test_a_useless_notify_socket_is_only_a_warning(make_stowage, tmp_path, name):
    server = make_stowage(env={"NOTIFY_SOCKET": name.format(folder=tmp_path)})
    server.wait_for_log("cannot notify the service manager .*NOTIFY_SOCKET")
    server.get("/readyz").expect(200)
