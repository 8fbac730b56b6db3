"""stowage doctor names the true cause, and the fix that it gives works."""

import contextlib
import json
import re
import shlex

import pytest

from harness import (
    KIB, MIB, make_blob, make_image, make_index, reserve_port, run_stowage, write_htpasswd,
)
from harness.content import NATIVE
from harness.disk import Volume
from harness.proxies import Proxy

IMAGE = "origin.test/app"
CONFIG = "etc/containerd/config.toml"
HOSTS = "etc/containerd/certs.d/origin.test/hosts.toml"
K3S = "etc/rancher/k3s/registries.yaml"
REGISTRY = 'plugins."io.containerd.grpc.v1.cri".registry'
READ = f'version = 2\n[{REGISTRY}]\nconfig_path = "/etc/containerd/certs.d"\n'
QUICK = {"upstream_timeout": "500ms"}


@pytest.fixture
def root(new_folder):
    """A node with nothing on it, so that this machine's own config plays no part."""
    return new_folder("node")


@pytest.fixture
def doctor(root):
    """Returns the steps by name, having checked that the exit status agrees with them."""
    def ask(server, image=IMAGE, *flags, **options):
        done = server.command("doctor", image, "--json", "--root", root, *flags, **options)
        result = json.loads(done.stdout)
        failed = [step for step in result["steps"] if step["status"] == "failed"]
        assert done.returncode == (1 if failed else 0) and result["ok"] == (not failed)
        assert failed in ([], result["steps"][-1:]), "it goes on after a failure"
        return {step["step"]: step for step in result["steps"]}

    return ask


def assert_broken(steps, name, cause, fix):
    step = list(steps.values())[-1]
    assert (step["step"], step["status"]) == (name, "failed"), steps
    assert cause in step["detail"] and fix in step["fix"], step


def assert_well(steps):
    assert list(steps)[-1] == "disk" and steps["disk"]["status"] == "ok", steps


def follow_fix(server, steps):
    command = re.search(r"`stowage (node-config .*?)`", list(steps.values())[-1]["fix"])[1]
    server.command(*shlex.split(command), check=True)


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def pull_whole(server, image):
    server.get(image.tag_path).expect(200)
    for blob in image.blobs:
        server.pull(blob)
        server.wait_until_stored(blob)


def drop_packets(netns, *rules):
    netns.run("nft", "-f", "-", input="table inet test {\nchain in {\n"
              "type filter hook input priority 0;\n" + "\n".join(rules) + "\n}\n}\n")


def test_a_healthy_route_passes_every_step_in_order(doctor, make_stowage, make_origin, root):
    origin = make_origin(tls=True)
    origin.require_token()
    origin.set_headers({"RateLimit-Remaining": "76;w=21600"})
    image = origin.add_image("app", layers=[64 * KIB])
    server = make_stowage(origin)
    server.command("node-config", "containerd", "--write", root, check=True)

    steps = doctor(server)

    assert list(steps) == ["reference", "node", "stowage", "upstream", "dns", "connect", "proxy",
                           "protocol", "certificate", "login", "rate-limit", "manifest",
                           "platform", "layers", "disk"]
    assert {step["status"] for step in steps.values()} == {"ok"}
    assert "76" in steps["rate-limit"]["detail"] and steps["manifest"]["detail"] == image.digest
    assert origin.bytes_sent(image.layers[0]) <= 1
    assert len(server.command("doctor", IMAGE, "--root", root).stdout.splitlines()) == len(steps)


# The five incidents


def test_a_node_that_says_http_but_asks_in_https(doctor, sealed, make_containerd, make_stowage,
                                                 make_origin, root):
    sealed.add_address("192.0.2.1")
    origin = make_origin("192.0.2.1:5000", host="192.0.2.1", port=5000)
    origin.add_image("gpu")
    image = "192.0.2.1:5000/gpu:latest"
    server = make_stowage(upstreams={origin.name: {}})
    node = make_containerd()
    node.write(CONFIG, 'disabled_plugins = ["io.containerd.grpc.v1.cri"]\n' + READ)
    node.write(f"etc/containerd/certs.d/{origin.name}/hosts.toml", f'server = "{origin.url}"\n')
    assert "HTTP response to HTTPS client" in node.pull(image, check=False).stderr

    steps = doctor(server, image, "--root", node.root)
    assert_broken(steps, "node", "no [host] table", "node-config containerd")
    follow_fix(server, steps)
    assert_broken(doctor(server, image, "--root", node.root), "protocol", "plain HTTP",
                  f"url: {origin.url}")
    server.restart(upstreams={origin.name: origin.upstream()})

    assert_well(doctor(server, image, "--root", node.root))
    node.pull(image)


def test_dns_is_down_after_a_reboot(doctor, sealed, make_stowage, origin):
    sealed.write_etc("resolv.conf", "nameserver 127.0.0.1\n")
    sealed.write_etc("hosts", "127.0.0.1 origin.test\n")
    server = make_stowage(upstreams={origin.name: {"url": f"http://origin.test:{origin.port}"}},
                          netns=sealed)
    pull_whole(server, origin.add_image("app"))
    origin.add_image("cold")
    sealed.write_etc("hosts", "")
    server.restart()
    new_server = make_stowage(upstreams=server.config["upstreams"], netns=sealed)

    assert_broken(doctor(new_server, "origin.test/cold"), "dns", "cannot resolve origin.test",
                  "resolve: [ADDRESS]")
    # The first server remembers the last good address.
    for image in IMAGE, "origin.test/cold":
        steps = doctor(server, image)
        assert steps["dns"]["status"] == "warning"
        assert_well(steps)


def test_the_server_has_a_new_address_after_a_reboot(doctor, sealed, make_stowage, origin, root):
    origin.add_image("app")
    sealed.add_address("192.0.2.1")
    server = make_stowage(origin, listen="192.0.2.1:0")
    server.command("node-config", "k3s", "--write", root, check=True)
    server.restart(listen="127.0.0.1:0")

    steps = doctor(server)
    assert_broken(steps, "stowage", "192.0.2.1", "if it has moved")
    follow_fix(server, steps)
    assert_well(doctor(server))


def test_the_data_volume_hangs(doctor, cleanup, new_folder, make_stowage, origin):
    volume = cleanup.enter_context(contextlib.closing(Volume(new_folder("volume"), 24 * MIB)))
    server = make_stowage(origin, data_dir=volume.path / "data")
    origin.add_image("app")

    with volume.frozen():
        assert_broken(doctor(server), "disk", "hang", "data_dir")


def test_k3s_behind_a_proxy_dials_the_hub_over_ipv6(doctor, sealed, spawn, new_folder,
                                                    make_stowage, make_origin, root):
    hub = make_origin("docker.io")
    hub.add_image("rancher/pause")
    sealed.write_etc("hosts", "::1 hub.test\n127.0.0.1 hub.test\n")
    proxy = Proxy(spawn, sealed, new_folder("proxy"), "http", 3128)
    drop_packets(sealed, f"ip saddr {proxy.source} accept", f"tcp dport {hub.port} drop")
    settings = {"url": f"http://hub.test:{hub.port}"}
    server = make_stowage(upstreams={hub.name: settings}, netns=sealed, limits=QUICK)
    write(root, {K3S: ""})

    steps = doctor(server, "rancher/pause")
    assert_broken(steps, "node", "k3s asks docker.io", "node-config k3s")
    follow_fix(server, steps)
    assert_broken(doctor(server, "rancher/pause"), "connect",
                  f"IPv6 [::1]:{hub.port}: timed out", "proxy: http://HOST:PORT")
    server.restart(upstreams={hub.name: settings | {"proxy": proxy.url("wrong")}}, limits={})
    steps = doctor(server, "rancher/pause")
    assert_broken(steps, "proxy", "127.0.0.1:3128", "proxy:")
    assert "wrong" not in json.dumps(steps)
    server.restart(upstreams={hub.name: settings | {"proxy": proxy.url()}})
    assert_well(doctor(server, "rancher/pause"))


def test_an_image_outgrows_the_storage_limit(doctor, make_stowage, origin):
    origin.add_image("app", layers=[make_blob(5 * MIB)])
    server = make_stowage(origin, max_size="4MiB")

    assert_broken(doctor(server), "disk", "needs 5.0 MiB", "max_size")
    server.kill()
    server.serve(max_size="16MiB")
    assert_well(doctor(server))


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_doubled_algorithm_is_wrong_usage(origin, flags):
    digits = "ab" * 32

    done = run_stowage("doctor", f"{IMAGE}@sha256@sha256:{digits}", "--server", origin.url, *flags)

    assert done.returncode == 2 and f"{IMAGE}@sha256:{digits}" in done.stderr
    assert not flags or json.loads(done.stdout)["steps"][0]["status"] == "failed"
    assert origin.connections == 0


# The node

MIRROR = '[host."https://ADDRESS"]\n'


@pytest.mark.parametrize("files, step, cause, fix", [
    ({CONFIG: READ + f'[{REGISTRY}.mirrors."a"]\n'}, "node", "beside `config_path`", "delete"),
    ({HOSTS: MIRROR}, "node", "sets no config_path", "`stowage"),
    ({HOSTS: MIRROR, CONFIG: READ.replace("certs.d", "hosts")}, "node", "never read", "`stowage"),
    ({CONFIG: READ.replace("= 2", "= 3")}, "node", "version 3 does not read", "`stowage"),
    ({CONFIG: READ.replace("version = 2", "")}, "node", "no `version`", "version = 2"),
    ({CONFIG: 'imports = ["gpu.toml"]\n' + READ, "etc/containerd/gpu.toml": f"[{REGISTRY}]"},
     "node", "replaces all CRI settings", "`stowage"),
    ({CONFIG: 'version = 3\n[plugins."io.containerd.cri.v1.images".registry]\n'
              'config_path = "/a:/b"'}, "node", "several folders", "`stowage"),
    ({CONFIG: READ, HOSTS: MIRROR + "ca = /ca.crt"}, "node", "line 2", "correct"),
    ({CONFIG: READ, HOSTS: MIRROR + 'ca = "ca.crt"'}, "node", "does not exist", "certificate"),
    ({CONFIG: READ, HOSTS: MIRROR + 'capabilities = ["referrers"]'}, "node", "2.2", "remove"),
    ({CONFIG: READ, HOSTS: MIRROR + 'capabilities = ["pull"]'}, "node", "digests", "resolve"),
    ({CONFIG: READ, HOSTS.replace("hosts.", "host."): MIRROR}, "node", "never read", "rename"),
    ({CONFIG: READ, HOSTS: 'server = "http://a"'}, "node", "[host]", "origin.test under"),
    ({CONFIG: READ, HOSTS: MIRROR}, "stowage", "no CA", "`stowage"),
    ({K3S: "mirrors:\n  origin.test:\n    endpoints: [a]"}, "node", "`endpoints`", "`endpoint`"),
    ({K3S: "mirrors:\n  '*':\n    endpoint: [https://ADDRESS]"}, "stowage", "no CA", "k3s"),
    ({"etc/containers/registries.conf": '[[registry]]\nlocation = "origin.test"\n'
      '[[registry.mirror]]\nlocation = "ADDRESS"\ninsecure = true\n'},
     "stowage", "cannot tell that it means origin.test", "`stowage"),
    ({"etc/docker/daemon.json": "{,}"}, "node", "line 1", "correct"),
])
def test_a_node_config_that_looks_right(doctor, stowage, origin, root, files, step, cause, fix):
    origin.add_image("app")
    write(root, {path: text.replace("ADDRESS", stowage.address) for path, text in files.items()})

    steps = doctor(stowage)

    assert_broken(steps, step, cause, fix)
    assert not origin.log
    if fix == "`stowage":
        follow_fix(stowage, steps)
        assert_well(doctor(stowage))


def test_a_node_with_another_servers_ca(doctor, stowage, root, ca):
    stowage.command("node-config", "crio", "--write", root, check=True)
    write(root, {f"etc/containers/certs.d/{stowage.address}/stowage-ca.crt": ca.cert.read_text()})

    assert_broken(doctor(stowage), "stowage", "the wrong CA", "node-config")


def test_a_node_that_sends_stowage_to_its_proxy(doctor, sealed, make_stowage, origin, root):
    sealed.add_address("192.0.2.1")
    origin.add_image("app")
    server = make_stowage(origin, listen="192.0.2.1:0")
    server.command("node-config", "k3s", "--write", root, check=True)
    path, proxied = "etc/systemd/system/k3s.service.env", "HTTPS_PROXY='http://u:pw@proxy.test'\n"

    write(root, {path: proxied})
    assert_broken(doctor(server), "stowage", path, "add 192.0.2.1 to NO_PROXY")
    write(root, {path: proxied + "NO_PROXY=localhost,192.0.2.0/24\n"})
    assert doctor(server)["stowage"]["status"] == "ok"


def test_another_mirror_is_not_contacted(doctor, stowage, make_origin, root):
    other = make_origin("other.test")
    write(root, {CONFIG: READ, HOSTS: f'[host."{other.url}"]\n'})

    assert_broken(doctor(stowage), "node", other.address, "--server")
    assert other.connections == 0


def test_the_server_is_down(doctor, stowage):
    stowage.stop()

    assert_broken(doctor(stowage), "stowage", stowage.address, "stowage serve")


# The server


def test_only_configured_upstreams_are_probed(doctor, stowage, make_origin):
    other = make_origin("other.test")

    assert_broken(doctor(stowage, f"other.test:{other.port}/app"), "upstream", "not a configured",
                  "`upstreams`")
    assert other.connections == 0


def test_a_pattern_is_not_a_way_into_the_servers_network(doctor, sealed, make_stowage, make_origin):
    inside = make_origin(port=443)
    sealed.write_etc("hosts", "127.0.0.1 eu.pkg.dev\n")
    server = make_stowage(upstreams={"*.pkg.dev": {}}, netns=sealed)

    assert_broken(doctor(server, "eu.pkg.dev/app"), "connect", "public address", "`upstreams`")
    assert inside.connections == 0


def test_one_dead_address_family_is_a_warning(doctor, sealed, make_stowage, origin):
    origin.add_image("app")
    drop_packets(sealed, "meta nfproto ipv6 drop")
    server = make_stowage(upstreams={origin.name: {"url": f"http://origin.test:{origin.port}",
                                                   "resolve": ["::1", "127.0.0.1"]}})

    steps = doctor(server)

    assert_well(steps)
    assert steps["connect"]["status"] == "warning"
    assert re.fullmatch("IPv4 .*connected, IPv6 .*timed out", steps["connect"]["detail"])


def test_the_way_to_the_upstream(doctor, make_stowage, make_origin):
    secure = make_origin(tls=True)
    with reserve_port() as closed:
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        server = make_stowage(upstreams={
            "untrusted.test": {"url": secure.url},
            "plain.test": {"url": f"http://{secure.address}"},
            "closed.test": {"url": nowhere}, "proxied.test": secure.upstream(proxy=nowhere)})

        assert_broken(doctor(server, "untrusted.test/a"), "certificate", "not trusted", "ca_file")
        assert_broken(doctor(server, "plain.test/a"), "protocol", "expects HTTPS", secure.url)
        assert_broken(doctor(server, "closed.test/a"), "connect", "refused", "`url`")
        assert_broken(doctor(server, "proxied.test/a"), "proxy", "refused", "start the proxy")


@pytest.mark.parametrize("fault, step, cause, fix", [
    (lambda origin: origin.hang(), "protocol", "origin", "no registry answers"),
    (lambda origin: origin.require_basic("u", "p"), "login", "401", "password_file"),
    (lambda origin: origin.fail(429, "manifests"), "rate-limit", "429", "login"),
    (lambda origin: origin.fail(503, "manifests"), "manifest", "503", "try again"),
    (lambda origin: origin.remove_tag("app", "latest"), "manifest", "has no latest", "spelling"),
    (lambda origin: origin.fail(503, "blobs"), "layers", "503", "another host"),
], ids=["hang", "login", "limit", "broken", "missing", "layers"])
def test_the_upstreams_answer(doctor, make_stowage, origin, fault, step, cause, fix):
    origin.add_image("app")
    fault(origin)

    steps = doctor(make_stowage(origin, limits=QUICK))

    assert_broken(steps, step, origin.address if cause == "origin" else cause, fix)


def test_the_platform(doctor, stowage, origin):
    origin.add("app", make_index(["linux/s390x", "linux/arm/v7"]), "latest")
    origin.add_image("single", platform="linux/s390x")

    assert_broken(doctor(stowage), "platform", f"not for {NATIVE}, only for linux/s390x, "
                  "linux/arm/v7", "nodeSelector")
    assert_broken(doctor(stowage, "origin.test/single"), "platform", "linux/s390x", "build")
    assert_well(doctor(stowage, IMAGE, "--platform", "linux/arm"))
    assert stowage.command("doctor", IMAGE, "--platform", "linux/").returncode == 2


def test_an_outage_is_excused_only_by_a_whole_image(doctor, stowage, origin):
    pull_whole(stowage, origin.add_image("app"))
    stowage.get(origin.add_image("part").tag_path).expect(200)
    origin.fail(503)

    assert doctor(stowage)["cache"]["status"] == "ok"
    assert_broken(doctor(stowage, "origin.test/part"), "manifest", "503", "try again")


def test_a_pushed_image(doctor, stowage):
    stowage.push("own", make_image(), "v1")

    assert_well(doctor(stowage, f"{stowage.address}/own:v1"))
    assert_broken(doctor(stowage, f"{stowage.address}/own:v2"), "manifest", "v2", "push")


@pytest.mark.parametrize("runtime", ["containerd", "podman", "docker", "k3s", "buildkit"])
def test_a_pushed_image_under_another_name_of_the_server(doctor, make_stowage, make_origin, root,
                                                         runtime):
    server = make_stowage(make_origin("docker.io"), default_upstream="docker.io")
    server.push("own", make_image(), "v1")
    address = f"localhost:{server.port}"
    server.command("node-config", runtime, "--address", address, "--write", root, check=True)

    assert_well(doctor(server, f"{address}/own:v1", "--runtime", runtime))


def test_a_private_image_behind_passthrough_is_not_revealed(doctor, make_stowage, origin):
    origin.add_image("app")
    origin.require_basic("u", "p")

    steps = doctor(make_stowage(upstreams={origin.name: origin.upstream(passthrough=True)}))

    assert steps["login"]["status"] == "skipped" and "manifest" not in steps


def test_without_the_admin_right_there_is_a_plain_pull(doctor, make_stowage, origin, tmp_path):
    origin.add_image("app")
    server = make_stowage(origin, auth={
        "htpasswd": write_htpasswd(tmp_path / "users", {"root": "pw"}), "anonymous": "pull"})

    steps = doctor(server)

    assert list(steps) == ["reference", "node", "stowage", "server", "pull"]
    assert "STOWAGE_USER" in steps["server"]["fix"] and steps["pull"]["status"] == "ok"
    assert_broken(doctor(server, "origin.test/none"), "pull", "404", "")
    assert_well(doctor(server, env={"STOWAGE_USER": "root", "STOWAGE_PASSWORD": "pw"}))


@pytest.mark.parametrize("body", [
    "", "[]", '{"name": "app"}', '{"name": "../a", "reference": "v1", "platform": "a/b"}',
    '{"name": "app", "reference": "a/b", "platform": "a/b"}',
])
def test_a_malformed_question_probes_nothing(stowage, origin, body):
    stowage.request("POST", "/api/v1/doctor?ns=origin.test", body=body.encode(),
                    headers={"Content-Type": "application/json"}).expect(400)
    assert origin.connections == 0
