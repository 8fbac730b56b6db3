"""Three replicas that keep pushed images in a bucket, behind the plain Service."""

import shutil

import pytest

from harness import KIB, MIB, Client
from harness.s3 import KEY, REGION, SECRET, Bucket, Store, start_minio
from rig.cluster import eventually
from rig.network import HUB
from rig.release import SERVICE

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def bucket(cluster, tmp_path_factory):
    process, port = start_minio(tmp_path_factory.mktemp("minio"), HUB)
    yield Bucket(Store("minio", port, HUB))
    process.kill()


@pytest.fixture(scope="module")
def release(bucket, cluster, new_release):
    with new_release() as release:
        release.volumes = [release.volume, *map(cluster.add_volume, cluster.nodes)]
        release.add_secret("s3-login", AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
        release.install(replicas=3, haproxy={"enabled": False}, s3Secret="s3-login", config={
            "auth": {"anonymous": "push"}, "zstd_pushed": True,
            "s3": {"bucket": bucket.name, "endpoint": bucket.store.url, "region": REGION}})
        release.await_peers("registry")
        for node in cluster.nodes:
            release.await_cache_use(node)
        yield release


def wipe(folder):
    assert any(folder.iterdir())
    shutil.rmtree(folder)
    folder.mkdir()


def volume_of(cluster, release, replica):
    claim = cluster.get(f"/api/v1/namespaces/{release.namespace}/persistentvolumeclaims/"
                        f"data-{replica}")
    return next(folder for folder in release.volumes if folder.name == claim["spec"]["volumeName"])


def test_the_first_replica_can_be_lost_with_its_disk(bucket, cluster, registries, release):
    before = release.client().push("team/before", registries.make_app([KIB] * 12), "1")
    release.client().pull(before)
    assert all("/blobs/uploads/" in cluster.log(pod) for pod in release.pods("registry"))
    assert all(map(bucket.has, before.walk()))

    # With both nodes cordoned, the replica stays away.
    release.kubectl("cordon", *(node.name for node in cluster.nodes))
    try:
        release.kubectl("delete", "pod", "stowage-0")
        wipe(volume_of(cluster, release, "stowage-0"))
        during = release.client().push("team/during", registries.make_app([KIB] * 4), "1")
        for image, node in zip([before, during], cluster.nodes):
            cluster.run_pod(f"{SERVICE}:5000/{image.name}:1", node)
    finally:
        release.kubectl("uncordon", *(node.name for node in cluster.nodes))

    release.await_rollout()
    pod, = [pod for pod in release.pods("registry") if pod["metadata"]["name"] == "stowage-0"]
    for image in before, during:
        Client(pod["status"]["podIP"], 5000).pull(image)


def test_nodes_pull_a_variant_after_every_disk_is_lost(bucket, cluster, registries, release):
    image = release.client().push("team/large", registries.make_app([2 * MIB]), "1")
    link, = eventually(lambda: bucket.keys("_stowage/variants/team/large/"), "a variant")

    release.kubectl("scale", "statefulset", "stowage", "--replicas=0")
    eventually(lambda: not release.pods("registry"), "the replicas to end")
    for folder in release.volumes:
        wipe(folder)
    release.kubectl("scale", "statefulset", "stowage", "--replicas=3")
    release.await_rollout().await_peers("registry")

    for node in cluster.nodes:
        release.await_cache_use(node)
        pod = cluster.pod(cluster.run_pod(f"{SERVICE}:5000/{image.name}:1", node))
        pulled = pod["status"]["containerStatuses"][0]["imageID"].partition("@")[2]
        assert pulled == bucket.request("GET", link).text
    release.client().pull(image)
