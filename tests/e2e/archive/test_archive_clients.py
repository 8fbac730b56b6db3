"""Real tools read what Stowage exports, and Stowage imports what they save."""

import pytest

from archives import layout, pack, referrer_of, results, signature_tag
from harness import DOCKER, OCI, Blob, files_of, make_image, make_index, run
from harness.content import NATIVE

NAME = "registry.test/app:v1"

# test_air_gap_guide.py covers one version of each in every run.
pytestmark = pytest.mark.long


@pytest.fixture
def export(sealed, make_stowage, tmp_path):
    """export(output, *flags) gives one platform of a signed index. Returns the index."""
    def write(output, *flags, types=OCI):
        index = make_index([NATIVE, "linux/s390x"], types)
        signature = make_image([Blob(b"{}", "application/vnd.dev.cosign.simplesigning.v1+json")])
        server = make_stowage()
        results(server, "import", pack(tmp_path / "source.tar", layout({
            NAME: index, f"registry.test/app:{signature_tag(index)}": signature,
            None: referrer_of(index)})))
        results(server, "export", NAME, "--platform", NATIVE, "--output", output, *flags)
        return index

    return write


@pytest.mark.parametrize("version", ["1.6", "1.7", "2"])
def test_ctr_imports_and_exports(export, make_containerd, make_stowage, version, tmp_path):
    index = export(tmp_path / "a.tar")
    ctr = make_containerd(version)
    ctr("images", "import", *(["--local"] if version == "2" else []), tmp_path / "a.tar")
    assert ctr.digest(NAME) == index.digest
    assert ctr.files(NAME) == files_of(index.children[0])

    ctr("images", "export", tmp_path / "b.tar", NAME)
    server = make_stowage()
    assert results(server, "import", tmp_path / "b.tar")[0]["digest"] == index.digest
    server.pull(index.children[0].at("registry.test/app"))


def test_skopeo_reads_each_form_and_its_own_are_imported(export, skopeo, make_stowage, tmp_path):
    server = make_stowage()
    for output, source, target, types in [
            ("a.tar", "oci-archive:{}:v1", "oci-archive", OCI),
            ("folder", "oci:{}:v1", "oci", OCI),
            ("b.tar", "docker-archive:{}", "docker-archive", DOCKER)]:
        image = export(tmp_path / output, types=types).children[0]
        skopeo("copy", source.format(tmp_path / output), f"{target}:{tmp_path / target}:{NAME}")
        (line,) = results(server, "import", tmp_path / target)
        manifest = server.get("/v2/registry.test/app/manifests/v1").json()
        assert manifest["config"]["digest"] == image.config.digest
        assert line["digest"] == image.digest or types == DOCKER


@pytest.mark.parametrize("version, image_store",
                         [("20", "classic"), ("28", "classic"), ("28", "containerd")])
def test_docker_loads_and_saves(export, make_dockerd, make_stowage, version, image_store, tmp_path):
    index = export(tmp_path / "a.tar")
    image = index.children[0]
    docker = make_dockerd(None, version, image_store)
    loaded = docker("load", "-i", tmp_path / "a.tar")
    assert f"Loaded image: {NAME}" in loaded.stdout and "rror" not in loaded.stdout + loaded.stderr
    image_id = docker.image_id(NAME)
    assert image_id == (index.digest if image_store == "containerd" else image.config.digest)

    docker("save", "-o", tmp_path / "b.tar", NAME)
    server = make_stowage()
    assert results(server, "import", tmp_path / "b.tar")[0]["image"] == NAME
    docker("rmi", NAME)
    docker("pull", f"{server.address}/{NAME}")
    assert docker.image_id(f"{server.address}/{NAME}") == image_id


def test_what_crane_podman_and_oras_save_is_imported(registry, podman, oras, make_stowage,
                                                     containerd, tmp_path):
    image = registry.push("app", make_image(), "v1")
    sbom = registry.push("app", referrer_of(image))
    source = f"{registry.address}/app:v1"
    server = make_stowage()
    podman.load(image, NAME)
    podman("save", "-o", tmp_path / "podman", NAME)
    for kind in "tarball", "legacy", "oci":
        run("crane", "pull", "--format", kind, source, tmp_path / kind, env={"HOME": tmp_path})
    for kind in "podman", "tarball", "legacy", "oci":
        results(server, "import", tmp_path / kind, "--name", f"registry.test/app:{kind}")
        containerd.mirror("registry.test", server.url)
        containerd.pull(f"registry.test/app:{kind}")
        assert containerd.files(f"registry.test/app:{kind}") == files_of(image)

    server.push("signed", image, "v1")
    server.push("signed", sbom)
    oras("copy", "--recursive", "--from-plain-http", "--to-oci-layout",
         f"{server.address}/signed:v1", f"{tmp_path}/oras:v1")
    results(server, "import", tmp_path / "oras", "--name", "registry.test/oras")
    found = oras("discover", "--plain-http", "--format=json",
                 f"{server.address}/registry.test/oras:v1")
    assert sbom.digest in found.stdout
