"""Real runtimes unpack random stacks of layers whole and split, and get the same filesystem.

STOWAGE_SEED picks other stacks.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from harness import KIB, make_image, run
from layers import LATEST_TIME, filler, layer_of, random_stack, rare_stack
from variants import NEW_CONTAINERD, convert, use_new_containerd

LONG = os.environ.get("STOWAGE_LONG") == "1"
SEED = int(os.environ.get("STOWAGE_SEED", "1"))
STACKS = 4 if LONG else 2


def describe(node, mount_script, *arguments):
    """`mount_script` mounts an image, and names the folder in $tree."""
    script = f'{mount_script}; exec {sys.executable} -IS "$0" "$tree"'
    tree = json.loads(run(*node.prefix, "sh", "-ec", script,
                          Path(__file__).with_name("describe_tree.py"), *arguments,
                          env=node.env).stdout)
    for facts in tree.values():
        if facts["mtime"] > LATEST_TIME * 10**9:
            facts["mtime"] = "the time of unpacking"
    return tree


@pytest.fixture
def start_containerd(make_containerd, new_folder):
    def start(server, version, snapshotter, parallel=False):
        node = make_containerd(version, start=False)
        node.env["CONTAINERD_SNAPSHOTTER"] = snapshotter
        if parallel:
            use_new_containerd(node)
            with open(node.root / "etc/containerd/test.toml", "a") as config:
                config.write('[debug]\nlevel = "debug"\n'
                             '[plugins."io.containerd.transfer.v1.local"]\n'
                             "max_concurrent_unpacks = 4\n")
        node.start()

        def unpack(reference):
            node.pull(reference, "--plain-http")
            if parallel:
                node.process.wait_for_log("image unpacked.*parallel=true")
            # `images mount` makes a snapshot named for the folder, which 2.3 does not mount.
            return describe(node, 'tree=$2; ctr images mount "$1" "$tree" >&2; '
                            'ctr snapshots mounts "$tree" "$tree" | sh -e',
                            reference, new_folder("tree"))

        return unpack

    return start


@pytest.fixture
def start_podman(make_podman):
    def start(server, driver):
        node = make_podman()
        node.options = (f"--storage-driver={driver}", *node.options[1:])
        node.trust(server.address, server.ca_file)

        def unpack(reference):
            podman = f"podman {' '.join(node.options)}"
            return describe(node, f'tree=$({podman} image mount "$({podman} pull -q "$1")")',
                            reference)

        return unpack

    return start


RUNTIMES = {
    "containerd 2, overlayfs": ("start_containerd", "2", "overlayfs"),
    "containerd 1.6, native": ("start_containerd", "1.6", "native"),
    "podman, overlay": ("start_podman", "overlay"),
    "podman, vfs": ("start_podman", "vfs"),
}
if LONG:
    RUNTIMES["containerd 1.6, overlayfs"] = "start_containerd", "1.6", "overlayfs"
    RUNTIMES["containerd 1.7, overlayfs"] = "start_containerd", "1.7", "overlayfs"
if NEW_CONTAINERD:
    RUNTIMES["containerd, parallel"] = "start_containerd", "2", "overlayfs", True


@pytest.mark.parametrize("batch", range(3 if LONG else 1))
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_split_layers_unpack_to_the_same_filesystem(request, sealed, make_stowage, runtime, batch):
    server = make_stowage(split_layers_pushed=True,
                          limits={"min_part_size": "100KiB" if batch % 3 == 2 else "400KiB"})
    starter, *arguments = RUNTIMES[runtime]
    unpack = request.getfixturevalue(starter)(server, *arguments)
    compared = 0

    for number in range(4 * STACKS):
        seed = f"{SEED}, {runtime}, {batch}, {number}"
        stack = rare_stack() if batch == number == 0 else random_stack(
            seed, repeats=starter == "start_containerd")
        image = server.push(f"app{number}", make_image(stack), "v1")
        variant = convert(server, image)
        if len(variant.document["layers"]) == len(stack):
            continue

        whole = unpack(f"{server.address}/{image.name}@{image.digest}")
        split = unpack(f"{server.address}/{image.name}:v1")

        server.wait_for_log(f"method=GET path=/v2/{image.name}/blobs/"
                            f"{variant.document['config']['digest']}")
        assert len(whole) > 10
        assert split == whole, f"seed: {seed}"
        compared += 1
        if compared == STACKS:
            return
    pytest.fail("hardly any layer was split")


@pytest.mark.long
@pytest.mark.parametrize("store", ["classic", "containerd"])
def test_docker_pulls_a_split_image_and_lists_its_history(make_dockerd, make_stowage, store):
    server = make_stowage(split_layers_pushed=True, limits={"min_part_size": "360KiB"})
    convert(server, server.push("app", make_image([layer_of(filler()), KIB]), "v1"))
    docker, reference = make_dockerd(None, "28", store), f"{server.address}/app:v1"

    docker("pull", reference)

    steps = docker("history", "--no-trunc", "--format", "{{.CreatedBy}}", reference).stdout
    assert steps.splitlines() == [
        "test", *(f"stowage split_layers: part {n} of 3" for n in (3, 2)), "test"]
