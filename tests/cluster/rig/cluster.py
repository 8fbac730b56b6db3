"""The control plane and two nodes, and what tests ask of them."""

import contextlib
import itertools
import json
import os
import re
import threading
import time
from base64 import b64encode
from pathlib import Path

import yaml

from harness import Authority, Client, bearer, need, run
from harness.process import clean_env
from harness.runtimes import release_folder

from .network import API_SERVICE, HUB, SERVICES, Network, start
from .node import Node

# Seconds before a wait counts as a hang. A pod that fails to start is tried again after 10 s, then
# after 20 s, 40 s and so on.
TIMEOUT = 180

# A pull that waits for a dead mirror by containerd's default timeout takes at least this long.
STALL = 30


def eventually(condition, what, timeout=TIMEOUT):
    """Like wait_until, but it polls less often, to leave the processors to the cluster."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.25)
    return value


def is_ready(item):
    """Of a pod or a node."""
    return any(condition["type"] == "Ready" and condition["status"] == "True"
               for condition in item["status"].get("conditions", []))


class Cluster:
    """Everything that it starts ends with `stack`. Call boot(), and then await_ready()."""

    def __init__(self, stack, folder):
        self.folder, self._stack = folder, stack
        self._serial = itertools.count(1)
        self.ca = Authority(folder / "ca")
        self.network = Network(stack, folder)
        self._token = os.urandom(16).hex()
        self._api = Client(HUB, 6443, self.ca.cert, tls=True, headers=bearer(self._token))
        config = yaml.safe_dump({
            "apiVersion": "v1", "kind": "Config", "current-context": "rig",
            "clusters": [{"name": "rig", "cluster": {
                "server": self._api.url,
                "certificate-authority-data": b64encode(self.ca.cert.read_bytes()).decode()}}],
            "users": [{"name": "rig", "user": {"token": self._token}}],
            "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
        })
        (folder / "kubeconfig").write_text(config)
        (folder / "kubeconfig").chmod(0o600)
        self.env = {"KUBECONFIG": folder / "kubeconfig", "HOME": folder / "home",
                    # The kubectl of the cluster's own version comes first.
                    "PATH": f"{os.path.dirname(need('kubelet'))}:{clean_env()['PATH']}"}
        # node1 has the machine's containerd, and node2 has containerd 2.
        runtimes = Path(need("containerd")).parent, release_folder("forky")
        self.nodes = [Node(stack, self.network, folder, number, runtime, config, self.ca)
                      for number, runtime in enumerate(runtimes, 1)]
        self.route()

    def route(self):
        """Gives each node its `address`, and everyone a way to the pods and Services."""
        for node in self.nodes:
            node.netns.ip("-4 address flush dev eth0")
            node.netns.add_address(f"{node.address}/24", "eth0")
            # It leads nowhere, because the hub does not forward.
            node.netns.ip(f"route add default via {HUB}")
        for node in self.nodes:
            for other in self.network.hub, *(n.netns for n in self.nodes if n is not node):
                other.ip(f"route replace {node.pod_range} via {node.address}")
        self.network.hub.ip(f"route replace {SERVICES} via {self.nodes[-1].address}")

    def boot(self):
        folder, serving = self.folder, self.ca.issue(HUB, API_SERVICE, "kubernetes.default.svc")
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        self._start("etcd", "--data-dir", folder / "etcd", "--unsafe-no-fsync")
        self._server = self._start(
            "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--advertise-address={HUB}",
            f"--tls-cert-file={serving.cert}", f"--tls-private-key-file={serving.key}",
            f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC",
            f"--service-cluster-ip-range={SERVICES}", "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--kubelet-preferred-address-types=InternalIP", "--enable-priority-and-fairness=false")

    def await_ready(self):
        def answers():
            with contextlib.suppress(OSError):
                return self._api.get("/readyz").status == 200

        self._server.wait_for(answers, "the API server to be ready", TIMEOUT)
        common = f"--kubeconfig={self.folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"
        self._start("kube-controller-manager", *common, f"--root-ca-file={self.ca.cert}",
                    "--kube-api-qps=200", "--pvclaimbinder-sync-period=2s")
        self._start("kube-scheduler", *common)
        for node in self.nodes:
            node.power_on()
        self.create("/apis/storage.k8s.io/v1/storageclasses", {
            "metadata": {"name": "local", "annotations": {
                "storageclass.kubernetes.io/is-default-class": "true"}},
            "provisioner": "kubernetes.io/no-provisioner",
            "volumeBindingMode": "WaitForFirstConsumer"})
        self._feed_dns()
        eventually(lambda: [is_ready(node) and not node["spec"].get("taints")
                            for node in self.get("/api/v1/nodes")["items"]] == [True, True],
                   f"the nodes; see {self.folder}/node*/var/log")

    def _start(self, name, *arguments):
        return start(self._stack, self.folder / f"{name}.log", need(name), *arguments)

    def _feed_dns(self):
        """Stands in for CoreDNS."""
        stopped = threading.Event()

        def feed():
            while not stopped.wait(0.5):
                self.network.publish(set(self._dns_records()))

        thread = threading.Thread(target=feed, daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(stopped.set)

    def _dns_records(self):
        """A headless Service resolves to its ready pods, and each hostname to its own pod."""
        for service in self.get("/api/v1/services")["items"]:
            if (address := service["spec"]["clusterIP"]) != "None":
                yield "{name}.{namespace}.svc.cluster.local".format(**service["metadata"]), address
        for part in self.get("/apis/discovery.k8s.io/v1/endpointslices")["items"]:
            labels, namespace = part["metadata"]["labels"], part["metadata"]["namespace"]
            domain = f"{labels['kubernetes.io/service-name']}.{namespace}.svc.cluster.local"
            for endpoint in part["endpoints"] or []:
                if not endpoint["conditions"].get("ready", True):
                    continue
                if "service.kubernetes.io/headless" in labels:
                    yield domain, endpoint["addresses"][0]
                if "hostname" in endpoint:
                    yield f"{endpoint['hostname']}.{domain}", endpoint["addresses"][0]

    # The API. kubectl is for what an operator would type; it is too slow to poll with.

    def get(self, path):
        """The object, or None if there is none."""
        response = self._api.get(path)
        return None if response.status == 404 else response.expect(200).json()

    def create(self, path, item):
        return self._api.post(path, body=json.dumps(item).encode(),
                              headers={"Content-Type": "application/json"}).expect(201).json()

    def delete(self, path):
        assert self._api.delete(path).status in (200, 202, 404)

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self.env, timeout=TIMEOUT, **options)

    def helm(self, *arguments, **options):
        return run(need("helm"), *arguments, env=self.env, timeout=2 * TIMEOUT, **options)

    def pods(self, selector="", namespace=None):
        scope = f"namespaces/{namespace}/" if namespace else ""
        return self.get(f"/api/v1/{scope}pods?labelSelector={selector}")["items"]

    def events(self, pod):
        """The messages of a pod's events, a line each."""
        events = self.get(f"/api/v1/events?fieldSelector=involvedObject.name={pod}")["items"]
        return "\n".join(event["message"] for event in events)

    def log(self, pod):
        """Of a pod with one container."""
        return self._api.get("/api/v1/namespaces/{namespace}/pods/{name}/log"
                             .format(**pod["metadata"])).expect(200).text

    def add_volume(self, node):
        """A local PersistentVolume that suits any claim. Returns its folder."""
        name = f"volume{next(self._serial)}"
        folder = node.root / "var/lib/volumes" / name
        folder.mkdir(parents=True)
        self.create("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": {
            "capacity": {"storage": "1Pi"}, "accessModes": ["ReadWriteOnce"],
            "storageClassName": "local", "local": {"path": f"/var/lib/volumes/{name}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [
                {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}]}]}}}})
        return folder

    def start_pod(self, image, node, **spec):
        """Returns its name. It is in the namespace `default`."""
        name = f"pod{next(self._serial)}"
        eventually(lambda: self.get("/api/v1/namespaces/default/serviceaccounts/default"),
                   "the default service account")
        self.create("/api/v1/namespaces/default/pods", {"metadata": {"name": name}, "spec": {
            "nodeName": node.name, "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            "containers": [{"name": "main", "image": image, "imagePullPolicy": "Always"}]} | spec})
        return name

    def pod(self, name):
        return self.get(f"/api/v1/namespaces/default/pods/{name}")

    def run_pod(self, image, node, **spec):
        """Starts a pod, and waits until it is Running. Its first pull must succeed."""
        return self.await_pod(self.start_pod(image, node, **spec))

    def await_pod(self, name):
        def running():
            assert "Failed to pull" not in self.events(name), self.events(name)
            return self.pod(name)["status"]["phase"] == "Running"

        eventually(running, f"{name} to run")
        return name

    def await_event(self, pod, text):
        """Returns the message that holds `text`."""
        return eventually(lambda: [line for line in self.events(pod).splitlines() if text in line],
                          f"{text!r} among the events of {pod}")[0]

    def pull_time(self, pod):
        """The seconds that kubelet says the pull of a pod's image took."""
        took = re.search(r" in (\S+) ", self.await_event(pod, "Successfully pulled"))[1]
        return sum(float(number) * {"m": 60, "s": 1, "ms": 0.001}[unit]
                   for number, unit in re.findall(r"([\d.]+)([a-z]+)", took))

    def describe(self):
        """Pods, events and logs, for the report of a failed test."""
        report = [self.kubectl("get", "pods", "-A", "-o", "wide").stdout,
                  *self.kubectl("get", "events", "-A", "--sort-by=.lastTimestamp")
                  .stdout.splitlines()[-25:]]
        for pod in self.pods("app.kubernetes.io/name=stowage"):
            name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
            logs = self.kubectl("logs", "-n", namespace, name, "--all-containers", "--tail=20",
                                "--request-timeout=10s", check=False)
            report += [f"--- {name}", logs.stdout + logs.stderr]
        return "\n".join(report)
