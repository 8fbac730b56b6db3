"""Client certificates as logins."""

import ssl

import pytest
from harness import Authority, basic, bearer, make_image, run, wait_until, write_htpasswd
from harness.certs import Certificate
from harness.client import Truncated

UPLOADS = "/v2/team/app/blobs/uploads/"
RULES = [{"certificates": ["ci.lan"], "repositories": ["team/*"], "allow": ["push", "delete"]},
         {"certificates": ["*.nodes.lan", "spiffe://lan/*"], "allow": ["pull"]}]


def showing(stowage, certificate, version=ssl.TLSVersion.TLSv1_3):
    context = stowage.tls_context()
    context.load_cert_chain(certificate.cert, certificate.key)
    context.maximum_version = version
    return stowage.client(tls=context)


def is_turned_away(client):
    try:
        client.get("/v2/")
    except (ssl.SSLError, ConnectionError, Truncated):
        return True
    return False


def with_extensions(ca, folder, subject, *extensions):
    cert, key = folder / "tls.crt", folder / "tls.key"
    run("openssl", "req", "-x509", "-CA", ca.cert, "-CAkey", ca.key, "-newkey", "ed25519", "-nodes",
        "-keyout", key, "-out", cert, "-subj", subject, "-config", "/dev/null",
        *(word for extension in extensions for word in ("-addext", extension)))
    return Certificate(cert, key, ca.cert)


def test_the_variable_of_registry_2_closes_the_server_to_all_others(make_stowage, ca, new_folder):
    stowage = make_stowage(env={"REGISTRY_HTTP_TLS_CLIENTCAS": f"[{ca.cert}]"})
    image = showing(stowage, ca.issue("ci.lan")).push("team/app", make_image(), "v1")
    showing(stowage, ca.issue("ci.lan"), ssl.TLSVersion.TLSv1_2).pull(image)

    for client in stowage, stowage.client(tls=True), stowage.client(basic("ci.lan", "x")):
        for path in "/v2/", image.path, "/token", "/metrics", "/api/v1/images":
            assert "tls.client_auth" in client.get(path).expect(403).message
        client.post(UPLOADS).expect(403)
        client.get("/healthz").expect(200)
    for bad in (Authority(new_folder("ca")).issue("ci.lan"), ca.issue("ci.lan", days=-1),
                with_extensions(ca, new_folder("cert"), "/CN=web", "extendedKeyUsage=serverAuth")):
        assert is_turned_away(showing(stowage, bad))
    stowage.wait_for_log("TLS handshake failed.*client_certificate=")
    assert "user=certificate:ci.lan" in stowage.log
    assert "team/app:v1" in stowage.command("ls", env={"STOWAGE_DATA_DIR": stowage.data_dir}).stdout


def test_with_htpasswd_the_variable_asks_for_both_as_in_registry_2(make_stowage, ca, tmp_path):
    stowage = make_stowage(env={
        "REGISTRY_HTTP_TLS_CLIENTCAS_0": ca.cert,
        "REGISTRY_AUTH_HTPASSWD_PATH": write_htpasswd(tmp_path / "users", {"ann": "secret"})})
    holder = showing(stowage, ca.issue("ci.lan"))

    holder.post(UPLOADS).expect(401)
    stowage.post(UPLOADS, headers=basic("ann", "secret"), tls=True).expect(403)
    holder.post(UPLOADS, headers=basic("ann", "secret")).expect(202)


def test_rules_name_certificates_apart_from_users(make_stowage, ca, tmp_path, new_folder):
    stowage = make_stowage(tls={"client_cas": [ca.cert]}, auth={
        "htpasswd": write_htpasswd(tmp_path / "users", {"ci.lan": "secret", "ann": "secret"}),
        "rules": [*RULES, {"users": ["ann"], "allow": ["push"]}]})
    ci, node, ann = (showing(stowage, ca.issue(name)) for name in ("ci.lan", "a.nodes.lan", "ann"))
    image = ci.push("team/app", make_image(), "v1")

    node.pull(image)
    showing(stowage, with_extensions(ca, new_folder("cert"), "/O=lan",
                                     "subjectAltName=URI:spiffe://lan/pod")).pull(image)
    for client in node, ann, stowage.client(basic("ci.lan", "secret")):
        client.post(UPLOADS).expect(403)
    node.post(UPLOADS, headers=basic("ann", "secret")).expect(202)
    ci.post(UPLOADS, headers=basic("ann", "wrong")).expect(401)

    token = bearer(ci.get("/token").expect(200).json()["token"])
    ci.post(UPLOADS, headers=token).expect(202)
    for login in token, {}:
        stowage.get(image, headers=login, tls=True).expect(401)


def test_a_changed_ca_file_takes_effect_and_a_broken_one_does_not(make_stowage, ca, new_folder):
    other, path = Authority(new_folder("ca"), "Other CA"), new_folder("trust") / "cas.pem"
    path.write_text("\ufeff" + ca.cert.read_text(), newline="\r\n")
    stowage = make_stowage(tls={"client_cas": [path]})
    old, new = showing(stowage, ca.issue("ci.lan")), showing(stowage, other.issue("ci.lan"))

    path.write_text("broken")
    stowage.wait_for_log("tls.client_cas")
    old.post(UPLOADS).expect(202)
    stowage.post(UPLOADS).expect(401)

    path.write_text(other.cert.read_text())
    wait_until(lambda: is_turned_away(old))
    new.post(UPLOADS).expect(202)

    stowage.stop()
    path.write_text("broken")
    assert stowage.launch().wait() != 0 and "tls.client_cas" in stowage.log


@pytest.mark.parametrize("anonymous", [None, pytest.param("pull", marks=pytest.mark.long)])
def test_real_clients_log_in_with_a_certificate(docker, skopeo, containerd, make_stowage, ca,
                                                sealed, anonymous):
    # dockerd reads no certificates for a loopback address.
    sealed.add_address("10.99.0.1")
    stowage = make_stowage(listen="10.99.0.1:0", tls={"client_cas": [ca.cert], "required": True},
                           auth={"rules": RULES, "anonymous": anonymous})
    image, ci, node = make_image(), ca.issue("ci.lan"), ca.issue("a.nodes.lan")
    name = f"{stowage.address}/team/app"
    docker.load(image, f"{name}:1")
    assert docker("push", f"{name}:1", check=False).returncode
    for tool, folder in (docker, "docker"), (skopeo, "containers"):
        tool.trust(stowage.address, stowage.ca_file)
        tool.write(f"etc/{folder}/certs.d/{stowage.address}/client.cert", ci.cert.read_text())
        tool.write(f"etc/{folder}/certs.d/{stowage.address}/client.key", ci.key.read_text())
    containerd.write(f"etc/containerd/certs.d/{stowage.address}/hosts.toml",
                     f'[host."https://{stowage.address}"]\nca = "{stowage.ca_file}"\n'
                     f'client = [["{node.cert}", "{node.key}"]]\n')

    docker("push", f"{name}:1")
    skopeo("copy", f"docker://{name}:1", f"docker://{name}:2")
    containerd.pull(f"{name}:2")
    assert "403" in containerd.push(f"{name}:2", f"{name}:3", check=False).stderr

    stowage.command("rm", f"{name}:2", check=True, env={
        "STOWAGE_SERVER": stowage.address, "STOWAGE_CA": stowage.ca_file,
        "STOWAGE_CLIENT_CERT": ci.cert, "STOWAGE_CLIENT_KEY": ci.key})
    assert showing(stowage, node).get("/v2/team/app/tags/list").json()["tags"] == ["1"]
