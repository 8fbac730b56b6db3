"""Three replicas that change from HAProxy to answering for each other behind the plain Service."""

import pytest

from harness import KIB
from rig.cluster import eventually
from rig.release import SERVICE

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def release(cluster, registries, new_release):
    with new_release() as release:
        for node in cluster.nodes:
            cluster.add_volume(node)
        release.install(replicas=3, config={"auth": {"anonymous": "push"}}).await_replicas()
        release.before = release.client().push("team/before", registries.make_app(), "1")
        release.apply(haproxy={"enabled": False})
        # A rollout would wait 40 s after each replica.
        release.kubectl("delete", "pods", "-l", "app.kubernetes.io/component=registry")
        release.await_rollout().await_peers("registry")
        for node in cluster.nodes:
            release.await_cache_use(node)
        yield release


def test_every_replica_takes_pushes_and_serves_them(cluster, registries, release, node1, node2):
    eventually(lambda: not release.pods("proxy"), "HAProxy to end")
    pushed = release.client().push("team/after", registries.make_app([KIB] * 12), "1")

    assert all("/blobs/uploads/" in cluster.log(pod) for pod in release.pods("registry"))
    for image in release.before, pushed:
        for port in 5000, 5443:
            release.client(port, tls=True).pull(image)
        cluster.run_pod(f"{SERVICE}:5000/{image.name}:1", node1)
        cluster.run_pod(f"{SERVICE}:5443/{image.name}:1", node2)


def test_a_cached_image_costs_one_copy_whichever_replica_is_asked(cluster, registries, release):
    image = registries.add_app("nvcr.io/team/any-replica:1", layers=[KIB] * 12)
    for node in cluster.nodes:
        cluster.run_pod(image.reference, node)
    for _ in range(4):
        release.client().pull(image)

    assert registries.downloaders(image) == {"cache"}
    assert all(registries.upstream.bytes_sent(layer) == layer.size for layer in image.layers[1:])


def test_no_request_fails_while_a_replica_is_replaced(registries, release):
    def uids():
        return {pod["metadata"]["uid"] for pod in release.pods("registry")}

    image, old = registries.add_app("nvcr.io/team/replaced:1"), uids()
    release.kubectl("delete", "pod", "stowage-0", "--wait=false")

    def pull_and_check():
        release.client().pull(image)
        return uids() - old

    eventually(pull_and_check, "the replica to be replaced")
    release.await_rollout().await_peers("registry")
    release.stowage("pin", image.reference)
