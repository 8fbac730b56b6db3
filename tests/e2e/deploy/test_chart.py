"""The Helm chart: what it renders, and its containers run for real. tests/cluster has the rest."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from harness import (
    GIB, KIB, MIB, ROOT, Client, basic, files_of, make_image, need, run, run_stowage, wait_until,
    write_htpasswd,
)
from harness.kubernetes import ApiServer, Manifests
from harness.launch import accepts
from harness.s3 import KEY, SECRET, StoreProxy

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
CACHES = {"nodeCache": {"enabled": True}}
PEERS = {"haproxy": {"enabled": False}}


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


@pytest.mark.parametrize("values", [
    {}, EVERYTHING, EVERYTHING | CACHES | PEERS | {"config": {"auth": {"anonymous": "pull"}}}])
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
    manifests = render(**EVERYTHING | {"config": {"preload": ["ubuntu:24.04"]},
                                       "prepull": {"enabled": True}})
    pods = {name: pod["spec"] for name, pod in manifests.pods().items()}
    assert sorted(pods) == ["stowage", "stowage-haproxy", "stowage-nodes", "stowage-prepull"]
    assert sorted(render().pods()) == ["stowage"]

    for name, pod in pods.items():
        is_agent = name == "stowage-nodes"
        assert not {"hostPID", "hostIPC"} & set(pod) and pod["enableServiceLinks"] is False
        assert pod.get("hostNetwork", False) is pod["automountServiceAccountToken"] is is_agent
        for container in pod["containers"] + pod.get("initContainers", []):
            security = pod["securityContext"] | container["securityContext"]
            assert security["allowPrivilegeEscalation"] is False and "privileged" not in security
            assert security["capabilities"] == {"drop": ["ALL"]}
            assert security["seccompProfile"] == {"type": "RuntimeDefault"}
            assert security["readOnlyRootFilesystem"] and container["resources"]["requests"]
            assert not any("hostPort" in port for port in container.get("ports", []))
            assert container["name"] == "node-config" or security["runAsNonRoot"]
        assert is_agent or all(set(volume) - {"name"} <= {"configMap", "secret", "emptyDir"}
                               for volume in pod["volumes"])


def test_rights_come_only_with_the_options_that_need_them(render):
    def rules(**values):
        return [(role["kind"], rule["resources"], rule.get("resourceNames"), rule["verbs"])
                for role in render(service={"clusterIP": NODE}, **values)
                .of_kind("Role", "ClusterRole") for rule in role["rules"]]

    own = "Role", ["daemonsets"], ["stowage-nodes"], ["get"]
    assert rules() == []
    assert rules(config={"kubernetes": {"keep_pod_images": "yes"}}) \
        == [("ClusterRole", ["pods"], None, ["list"])]
    assert rules(nodeConfig={"enabled": True}) == [own]
    assert rules(nodeConfig={"enabled": True, "restart": {"enabled": True, "maxNodes": 2}}) == [
        own, ("Role", ["leases"], ["stowage-restart-0", "stowage-restart-1"], ["get", "update"])]


@pytest.mark.parametrize("preload", [
    ["a.test/x:1", {"image": "ubuntu", "platforms": ["linux/arm64"]}, "ubuntu"],
    "a.test/x:1, ubuntu",
])
def test_prepull_has_a_container_for_each_preloaded_image(render, preload):
    pod = render(config={"preload": preload}, prepull={"enabled": True}).pods()["stowage-prepull"]
    assert [container["image"] for container in pod["spec"]["containers"]] \
        == ["a.test/x:1", "ubuntu"]


def test_the_notes_say_what_is_cached_and_warn_of_a_large_cap(helm):
    def notes(**config):
        return helm("install", "stowage", CHART, "--dry-run=client", "-f", "-",
                    input=json.dumps({"config": config})).stdout.partition("\nNOTES:\n")[2]

    added = notes(extra_upstreams={"a.test": None, "b.test": {}}, max_size="200GiB")
    assert "b.test, docker.io, gcr.io, ghcr.io" in added
    assert "Not cached" not in added and "WARNING" not in added
    replaced = notes(upstreams={"nvcr.io": {"tag_ttl": "1m"}}, max_size="1 TB")
    assert "cached: nvcr.io\n" in replaced and "Not cached: docker.io, ghcr.io" in replaced
    assert "config.extra_upstreams" in replaced and "WARNING: config.max_size" in replaced


@pytest.mark.parametrize("replicas", [1, 3])
def test_nodes_know_both_ports_whatever_the_replicas(render, replicas):
    manifests = render(replicas=replicas, service={"clusterIP": NODE}, nodeConfig={"enabled": True})
    assert [port["port"] for port in manifests.one("Service", "stowage")["spec"]["ports"]] \
        == [5000, 5443]
    arguments = " ".join(manifests.pods()["stowage-nodes"]["spec"]["containers"][0]["args"])
    assert sorted(re.findall(rf"--(?:address|alias)=https://{NODE}:(\d+)", arguments)) \
        == ["5000", "5443"]


@pytest.mark.parametrize("changes, behind", [
    ({"replicas": 1}, "stowage"),
    ({}, "stowage-haproxy"),
    ({"haproxy": {"kind": "Deployment"}}, "stowage-haproxy"),
    (PEERS, "stowage"),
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
    ({"replicas": 2, "config": {"upstreams": {"nvcr.io": {"split_layers": True}}}}, "replicas: 1"),
    ({"config": {"upstreams": {"nvcr.io": {"password": "x"}}}}, "use password_file"),
    ({"config": {"listen": ":80"}}, "use the value service.port"),
    ({"config": {"auth": {"htpasswd": "users"}}}, "use the value htpasswdSecret"),
    ({"nodeConfig": {"enabled": True}}, "set service.clusterIP or nodeAddress"),
    ({"nodeConfig": {"enabled": True}, "nodeAddress": "a:1", "keysSecret": "k"}, "nodeConfig.ca"),
    ({"config": {"extra_upstreams": {"nvcr.io": {"password": "x"}}}}, "use password_file"),
    ({"prepull": {"enabled": True}}, "config.preload, which is empty"),
    ({"nodeAddress": "https://cache.test"}, "nodeAddress"),
    ({"persistence": {"size": "200GB"}}, "size"),
    (CACHES | {"htpasswdSecret": "users"}, "set config.auth.anonymous to pull"),
    (CACHES | {"replicas": 0, "htpasswdSecret": "users"}, "Set replicas to 1 or more"),
    (CACHES | {"replicas": 0, "config": {"kubernetes": {"keep_pod_images": True}}},
     "keep_pod_images is for the central servers"),
    (CACHES | {"tlsSecret": "tls"}, "set service.clusterIP or nodeAddress"),
    (CACHES | {"keysSecret": "keys", "nodeConfig": {"ca": "x"}}, "nodeCache.keysSecret"),
    ({"nodeCache": {"enabled": True, "port": 5091}}, "make them differ"),
    ({"nodeCache": {"enabled": True, "path": "/"}}, "path"),
    (PEERS | {"config": {"peers": {"members": ["a"]}}}, "config.peers.members is set by the chart"),
    (PEERS | {"tlsSecret": "tls", "config": {"tls": {"required": True}}}, "pods' addresses"),
    ({"haproxy": {"enabled": False, "pushedPrefixes": ["team/"]}}, "config.auth.rules"),
    ({"replicaCount": 3}, "replicaCount"),
    ({"replicas": 2, "config": {"tls": {"client_cas": ["ca.pem"]}}}, "HAProxy ends TLS"),
    (CACHES | {"config": {"tls": {"client_cas": ["ca.pem"], "client_auth": "required"}}},
     "have no client certificate"),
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

    first = render(*live, **CACHES).one("Secret", "stowage-node-cache")
    cluster.secrets["stowage-node-cache"] = first
    assert render(*live, **CACHES).one("Secret", "stowage-node-cache") == first


def node_config_of(manifests):
    return yaml.safe_load(manifests.one("ConfigMap", "stowage-node-cache")["data"]["config.yaml"])


def agent_arguments(manifests):
    return manifests.pods()["stowage-nodes"]["spec"]["containers"][0]["args"]


def test_without_haproxy_the_service_leads_to_replicas_that_are_peers(render):
    manifests = render(replicas=3, haproxy={"enabled": False}, service={"clusterIP": NODE},
                       config={"upstreams": {"nvcr.io": {"zstd": True}}, "peers": {"tag_ttl": "0"}})

    assert list(manifests.pods()) == ["stowage"] and manifests.of_kind("PodDisruptionBudget")
    assert config_of(manifests)["peers"] == {
        "members": ["stowage-replicas.cache.svc.cluster.local"], "tag_ttl": "0",
        "key_file": "/run/stowage/keys/token.key"}
    assert "peers" not in config_of(render(replicas=3))


def test_one_value_runs_a_cache_and_an_agent_on_every_node(render):
    manifests = render(nodeCache={"enabled": True})
    pods = manifests.pods()
    cache = pods["stowage-node-cache"]

    for key in "nodeSelector", "tolerations", "hostNetwork":
        assert cache["spec"][key] == pods["stowage-nodes"]["spec"][key]
    assert "--address=https://127.0.0.1:5090" in agent_arguments(manifests)
    members = manifests.one("Service", "stowage-node-cache")["spec"]
    assert [name for name, pod in pods.items() if matches(members["selector"], pod)] \
        == ["stowage-node-cache"]
    assert node_config_of(manifests)["upstreams"]["nvcr.io"]["url"] \
        == "https://stowage.cache.svc.cluster.local:5443"


def test_node_caches_have_their_defaults_after_an_upgrade_that_reuses_values(render):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())["nodeCache"]
    bare, usual = (render(nodeCache=values | {"enabled": True}).pods()["stowage-node-cache"]
                   for values in (dict.fromkeys(defaults), {}))
    assert bare == usual


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_upgrade_that_reuses_the_first_releases_values_gives_the_same_pods(helm, tmp_path, values):
    """With --reuse-values, Helm puts the installed chart's defaults in place of the new ones."""
    old = Path(__file__).parent / "fixtures/values-0.1.0.yaml"
    reusing = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(old, reusing / "values.yaml")

    reused, fresh = (Manifests(helm("template", "stowage", chart, "-f", old, "-f", "-",
                                    input=json.dumps(values)).stdout) for chart in (reusing, CHART))

    assert config_of(reused) == config_of(fresh)
    assert reused.pods() == fresh.pods()


def test_logins_and_the_central_keys_stay_off_the_nodes(render):
    upstreams = {"a.test": {"username": "me", "password_file": "/run/secrets/ngc/key"},
                 "b.test": {"passthrough": True, "zstd": True, "prefix": "b"}}
    values = {"nodeCache": {"enabled": True}, "service": {"clusterIP": NODE}, "secrets": ["ngc"],
              "proxySecret": "proxy", "config": {"upstreams": upstreams, "preload": ["a.test/x"]}}
    manifests, alone = render(**values), render(replicas=0, **values)

    central = {"url": f"https://{NODE}:5000", "ca_file": "/run/stowage/trust/ca.crt"}
    assert node_config_of(manifests)["upstreams"] == {
        "a.test": central, "b.test": central | {"passthrough": True, "zstd": True},
        "stowage.cache.svc:5000": central}
    assert "preload" not in node_config_of(manifests)
    pod = json.dumps(manifests.pods()["stowage-node-cache"])
    assert not re.search("ngc|proxy|stowage-keys", pod)
    keys = [manifests.secret(name) for name in ("stowage-keys", "stowage-node-cache")]
    assert not set(keys[0].values()) & set(keys[1].values())
    trusted = manifests.one("ConfigMap", "stowage-nodes")["data"]["ca.crt"]
    assert all(key["ca.crt"] in trusted for key in keys)
    assert f"--alias=https://{NODE}:5000" in agent_arguments(manifests)

    assert node_config_of(alone).items() >= values["config"].items()
    assert re.search("proxy.*ngc", json.dumps(alone.pods()["stowage-node-cache"]))
    assert "--alias" not in str(agent_arguments(alone))


def test_node_caches_take_given_keys(render, tmp_path):
    for name in "central", "nodes":
        run(ROOT / "deploy/make-keys", tmp_path / name)
    both = "".join((tmp_path / name / "ca.crt").read_text() for name in ("central", "nodes"))
    values = {"keysSecret": "keys", "nodeCache": {"enabled": True, "keysSecret": "node-keys"},
              "nodeConfig": {"ca": both}}
    assert render(**values) == render(**values) and not render(**values).of_kind("Secret")

    values["nodeConfig"]["ca"] = (tmp_path / "central/ca.crt").read_text()
    with pytest.raises(AssertionError, match="cannot read nodeCache.keysSecret"):
        render(**values)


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


def test_the_bucket_is_reached_with_a_service_account(render, helm):
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/r"}
    made = render(config={"s3": {"bucket": "images"}}, serviceAccount={"annotations": role})
    assert made.one("ServiceAccount", "stowage")["metadata"]["annotations"] == role
    assert made.pods()["stowage"]["spec"]["serviceAccountName"] == "stowage"
    assert not made.of_kind("ClusterRole")

    given = render(config={"kubernetes": {"keep_pod_images": True}}, serviceAccount={"name": "own"})
    assert given.pods()["stowage"]["spec"]["serviceAccountName"] == "own"
    assert given.of_kind("ClusterRoleBinding")[0]["subjects"][0]["name"] == "own"
    assert not given.of_kind("ServiceAccount")
    assert "use the value s3Secret" in helm("template", CHART, "--set", "config.s3.secret_key=x",
                                            check=False).stderr


def test_with_a_bucket_the_first_replica_can_be_lost(render, site, bucket, cleanup):
    store = StoreProxy(bucket, host=NODE)
    cleanup.callback(store.close)
    settings = {k: v for k, v in store.settings().items() if not k.endswith("_key")}
    manifests = render(replicas=2, service={"clusterIP": NODE}, s3Secret="s3",
                       config={"upstreams": {}, "s3": settings, "auth": {"anonymous": "push"}})
    manifests.add_secret("s3", {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET})
    site.start_replicas(manifests)
    site.start_proxy(manifests)
    fleet = Client(NODE, 5000)
    before = [fleet.push(name, make_image(), "v1") for name in "abc"]

    site.replicas[0].process.kill()
    wait_until(lambda: fleet.get("/v2/_catalog").status == 200, "HAProxy to use the other replica")
    for image in *before, fleet.push("d", make_image(), "v1"):
        fleet.pull(image)


def test_a_node_is_set_up_and_pulls_through_the_fleet(render, site, containerd, spawn):
    origin = site.origin
    image = origin.add_image("team/app", layers=[KIB] * 24)
    manifests = render(replicas=3, service={"clusterIP": NODE}, nodeConfig={"enabled": True},
                       config={"upstreams": {origin.name: origin.upstream()}})
    site.start_replicas(manifests)

    folder = containerd.root / "pod"
    folder.mkdir()
    (folder / "host").symlink_to(containerd.root)
    agent, status = spawn(*manifests.sandbox("stowage-nodes", folder)), Client(NODE, 5091)
    agent.wait_for(lambda: accepts(status), "the agent's port")
    status.get("/readyz").expect(503)
    hosts = containerd.root / "etc/containerd/certs.d"
    assert not hosts.exists()

    site.start_proxy(manifests)
    agent.wait_for((hosts / origin.name / "hosts.toml").exists, "the node's files")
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
    assert b"HTTP" not in Client(NODE, 5000).raw(b"GET /v2/ HTTP/1.0\r\n\r\n")
