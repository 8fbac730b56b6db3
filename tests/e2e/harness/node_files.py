"""A node's files, and the commands that change and judge them."""

import json

from .server import run_stowage

CONFIG = "etc/containerd/config.toml"
HOSTS = "etc/containerd/certs.d/origin.test/hosts.toml"
K3S = "etc/rancher/k3s/registries.yaml"
CRI_2, CRI_3 = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images"


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def snapshot(root):
    """Every file with its mode and text, and every folder."""
    return {str(path.relative_to(root)): (path.stat().st_mode, path.is_file() and path.read_text())
            for path in root.rglob("*")}


def configure(server, runtime, root, *flags, status=0, **options):
    done = server.command("node-config", runtime, "--write", root, *flags, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def undo(runtime, root, status=0):
    done = run_stowage("node-config", runtime, "--write", root, "--undo")
    assert done.returncode == status, done.stdout + done.stderr
    return done


def diagnose(server, runtime, root, image="origin.test/app"):
    """The steps of doctor, by name."""
    done = server.command("doctor", image, "--json", "--root", root, "--runtime", runtime)
    return {step["step"]: step for step in json.loads(done.stdout)["steps"]}
