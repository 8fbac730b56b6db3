"""Logins, pulls and pushes behind reverse proxies, set up as people do for registry:2."""

import socket

import pytest

from harness import (
    KIB, MIB, Client, basic, make_blob, make_image, need, write_htpasswd,
)

LOGIN = {"ci": "correct horse"}
OUTER_PORT = 8443  # free in the test's own network namespace
OUTER = f"localhost:{OUTER_PORT}"

# Each forwards only /v2/, and the registry has the settings beside it.
NGINX = {
    "the recipe in distribution's manual": ("""
        proxy_set_header Host $http_host;
        proxy_set_header X-Real-IP $remote_addr;
        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
        proxy_set_header X-Forwarded-Proto $scheme;""", {}),
    "an ingress": ("""
        proxy_set_header X-Forwarded-Host $host;
        proxy_set_header X-Forwarded-Port $server_port;
        proxy_set_header X-Forwarded-Proto $scheme;""", {}),
    "no headers": ("", {"REGISTRY_HTTP_HOST": f"https://{OUTER}/"}),
}


@pytest.fixture
def make_guarded(make_stowage, tmp_path):
    return lambda **options: make_stowage(
        auth={"htpasswd": write_htpasswd(tmp_path / "users", LOGIN)}, **options)


@pytest.fixture
def start_proxy(sealed, spawn, ca):
    def start(*argv):
        process = spawn(*argv)

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", OUTER_PORT)) == 0

        process.wait_for(is_listening, "the proxy to listen")
        return Client("127.0.0.1", OUTER_PORT, ca.cert, tls=True)

    return start


@pytest.fixture
def nginx(start_proxy, new_folder, ca):
    def start(location):
        folder, certificate = new_folder("nginx"), ca.issue("localhost", "127.0.0.1")
        temporary = "".join(f"{kind}_temp_path {folder}/{kind};"
                            for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; user root; pid {folder}/pid; events {{}}
            http {{
                access_log off; client_max_body_size 0; {temporary}
                server {{
                    listen 127.0.0.1:{OUTER_PORT} ssl;
                    ssl_certificate {certificate.cert}; ssl_certificate_key {certificate.key};
                    {location}
                }}
            }}""")
        return start_proxy(need("nginx"), "-e", "stderr", "-c", folder / "nginx.conf")

    return start


def log_in_push_and_pull(client, ca):
    image, reference = make_image([2 * MIB, KIB]), f"{OUTER}/team/app:v1"
    client.trust(OUTER, ca.cert)
    client.load(image, reference)

    client("login", "--username", "ci", "--password-stdin", OUTER, input=LOGIN["ci"])
    client("push", reference)
    client("rmi", reference)
    client("pull", reference)

    assert client.image_id(reference) == image.config.digest


@pytest.mark.parametrize("setup", NGINX)
def test_podman_behind_nginx(podman, make_guarded, nginx, ca, setup):
    headers, env = NGINX[setup]
    stowage = make_guarded(env=env)
    proxy = nginx(f"location /v2/ {{ proxy_pass {stowage.url}; {headers} }}")

    log_in_push_and_pull(podman, ca)

    challenge = proxy.get("/v2/", headers={"Host": OUTER}).headers["WWW-Authenticate"]
    assert f'realm="https://{OUTER}/v2/token"' in challenge


def test_docker_behind_haproxy_with_a_forwarded_header(docker, make_guarded, start_proxy, ca,
                                                       tmp_path):
    stowage, certificate = make_guarded(), ca.issue("localhost", "127.0.0.1")
    (tmp_path / "pair.pem").write_text(certificate.cert.read_text() + certificate.key.read_text())
    (tmp_path / "haproxy.cfg").write_text(f"""
        global
            maxconn 100
        listen registry
            mode http
            bind 127.0.0.1:{OUTER_PORT} ssl crt {tmp_path}/pair.pem
            http-request set-header Forwarded 'for=%[src];host="%[req.hdr(host)]";proto=https'
            http-request set-header Host {stowage.address}
            server stowage {stowage.address}\n""")
    start_proxy(need("haproxy"), "-db", "-f", tmp_path / "haproxy.cfg")

    log_in_push_and_pull(docker, ca)


@pytest.mark.parametrize("strip, header, env", [
    ("", "", {"REGISTRY_HTTP_PREFIX": "/my/registry/"}),
    ("/", "proxy_set_header X-Forwarded-Prefix /my/registry/;", {}),
    ("/", "", {"REGISTRY_HTTP_HOST": f"https://{OUTER}/my/registry"}),
    ("", "", {"REGISTRY_HTTP_HOST": f"https://{OUTER}/my/registry/",
              "REGISTRY_HTTP_PREFIX": "/my/registry/"}),
], ids=["passed on", "stripped and named", "stripped and configured", "both variables"])
def test_containerd_under_a_path_prefix(containerd, make_guarded, nginx, ca, strip, header, env):
    stowage = make_guarded(env=env)
    proxy = nginx(f"""location /my/registry/ {{
        proxy_pass {stowage.url}{strip}; proxy_redirect off; {header}
        proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto $scheme; }}""")
    reference, login = f"{OUTER}/team/app:v1", ("--user", f"ci:{LOGIN['ci']}")
    containerd.mirror(OUTER, f"https://{OUTER}/my/registry", ca.cert, push=True)
    containerd.load(make_image(), reference)
    digest = containerd.digest(reference)

    containerd.push(reference, *login)
    containerd("images", "rm", "--sync", reference)
    containerd.pull(reference, *login)

    assert containerd.digest(reference) == digest
    user = basic("ci", LOGIN["ci"])
    stowage.put("/v2/team/app/manifests/v3", headers=user,
                body=stowage.get(f"/v2/team/app/manifests/{digest}", headers=user).body).expect(201)
    page = proxy.get("/my/registry/v2/team/app/tags/list?n=1", headers=user).expect(200)
    assert proxy.get(page.headers["Link"][1:].split(">")[0], headers=user).json()["tags"] != ["v1"]


def test_realm_follows_the_headers(make_guarded):
    stowage = make_guarded()
    proto, host, port, prefix = (f"X-Forwarded-{part}"
                                 for part in ("Proto", "Host", "Port", "Prefix"))
    cases = [
        ({host: "a.test", port: "8443", proto: "https"}, "https://a.test:8443"),
        ({host: "a.test", port: "443", proto: "HTTPS"}, "https://a.test"),
        ({host: "a.test", port: "80", proto: "https"}, "https://a.test"),
        ({host: "a.test:30443", port: "443", proto: "https"}, "https://a.test:30443"),
        ({host: "[2001:db8::1]", port: "81"}, "http://[2001:db8::1]:81"),
        ({host: "a.test, b.test", port: "81,82", proto: "https, http"}, "https://a.test:81"),
        ({"Host": "a.test", port: "8443", proto: "https"}, "https://a.test:8443"),
        ({"Forwarded": 'For="[::1]:5";Host="a.test:1"; proto=https, host=b.test', host: "c.test"},
         "https://a.test:1"),
        ({"Forwarded": "for=192.0.2.1, host=b.test", host: "c.test"}, "http://c.test"),
        ({host: "a.test", prefix: "/in/here/"}, "http://a.test/in/here"),
        ({host: "a.test/x@b.test", port: "x", prefix: "//b.test"}, stowage.url),
        ({host: "a.test", port: "1,x=\"", prefix: "/a\\b"}, "http://a.test:1"),
    ]

    for headers, root in cases:
        challenge = stowage.get("/v2/", headers=headers).expect(401).headers["WWW-Authenticate"]

        assert challenge == f'Bearer realm="{root}/v2/token",service="stowage"', headers


def test_routes_answer_with_and_without_the_prefix(make_stowage):
    stowage = make_stowage(path_prefix="/api")
    blob = stowage.push("app", make_blob())

    for path in "/healthz", "/api/healthz", "/api/v1/info", "/api/api/v1/info", "/api" + blob.path:
        stowage.get(path).expect(200)
    stowage.get("/apiv2/").expect(404)
    location = stowage.post("/api/v2/app/blobs/uploads/").expect(202).headers["Location"]
    assert location.startswith("/api/v2/app/blobs/uploads/")


def test_outer_name_as_ns_means_local(stowage):
    image = stowage.push("app", make_image(), "v1")
    headers = {"X-Forwarded-Host": "registry.test", "X-Forwarded-Port": "8443"}

    stowage.get(f"{image.tag_path}?ns=registry.test:8443", headers=headers).expect(200)
