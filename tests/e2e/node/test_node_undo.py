"""node-config --undo leaves a node's files as they were, with what others have changed since."""

import json

import pytest

from harness.node_files import CONFIG, CRI_2, HOSTS, K3S, configure, snapshot, undo, write

RUNTIMES = ["containerd", "crio", "podman", "docker", "k3s", "rke2", "buildkit"]
REGISTRY = f'[plugins."{CRI_2}".registry]\n'
DAEMON = "etc/docker/daemon.json"
BUILDKIT = "etc/buildkit/buildkitd.toml"
REGISTRIES = "etc/containers/registries.conf"

USED = {
    CONFIG: "version = 2\n" + REGISTRY + "  config_path = ''  # kept\n",
    HOSTS: 'server = "http://origin.test"\n\n# kept\n[host."https://spare.test"]\n',
    REGISTRIES: '# kept\n[[registry]]\nlocation = "docker.io"\n',
    DAEMON: '{"labels": ["kept"],\t"registry-mirrors": ["https://spare.test"]}',
    K3S: 'configs: {}\nmirrors:\n  # kept\n  docker.io:\n    endpoint: ["https://spare.test"]\n',
    "etc/rancher/rke2/registries.yaml": "mirrors:\n  docker.io:\n    endpoint:\n    - a\n",
    BUILDKIT: "[registry.'docker.io']\nmirrors = [ 'spare.test' ]\n[registry.'origin.test']\n",
}
STATES = {
    "fresh": {},
    "used": USED,
    "unterminated": {path: text.rstrip() for path, text in USED.items()},
    "empty": dict.fromkeys(USED, ""),
    "bare": {CONFIG: "# nothing\n", DAEMON: '{"registry-mirrors": []}', K3S: "{}",
             "etc/containerd/certs.d/origin.test/corp.crt": "", "etc/buildkit/certs/a": ""},
    "adopted": {HOSTS: '[host."https://ADDRESS"]\n', CONFIG: "version = 2\n",
                DAEMON: '{"registry-mirrors": ["https://ADDRESS"]}',
                BUILDKIT: '[registry."docker.io"]\nmirrors = ["a", "ADDRESS"]\n'},
}


@pytest.fixture
def root(new_folder):
    return new_folder("node")


@pytest.fixture
def server(make_stowage, origin):
    return make_stowage(origin, upstreams={"docker.io": origin.upstream()},
                        default_upstream="docker.io")


@pytest.mark.parametrize("state", STATES)
def test_files_and_folders_are_back_as_they_were(server, root, state):
    write(root, {path: text.replace("ADDRESS", server.address)
                 for path, text in STATES[state].items()})
    if state == "empty":
        (root / "etc/docker/certs.d").mkdir()
    before = snapshot(root)

    for runtime in RUNTIMES:
        assert "Nothing changed" in undo(runtime, root).stdout
        if state != "adopted":
            configure(server, runtime, root, "--address", f"http://localhost:{server.port}")
        configure(server, runtime, root, "--alias", "cache.test:5443")
        assert snapshot(root) != before

        undo(runtime, root)

        assert snapshot(root) == before, runtime


@pytest.mark.parametrize("runtime, path, edit", [
    ("containerd", CONFIG, '[debug]\nlevel = "warn"\n'),
    ("containerd", HOSTS, '[host."https://new.test"]\n'),
    ("crio", REGISTRIES, '[[registry]]\nlocation = "new.test"\n'),
    ("k3s", K3S, "  new.test:\n    endpoint: [a]\n"),
    ("buildkit", BUILDKIT, "[worker.oci]\nenabled = true\n"),
])
@pytest.mark.parametrize("runs_again", [False, True])
def test_later_edits_are_kept(server, root, runtime, path, edit, runs_again):
    write(root, USED | {path: USED[path] + edit})
    wanted = snapshot(root)
    write(root, USED)
    configure(server, runtime, root)
    write(root, {path: (root / path).read_text() + edit})
    if runs_again:
        configure(server, runtime, root)

    undo(runtime, root)

    assert snapshot(root) == wanted


def test_later_edits_to_files_that_stowage_created_are_kept(server, root):
    for runtime in "containerd", "docker", "k3s":
        configure(server, runtime, root)
    write(root, {
        CONFIG: (root / CONFIG).read_text().replace("= 2\n", "= 2\noom_score = 1\n"),
        DAEMON: json.dumps(json.loads((root / DAEMON).read_text()) | {"debug": True}),
        K3S: (root / K3S).read_text() + "  new.test:\n    auth: {username: u}\n"})

    for runtime in "containerd", "docker", "k3s":
        undo(runtime, root)

    assert (root / CONFIG).read_text() == "version = 2\noom_score = 1\n"
    assert json.loads((root / DAEMON).read_text()) == {"debug": True}
    assert (root / K3S).read_text() == "configs:\n  new.test:\n    auth: {username: u}\n"


def test_a_config_path_that_was_changed_since_is_kept(server, root):
    write(root, USED)
    configure(server, "containerd", root)
    text = (root / CONFIG).read_text().replace("/etc/containerd/certs.d", "/opt/hosts")
    write(root, {CONFIG: text})

    undo("containerd", root)

    assert (root / CONFIG).read_text() == text and (root / HOSTS).read_text() == USED[HOSTS]


OLD_SETTING = REGISTRY + '  config_path = "/etc/containerd/certs.d"\n'
OLD_FILES = {
    HOSTS: '# BEGIN stowage node-config: the next run replaces these lines\n[host."https://a"]\n'
           'capabilities = ["pull", "resolve"]\nca = "../stowage-ca.crt"\n'
           '# END stowage node-config\n',
    "etc/containerd/certs.d/stowage-ca.crt": "",
}


@pytest.mark.parametrize("original, written", [
    (None, "version = 2\n\n" + OLD_SETTING),
    ("version = 2", "version = 2\n\n" + OLD_SETTING),
    ("version = 2\n" + OLD_SETTING.replace('d"', 'd:/etc/docker/certs.d"'),
     "version = 2\n" + OLD_SETTING),
], ids=["created", "added", "cut"])
@pytest.mark.parametrize("upgraded", [False, True])
def test_what_the_first_release_wrote_is_undone(server, root, original, written, upgraded):
    write(root, {CONFIG: original} if original else {})
    before = snapshot(root)
    write(root, OLD_FILES | {CONFIG: written})
    write(root, {f"{CONFIG}.stowage-backup": original} if original else {})
    if upgraded:
        configure(server, "containerd", root)

    undo("containerd", root)

    assert snapshot(root) == before


def test_a_damaged_file_is_named_and_keeps_its_ca(server, root):
    configure(server, "containerd", root)
    write(root, {HOSTS: (root / HOSTS).read_text().replace("# END", "#")})

    assert f"cannot undo /{HOSTS}" in undo("containerd", root, status=1).stderr

    assert (root / "etc/containerd/certs.d/stowage-ca.crt").exists()
    assert not (root / "etc/containerd/certs.d/docker.io").exists()
