"""The chart, installed."""

import base64
import contextlib
import json
import re
import shutil

from harness import ROOT, Client

from .cluster import eventually, is_ready
from .node import WITH_CONFIG_PATH

SERVICE = "10.96.0.50"
CHART = ROOT / "deploy/chart"
BASE_VALUES = {
    "image": {"repository": "registry.example.com/stowage"},
    "service": {"clusterIP": SERVICE},
    "nodeConfig": {"enabled": True},
}


def merged(base, changes):
    return base | {key: merged(base[key], value) if isinstance(base.get(key), dict) else value
                   for key, value in changes.items()}


class Release:
    """The release `stowage` in a namespace of its own. Its first replica lands on node1.

    `volume` is that replica's data folder. close() leaves the cluster as it was.
    """

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace
        self.values = BASE_VALUES
        self.volume = cluster.add_volume(cluster.nodes[0])

    def add_secret(self, name, **files):
        if not self.cluster.get(f"/api/v1/namespaces/{self.namespace}"):
            self.cluster.create("/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.cluster.create(f"/api/v1/namespaces/{self.namespace}/secrets",
                            {"metadata": {"name": name}, "stringData": files})

    def apply(self, *flags, chart=CHART, **changes):
        """Installs or upgrades, without waiting. Returns what helm printed."""
        self.values = merged(self.values, changes)
        self.notes = self.helm("upgrade", "--install", "stowage", chart, "--create-namespace",
                               "-f", "-", *flags, input=json.dumps(self.values)).stdout
        return self.notes

    def helm(self, *arguments, **options):
        return self.cluster.helm("-n", self.namespace, *arguments, **options)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def pods(self, component):
        return self.cluster.pods(f"app.kubernetes.io/component={component}")

    def await_rollout(self, *kinds):
        """Waits until the release's workloads run their newest pods, and these are Ready."""
        def is_done(workload):
            status = workload["status"]
            if "replicas" in workload["spec"]:
                wanted = workload["spec"]["replicas"]
                counts = "replicas", "updatedReplicas", "readyReplicas"
            else:
                wanted = status["desiredNumberScheduled"]
                counts = "updatedNumberScheduled", "numberReady"
            return status.get("observedGeneration") == workload["metadata"]["generation"] \
                and all(status.get(count, 0) == wanted for count in counts)

        for kind in kinds or ("statefulsets", "daemonsets"):
            path = f"/apis/apps/v1/{kind}"
            eventually(lambda: all(map(is_done, self.cluster.get(path)["items"])),
                       f"the {kind} to be ready", 300)
        return self

    def lost_replicas(self, proxy):
        """The names of those that an HAProxy pod's log has as down, or without an address."""
        states = dict(re.findall(r"spread/(stowage-\d+)\b.*?(is UP|DOWN|could not resolve)",
                                 self.cluster.log(proxy)))
        return {name for name, state in states.items() if state != "is UP"}

    def await_replicas(self):
        """Waits until each HAProxy has found every replica, which takes it a moment more."""
        eventually(lambda: not any(map(self.lost_replicas, self.pods("proxy"))),
                   "HAProxy to find the replicas")

    def await_peers(self, component):
        """Waits until each server of that component has found all the others."""
        pods = self.pods(component)

        def knows_all(pod):
            counts = re.findall(r"peers members=(\d+)", self.cluster.log(pod))
            return counts[-1:] == [str(len(pods))]

        eventually(lambda: all(map(knows_all, pods)), f"the {component} pods to find each other")

    def install(self, **values):
        self.apply(**values)
        return self.await_rollout()

    def uninstall(self):
        self.helm("uninstall", "stowage", "--ignore-not-found")
        self.await_removal()

    def await_removal(self):
        eventually(lambda: not self.cluster.pods("app.kubernetes.io/name=stowage"),
                   "the release's pods to end")

    def close(self):
        self.uninstall()
        claims = f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims"
        for path in "/api/v1/namespaces/default/pods", claims, "/api/v1/persistentvolumes":
            self.cluster.delete(path)
        for node in self.cluster.nodes:
            changed = node.restarts() \
                or node.runtime_files()["config.toml"].decode() != WITH_CONFIG_PATH
            shutil.rmtree(node.root / "etc/containerd")
            shutil.rmtree(node.root / "var/lib/stowage-node", ignore_errors=True)
            node.write("etc/containerd/config.toml", WITH_CONFIG_PATH)
            if changed:
                node.restart_runtime()

    # The server.

    def client(self, port=5000, **options):
        """A client of the Service. It trusts the chart's CA, and comes in through node2."""
        ca_file = self.cluster.folder / f"{self.namespace}-ca.crt"
        if not ca_file.exists():
            def fetch():
                with contextlib.suppress(OSError):
                    return Client(SERVICE, 5000).get("/ca.crt", timeout=2).expect(200).text

            ca_file.write_text(eventually(fetch, "the Service to answer"))
        return Client(SERVICE, port, ca_file, **options)

    def node_ca(self):
        """A file with the CA of the node caches."""
        namespace = self.pods("node-cache")[0]["metadata"]["namespace"]
        secret = self.cluster.get(f"/api/v1/namespaces/{namespace}/secrets/stowage-node-cache")
        path = self.cluster.folder / "node-ca.crt"
        path.write_bytes(base64.b64decode(secret["data"]["ca.crt"]))
        return path

    def stowage(self, *arguments, **options):
        """Runs a command in the first replica's pod."""
        return self.kubectl("exec", "stowage-0", "--", "stowage", *arguments, **options)

    def listed(self, reference):
        """The image's entry in `stowage ls`, or an empty one."""
        images = json.loads(self.stowage("ls", "--json").stdout)
        return next((image for image in images if image["image"] == reference), {})

    def log(self):
        return self.cluster.log(self.cluster.get(
            f"/api/v1/namespaces/{self.namespace}/pods/stowage-0"))

    # The agents.

    def agent(self, node):
        return next((pod for pod in self.pods("node-config")
                     if pod["spec"].get("nodeName") == node.name), None)

    def ask_agent(self, node, path):
        """The body of its reply, which is empty while it does not listen."""
        with contextlib.suppress(ConnectionError):
            return Client(node.address, 5091).get(path).text
        return ""

    def await_cache_use(self, node):
        """Asks the agent itself, because a pod's status lags."""
        eventually(lambda: re.search(r"^stowage_node_uses_cache\S* 1$",
                                     self.ask_agent(node, "/metrics"), re.MULTILINE),
                   f"{node.name} to use the cache")

    def await_agent(self, node, ready=True):
        eventually(lambda: (pod := self.agent(node)) and is_ready(pod) == ready,
                   f"the agent on {node.name} to be {'' if ready else 'not '}ready")
