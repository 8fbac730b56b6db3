"""A release that grows from one replica to three."""

import itertools

import pytest

from harness import KIB
from rig.cluster import eventually
from rig.network import dropping
from rig.release import SERVICE


@pytest.fixture(scope="module")
def release(cluster, registries, new_release):
    with new_release() as release:
        release.install(config={"auth": {"anonymous": "push"}})
        for name in "before", "before-5443":
            release.client().push(f"team/{name}", registries.make_app(), "1")
        for node in cluster.nodes:
            cluster.add_volume(node)
        yield release.install(replicas=3)


def test_port_5000_speaks_http_and_tls_and_5443_keeps_working(cluster, registries, release, node1,
                                                              node2):
    cluster.run_pod(f"{SERVICE}:5000/team/before:1", node2)
    cluster.run_pod(f"{SERVICE}:5443/team/before-5443:1", node1)
    pushed = release.client().push("team/after", registries.make_app(), "1")
    for port in 5000, 5443:
        release.client(port, tls=True).pull(pushed)


def test_layers_are_spread_over_the_replicas(cluster, registries, release, node2):
    tags = itertools.count()

    def fetchers():
        image = registries.add_app(f"nvcr.io/team/spread:{next(tags)}", layers=[KIB] * 24)
        cluster.run_pod(image.reference, node2)
        return {request.peer[0] for layer in image.layers[1:]
                for request in registries.upstream.requests(layer, "GET")}

    replicas = {pod["status"]["podIP"] for pod in release.pods("registry")}
    assert len(replicas) == 3
    answer = node2.run("getent", "hosts", f"stowage-replicas.{release.namespace}.svc.cluster.local")
    assert {line.split()[0] for line in answer.stdout.splitlines()} == replicas
    eventually(lambda: fetchers() == replicas, "HAProxy to use all replicas")


@pytest.mark.long
def test_the_cache_outlives_the_node_of_its_first_replica(cluster, registries, release, node1,
                                                          node2):
    image = registries.add_app("nvcr.io/team/outliving:1", layers=[KIB] * 12)
    proxy, = [pod for pod in release.pods("proxy") if pod["spec"]["nodeName"] == node2.name]
    lost = [pod["metadata"]["name"] for pod in release.pods("registry")
            if pod["spec"]["nodeName"] == node1.name]
    assert "stowage-0" in lost
    release.await_replicas()

    with dropping(node1.netns, "prerouting", "iif eth0"):
        eventually(lambda: release.lost_replicas(proxy) == set(lost), "HAProxy to notice")
        release.await_cache_use(node2)
        cluster.run_pod(image.reference, node2)

    assert registries.downloaders(image) == {"cache"}


@pytest.mark.long
def test_an_added_upstream_reaches_the_nodes(cluster, registries, release):
    release.install(config={"extra_upstreams": ["added.test"]})

    for node in cluster.nodes:
        eventually((node.root / "etc/containerd/certs.d/added.test/hosts.toml").exists,
                   f"{node.name} to learn of the upstream", timeout=60)
        image = registries.add_app(f"added.test/team/{node.name}:1")
        cluster.run_pod(image.reference, node)
        assert registries.downloaders(image) == {"cache"}
