"""A node, with the real containerd, kubelet and kube-proxy."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import yaml

from harness import Namespace, need, read_tree, run, wait_until
from harness.process import clean_env, descendants

from .network import HUB

PAUSE = "registry.k8s.io/pause:3.10"

# As a distribution ships it: there is no config_path, so hosts.toml files are not read.
CONTAINERD_CONFIG = f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs"]

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{PAUSE}"
  restrict_oom_score_adj = true
  disable_apparmor = true

[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
"""
WITH_CONFIG_PATH = CONTAINERD_CONFIG + """
[plugins."io.containerd.grpc.v1.cri".registry]
  config_path = "/etc/containerd/certs.d"
"""

# The nodes run no systemd. This script stands in for `systemctl restart SERVICE`.
_SYSTEMCTL = """\
#!/bin/sh -e
[ "$1" = restart ]
old=$(cat "/run/$2.pid")
started=$(date +%s.%N)
kill "$old" || true
while [ "$(cat "/run/$2.pid")" = "$old" ]; do sleep 0.1; done
echo "$started $(date +%s.%N)" >>/var/log/restarts.log
"""

_FROM_MACHINE = ("alternatives", "group", "ld.so.cache", "nsswitch.conf", "os-release", "passwd",
                 "protocols")


class Node:
    """`root` holds its etc/, var/lib/ and var/log/. `runtime` is the folder with its containerd."""

    def __init__(self, stack, network, folder, number, runtime, kubeconfig, ca):
        self.name, self.root = f"node{number}", folder / f"node{number}"
        self.address, self.pod_prefix = f"10.200.0.{10 + number}", f"10.244.{number}."
        self.pod_range = f"{self.pod_prefix}0/24"
        self.netns = stack.enter_context(contextlib.closing(Namespace()))
        self._boot = None
        network.attach(self.name, self.netns)
        self._write_files(runtime, kubeconfig, ca)
        stack.callback(self.power_off)

    def write(self, path, content):
        """Writes text, or data as YAML."""
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))

    def runtime_files(self):
        """{path: bytes} of all files in /etc/containerd, and {path: None} of its folders."""
        top = self.root / "etc/containerd"
        return {str(path.relative_to(top)): None for path in top.rglob("*")} | read_tree(top)

    def power_on(self):
        with open(self.root / "boot.log", "wb") as log:
            self._boot = subprocess.Popen(
                ["nsenter", f"--net=/run/netns/{self.netns.name}", Path(__file__).parent / "boot",
                 self.name, self.root],
                stdin=subprocess.PIPE, stdout=log, stderr=log, env=clean_env({"HOME": "/run"}))
        wait_until(lambda: "booted" in (self.root / "boot.log").read_text(),
                   f"{self.name} to boot; see {self.root}/boot.log")

    def power_off(self):
        """Kills every process at once."""
        if self._boot:
            self._boot.stdin.close()
            self._boot.wait(60)
            self._boot = None

    def run(self, *argv, **options):
        """Runs a command on the node."""
        init = next(pid for pid in descendants(self._boot.pid) if _is_init(pid))
        return run("nsenter", "--target", init, "--mount", "--net", "--pid", "--uts", *argv,
                   **options)

    def restarts(self):
        """When each restart began and ended, since the last call of restart_runtime."""
        return [tuple(map(float, line.split())) for line in self.log("restarts").splitlines()]

    def restart_runtime(self):
        def boots():
            return self.log("containerd").count("containerd successfully booted")

        before = boots()
        self.run("/usr/local/sbin/systemctl", "restart", "containerd")
        wait_until(lambda: boots() > before, "containerd to start again")
        self.write("var/log/restarts.log", "")

    def images(self):
        return self.run("ctr", "-n", "k8s.io", "images", "list", "-q").stdout.split()

    def remove_image(self, reference):
        """Under all its names, so that it has to be pulled again."""
        rows = [line.split() for line in
                self.run("ctr", "-n", "k8s.io", "images", "list").stdout.splitlines()]
        digest, = [row[2] for row in rows if row[0] == reference]
        self.run("ctr", "-n", "k8s.io", "images", "remove", "--sync",
                 *(row[0] for row in rows if row[2] == digest))

    def log(self, service):
        return (self.root / f"var/log/{service}.log").read_text(errors="replace")

    def _write_files(self, runtime, kubeconfig, ca):
        for path in "etc", "var/lib", "var/log":
            (self.root / path).mkdir(parents=True)
        for name in _FROM_MACHINE:
            source, target = Path("/etc", name), self.root / "etc" / name
            if source.is_dir():
                shutil.copytree(source, target, symlinks=True)
            elif source.exists():
                shutil.copy(source, target)
        self.write("usr/local/sbin/systemctl", _SYSTEMCTL)
        (self.root / "usr/local/sbin/systemctl").chmod(0o755)
        (self.root / "usr/local/bin").mkdir()
        for program in (need("kubelet"), need("kube-proxy"),
                        *(runtime / name for name in ("containerd", "containerd-shim-runc-v2"))):
            shutil.copy(program, self.root / "usr/local/bin")
        self.write("var/log/restarts.log", "")
        self.write("etc/hosts", f"127.0.0.1 localhost {self.name}\n")
        self.write("etc/resolv.conf", f"nameserver {HUB}\n")
        self.write("etc/machine-id", self.name.encode().hex().ljust(32, "0") + "\n")
        self.write("etc/ssl/certs/ca-certificates.crt", ca.cert.read_text())
        self.write("etc/containerd/config.toml", WITH_CONFIG_PATH)
        self.write("etc/cni/net.d/10-pods.conflist", f"""{{
            "cniVersion": "0.4.0", "name": "pods", "plugins": [{{"type": "ptp", "ipam": {{
                "type": "host-local", "subnet": "{self.pod_range}",
                "routes": [{{"dst": "0.0.0.0/0"}}]}}}}]}}""")
        self.write("etc/kubernetes/kubeconfig", kubeconfig)
        self.write("etc/kubernetes/kubelet.yaml", {
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [HUB], "clusterDomain": "cluster.local",
            "failCgroupV1": False, "failSwapOn": False, "oomScoreAdj": 0, "maxOpenFiles": 4096,
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            # The machine's disk may be nearly full, which must not evict pods or their images.
            "evictionHard": {"nodefs.available": "100Mi"}, "imageGCHighThresholdPercent": 100,
            "serializeImagePulls": False, "registryPullQPS": 0,
        })
        self.write("etc/kubernetes/kube-proxy.yaml", {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": "/etc/kubernetes/kubeconfig"},
            "mode": "iptables", "clusterCIDR": "10.244.0.0/16", "oomScoreAdj": 0,
            # Zero leaves the machine's settings alone.
            "conntrack": {"maxPerCore": 0, "min": 0, "tcpEstablishedTimeout": "0s",
                          "tcpCloseWaitTimeout": "0s"},
        })
        for name, command in {
            "containerd": "containerd",
            "kubelet": "kubelet --config /etc/kubernetes/kubelet.yaml "
                       "--kubeconfig /etc/kubernetes/kubeconfig",
            "kube-proxy": "kube-proxy --config /etc/kubernetes/kube-proxy.yaml",
        }.items():
            self.write(f"etc/services.d/{name}", f"PATH=/usr/local/bin:$PATH exec {command}\n")


def _is_init(pid):
    with contextlib.suppress(OSError):
        return "\t1\nNSpgid" in Path(f"/proc/{pid}/status").read_text()
