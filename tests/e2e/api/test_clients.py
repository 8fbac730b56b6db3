"""Real clients, pulling through the cache from distribution and pushing to the local registry."""

import json
import re

import pytest

from harness import (
    DOCKER, KIB, MIB, OCI, basic, digest_of, files_of, in_parallel, make_image, make_index, need,
    read_tree, run, wait_until, write_htpasswd, write_layout,
)
from harness.content import NATIVE

LOGIN = {"ci": "correct horse"}


def assert_fetched_once(registry, image):
    for layer in image.layers:
        wait_until(lambda: registry.bytes_sent(layer) >= layer.size, "the access log")
        assert registry.bytes_sent(layer) == layer.size


def assert_holds(stowage, name, tag, image):
    """The tag names `image`, though a client may have compressed its layers anew."""
    manifest = stowage.get(f"/v2/{name}/manifests/{tag}").expect(200).json()
    assert manifest["config"]["digest"] == image.config.digest
    assert len(manifest["layers"]) == len(image.layers)
    for entry in manifest["config"], *manifest["layers"]:
        body = stowage.get(f"/v2/{name}/blobs/{entry['digest']}").expect(200).body
        assert digest_of(body) == entry["digest"]


@pytest.fixture
def guarded(make_stowage, tmp_path):
    """A server where anyone pulls and only LOGIN pushes."""
    return make_stowage(auth={"htpasswd": write_htpasswd(tmp_path / "users", LOGIN),
                              "anonymous": "pull"})


@pytest.fixture
def lan_address(sealed, make_netns):
    """An address of this host that is not loopback's."""
    sealed.link(make_netns(), ["10.77.0.1/24"], ["10.77.0.2/24"])
    return "10.77.0.1"


# Through the cache.

@pytest.mark.parametrize("types", [DOCKER, OCI], ids=["docker", "oci"])
def test_containerd_pulls_over_tls_cold_then_warm(make_registry, make_stowage, make_containerd,
                                                  types):
    registry = make_registry(tls=True)
    image = make_image([20 * MIB, KIB], types)
    index = registry.add("gpu/cuda", make_index([image, "linux/s390x"], types), "12")
    stowage = make_stowage(registry)
    reference = "registry.test/gpu/cuda:12"

    def pull_on_a_new_node():
        node = make_containerd()
        node.mirror(registry.name, f"https://{stowage.address}", stowage.ca_file)
        node.pull(reference, "--platform", NATIVE)
        assert node.digest(reference) == index.digest
        assert node.files(reference) == files_of(image)

    pull_on_a_new_node()
    assert_fetched_once(registry, image)
    registry.stop()
    pull_on_a_new_node()


@pytest.mark.concurrent
def test_three_containerd_nodes_cost_one_copy(registry, make_stowage, make_containerd):
    image = registry.add("gpu/cuda", make_image([8 * MIB, MIB]), "12")
    stowage = make_stowage(registry)
    nodes = [make_containerd() for _ in range(3)]
    for node in nodes:
        node.mirror(registry.name, f"https://{stowage.address}", stowage.ca_file)

    in_parallel(lambda node: node.pull("registry.test/gpu/cuda:12"), nodes)

    assert_fetched_once(registry, image)


def test_containerd_falls_back_for_a_host_that_is_not_configured(registry, stowage, containerd):
    image = registry.add("app", make_image(), "v1")
    containerd.mirror(registry.name, stowage.url, fallback=registry.url)

    containerd.pull("registry.test/app:v1")

    assert containerd.digest("registry.test/app:v1") == image.digest
    stowage.wait_for_log(r"status=404 .*registry\.test")


def test_skopeo_copies_every_platform_from_an_upstream_with_a_login(make_registry, make_stowage,
                                                                    skopeo, tmp_path):
    registry = make_registry(tls=True, users=LOGIN)
    index = registry.add("team/app", make_index(), "v1")
    stowage = make_stowage(upstreams={
        registry.name: registry.upstream(username="ci", password=LOGIN["ci"])})
    skopeo.trust(stowage.address, stowage.ca_file)

    skopeo("copy", "--all", f"docker://{stowage.address}/{index.name}:v1", f"dir:{tmp_path}/copy")
    tags = skopeo("list-tags", f"docker://{stowage.address}/{index.name}").stdout

    assert set(read_tree(tmp_path / "copy").values()) >= {part.data for part in index.walk()}
    assert json.loads(tags)["Tags"] == ["v1"]


def test_podman_pulls_through_a_mirror(registry, make_stowage, podman):
    image = registry.add("team/app", make_image([MIB, KIB]), "v1")
    stowage = make_stowage(registry)
    podman.mirror(registry.name, f"{stowage.address}/{registry.name}")
    podman.trust(stowage.address, stowage.ca_file)

    podman("pull", "registry.test/team/app:v1")

    assert podman.files("registry.test/team/app:v1") == files_of(image)
    assert_fetched_once(registry, image)


def test_dockerd_pulls_through_a_mirror_and_by_prefix(make_registry, make_stowage, make_dockerd):
    hub = make_registry("docker.io")
    official = hub.add("library/ubuntu", make_image([MIB, KIB], DOCKER), "24.04")
    other = hub.add("team/app", make_image(), "v1")
    stowage = make_stowage(hub, default_upstream="docker.io")
    docker = make_dockerd({"registry-mirrors": [f"https://{stowage.address}"]})
    docker.trust(stowage.address, stowage.ca_file)

    for reference, image in ("ubuntu:24.04", official), (f"{stowage.address}/{other.name}:v1",
                                                         other):
        docker("pull", reference)

        assert docker.image_id(reference) == image.config.digest
        assert_fetched_once(hub, image)


# To the local registry and back.

@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_engine_pushes_and_pulls(sealed, request, stowage, engine):
    client = request.getfixturevalue(engine)
    image, reference = make_image([3 * MIB, KIB]), f"{stowage.address}/team/app:v1"
    client.trust(stowage.address, stowage.ca_file)
    client.load(image, reference)

    client("push", reference)
    client("tag", reference, f"{stowage.address}/team/copy:v1")
    client("push", f"{stowage.address}/team/copy:v1")
    client("rmi", reference, f"{stowage.address}/team/copy:v1")
    client("pull", reference)

    assert client.image_id(reference) == image.config.digest
    assert_holds(stowage, "team/app", "v1", image)
    assert_holds(stowage, "team/copy", "v1", image)


def test_skopeo_pushes_pulls_and_deletes(stowage, skopeo, tmp_path):
    index, reference = make_index(), f"docker://{stowage.address}/team/app:v1"
    skopeo.trust(stowage.address, stowage.ca_file)

    skopeo("copy", "--all", f"oci:{write_layout(tmp_path / 'source', index)}", reference)
    stowage.pull(index.at("team/app", "v1"))
    skopeo("copy", "--all", reference, f"dir:{tmp_path}/copy")
    skopeo("delete", reference)

    assert set(read_tree(tmp_path / "copy").values()) >= {part.data for part in index.walk()}
    assert stowage.get("/v2/team/app/manifests/v1").status == 404


def test_containerd_pushes_and_pulls(stowage, make_containerd):
    image, reference = make_image([3 * MIB, KIB]), f"{stowage.address}/team/app:v1"
    builder, node = make_containerd(), make_containerd()
    builder.load(image, reference)

    builder.push(reference, "--plain-http")
    node.mirror(stowage.address, f"https://{stowage.address}", stowage.ca_file)
    node.pull(reference)

    assert node.digest(reference) == builder.digest(reference)
    assert node.files(reference) == files_of(image)


def test_containerd_pulls_by_the_name_of_a_published_port(stowage, containerd):
    """kind's recipe for a local registry."""
    image = stowage.push("app", make_image(), "1")
    containerd.mirror("localhost:5001", stowage.url)

    containerd.pull("localhost:5001/app:1")

    assert containerd.digest("localhost:5001/app:1") == image.digest


def test_oras_attaches_and_discovers_an_artifact(stowage, oras, tmp_path):
    stowage.push("team/app", make_image(), "v1")
    repository, trust = f"{stowage.address}/team/app", ("--ca-file", stowage.ca_file)
    (tmp_path / "sbom.json").write_text('{"packages": []}')

    attached = oras("attach", *trust, "--artifact-type", "application/vnd.example.sbom",
                    f"{repository}:v1", "sbom.json", cwd=tmp_path).stdout
    digest = re.search(r"Digest: (\S+)", attached)[1]
    found = oras("discover", *trust, "--format", "json", f"{repository}:v1").stdout
    filtered = oras("discover", *trust, "--format", "json", "--artifact-type", "other/type",
                    f"{repository}:v1").stdout
    oras("pull", *trust, "--output", tmp_path / "out", f"{repository}@{digest}")

    assert digest in found and digest not in filtered
    assert read_tree(tmp_path / "out") == {"sbom.json": b'{"packages": []}'}
    # A client that finds no referrers API keeps its own list under another tag.
    assert stowage.get("/v2/team/app/tags/list").json()["tags"] == ["v1"]


def test_helm_pushes_and_pulls_a_chart(stowage, helm, tmp_path):
    trust = "--ca-file", stowage.ca_file
    helm("create", tmp_path / "demo")
    helm("package", tmp_path / "demo", "--version", "1.2.3", "--destination", tmp_path)
    (tmp_path / "out").mkdir()

    helm("push", *trust, tmp_path / "demo-1.2.3.tgz", f"oci://{stowage.address}/charts")
    helm("pull", *trust, f"oci://{stowage.address}/charts/demo", "--destination", tmp_path / "out")

    assert read_tree(tmp_path / "out") == {
        "demo-1.2.3.tgz": (tmp_path / "demo-1.2.3.tgz").read_bytes()}


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_anonymous_pull_with_authenticated_push(sealed, request, guarded, engine):
    client = request.getfixturevalue(engine)
    image, reference = make_image(), f"{guarded.address}/team/app:v1"
    client.trust(guarded.address, guarded.ca_file)
    client.load(image, reference)
    login = "login", "--username", "ci", "--password-stdin", guarded.address

    refused = client("push", reference, check=False)
    wrong = client(*login, input="wrong", check=False)
    client(*login, input=LOGIN["ci"])
    client("push", reference)
    client("logout", guarded.address)
    client("rmi", reference)
    client("pull", reference)

    assert refused.returncode != 0 and re.search("unauthorized|denied", refused.stderr)
    assert wrong.returncode != 0
    assert client.image_id(reference) == image.config.digest


@pytest.fixture
def closed(make_stowage, tmp_path, origin):
    """A server where nothing is open, so that each request depends on its token's scopes."""
    return make_stowage(origin, auth={"htpasswd": write_htpasswd(tmp_path / "users", LOGIN)})


def test_tools_get_the_scopes_that_they_need(skopeo, oras, helm, closed, tmp_path):
    host, user = closed.address, basic("ci", LOGIN["ci"])
    closed.push("team/app", make_image(), "v1", headers=user)
    (tmp_path / "config.json").write_text(
        json.dumps({"auths": {host: {"auth": user["Authorization"][6:]}}}))
    env = {"DOCKER_CONFIG": tmp_path, "SSL_CERT_FILE": closed.ca_file,
           "REGISTRY_AUTH_FILE": tmp_path / "config.json",
           "HELM_REGISTRY_CONFIG": tmp_path / "config.json"}

    def crane(*arguments):
        return run(need("crane"), *arguments, env=env).stdout

    crane("copy", f"{host}/team/app:v1", f"{host}/by/crane:v1")
    skopeo("copy", f"docker://{host}/team/app:v1", f"docker://{host}/by/skopeo:v1", env=env)
    oras("copy", "--from-ca-file", closed.ca_file, "--to-ca-file", closed.ca_file,
         f"{host}/team/app:v1", f"{host}/by/oras:v1", env=env)
    helm("create", tmp_path / "demo")
    helm("package", tmp_path / "demo", "--version", "1.0.0", "--destination", tmp_path)
    helm("push", "--ca-file", closed.ca_file, tmp_path / "demo-1.0.0.tgz", f"oci://{host}/by",
         env=env)
    assert crane("catalog", host).split() == ["by/crane", "by/demo", "by/oras", "by/skopeo",
                                              "team/app"]
    assert closed.wait_for_log(r"method=POST path=/v2/by/crane/blobs/uploads/ status=201")

    crane("delete", f"{host}/by/crane:v1")
    skopeo("delete", f"docker://{host}/by/skopeo:v1", env=env)
    oras("manifest", "delete", "--force", "--ca-file", closed.ca_file, f"{host}/by/oras:v1",
         env=env)
    for tool in "crane", "skopeo", "oras":
        closed.get(f"/v2/by/{tool}/manifests/v1", headers=user).expect(404)


@pytest.mark.parametrize("path", ["", "/v2/origin.test"], ids=["by ns", "by path"])
def test_containerd_gets_the_scopes_for_a_mirror(containerd, closed, origin, path):
    image = origin.add_image("team/app", "v1")
    containerd.write(f"etc/containerd/certs.d/{origin.name}/hosts.toml", f"""
        server = "{closed.url}"
        [host."{closed.url}{path}"]
        override_path = {json.dumps(bool(path))}""")

    containerd.pull("origin.test/team/app:v1", "--user", f"ci:{LOGIN['ci']}")

    assert containerd.digest("origin.test/team/app:v1") == image.digest
    assert "scopes lack" not in closed.log


@pytest.mark.parametrize("engine", ["docker", "podman", "containerd"])
def test_new_repository_whose_layers_the_default_upstream_has(sealed, request, registry,
                                                              make_stowage, engine):
    """The client's HEAD finds each blob upstream, so it may send nothing but the manifest."""
    client = request.getfixturevalue(engine)
    image = registry.add("team/app", make_image([MIB, KIB], DOCKER), "theirs")
    stowage = make_stowage(registry, default_upstream=registry.name)
    theirs, ours = f"{registry.address}/team/app:theirs", f"{stowage.address}/team/app:ours"

    if engine == "containerd":
        client.pull(theirs, "--plain-http")
        client("images", "tag", theirs, ours)
        client.push(ours, "--plain-http")
    else:
        flags = ["--tls-verify=false"] if engine == "podman" else []
        client("pull", *flags, theirs)
        client("tag", theirs, ours)
        client("push", *flags, ours)
    registry.stop()
    stowage.restart(default_upstream=None)

    assert_holds(stowage, "team/app", "ours", image)


# A plain-HTTP registry on a bare address, and a node that asks in HTTPS.

def assert_fails_against_plain_http(containerd, reference):
    failure = containerd.pull(reference, check=False)
    assert failure.returncode != 0
    assert "server gave HTTP response to HTTPS client" in failure.stderr


def test_https_node_reaches_a_plain_registry_through_stowage(lan_address, make_registry,
                                                             make_stowage, containerd):
    registry = make_registry(host=lan_address)
    image = registry.push("gpu/cuda", make_image([MIB]), "12")
    reference = f"{registry.address}/gpu/cuda:12"
    assert_fails_against_plain_http(containerd, reference)

    stowage = make_stowage(listen=f"{lan_address}:0",
                           upstreams={registry.address: registry.upstream()})
    containerd.mirror(registry.address, f"https://{stowage.address}", stowage.ca_file)
    containerd.pull(reference)

    assert containerd.files(reference) == files_of(image)


def test_stowage_in_place_of_a_plain_registry_answers_both_schemes(lan_address, make_registry,
                                                                   make_stowage, make_containerd,
                                                                   ca):
    registry = make_registry(host=lan_address)
    image = registry.push("gpu/cuda", make_image([MIB]), "12")
    reference = f"{registry.address}/gpu/cuda:12"
    secure, plain = make_containerd(), make_containerd()
    secure.mirror(registry.address, f"https://{registry.address}", ca.cert)
    plain.mirror(registry.address, f"http://{registry.address}")
    assert_fails_against_plain_http(secure, reference)

    registry.close()
    stowage = make_stowage(listen=f":{registry.port}", tls={"ca_cert": ca.cert, "ca_key": ca.key})
    stowage.push("gpu/cuda", image, "12")

    for node in secure, plain:
        node.pull(reference)
        assert node.files(reference) == files_of(image)
