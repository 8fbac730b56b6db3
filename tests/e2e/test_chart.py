"""The Helm chart: what it renders, and its containers run for real. There is no cluster."""

import json
import re

import pytest
import yaml

from harness import (
    GIB, KIB, MIB, ROOT, Client, basic, files_of, make_image, need, run, run_stowage, wait_until,
    write_htpasswd,
)
from harness.kubernetes import ApiServer, Manifests
from harness.launch import accepts

# The chart is the same whatever the build, and a sandboxed user cannot trace itself for leaks.
pytestmark = pytest.mark.release

CHART = ROOT / "deploy/chart"
NODE = "10.96.0.50"  # the Service's address
EVERYTHING = {
    "replicas": 3, "service": {"clusterIP": NODE, "type": "NodePort", "nodePort": 30500},
    "secrets": ["ngc"], "proxySecret": "proxy", "htpasswdSecret": "users",
    "config": {"tls": {"names": "a.test, *.b.test"}, "upstreams": ["docker.io", "*.pkg.dev"]},
    "nodeConfig": {"enabled": True, "namespace": "system"}, "serviceMonitor": {"enabled": True},
}


@pytest.fixture
def render(helm):
    def render(*flags, **values):
        done = helm("template", "stowage", CHART, "-n", "cache", "-f", "-", *flags,
                    input=json.dumps(values, default=str))
        return Manifests(done.stdout)

    return render


def config_of(manifests):
    return yaml.safe_load(manifests.one("ConfigMap", "stowage")["data"]["config.yaml"])


def matches(selector, item):
    return selector.items() <= item["metadata"]["labels"].items()


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_lint(helm, values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, "-f", "-",
                                       input=json.dumps(values)).stdout


def test_the_chart_has_the_binarys_version_and_its_default_upstreams(render, tmp_path):
    manifests = render()
    image = manifests.pods()["stowage"]["spec"]["containers"][0]["image"]
    assert run_stowage("--version").stdout.split()[1] == image.rpartition(":")[2]

    summary = run_stowage("check", env={"STOWAGE_DATA_DIR": tmp_path}).stdout
    built_in = sorted(re.search(r"upstreams +(.*)", summary)[1].split())
    assert sorted(config_of(manifests)["upstreams"]) == built_in
    listed = re.findall(r"^ +acl upstream .* -m str (.*)",
                        (ROOT / "deploy/haproxy.cfg").read_text(), re.MULTILINE)
    assert sorted(" ".join(listed).split()) == built_in


def test_pods_are_restricted_but_for_the_one_that_writes_to_nodes(render):
    manifests = render(**EVERYTHING)
    pods = {name: pod["spec"] for name, pod in manifests.pods().items()}
    assert sorted(pods) == ["stowage", "stowage-haproxy", "stowage-nodes"]
    assert sorted(render().pods()) == ["stowage"]

    for name, pod in pods.items():
        assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod)
        assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
        for container in pod["containers"] + pod.get("initContainers", []):
            security = pod["securityContext"] | container["securityContext"]
            assert security["allowPrivilegeEscalation"] is False and "privileged" not in security
            assert security["capabilities"] == {"drop": ["ALL"]}
            assert security["seccompProfile"] == {"type": "RuntimeDefault"}
            assert security["readOnlyRootFilesystem"] and container["resources"]["requests"]
            assert not any("hostPort" in port for port in container.get("ports", []))
            assert container["name"] == "node-config" or security["runAsNonRoot"]
        assert name == "stowage-nodes" or all(
            set(volume) - {"name"} <= {"configMap", "secret"} for volume in pod["volumes"])


@pytest.mark.parametrize("changes, behind", [
    ({"replicas": 1}, "stowage"),
    ({}, "stowage-haproxy"),
    ({"haproxy": {"kind": "Deployment"}}, "stowage-haproxy"),
])
def test_selectors_and_ports_meet(render, changes, behind):
    manifests = render(**EVERYTHING | changes)
    pods = manifests.pods()
    for name, workload in ("stowage", behind), ("stowage-replicas", "stowage"):
        service = manifests.one("Service", name)["spec"]
        assert [key for key, pod in pods.items() if matches(service["selector"], pod)] == [workload]
        ports = [port["name"] for port in pods[workload]["spec"]["containers"][0]["ports"]]
        assert all(port["targetPort"] in ports for port in service["ports"])

    monitor = manifests.one("ServiceMonitor", "stowage")["spec"]["selector"]["matchLabels"]
    assert [service["metadata"]["name"] for service in manifests.of_kind("Service")
            if matches(monitor, service)] == ["stowage-replicas"]
    local = manifests.one("Service", "stowage")["spec"].get("internalTrafficPolicy") == "Local"
    assert local == (not changes)


@pytest.mark.parametrize("values, expected", [
    ({}, 180 * GIB),
    ({"persistence": {"size": "1.5Ti", "fillPercent": 50}}, 768 * GIB),
    ({"persistence": {"size": "100G"}}, 90 * 10**9),
    ({"persistence": {"size": "2Pi"}}, 1.8 * 2**50),
    ({"config": {"max_size": "64MiB"}}, 64 * MIB),
])
def test_max_size_follows_the_claim(render, values, expected):
    mebibytes = int(config_of(render(**values))["max_size"].removesuffix("MiB"))
    assert mebibytes == expected // MIB


def test_a_pod_has_longer_than_its_drain(render):
    manifests = render(drainSeconds=300)
    assert config_of(manifests)["limits"]["drain_timeout"] == "300s"
    assert manifests.pods()["stowage"]["spec"]["terminationGracePeriodSeconds"] == 310


@pytest.mark.parametrize("values, message", [
    ({"replicas": 2, "config": {"upstreams": {"nvcr.io": {"zstd": "yes"}}}}, "needs replicas: 1"),
    ({"config": {"upstreams": {"nvcr.io": {"password": "x"}}}}, "use password_file"),
    ({"config": {"listen": ":80"}}, "use the value service.port"),
    ({"config": {"auth": {"htpasswd": "users"}}}, "use the value htpasswdSecret"),
    ({"nodeConfig": {"enabled": True}}, "set service.clusterIP or nodeAddress"),
    ({"nodeConfig": {"enabled": True}, "nodeAddress": "a:1", "keysSecret": "k"}, "nodeConfig.ca"),
    ({"nodeAddress": "https://cache.test"}, "nodeAddress"),
    ({"persistence": {"size": "200GB"}}, "size"),
    ({"replicaCount": 3}, "replicaCount"),
])
def test_mistakes_are_refused(render, values, message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        render(**values)


def test_an_upgrade_keeps_the_keys(render, helm, cleanup):
    cluster = ApiServer()
    cleanup.callback(cluster.close)
    helm.write("kubeconfig", cluster.kubeconfig)
    live = ("--dry-run=server", "--is-upgrade", "--disable-openapi-validation",
            "--kubeconfig", helm.root / "kubeconfig")

    installed = render(*live)
    cluster.secrets["stowage-keys"] = installed.one("Secret", "stowage-keys")
    upgraded = render(*live, **EVERYTHING)

    keys = installed.secret("stowage-keys")
    assert keys.items() < upgraded.secret("stowage-keys").items()
    assert upgraded.one("ConfigMap", "stowage-nodes")["data"]["ca.crt"] == keys["ca.crt"]
    assert render().secret("stowage-keys")["ca.key"] != keys["ca.key"]


def test_the_charts_haproxy_has_the_shipped_rules(render):
    rendered = render(replicas=3).one("ConfigMap", "stowage-haproxy")["data"]["haproxy.cfg"]
    shipped = (ROOT / "deploy/haproxy.cfg").read_text()
    for start in "\ndefaults\n", "    default-server", "    # Routing.":
        part = re.match(r".*?(?=    # EDIT|\nfrontend)", shipped[shipped.index(start):], re.DOTALL)
        assert part[0] in rendered


class Site:
    """A node at NODE, which runs the origin, DNS and HAProxy, and a namespace for each replica."""

    def __init__(self, sealed, make_netns, make_origin, spawn, new_folder):
        self._node, self._make_netns, self._spawn = sealed, make_netns, spawn
        self._new_folder = new_folder
        sealed.add_address(NODE)
        self.origin = make_origin(host=NODE)
        self.replicas = []

    def start_replicas(self, manifests):
        stateful = manifests.one("StatefulSet", "stowage")["spec"]
        container, = stateful["template"]["spec"]["containers"]
        for number in range(stateful["replicas"]):
            network, address = self._make_netns(), f"10.244.{number}.2"
            self._node.link(network, [f"10.244.{number}.1/24"], [f"{address}/24"], f"eth{number}")
            network.ip(f"route add default via 10.244.{number}.1")

            replica = Client(address, container["ports"][0]["containerPort"])
            replica.name = f"stowage-{number}.{stateful['serviceName']}.cache.svc.cluster.local"
            replica.folder = self._new_folder("pod")
            replica.argv = [*network.prefix, *manifests.sandbox("stowage", replica.folder)]
            replica.process = self._spawn(*replica.argv)
            replica.process.wait_for_log("listening")
            for probe in "startupProbe", "readinessProbe", "livenessProbe":
                replica.get(container[probe]["httpGet"]["path"]).expect(200)
            self.replicas.append(replica)

    def start_proxy(self, manifests):
        records = [f"--host-record={replica.name},{replica.host}" for replica in self.replicas]
        self._spawn(need("dnsmasq"), "--no-daemon", "--conf-file=/dev/null", "--no-resolv",
                    "--no-hosts", "--local=/local/", *records).wait_for_log("started")
        process = self._spawn(*manifests.sandbox("stowage-haproxy", self._new_folder("pod"),
                                                 {"resolv.conf": "nameserver 127.0.0.1\n"}))
        probe = Client(NODE, 5001)
        process.wait_for(lambda: accepts(probe), "HAProxy's probe")
        probe.get("/healthz").expect(200)

    def execute(self, replica, *arguments):
        """As kubectl exec does."""
        return run(*replica.argv[:-1], *arguments)


@pytest.fixture
def site(sealed, make_netns, make_origin, spawn, new_folder):
    return Site(sealed, make_netns, make_origin, spawn, new_folder)


def test_one_replica_runs_with_its_secrets(render, site, spawn, tmp_path):
    origin = site.origin
    origin.require_basic("mirror", "secret")
    image = origin.add_image("team/app")
    login = {"url": f"http://behind.test:{origin.port}", "username": "mirror",
             "password_file": "/run/secrets/ngc/key"}
    manifests = render(nodeAddress="cache.test:30500", secrets=["ngc"], proxySecret="proxy",
                       config={"upstreams": {origin.name: login}, "tls": {"required": True}})
    manifests.add_secret("ngc", {"key": "secret"})
    # Only the proxy knows the way to that url.
    manifests.add_secret("proxy", {"HTTP_PROXY": f"http://{NODE}:3128"})
    (tmp_path / "proxy.conf").write_text(
        f"Listen {NODE}\nPort 3128\nUpstream http {origin.address}\nLogLevel Info\n")
    spawn(need("tinyproxy"), "-d", "-c", tmp_path / "proxy.conf")
    wait_until(lambda: accepts(Client(NODE, 3128)), "the proxy")

    site.start_replicas(manifests)
    replica, = site.replicas
    replica.ca_file = replica.folder / "keys/ca.crt"

    replica.pull(image, tls=True)
    for name in "cache.test", "stowage.cache.svc":
        replica.connect(tls=True, server_name=name).close()
    assert "loopback" in replica.post("/v2/mine/blobs/uploads/", tls=True).expect(403).message
    assert image.name in site.execute(replica, "ls").stdout
    site.execute(replica, "pin", f"{image.name}:latest")


def test_a_node_is_set_up_and_pulls_through_the_fleet(render, site, containerd):
    origin = site.origin
    image = origin.add_image("team/app", layers=[KIB] * 24)
    manifests = render(replicas=3, service={"clusterIP": NODE}, nodeConfig={"enabled": True},
                       config={"upstreams": {origin.name: origin.upstream()}})
    site.start_replicas(manifests)

    folder = containerd.root / "pod"
    folder.mkdir()
    (folder / "host").symlink_to(containerd.root)
    node_config = manifests.sandbox("stowage-nodes", folder)
    assert run(*node_config, check=False).returncode == 1
    assert not (containerd.root / "etc/containerd/certs.d").exists()

    site.start_proxy(manifests)
    run(*node_config)
    containerd.pull(f"{image.name}:latest")

    assert containerd.files(f"{image.name}:latest") == files_of(image)
    assert all(origin.bytes_sent(blob) == blob.size for blob in image.blobs)
    assert all("/blobs/" in replica.process.log for replica in site.replicas)


@pytest.mark.parametrize("own_certificate", [False, True])
def test_a_fleet_runs_with_given_keys_users_and_tls_throughout(render, site, ca, tmp_path,
                                                               own_certificate):
    origin = site.origin
    manifests = render(
        replicas=2, nodeAddress=f"{NODE}:5443", keysSecret="keys", htpasswdSecret="users",
        tlsSecret="tls" if own_certificate else "", haproxy={"pushedPrefixes": ["ours/"]},
        config={"upstreams": {"*.test": origin.upstream()}, "auth": {"anonymous": "pull"},
                "tls": {"required": True, "names": ["fleet.test"]}})
    assert not manifests.of_kind("Secret")

    run(ROOT / "deploy/make-keys", tmp_path / "keys", NODE)
    certificate = ca.issue(NODE)
    manifests.add_secret("keys", {path.name: path for path in (tmp_path / "keys").iterdir()})
    manifests.add_secret("users", {"htpasswd": write_htpasswd(tmp_path / "users", {"ci": "pw"})})
    manifests.add_secret("tls", {"tls.crt": certificate.cert, "tls.key": certificate.key,
                                 "ca.crt": ca.cert})
    site.start_replicas(manifests)
    site.start_proxy(manifests)
    fleet = Client(NODE, 5443, ca.cert if own_certificate else tmp_path / "keys/ca.crt", tls=True)

    fleet.pull(origin.add_image("team/app", layers=[KIB] * 16))
    assert all("/blobs/" in replica.process.log for replica in site.replicas)
    pushed = fleet.push("ours/app", make_image([KIB] * 8), "v1", headers=basic("ci", "pw"))
    for part in pushed.walk():
        fleet.start("GET", f"{part.path}?ns=fleet.test").verify(part)
    fleet.post("/v2/theirs/app/blobs/uploads/", headers=basic("ci", "pw")).expect(403)
    Client(NODE, 5000, fleet.ca_file, tls=True).pull(pushed)
