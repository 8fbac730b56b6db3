"""An upgrade from the chart and image of release 0.1.0, which are built from the history."""

import pytest

from harness import ROOT, basic, run, write_htpasswd
from rig.cluster import eventually
from rig.release import CHART, SERVICE

pytestmark = pytest.mark.long

FIRST_RELEASE = "b67f671"


@pytest.fixture(scope="module")
def old_chart(registries, tmp_path_factory):
    """Its image is published as registry.example.com/old."""
    folder = tmp_path_factory.mktemp("old")
    run("git", "-C", ROOT, "-c", f"safe.directory={ROOT}", "archive", FIRST_RELEASE,
        "-o", folder / "source.tar")
    run("tar", "-xf", "source.tar", cwd=folder)
    run("meson", "setup", "build", "-Ddebug=false", "-Doptimization=1", cwd=folder)
    run("ninja", "-C", folder / "build", "registry/cli/stowage", timeout=600)
    registries.add_stowage("old", folder / "build/registry/cli/stowage", folder)
    return folder / "deploy/chart"


@pytest.mark.parametrize("replicas, port, reuse_values", [(1, 5000, False), (2, 5443, True)])
def test_an_upgrade_keeps_pushed_and_cached_images(cluster, registries, old_chart, release, node1,
                                                   node2, replicas, port, reuse_values):
    before = [node.runtime_files() for node in cluster.nodes]
    users = write_htpasswd(cluster.folder / "htpasswd", {"ci": "password"})
    release.add_secret("users", htpasswd=users.read_text())
    if replicas > 1:
        cluster.add_volume(node2)
    release.apply(
        chart=old_chart, image={"repository": "registry.example.com/old"}, replicas=replicas,
        htpasswdSecret="users", nodeConfig={"pauseImage": "registry.k8s.io/pause:3.10"},
        config={"auth": {"anonymous": "pull"}, "upstreams": ["nvcr.io"]})
    release.await_rollout().await_replicas()
    pushed = release.client(headers=basic("ci", "password")).push(
        f"team/app{replicas}", registries.make_app(), "1")
    cached = registries.add_app(f"nvcr.io/team/cached:{replicas}")
    cluster.run_pod(cached.reference, node2)
    assert registries.downloaders(cached) == {"cache"}

    if reuse_values:
        release.helm("upgrade", "stowage", CHART, "--reuse-values",
                     "--set", "image.repository=registry.example.com/stowage")
    else:
        release.apply(image={"repository": "registry.example.com/stowage"})
    release.await_rollout().await_replicas()

    # The client still trusts only the CA from before the upgrade.
    release.client(port, tls=True).pull(pushed)
    cluster.run_pod(f"{SERVICE}:{port}/{pushed.name}:1", node2)
    cluster.run_pod(cached.reference, node1)
    assert registries.upstream.bytes_sent(cached.layers[-1]) == cached.layers[-1].size
    eventually(lambda: f"{pushed.name}:1" in release.stowage("ls").stdout, "the image to be listed")

    release.uninstall()
    assert [node.runtime_files() for node in cluster.nodes] == before
