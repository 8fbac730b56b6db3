"""Pods start from split layers. With -s, this prints the time from `kubectl run` to Running.

STOWAGE_LAYER names a real .tar.gz layer to use. STOWAGE_NEW_CONTAINERD names a folder with
containerd 2.2.3 or later and its shim, which then runs on node2 and unpacks in parallel too.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest

from harness import MIB, OCI, Blob, Registry, make_layer, wait_until
from harness.runtimes import release_folder
from rig.cluster import TIMEOUT, eventually
from rig.network import HUB
from rig.node import WITH_CONFIG_PATH

LAYER = os.environ.get("STOWAGE_LAYER")
NEW_CONTAINERD = os.environ.get("STOWAGE_NEW_CONTAINERD")


def huge_layer():
    if not LAYER:
        return make_layer({f"data/{number}": os.urandom(8 * MIB) for number in range(17)})
    layer = Blob(Path(LAYER).read_bytes(), OCI.layer)
    with gzip.open(LAYER) as tar:
        layer.diff_id = "sha256:" + hashlib.file_digest(tar, "sha256").hexdigest()
    return layer


def install_runtime(node, folder):
    for name in "containerd", "containerd-shim-runc-v2":
        (node.root / "usr/local/bin" / name).unlink()
        shutil.copy(Path(folder, name), node.root / "usr/local/bin")
    node.restart_runtime()


@pytest.fixture
def node(node2):
    if NEW_CONTAINERD:
        node2.write("etc/containerd/config.toml", WITH_CONFIG_PATH + '[debug]\nlevel = "debug"\n')
        install_runtime(node2, NEW_CONTAINERD)
    yield node2
    if NEW_CONTAINERD:
        install_runtime(node2, release_folder("forky"))


@pytest.fixture
def distribution(cluster, tmp_path):
    registry = Registry(tmp_path, "distribution", cluster.ca.issue(HUB), host=HUB)
    yield registry.serve()
    registry.close()
    shutil.rmtree(tmp_path)


def idle_seconds():
    """Of the machine's cores on average, with the time spent waiting for the disk."""
    ticks = Path("/proc/stat").read_text().split()[4:6]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def start_pod(cluster, node, reference, form):
    """Returns the image's digest as the pod reports it, and removes both from the node."""
    def running():
        time.sleep(0.05)
        return cluster.pod("timed")["status"]["phase"] == "Running"

    os.sync()
    started, idle = time.monotonic(), idle_seconds()
    cluster.kubectl("run", "timed", f"--image={reference}", "--overrides", json.dumps(
        {"spec": {"nodeName": node.name, "terminationGracePeriodSeconds": 1}}))
    wait_until(running, "the pod to run", TIMEOUT)
    print(f"\n{form}: {time.monotonic() - started:.1f} s from kubectl run to Running, "
          f"{idle_seconds() - idle:.1f} s of them idle")

    image_id = cluster.pod("timed")["status"]["containerStatuses"][0]["imageID"]
    cluster.kubectl("delete", "pod", "timed")
    eventually(lambda: reference not in node.run("ctr", "-n", "k8s.io", "containers", "ls").stdout,
               "the container to be removed")
    node.remove_image(reference)
    return image_id.partition("@")[2]


@pytest.mark.long
def test_a_pod_starts_from_split_layers(cluster, registries, node, release, distribution):
    image = registries.add_app("nvcr.io/team/huge:1", layers=[huge_layer()])
    release.install(config={"extra_upstreams": {"nvcr.io": {"split_layers": True}},
                            "preload": [image.reference]})
    distribution.add("team/huge", image, "1")
    eventually(lambda: "zstd variant ready" in release.log(), "the variant", 600)
    assert "layer split" in release.log()
    release.await_cache_use(node)

    assert start_pod(cluster, node, f"{distribution.address}/team/huge:1",
                     "gzip from distribution") == image.digest
    variant = start_pod(cluster, node, image.reference, "split")
    assert variant != image.digest
    assert registries.downloaders(image) == {"cache"}

    if NEW_CONTAINERD:
        release.install(nodeConfig={"parallelUnpack": True, "restart": {"enabled": True}})
        eventually(node.restarts, "the agent to restart containerd")
        release.await_cache_use(node)
        assert b"max_concurrent_unpacks = 4" in node.runtime_files()["config.toml"]
        assert start_pod(cluster, node, image.reference, "split, parallel") == variant
        assert re.findall(r"image unpacked.*parallel=(\w+)", node.log("containerd"))[-1] == "true"
        assert len(node.restarts()) == 1 and not cluster.nodes[0].restarts()
