"""node-config --parallel-unpack, and what doctor says of it.

Debian's containerd is too old for it, so a socket that only tells a version stands in for a newer
one. With STOWAGE_NEW_CONTAINERD, the real one shows that doctor's verdicts are right.
"""

import contextlib
import socket
import struct
import threading
import tomllib

import pytest

from harness import run
from harness.node_files import CONFIG, CRI_2, CRI_3, configure, diagnose, snapshot, undo, write
from variants import NEW_CONTAINERD, use_new_containerd

FLAG = "--parallel-unpack"
TRANSFER = "io.containerd.transfer.v1.local"
TABLE = f'[plugins."{TRANSFER}"]\n'
IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'
DROP_IN = "etc/containerd/conf.d/a.toml"
DISCARDS_2 = f'version = 2\n[plugins."{CRI_2}".containerd]\ndiscard_unpacked_layers = true\n'
RUNC_2 = f'[plugins."{CRI_2}".containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n'

# What doctor has to name, and a config with which the CRI plugin unpacks one layer at a time.
SERIAL = [
    ("discard_unpacked_layers", {CONFIG: DISCARDS_2 + RUNC_2}),
    ("discard_unpacked_layers",
     {CONFIG: "version = 3\n" + IMPORTS,
      DROP_IN: f'version = 3\n[plugins."{CRI_3}"]\ndiscard_unpacked_layers = true\n'}),
    ("max_concurrent_downloads",
     {CONFIG: f'version = 2\n[plugins."{CRI_2}"]\nmax_concurrent_downloads = 8\n'}),
    ("registry.configs",
     {CONFIG: f'version = 3\n[plugins."{CRI_3}".registry.configs.a.auth]\nusername = "u"\n'}),
    ("disable_snapshot_annotations",
     {CONFIG: f'version = 3\n[plugins."{CRI_3}"]\ndisable_snapshot_annotations = false\n'}),
    ("image_pull_with_sync_fs",
     {CONFIG: f'version = 3\n[plugins."{CRI_3}"]\nimage_pull_with_sync_fs = true\n'}),
    ("use_local_image_pull",
     {CONFIG: f'version = 3\n[plugins."{CRI_3}"]\nuse_local_image_pull = true\n'}),
    ("several folders",
     {CONFIG: f'version = 3\n[plugins."{CRI_3}".registry]\n'
              'config_path = "/etc/containerd/certs.d:/etc/docker/certs.d"\n'}),
]
PARALLEL = [
    {},
    {CONFIG: DISCARDS_2},  # containerd ignores it without a table of runtimes
    {CONFIG: "disabled_plugins = []\n"},
    {CONFIG: f"version = 3\n{TABLE}  max_concurrent_unpacks = 1 # The default.\n"},
    {CONFIG: f'version = 2\n[plugins."{CRI_2}"]\nmax_concurrent_downloads = 3\n'
             f'[plugins."{CRI_2}".registry.mirrors]\n{TABLE}max_concurrent_downloads = 8\n'},
    {CONFIG: f'version = 3\n{IMPORTS}[plugins."{CRI_3}"]\ndiscard_unpacked_layers = true\n',
     DROP_IN: f'version = 3\n[plugins."{CRI_3}"]\ndiscard_unpacked_layers = false\n'},
]


def tell_version(listener, version):
    """Answers every gRPC call as containerd answers Version, in as little HTTP/2 as will do."""
    def frame(kind, flags, stream, payload=b""):
        return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload

    message = bytes([0x0a, len(version)]) + version.encode()
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as client, client.makefile("rb") as incoming:
                client.sendall(frame(4, 0, 0))
                incoming.read(24)
                while head := incoming.read(9):
                    incoming.read(int.from_bytes(head[:3], "big"))
                    if head[3] in (0, 1) and head[4] & 1:  # the end of the request
                        client.sendall(frame(1, 4, 1, b"\x88") + frame(
                            0, 1, 1, struct.pack(">BI", 0, len(message)) + message))


@pytest.fixture
def make_root(new_folder, cleanup):
    def make(files, version="v2.3.4"):
        root = new_folder("root")
        write(root, files)
        (root / "etc/containerd").mkdir(parents=True, exist_ok=True)
        if version:
            (root / "run/containerd").mkdir(parents=True)
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            with contextlib.chdir(root):  # a socket's path must be short
                listener.bind("run/containerd/containerd.sock")
            listener.listen()
            cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=tell_version, args=(listener, version), daemon=True).start()
        return root

    return make


def unpacks(root):
    plugins = tomllib.loads((root / CONFIG).read_text())["plugins"]
    return plugins.get(TRANSFER, {}).get("max_concurrent_unpacks")


@pytest.mark.parametrize("runs", [[[FLAG]], [[], [FLAG], []]], ids=["at once", "later"])
def test_it_is_turned_on_once_and_undone_exactly(stowage, make_root, runs):
    for files in PARALLEL:
        root = make_root(files)
        before = snapshot(root / "etc")

        outputs = [configure(stowage, "containerd", root, *flags).stdout for flags in runs]

        assert unpacks(root) == 4
        assert "A restart is needed" in outputs[runs.index([FLAG])]
        assert "Parallel unpacking" not in "".join(outputs)
        assert "Nothing changed" in configure(stowage, "containerd", root, FLAG).stdout
        assert "restart containerd" in diagnose(stowage, "containerd", root)["unpack"]["fix"]
        (root / "run/containerd/containerd.sock").touch()
        assert diagnose(stowage, "containerd", root)["unpack"]["status"] == "ok"
        undo("containerd", root)
        assert {path: file for path, file in snapshot(root / "etc").items()
                if path in before or file[1]} == before


def test_the_operators_own_value_stays(stowage, make_root):
    root = make_root({CONFIG: f"version = 3\n{TABLE}max_concurrent_unpacks = 8\n"})
    configure(stowage, "containerd", root, FLAG)
    assert unpacks(root) == 8

    write(root, {CONFIG: (root / CONFIG).read_text().replace("= 8", "= 4")})
    undo("containerd", root)

    assert unpacks(root) == 4


@pytest.mark.parametrize("version, files, reason", [
    ("v2.2.2", {}, "keeps deleted files"),
    ("2.3.0-beta.0", {}, "keeps deleted files"),
    ("1.7.24~ds1", {}, "upgrade to 2.2.3"),
    ("devel", {}, "told its version"),
    (None, {}, "while containerd is running"),
    ("v2.2.3", {CONFIG: "version = 3\n" + IMPORTS,
                DROP_IN: f"version = 3\n{TABLE}max_concurrent_unpacks = 1\n"}, "is an import"),
])
def test_it_stays_off_where_it_would_not_work(stowage, make_root, version, files, reason):
    root = make_root(files, version)

    output = configure(stowage, "containerd", root, FLAG).stdout

    assert "Parallel unpacking stays off" in output and reason in output
    assert unpacks(root) is None
    assert "unpack" not in diagnose(stowage, "containerd", root)


def test_doctor_warns_of_a_version_that_keeps_deleted_files(stowage, make_root):
    root = make_root({CONFIG: f"version = 3\n{TABLE}max_concurrent_unpacks = 2\n"}, "v2.2.0")
    configure(stowage, "containerd", root)

    step = diagnose(stowage, "containerd", root)["unpack"]

    assert step["status"] == "warning" and "v2.2.0 keeps deleted files" in step["detail"]


def test_the_real_containerd_tells_its_version(make_containerd, stowage):
    node = make_containerd("1.6")

    output = configure(stowage, "containerd", node.root, FLAG).stdout

    assert "containerd 1.6." in output and unpacks(node.root) is None


def test_other_runtimes_refuse_the_flag(stowage, make_root):
    assert "only for containerd" in configure(stowage, "k3s", make_root({}), FLAG, status=2).stderr


def test_settings_that_keep_pulls_serial_are_named(stowage, make_root):
    for setting, files in SERIAL:
        root = make_root(files)

        output = configure(stowage, "containerd", root, FLAG).stdout

        step = diagnose(stowage, "containerd", root)["unpack"]
        assert step["status"] == "warning" and setting in step["detail"] and setting in output


def test_doctor_names_old_mirrors(stowage, make_root):
    root = make_root({CONFIG: f'version = 2\n[plugins."{CRI_2}".registry.mirrors."origin.test"]\n'
                              f'endpoint = ["http://{stowage.address}"]\n'
                              f"{TABLE}max_concurrent_unpacks = 4\n"})

    assert "`registry.mirrors`" in diagnose(stowage, "containerd", root)["unpack"]["detail"]


if NEW_CONTAINERD:
    @pytest.mark.parametrize("files", [None, *PARALLEL, *(files for _, files in SERIAL)])
    def test_doctor_agrees_with_a_kubelets_pull(make_containerd, stowage, origin, files):
        origin.add_image("app")
        node = use_new_containerd(make_containerd("2", True, start=False))
        node.daemon = *node.daemon, "--log-level=debug"
        default = run(*node.prefix, node.path_of("containerd"), "config", "default").stdout
        write(node.root, {CONFIG: default} if files is None else files)
        node.start()

        assert "A restart is needed" in configure(stowage, "containerd", node.root, FLAG).stdout
        node.stop()
        node.start()

        assert node.cri_pull("origin.test/app:latest") is None
        parallel = node.process.wait_for_log(r"image unpacked.*parallel=(\w+)")[1] == "true"
        assert parallel == (files is None or files in PARALLEL)
        assert parallel == (diagnose(stowage, "containerd", node.root)["unpack"]["status"] == "ok")
