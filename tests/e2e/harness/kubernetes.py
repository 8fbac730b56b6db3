"""What stands in for a cluster: rendered manifests, their containers run in sandboxes, and as much
of an API server as helm needs to look up a Secret. It schedules nothing and has no Services."""

import base64
import os
import shutil
from pathlib import Path

import yaml

from .process import need
from .server import BINARY
from .wire import Reply, Server


class Manifests(list):
    def __init__(self, text):
        super().__init__(filter(None, yaml.safe_load_all(text)))

    def of_kind(self, *kinds):
        return [item for item in self if item["kind"] in kinds]

    def one(self, kind, name):
        found, = [item for item in self.of_kind(kind) if item["metadata"]["name"] == name]
        return found

    def pods(self):
        """{workload's name: its pod template}"""
        return {item["metadata"]["name"]: item["spec"]["template"]
                for item in self.of_kind("StatefulSet", "DaemonSet", "Deployment")}

    def add_secret(self, name, files):
        """`files` is {key: text or Path}."""
        data = {key: base64.b64encode(v.read_bytes() if isinstance(v, Path) else v.encode())
                for key, v in files.items()}
        self.append({"kind": "Secret", "metadata": {"name": name}, "data": data})

    def secret(self, name):
        return {key: base64.b64decode(value).decode()
                for key, value in self.one("Secret", name)["data"].items()}

    def _files(self, volume):
        if "configMap" in volume:
            return self.one("ConfigMap", volume["configMap"]["name"])["data"]
        files = self.secret(volume["secret"]["secretName"])
        items = volume["secret"].get("items")
        return {item["path"]: files[item["key"]] for item in items} if items else files

    def sandbox(self, workload, folder, etc=None):
        """The argv that runs a workload's first container as its manifest says, with the binary
        under test and this machine's /usr for an image.

        Volumes are made in `folder`, and a hostPath is under its host/. `etc` is {name: text}.
        """
        pod = self.pods()[workload]["spec"]
        container = pod["containers"][0]
        security = pod["securityContext"] | container["securityContext"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        user, group = security["runAsUser"], security["runAsGroup"]

        shutil.copy(BINARY, folder / "stowage")
        argv = [need("bwrap"), "--dev", "/dev", "--ro-bind", "/proc", "/proc"]
        for path in filter(os.path.exists, ("/usr", "/bin", "/lib", "/lib64")):
            argv += ["--ro-bind", path, path]
        # bwrap would make the parents of a mount point private to root.
        for path in "/etc", "/host/run", "/opt", "/run/secrets", "/run/stowage", "/var/lib":
            argv += ["--dir", path]
        argv += ["--ro-bind", folder / "stowage", "/opt/stowage"]
        for name, text in (etc or {}).items():
            (folder / name).write_text(text)
            argv += ["--ro-bind", folder / name, f"/etc/{name}"]

        for mount in container["volumeMounts"]:
            volume = volumes.get(mount["name"], {})
            source = folder / ("host" + volume["hostPath"]["path"] if "hostPath" in volume
                               else mount["name"])
            source.mkdir(parents=True, exist_ok=True)
            if not volume:  # a claim
                os.chown(source, 0, security["fsGroup"])
                source.chmod(0o2775)
            elif "hostPath" not in volume:
                for name, text in self._files(volume).items():
                    (source / name).write_text(text)
            argv += ["--ro-bind" if mount.get("readOnly") else "--bind", source, mount["mountPath"]]
        if security["readOnlyRootFilesystem"]:
            argv += ["--remount-ro", "/"]

        env = {}
        for source in container.get("envFrom", []):
            env |= self.secret(source["secretRef"]["name"])
        env |= {entry["name"]: entry.get("value", "") for entry in container.get("env", [])}
        return [*argv, "--chdir", "/", "--cap-add", "ALL",
                "setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups",
                "--inh-caps=-all", "--bounding-set=-all", "--no-new-privs",
                "env", "-i", "PATH=/usr/sbin:/usr/bin", *(f"{k}={v}" for k, v in env.items()),
                *container.get("command", ["/opt/stowage"]), *container.get("args", [])]


_KINDS = {
    "v1": ["Secret", "ConfigMap", "Service", "ServiceAccount", "Namespace"],
    "apps/v1": ["StatefulSet", "DaemonSet"],
    "rbac.authorization.k8s.io/v1": ["Role", "RoleBinding"],
    "policy/v1": ["PodDisruptionBudget"],
    "monitoring.coreos.com/v1": ["ServiceMonitor"],
}
_DISCOVERY = {
    "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
    "/api": {"versions": ["v1"]},
    "/apis": {"groups": [
        {"name": group.partition("/")[0], "versions": [{"groupVersion": group, "version": "v1"}]}
        for group in _KINDS if group != "v1"]},
} | {
    "/api/v1" if group == "v1" else f"/apis/{group}": {"groupVersion": group, "resources": [
        {"name": f"{kind.lower()}s", "kind": kind, "namespaced": True, "verbs": ["get"]}
        for kind in kinds]}
    for group, kinds in _KINDS.items()
}


class ApiServer(Server):
    """Answers from `secrets`, which is {name: manifest}."""

    def __init__(self):
        self.secrets = {}
        super().__init__()

    @property
    def kubeconfig(self):
        return yaml.safe_dump({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}]})

    def answer(self, request):
        found = _DISCOVERY.get(request.path) \
            or self.secrets.get(request.path.partition("/secrets/")[2])
        missing = {"apiVersion": "v1", "kind": "Status", "reason": "NotFound", "code": 404}
        return Reply(200 if found else 404, found or missing, {"Content-Type": "application/json"})
