"""stowage node-config, judged by the real runtimes that read what it wrote."""

import json
import os
import shutil
import tomllib

import pytest
import yaml

from harness import files_of, make_image, read_tree, run, run_stowage, write_htpasswd
from harness.node_files import CONFIG, CRI_2, CRI_3, HOSTS, K3S, configure, diagnose, write

RUNTIMES = ["containerd", "crio", "podman", "docker", "k3s", "rke2", "buildkit"]
REGISTRIES = "etc/containers/registries.conf"
TABLE_2 = f'version = 2\n[plugins."{CRI_2}".registry]\n'


@pytest.fixture
def root(new_folder):
    return new_folder("node")


@pytest.fixture
def server(make_stowage, origin):
    """Has Docker Hub's name too, for the same origin."""
    return make_stowage(origin, upstreams={"docker.io": origin.upstream()},
                        default_upstream="docker.io", tls={"names": ["cache.test"]})


def versions(root):
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in root.rglob("*")}


def toml(path):
    return tomllib.loads(path.read_text())


def https(server):
    return f"https://{server.address}"


def fingerprint(path):
    printed = run("openssl", "x509", "-noout", "-fingerprint", "-sha256", "-in", path).stdout
    return printed.strip().partition("=")[2]


# Real runtimes


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_containerd_pulls_cached_and_pushed_images(sealed, containerd, make_stowage, make_origin,
                                                   scheme):
    # containerd would trust a loopback address without any CA.
    sealed.add_address("192.0.2.1")
    plain, ported, matched = make_origin(), make_origin("lan.test:5000"), make_origin("eu.pkg.test")
    server = make_stowage(plain, ported, listen="192.0.2.1:0",
                          upstreams={"*.pkg.test": matched.upstream()}, auth={"anonymous": "push"})
    images = {f"{origin.name}/app:latest": origin.add_image("app")
              for origin in (plain, ported, matched)}
    images[f"{server.address}/team/app:v1"] = server.push("team/app", make_image(), "v1")

    configure(server, "containerd", containerd.root, "--address", f"{scheme}://{server.address}")

    for reference, image in images.items():
        containerd.pull(reference)
        assert containerd.files(reference) == files_of(image)
    containerd("images", "tag", "origin.test/app:latest", f"{server.address}/copy:v1")
    containerd.push(f"{server.address}/copy:v1")
    server.get("/v2/copy/manifests/v1").expect(200)


def test_containerd_keeps_a_plain_http_upstream_as_its_fallback(containerd, server, origin):
    image = origin.add_image("app")
    containerd.write(HOSTS, f'# ours\nserver = "{origin.url}"\n')
    configure(server, "containerd", containerd.root)
    server.stop()

    containerd.pull("origin.test/app:latest")

    assert containerd.digest("origin.test/app:latest") == image.digest


@pytest.mark.parametrize("files", [
    {},
    {CONFIG: "# nothing yet"},
    {CONFIG: "version = 2"},
    {CONFIG: f'version = 2\n[plugins."{CRI_2}".registry.configs."a.test".auth]\nusername = "u"\n'},
    {CONFIG: '[plugins.cri]\nsandbox_image = "pause"\n'},
    {CONFIG: 'version = 2\nimports = ["conf.d/*.toml"]\n',
     "etc/containerd/conf.d/gpu.toml": f'version = 2\n[plugins."{CRI_2}"]\nenable_cdi = true\n'},
    "default",
], ids=["none", "blank", "bare", "subtable", "version1", "import", "default"])
def test_containerd_loads_config_path(make_containerd, server, files):
    node = make_containerd(start=False)
    write(node.root, {CONFIG: run("containerd", "config", "default").stdout}
          if files == "default" else files)

    done = configure(server, "containerd", node.root)

    dump = tomllib.loads(run(*node.prefix, "containerd", "config", "dump").stdout)
    assert dump["plugins"][CRI_2]["registry"]["config_path"] == "/etc/containerd/certs.d"
    assert "systemctl restart containerd" in done.stdout


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_podman_pulls_cached_and_pushed_images(podman, make_stowage, make_origin, scheme):
    origins = [make_origin(name) for name in ("origin.test", "lan.test:5000", "docker.io")]
    server = make_stowage(*origins)
    theirs = ('[[registry]]\nlocation = "origin.test/team"\ninsecure = true\n\n'
              '# spare\n[[registry.mirror]]\nlocation = "spare.test/team"\n')
    podman.write(REGISTRIES, theirs)
    images = {f"{origin.name}/team/app": origin.add_image("team/app") for origin in origins}
    images[f"{server.address}/own:v1"] = server.push("own", make_image(), "v1")

    done = configure(server, "podman", podman.root, "--address", f"{scheme}://{server.address}")

    for reference, image in images.items():
        podman("pull", reference)
        assert podman.image_id(reference) == image.config.digest
    entry, = toml(podman.root / REGISTRIES)["registry"]
    assert entry["insecure"] and [mirror["location"] for mirror in entry["mirror"]] == [
        f"{server.address}/origin.test/team", "spare.test/team"]
    assert "No restart" in done.stdout


def test_dockerd_pulls_from_docker_hub_and_pushed_images(sealed, make_dockerd, make_stowage,
                                                         make_origin):
    sealed.add_address("192.0.2.1")
    hub = make_origin("docker.io")
    server = make_stowage(hub, listen="192.0.2.1:0", default_upstream="docker.io",
                          auth={"anonymous": "push"})
    images = {"ubuntu": hub.add_image("library/ubuntu"),
              f"{server.address}/own:v1": server.push("own", make_image(), "v1")}
    docker = make_dockerd({"max-concurrent-downloads": 2}, start=False)

    configure(server, "docker", docker.root)

    docker.start()
    for reference, image in images.items():
        docker("pull", reference)
        assert docker.image_id(reference) == image.config.digest
    assert json.loads((docker.root / "etc/docker/daemon.json").read_text()) == {
        "max-concurrent-downloads": 2, "registry-mirrors": [https(server)]}


# Every runtime

THEIRS = {
    CONFIG: TABLE_2 + '  config_path = ""  # kept\n',
    HOSTS: 'server = "http://origin.test"\n\n# kept\n[host."https://spare.test"]\n',
    REGISTRIES: '# kept\n[[registry]]\nlocation = "docker.io"\n',
    "etc/docker/daemon.json": '{"labels": ["kept"], "registry-mirrors": ["https://spare.test"]}',
    K3S: 'mirrors:\n  # kept\n  docker.io:\n    endpoint: ["https://spare.test"]\n',
    "etc/rancher/rke2/registries.yaml":
        "mirrors:\n  docker.io:\n    endpoint:\n    - https://spare.test # kept\nconfigs:\n",
    "etc/buildkit/buildkitd.toml": '# kept\n[registry."docker.io"]\nmirrors = ["spare.test"]\n',
}


@pytest.mark.parametrize("theirs", [{}, THEIRS], ids=["fresh", "used"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_second_run_changes_nothing_and_a_new_address_replaces_the_old(server, origin, root,
                                                                         runtime, theirs):
    write(root, theirs)
    configure(server, runtime, root, "--address", f"http://localhost:{server.port}")
    configure(server, runtime, root, "--address", f"localhost:{server.port}")
    configure(server, runtime, root)
    before = versions(root)

    assert "Nothing changed" in configure(server, runtime, root).stdout

    assert versions(root) == before
    for path, data in read_tree(root).items():
        assert ".stowage-backup" in path or "localhost" not in path + data.decode(), path
    for path, text in theirs.items():
        now = (root / path).read_text()
        assert "kept" in now and now.count("spare.test") == text.count("spare.test")
        assert now == text or (root / f"{path}.stowage-backup").read_text() == text
    origin.add_image("library/app")
    checked = server.command("doctor", "app", "--root", root, "--runtime", runtime)
    assert checked.returncode == 0 and "warning" not in checked.stdout, checked.stdout


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_printing_shows_the_files_and_the_fingerprint(server, runtime):
    text = server.command("node-config", runtime, check=True).stdout
    data = json.loads(server.command("node-config", runtime, "--json", check=True).stdout)

    assert data["fingerprint"] == fingerprint(server.ca_file) and data["fingerprint"] in text
    assert server.ca_file.read_text() in text
    assert len(data["files"]) > 1
    for file in data["files"]:
        assert file["action"] == "proposed" and f"{file['path']}\n{file['lines']}" in text


@pytest.mark.parametrize("runtime, path, text, reason", [
    ("containerd", CONFIG, TABLE_2 + f'[plugins."{CRI_2}".registry.mirrors."a"]\n', "mirrors"),
    ("containerd", CONFIG, f'version = 2\n[plugins."{CRI_2}"]\nregistry = {{}}\n', "inline"),
    ("containerd", CONFIG, f'[plugins."{CRI_2}"]\na = 1\n', "version = 2"),
    ("containerd", CONFIG, TABLE_2 + f'[plugins."{CRI_2}".registry.configs."a".tls]\n', "`tls`"),
    ("containerd", CONFIG, '[plugins.cri.registry]\nconfigs.a.tls.ca_file = "/a"\n', "`tls`"),
    ("containerd", CONFIG, "# Generated. DO NOT EDIT.\nversion = 2\n", "generated"),
    ("containerd", CONFIG, "version = 9\n", "version"),
    ("containerd", HOSTS, "\nserver = http://origin.test\n", "line 2"),
    ("containerd", HOSTS, "# BEGIN stowage node-config\n", "END"),
    ("crio", REGISTRIES, '[[registry]]\nlocation = "docker.io"\nmirror = []\n', "inline"),
    ("docker", "etc/docker/daemon.json", '{"debug": true, secret}', "line 1"),
    ("docker", "etc/docker/daemon.json", '{"registry-mirrors": "secret"}', "not a list"),
    ("k3s", K3S, "configs: {a: {auth: {password: secret}}}\n", "braces"),
    ("k3s", K3S, "mirrors:\n  docker.io:\n    rewrite:\n      a: b\n", "rewrite"),
    ("k3s", K3S, "mirrors:\n  a: &x\n    endpoint: [b]\n  docker.io: *x\n", "anchors"),
    ("buildkit", "etc/buildkit/buildkitd.toml", "registry = {}\n", "own settings"),
])
def test_what_cannot_be_merged_changes_nothing(server, root, runtime, path, text, reason):
    write(root, {path: text})
    before = versions(root)

    done = configure(server, runtime, root, status=1)

    assert versions(root) == before
    assert f"cannot merge safely into /{path}" in done.stderr and reason in done.stderr
    assert f"# Add to /{path}" in done.stdout and server.address in done.stdout
    assert "secret" not in done.stdout + done.stderr


def test_a_failed_write_takes_back_the_others(server, root):
    write(root, {HOSTS: THEIRS[HOSTS], CONFIG: "version = 2\n" + "#" * 8000})
    before = read_tree(root), set(root.rglob("*"))

    done = run_stowage("node-config", "containerd", "--server", server.url, "--write", root,
                       prefix=["prlimit", "--fsize=4096"])

    assert done.returncode == 1 and "File too large" in done.stderr
    assert (read_tree(root), set(root.rglob("*"))) == before


def test_modes_and_owners_are_kept(server, root):
    write(root, {K3S: THEIRS[K3S]})
    os.chown(root / K3S, 12, 34)
    os.chmod(root / K3S, 0o640)

    configure(server, "k3s", root, umask=0o077)

    for info in (root / K3S).stat(), (root / f"{K3S}.stowage-backup").stat():
        assert (info.st_mode & 0o777, info.st_uid, info.st_gid) == (0o640, 12, 34)
    assert (root / "etc/rancher/k3s/stowage-ca.crt").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("climb", ["", "../" * 20])
def test_links_are_followed_as_the_node_would(server, root, new_folder, climb):
    outside = new_folder("outside")
    (root / "etc").mkdir()
    (root / "etc/containerd").symlink_to(f"{climb}{outside}")

    configure(server, "containerd", root)

    assert not list(outside.iterdir()) and (root / "etc/containerd").is_symlink()
    assert (root / outside.relative_to("/") / "config.toml").exists()


# containerd


@pytest.mark.parametrize("version", [3, 4])
def test_new_config_versions_keep_their_folders_in_their_own_table(server, root, version):
    write(root, {CONFIG: f"version = {version}\n[plugins.'{CRI_3}'.registry]\n"
                         "  config_path = '/etc/containerd/certs.d:/etc/docker/certs.d'\n"})

    configure(server, "containerd", root)

    assert toml(root / CONFIG)["plugins"] == {
        CRI_3: {"registry": {"config_path": "/etc/containerd/certs.d:/etc/docker/certs.d"},
                "use_local_image_pull": True}}


def test_an_existing_config_path_and_its_folders_are_followed(make_stowage, make_origin, root):
    server = make_stowage(*map(make_origin, ["lan.test:5000", "loose.test", "other.test"]))
    write(root, {CONFIG: TABLE_2 + 'config_path = "/opt/hosts"\n',
                 "opt/hosts/lan.test_5000_/hosts.toml": 'server = "http://lan.test:5000"',
                 **{f"opt/hosts/loose.test/{name}": "" for name in ("corp.crt", "a.cert", "a.key")},
                 "opt/hosts/_default/hosts.toml": '[host."http://peer.test"]\n'})

    assert "No restart" in configure(server, "containerd", root).stdout

    hosts = root / "opt/hosts"
    assert toml(hosts / "lan.test_5000_/hosts.toml") == {
        "server": "http://lan.test:5000",
        "host": {https(server): {"capabilities": ["pull", "resolve"], "ca": "../stowage-ca.crt",
                                 "dial_timeout": "1200ms"}}}
    assert toml(hosts / "loose.test/hosts.toml")["ca"] == ["corp.crt"]
    assert toml(hosts / "loose.test/hosts.toml")["client"] == [["a.cert", "a.key"]]
    assert list(toml(hosts / "_default/hosts.toml")["host"]) == [https(server), "http://peer.test"]
    assert not (hosts / "other.test").exists() and not (hosts / "lan.test:5000").exists()


def test_an_upstream_that_is_gone_is_taken_out(server, root):
    configure(server, "containerd", root)
    server.restart(upstreams={}, default_upstream=None)

    configure(server, "containerd", root)

    assert not (root / HOSTS).parent.exists()


# Other runtimes


def test_k3s_gets_endpoints_and_the_ca_beside_the_users(make_stowage, origin, root):
    server = make_stowage(origin, upstreams={"docker.io": origin.upstream(),
                                             "*.pkg.test": origin.upstream()})
    write(root, {K3S: THEIRS[K3S] + "configs:\n    spare.test:\n        auth: {username: u}"})
    ours = {"endpoint": [https(server)]}

    configure(server, "k3s", root)

    assert yaml.safe_load((root / K3S).read_text()) == {
        "mirrors": {"docker.io": {"endpoint": [https(server), "https://spare.test"]},
                    "origin.test": ours, "*": ours, server.address: ours},
        "configs": {"spare.test": {"auth": {"username": "u"}},
                    server.address: {"tls": {"ca_file": "/etc/rancher/k3s/stowage-ca.crt"}}}}


@pytest.mark.parametrize("text", [
    "mirrors: {}\nconfigs: {}\n", "{}\n", "---\nconfigs: null\nmirrors: ~ # none", "mirrors:\n",
    "mirrors:\n  origin.test: {}\n", "mirrors:\r\n  origin.test:\r\n    endpoint: []\r\n",
])
def test_k3s_merges_into_empty_sections(stowage, root, text):
    write(root, {K3S: text})

    configure(stowage, "k3s", root)

    merged = yaml.safe_load((root / K3S).read_text())
    assert merged["mirrors"]["origin.test"] == {"endpoint": [https(stowage)]}
    assert list(merged["configs"]) == [stowage.address]
    assert "Nothing changed" in configure(stowage, "k3s", root).stdout


@pytest.mark.parametrize("host", ["origin.test", "eu.pkg.test"])
def test_k3s_mirrors_a_host_that_its_configs_entry_takes_out_of_the_wildcard(make_stowage, origin,
                                                                             root, host):
    server = make_stowage(origin, upstreams={"*.pkg.test": origin.upstream()})
    write(root, {K3S: f"mirrors:\n  '*':\n    endpoint: [{https(server)}]\n"
                      f"configs:\n  {host}:\n    auth: {{username: u}}\n"})
    assert diagnose(server, "k3s", root, f"{host}/app")["node"]["status"] == "failed"

    configure(server, "k3s", root)

    assert yaml.safe_load((root / K3S).read_text())["mirrors"][host]["endpoint"] == [https(server)]
    assert diagnose(server, "k3s", root, f"{host}/app")["node"]["status"] == "ok"


def test_k3s_follows_private_registry_and_is_checked_against_what_it_wrote(stowage, root):
    folder = "var/lib/rancher/k3s/agent/etc/containerd"
    write(root, {"etc/rancher/k3s/config.yaml": "private-registry: /etc/hub.yaml\n",
                 f"{folder}/config.toml": TABLE_2 + f'config_path = "/{folder}/certs.d"\n'})

    configure(stowage, "k3s", root)

    assert https(stowage) in (root / "etc/hub.yaml").read_text() and not (root / K3S).exists()
    assert "A restart is needed" in configure(stowage, "k3s", root).stdout
    assert diagnose(stowage, "k3s", root)["runtime"]["status"] == "failed"
    write(root, {f"{folder}/certs.d/origin.test/hosts.toml": f'[host."{https(stowage)}/v2"]\n'})
    assert diagnose(stowage, "k3s", root)["runtime"]["status"] == "ok"


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_alias_is_trusted_until_it_is_left_out(server, root, runtime):
    def mentions():
        return [path for path, data in read_tree(root).items()
                if "cache.test:5443" in path + data.decode() and ".stowage-backup" not in path]

    configure(server, runtime, root, "--address", server.url, "--alias", "cache.test:5443")
    assert mentions() and server.ca_file.read_bytes() in read_tree(root).values()

    configure(server, runtime, root, "--address", server.url)
    assert not mentions() and server.ca_file.read_bytes() not in read_tree(root).values()


def test_buildkit_gets_mirrors_and_the_ca(server, root):
    write(root, THEIRS)

    configure(server, "buildkit", root)

    assert toml(root / "etc/buildkit/buildkitd.toml")["registry"] == {
        "docker.io": {"mirrors": [server.address, "spare.test"]},
        "origin.test": {"mirrors": [server.address]},
        server.address: {"ca": ["/etc/buildkit/stowage-ca.crt"]}}


def test_a_mirror_flag_that_would_keep_dockerd_from_starting_is_refused(server, root):
    unit = "etc/systemd/system/docker.service.d/mirror.conf"
    write(root, {unit: "[Service]\n# ExecStart=dockerd --registry-mirror=https://a\n"})
    configure(server, "docker", root)
    write(root, {unit: "[Service]\nExecStart=dockerd --registry-mirror=https://a\n"})

    assert unit in configure(server, "docker", root, status=1).stderr
    assert unit in diagnose(server, "docker", root, "app")["node"]["detail"]


@pytest.mark.parametrize("files, cause", [
    ({HOSTS: '[host."https://a"]\ncapabilities = ["pul"]\n'}, "drops the whole file"),
    ({HOSTS: '[host."https://ADDRESS"]\ncapabilities = ["pull"]\n'}, "tags of origin.test"),
    ({HOSTS: '[host."https://a"]\nca = "gone.crt"\n'}, "does not exist"),
])
def test_settings_that_still_keep_pulls_from_the_cache_are_named(server, root, files, cause):
    write(root, {path: text.replace("ADDRESS", server.address) for path, text in files.items()})

    assert cause in configure(server, "containerd", root).stdout


def test_dockerd_needs_a_default_upstream(stowage, root):
    assert "default_upstream: docker.io" in configure(stowage, "docker", root, status=1).stderr
    assert not list(root.iterdir())


# Trust


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_only_the_expected_ca_is_installed(make_stowage, origin, root, ca, scheme):
    server = make_stowage(origin, tls={"required": True})
    flags = "--server", f"{scheme}://{server.address}", "--fingerprint"
    right = fingerprint(server.ca_file)

    assert right in configure(server, "k3s", root, *flags, fingerprint(ca.cert), status=1).stderr
    assert not list(root.iterdir())
    configure(server, "k3s", root, *flags, "sha256:" + right.replace(":", "").lower())
    assert fingerprint(root / "etc/rancher/k3s/stowage-ca.crt") == right


def test_the_certificate_must_cover_the_address(sealed, make_stowage, origin, root):
    sealed.write_etc("resolv.conf", "nameserver 127.0.0.1\n")
    server = make_stowage(origin, tls={"names": ["cache.test", "192.0.2.7"]}, netns=sealed)

    for host in "other.test", "192.0.2.8":
        done = configure(server, "crio", root, "--address", f"{host}:30500", status=1)
        assert f"does not cover {host}" in done.stderr and "tls.names" in done.stderr
    assert not list(root.iterdir())
    for host in "cache.test", "192.0.2.7":
        done = configure(server, "crio", root, "--address", f"{host}:30500")
        assert "Check that nodes can reach" in done.stdout


def test_a_configured_certificate_takes_its_ca_but_never_a_key(make_stowage, ca, root, tmp_path):
    certificate = ca.issue()
    server = make_stowage(tls={"cert": certificate.cert, "key": certificate.key})
    shutil.copy(ca.key, tmp_path / "both.pem")
    with open(tmp_path / "both.pem", "a") as file:
        file.write(ca.cert.read_text())

    assert "--ca FILE" in configure(server, "k3s", root, status=1).stderr
    configure(server, "k3s", root, "--ca", tmp_path / "both.pem")

    assert (root / "etc/rancher/k3s/stowage-ca.crt").read_text() == ca.cert.read_text()


def test_a_closed_server_takes_a_login_and_warns_of_it(make_stowage, root, tmp_path):
    server = make_stowage(auth={"htpasswd": write_htpasswd(tmp_path / "users", {"ci": "pw"})})

    assert "STOWAGE_USER" in configure(server, "k3s", root, status=1).stderr
    done = configure(server, "k3s", root, env={"STOWAGE_USER": "ci", "STOWAGE_PASSWORD": "pw"})
    assert "auth.anonymous: pull" in done.stdout


@pytest.mark.parametrize("arguments", [
    [], ["cri-o"], ["k3s", "rke2"], ["k3s", "--fingerprint", "abc"], ["k3s", "--address", "a/b"],
    ["k3s", "--address", 'a"b:1'], ["k3s", "--write", "/dev/null/none"],
    ["k3s", "--undo"], ["k3s", "--watch"], ["k3s", "--restart"], ["k3s", "--alias", "http://a"],
])
def test_wrong_usage_sends_nothing(origin, arguments):
    assert run_stowage("node-config", "--server", origin.url, *arguments).returncode == 2
    assert origin.connections == 0
