"""What node-config writes, loaded by each version of containerd with CRI on, and by dockerd."""

import shutil
import tomllib

import pytest

from harness import make_image, run
from harness.node_files import (
    CONFIG, CRI_2, CRI_3, configure, diagnose, snapshot, undo, write,
)
from harness.runtimes import CONTAINERD_VERSIONS

IMAGE = "origin.test/app:latest"
NVIDIA = "etc/containerd/conf.d/99-nvidia.toml"
IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'
FOLDERS = 'config_path = "/etc/containerd/certs.d:/etc/docker/certs.d"\n'
REGISTRY_2, REGISTRY_3 = f'[plugins."{CRI_2}".registry]\n', f'[plugins."{CRI_3}".registry]\n'
RUNTIME_3 = '[plugins."io.containerd.cri.v1.runtime"]\nenable_cdi = true\n'


def nvidia_drop_in(sandbox="pause:1", config_path=""):
    """As the toolkit writes it for config version 2: the plugin's whole section."""
    return (f'version = 2\n[plugins."{CRI_2}"]\nsandbox_image = "{sandbox}"\n'
            f'{REGISTRY_2}config_path = "{config_path}"\n')


FOR_ALL = {
    "none": {},
    "default": None,
    "version1": {CONFIG: '[plugins.cri]\nsandbox_image = "pause"\n'},
    "unversioned": {CONFIG: "disabled_plugins = []\n"},
    "version1-folders": {CONFIG: "[plugins.cri.registry]\n" + FOLDERS},
    "login": {CONFIG: f'version = 2\n[plugins."{CRI_2}".registry.configs.a.auth]\nusername = "u"'},
    "import": {CONFIG: "version = 2\n" + IMPORTS, "etc/containerd/conf.d/a.toml": nvidia_drop_in()},
    "nvidia": {CONFIG: "version = 2\n" + IMPORTS, NVIDIA: nvidia_drop_in()},
    "folders": {CONFIG: "version = 2\n" + REGISTRY_2 + FOLDERS},
    "second-folder": {CONFIG: "version = 2\n" + REGISTRY_2 + FOLDERS,
                      "etc/docker/certs.d/origin.test/hosts.toml": 'server = "http://a.test"\n'},
}
FOR_2 = {
    "folders3": {CONFIG: "version = 3\n" + REGISTRY_3 + FOLDERS},
    "nvidia3": {CONFIG: "version = 3\n" + IMPORTS, NVIDIA: "version = 3\n" + RUNTIME_3},
    "nvidia3-over-2": {CONFIG: "version = 2\n" + IMPORTS, NVIDIA: "version = 3\n" + RUNTIME_3},
    "nvidia2-over-3": {CONFIG: "version = 3\n" + IMPORTS, NVIDIA: nvidia_drop_in()},
    "blanked": {CONFIG: "version = 3\n" + IMPORTS + REGISTRY_3 + 'config_path = "/etc/docker"\n',
                "etc/containerd/conf.d/a.toml": "version = 3\n" + REGISTRY_3 + 'config_path = ""'},
}


@pytest.fixture
def server(sealed, make_stowage, origin):
    """Not on loopback, which runtimes trust without any CA. Only it can reach the origin."""
    sealed.add_address("192.0.2.1")
    origin.add_image("app")
    return make_stowage(origin, upstreams={"docker.io": origin.upstream()}, listen="192.0.2.1:0",
                        default_upstream="docker.io", auth={"anonymous": "push"})


def containerd_config(node, command):
    return run(*node.prefix, node.path_of("containerd"), "config", command).stdout


@pytest.mark.parametrize("version, name", [
    *((version, name) for version in CONTAINERD_VERSIONS for name in FOR_ALL),
    *(("2", name) for name in FOR_2)])
def test_a_kubelets_pull_goes_through_the_cache(make_containerd, server, version, name):
    node = make_containerd(version, True, start=False)
    files = (FOR_ALL | FOR_2)[name]
    write(node.root, {CONFIG: containerd_config(node, "default")} if files is None else files)
    (node.root / "etc/cni/net.d").mkdir()
    before = snapshot(node.root / "etc")

    configure(server, "containerd", node.root)
    node.start()

    assert node.cri_pull(IMAGE) is None
    assert diagnose(server, "containerd", node.root)["runtime"]["status"] == "ok"
    assert "Nothing changed" in configure(server, "containerd", node.root).stdout
    if files and NVIDIA in files:
        assert (node.root / NVIDIA).read_text() == files[NVIDIA]
    if files and FOLDERS in files[CONFIG]:
        assert FOLDERS in (node.root / CONFIG).read_text()
    undo("containerd", node.root)
    assert snapshot(node.root / "etc") == before


@pytest.mark.parametrize("version", CONTAINERD_VERSIONS)
def test_a_containerd_that_was_not_restarted_is_found_out(make_containerd, server, version):
    node = make_containerd(version, True)

    configure(server, "containerd", node.root)

    assert node.cri_pull(IMAGE)
    step = diagnose(server, "containerd", node.root)["runtime"]
    assert step["status"] == "failed" and "systemctl restart containerd" in step["fix"]
    assert "A restart is needed" in configure(server, "containerd", node.root).stdout
    node.stop()
    assert "not running" in diagnose(server, "containerd", node.root)["runtime"]["detail"]
    node.start()
    undo("containerd", node.root)
    assert "No restart" in configure(server, "containerd", node.root).stdout
    assert node.cri_pull(IMAGE) is None


@pytest.mark.parametrize("version", ["1.6", "1.7"])
def test_old_tls_settings_beside_config_path_are_not_approved(make_containerd, server, version):
    node = make_containerd(version, True, start=False)
    configure(server, "containerd", node.root)
    working = (node.root / CONFIG).read_text()
    with open(node.root / CONFIG, "a") as file:
        file.write(f'[plugins."{CRI_2}".registry.configs.a.tls]\ninsecure_skip_verify = true\n')
    node.start()

    assert "unknown service" in node.cri_pull(IMAGE)
    step = diagnose(server, "containerd", node.root)["node"]
    assert step["status"] == "failed" and "skip_verify" in step["fix"]

    # Correct files are not enough while the plugin has still not loaded.
    write(node.root, {CONFIG: working})
    step = diagnose(server, "containerd", node.root)["runtime"]
    assert step["status"] == "failed" and "without its CRI plugin" in step["detail"]


def test_the_setting_survives_the_nvidia_toolkits_next_run(make_containerd, server):
    def effective():
        plugin = tomllib.loads(containerd_config(node, "dump"))["plugins"][CRI_2]
        return plugin["sandbox_image"], plugin["registry"]["config_path"]

    node = make_containerd("1.7", True, start=False)
    write(node.root, FOR_ALL["nvidia"])
    configure(server, "containerd", node.root)
    assert effective() == ("pause:1", "/etc/containerd/certs.d")

    write(node.root, {NVIDIA: nvidia_drop_in("pause:2")})
    assert effective()[1] == "/etc/containerd/certs.d"
    assert "hides the change" in diagnose(server, "containerd", node.root)["node"]["detail"]
    configure(server, "containerd", node.root)
    assert effective() == ("pause:2", "/etc/containerd/certs.d")

    # The toolkit starts from the main file's section, and then our copy has no more use.
    copied = tomllib.loads((node.root / CONFIG).read_text())["plugins"][CRI_2]["registry"]
    write(node.root, {NVIDIA: nvidia_drop_in("pause:3", copied["config_path"])})
    configure(server, "containerd", node.root)
    assert effective() == ("pause:3", "/etc/containerd/certs.d")
    assert list((node.root / NVIDIA).parent.iterdir()) == [node.root / NVIDIA]


def test_hosts_that_match_a_pattern_use_the_cache_in_any_folder(make_containerd, make_stowage,
                                                                origin):
    origin.add_image("app")
    server = make_stowage(upstreams={"*.pkg.test": origin.upstream()})
    node = make_containerd("1.7", True, start=False)
    write(node.root, FOR_ALL["folders"] | {
        "etc/docker/certs.d/eu.pkg.test/hosts.toml": 'server = "https://a.test"\n',
        "etc/docker/certs.d/origin.test/hosts.toml": f'[host."{origin.url}"]\n'})

    configure(server, "containerd", node.root)
    node.start()

    for host in "eu.pkg.test", "us.pkg.test", "origin.test":
        assert node.cri_pull(f"{host}/app:latest") is None


def test_containerd_2_soon_gives_up_on_a_cache_that_drops_packets(make_containerd, sealed, server,
                                                                  origin):
    node = make_containerd("2", True, start=False)
    node.write("etc/containerd/certs.d/origin.test/hosts.toml", f'server = "{origin.url}"\n')
    configure(server, "containerd", node.root)
    node.start()
    sealed.run("nft", "-f", "-", input="table inet test {\nchain in {\ntype filter hook input "
               f"priority 0;\ntcp dport {server.port} drop\n}}\n}}\n")

    # Without dial_timeout it waits 30 s at each of four steps, which is longer than a test may.
    assert node.cri_pull(IMAGE) is None


@pytest.mark.parametrize("version, store", [("20", "classic"), ("28", "classic"),
                                            ("28", "containerd")])
def test_dockerd_trusts_the_mirror_with_either_store(make_dockerd, server, origin, version, store):
    origin.add_image("library/ubuntu")
    server.push("own", make_image(), "v1")
    docker = make_dockerd(None, version, store)

    done = configure(server, "docker", docker.root)

    if store == "classic":
        assert "systemctl reload docker" in done.stdout
        assert diagnose(server, "docker", docker.root, "ubuntu")["runtime"]["status"] == "failed"
        docker.stop()
        docker.start()
    docker("pull", "ubuntu")
    docker("pull", f"{server.address}/own:v1")
    steps = diagnose(server, "docker", docker.root, "ubuntu")
    assert steps["runtime"]["status"] == steps["stowage"]["status"] == "ok"


def test_the_containerd_store_keeps_other_mirrors_and_needs_the_hosts_file(make_dockerd, server,
                                                                           make_origin):
    spare = make_origin("spare.test")
    spare.add_image("library/spare")
    docker = make_dockerd({"registry-mirrors": [spare.url]}, "28", "containerd", start=False)
    configure(server, "docker", docker.root)
    docker.start()
    docker("pull", "spare")

    shutil.rmtree(docker.root / "etc/docker/certs.d/docker.io")

    assert "no CA" in diagnose(server, "docker", docker.root, "spare")["stowage"]["detail"]
