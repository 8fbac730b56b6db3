"""A cache on every node, with two central servers that are peers of each other, and with none."""

import itertools
import json
import re
import time

import pytest

from harness import KIB, MIB, Client, Reply, basic, write_htpasswd
from rig.cluster import eventually
from rig.network import UPSTREAM, dropping
from rig.release import CHART, SERVICE

long = pytest.mark.long
PRELOADED = "nvcr.io/nvidia/for-all-nodes:1"
LOGINS = {"paid": basic("$oauthtoken", "key"), "passed": basic("bob", "secret")}
_tags = itertools.count()


@pytest.fixture(scope="module", params=[pytest.param(2, id="central", marks=long),
                                        pytest.param(0, id="alone")])
def release(request, cluster, new_release, node2):
    with new_release() as release:
        release.files_before = [node.runtime_files() for node in cluster.nodes]
        release.add_secret("ngc", key="key")
        values = {"replicas": request.param, "config": {"extra_upstreams": {
            "nvcr.io": {"username": "$oauthtoken", "password_file": "/run/secrets/ngc/key"},
            "quay.io": {"passthrough": True}}}}
        if request.param:
            cluster.add_volume(node2)
            users = write_htpasswd(cluster.folder / "htpasswd", {"ci": "password"})
            release.add_secret("users", htpasswd=users.read_text())
            cluster.kubectl("label", "namespace", release.namespace,
                            "pod-security.kubernetes.io/enforce=restricted")
            values["config"] |= {"auth": {"anonymous": "pull"}, "tls": {"required": True}}
            values |= {"htpasswdSecret": "users", "haproxy": {"enabled": False}}
        else:
            values["service"] = {"clusterIP": ""}
        release.install(
            nodeCache={"enabled": True}, secrets=["ngc"], **values,
            nodeConfig={"enabled": False, "namespace": "caches" if request.param else ""})
        await_fleet(release)
        yield release


def in_cache(release, *arguments):
    namespace = release.values["nodeConfig"]["namespace"] or release.namespace
    return release.cluster.kubectl("-n", namespace, *arguments).stdout


def await_fleet(release):
    release.await_peers("node-cache")
    release.await_peers("registry")
    for node in release.cluster.nodes:
        release.await_cache_use(node)


def run_everywhere(cluster, reference, **spec):
    for pod in [cluster.start_pod(reference, node, **spec) for node in cluster.nodes]:
        cluster.await_pod(pod)


def sent_to_peers(release, blob):
    """How many node caches got the blob from the other one."""
    addresses = "|".join(node.address for node in release.cluster.nodes)
    return sum(bool(re.search(rf"download source.*{blob.digest}.*({addresses}):5090",
                              release.cluster.log(pod))) for pod in release.pods("node-cache"))


def test_pods_on_both_nodes_cost_one_upstream_copy(cluster, registries, release):
    image = registries.add_app(f"ghcr.io/team/shared:{next(_tags)}", layers=[8 * MIB])
    layer = image.layers[-1]

    run_everywhere(cluster, image.reference)

    assert registries.upstream.bytes_sent(layer) == layer.size
    assert sent_to_peers(release, layer) == 1
    from_pods = {request.peer[0].startswith("10.244.")
                 for request in registries.upstream.requests(layer)}
    assert from_pods == {release.values["replicas"] > 0}
    listed = json.loads(in_cache(release, "exec", "daemonset/stowage-node-cache", "--",
                                 "stowage", "ls", "--json"))
    assert [item["members"] for item in listed if item["image"] == image.reference] == [2]


def test_in_an_outage_a_node_gets_what_the_other_holds(cluster, registries, release, node1, node2):
    image = registries.add_app(f"ghcr.io/team/held:{next(_tags)}")
    cluster.run_pod(image.reference, node2)

    # The central servers are cut off too.
    with dropping(cluster.network.hub, "input", f"ip daddr {UPSTREAM}"), \
            dropping(node1.netns, "output", "ip daddr 10.244.0.0/16 tcp dport 5000"), \
            dropping(node2.netns, "output", "ip daddr 10.244.0.0/16 tcp dport 5000"):
        took = cluster.pull_time(cluster.run_pod(image.reference, node1))

    print(f"a pull in an outage took {took:.1f} s")
    assert sent_to_peers(release, image.layers[-1]) == 1


def test_a_client_in_the_nodes_network_may_only_pull(release, node1):
    client = Client("127.0.0.1", 5090, release.node_ca(), tls=True, netns=node1.netns)
    client.get("/api/v1/info").expect(200)
    client.post("/v2/team/app/blobs/uploads/").expect(401)
    client.post("/api/v1/warm", body=b"{}",
                headers={"Content-Type": "application/json"}).expect(401)


@long
def test_logins_and_pull_secrets_work(cluster, registries, release, node1):
    def guard(request):
        if request.headers.get("Authorization") != LOGINS[request.repo]["Authorization"]:
            return Reply.error(401, "UNAUTHORIZED", {"WWW-Authenticate": 'Basic realm="test"'})

    registries.upstream.hook(guard, lambda request: request.repo in LOGINS)
    secret = f"bob{next(_tags)}"
    cluster.kubectl("create", "secret", "docker-registry", secret, "--docker-server=quay.io",
                    "--docker-username=bob", "--docker-password=secret")

    for name, secrets in ("nvcr.io/paid", []), ("quay.io/passed", [{"name": secret}]):
        image = registries.add_app(f"{name}:{next(_tags)}")
        run_everywhere(cluster, image.reference, imagePullSecrets=secrets)
        assert registries.downloaders(image) == {"cache"}
        assert registries.upstream.bytes_sent(image.layers[-1]) == image.layers[-1].size

    cluster.await_event(cluster.start_pod(image.reference, node1), "Failed to pull")


@long
def test_no_pull_fails_in_a_rolling_restart(cluster, registries, release):
    def new_image():
        return registries.add_app(f"ghcr.io/team/rolling:{next(_tags)}", layers=[MIB])

    def caches():
        return {pod["metadata"]["uid"]: pod for pod in release.pods("node-cache")}

    old, keys, held = caches(), release.node_ca().read_text(), new_image()
    gate = registries.upstream.pause_at(held.layers[-1], 512 * KIB)
    pods = [cluster.start_pod(held.reference, node) for node in cluster.nodes]
    eventually(lambda: sent_to_peers(release, held.layers[-1]), "both nodes to be in the layer")

    started = time.monotonic()
    release.apply(podAnnotations={"restart": "1"})
    eventually(lambda: any("draining" in cluster.log(pod) for pod in old.values()), "a drain")
    run_everywhere(cluster, new_image().reference)
    gate.open()
    for pod in pods:
        cluster.await_pod(pod)
    rounds = 1
    while old.keys() & caches().keys():
        run_everywhere(cluster, new_image().reference)
        rounds += 1
    release.await_rollout()
    await_fleet(release)
    print(f"{2 * rounds + 2} pulls in a restart of {time.monotonic() - started:.0f} s")

    assert release.node_ca().read_text() == keys
    for node in cluster.nodes:
        assert list((node.root / "var/lib/stowage-node").rglob(held.layers[-1].digest[7:]))
    after = new_image()
    run_everywhere(cluster, after.reference)
    assert sent_to_peers(release, after.layers[-1]) == 1


@long
def test_preloaded_images_are_prepulled_with_one_copy(cluster, registries, release):
    image = registries.upstream.add_image("nvidia/for-all-nodes", "1")
    # A changed config restarts the servers, and a pull in that time would bypass them.
    release.install(config={"preload": [PRELOADED]})
    await_fleet(release)
    release.install(prepull={"enabled": True})

    assert all(PRELOADED in node.images() for node in cluster.nodes)
    assert registries.upstream.bytes_sent(image.layers[-1]) == image.layers[-1].size


@long
def test_pushes_reach_the_nodes_only_through_central_servers(cluster, registries, release):
    if not release.values["replicas"]:
        with pytest.raises(AssertionError, match="Set replicas to 1 or more"):
            release.helm("upgrade", "stowage", CHART, "--reuse-values",
                         "--set", "config.auth.anonymous=push")
        return
    client = release.client(tls=True, headers=basic("ci", "password"))
    direct, shared = (client.push(f"team/{name}", registries.make_app(), "1")
                      for name in ("direct", "shared"))

    run_everywhere(cluster, f"{SERVICE}:5000/{direct.name}:1")
    run_everywhere(cluster, f"stowage.{release.namespace}.svc:5000/{shared.name}:1")

    assert sent_to_peers(release, shared.layers[-1]) == 1


def test_uninstalling_restores_the_nodes_and_leaves_their_folders(cluster, release):
    release.uninstall()

    assert [node.runtime_files() for node in cluster.nodes] == release.files_before
    assert all((node.root / "var/lib/stowage-node/blobs").is_dir() for node in cluster.nodes)
