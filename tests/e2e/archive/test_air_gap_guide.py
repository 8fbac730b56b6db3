"""Runs the commands of docs/air-gap.md, in their order."""

import re

import yaml

from archives import docker_save, listed, pack
from harness import BINARY, ROOT, files_of, make_image, make_index, run, write_htpasswd
from harness.process import clean_env

CUDA, PAUSE = "nvcr.io/nvidia/cuda:12", "docker.io/rancher/mirrored-pause:3.6"


def blocks(language):
    guide = (ROOT / "docs/air-gap.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", guide, re.DOTALL)


def test_the_guide(sealed, make_stowage, origin, containerd, docker, skopeo, tmp_path):
    def shell(script, server, tool=None):
        env = {"PATH": f"{BINARY.parent}:{clean_env()['PATH']}", "STOWAGE_SERVER": server.url,
               "PASSWORD": "pw"}
        return run(*(tool.prefix if tool else []), "bash", "-eo", "pipefail", "-c", script,
                   cwd=tmp_path, env=(tool.env if tool else {}) | env)

    export, load, node, others, tools, push = blocks("sh")
    cuda = origin.add("nvidia/cuda", make_index(), "12")
    ubuntu, pause = origin.add_image("library/ubuntu", "24.04"), make_image()
    upstreams = {host: origin.upstream() for host in ("nvcr.io", "docker.io")}
    (tmp_path / "images.txt").write_text(f"{CUDA}\nubuntu:24.04\n")
    run("zstd", pack(tmp_path / "k3s-airgap-images-amd64.tar", docker_save(pause, PAUSE)))
    shell(export, make_stowage(upstreams=upstreams))

    origin.fail(503)
    asked = len(origin.requests())
    sealed.add_address("10.0.0.5")
    server = make_stowage(upstreams=upstreams, listen="0.0.0.0:5000", default_upstream="docker.io")
    assert CUDA in shell(load, server).stdout
    shell(node.replace("--write /", f"--write {containerd.root}"), server)
    shell(others, server)
    assert listed(server) == {CUDA, PAUSE, "docker.io/library/ubuntu:24.04"}

    containerd.pull(CUDA, "--platform=linux/amd64")
    assert containerd.digest(CUDA) == cuda.digest
    containerd.pull(PAUSE)
    assert containerd.files(PAUSE) == files_of(pause)
    # As a mirror of dockerd, which names no host.
    docker("pull", f"{server.address}/library/ubuntu:24.04")
    assert docker.image_id(f"{server.address}/library/ubuntu:24.04") == ubuntu.config.digest
    assert len(origin.requests()) == asked

    for line, tool in zip(tools.splitlines(), [containerd, docker, skopeo], strict=True):
        shell(line, server, tool)
    assert cuda.digest in containerd("--namespace=k8s.io", "images", "list").stdout
    assert docker.image_id(CUDA) == cuda.children[0].config.digest

    write_htpasswd(server.folder / "users", {"mirror": "pw"})
    server.restart(**yaml.safe_load(*blocks("yaml")))
    skopeo.trust("10.0.0.5:5000", server.ca_file)
    shell(push, server, skopeo)
    server.pull(cuda.children[0].at("nvcr.io/nvidia/cuda", "stable"))
