"""One replica with most options on, which the tests share."""

import contextlib
import re
import time

import pytest

from harness import Reply, basic, make_layer, write_htpasswd
from rig.cluster import STALL, eventually
from rig.network import UPSTREAM, dropping
from rig.release import SERVICE

PRELOADED = "nvcr.io/nvidia/preloaded:1"
LOGINS = {"paid/app": basic("$oauthtoken", "key"), "private/app": basic("ann", "secret"),
          "passed/app": basic("bob", "secret")}


@pytest.fixture(scope="module")
def preloaded(registries):
    """It holds no program."""
    return registries.upstream.add_image("nvidia/preloaded", "1")


@pytest.fixture(scope="module")
def release(cluster, new_release, preloaded):
    with new_release() as release:
        users = write_htpasswd(cluster.folder / "htpasswd", {"ci": "password"})
        release.add_secret("users", htpasswd=users.read_text())
        release.add_secret("ngc", key="key")
        cluster.kubectl("label", "namespace", release.namespace,
                        "pod-security.kubernetes.io/enforce=restricted")
        yield release.install(
            htpasswdSecret="users", secrets=["ngc"], nodeConfig={"namespace": "agents"},
            prepull={"enabled": True, "nodeSelector": {"kubernetes.io/hostname": "node2"}},
            config={
                "auth": {"anonymous": "pull"}, "max_size": "900TiB",
                "extra_upstreams": {
                    "nvcr.io": {"username": "$oauthtoken", "password_file": "/run/secrets/ngc/key",
                                "complete_images": True},
                    "quay.io": {"passthrough": True, "tag_ttl": "1s"}},
                "preload": [PRELOADED], "preload_interval": "2s",
                "kubernetes": {"keep_pod_images": True, "interval": "1s"}})


@pytest.fixture
def logins(registries):
    """The repositories of LOGINS ask for theirs."""
    def guard(request):
        if request.headers.get("Authorization") != LOGINS[request.repo]["Authorization"]:
            return Reply.error(401, "UNAUTHORIZED", {"WWW-Authenticate": 'Basic realm="test"'})

    registries.upstream.hook(guard, lambda request: request.repo in LOGINS)


@contextlib.contextmanager
def stopped(registry):
    registry.stop()
    try:
        yield
    finally:
        registry.start()


def has_mirror(node):
    path = node.root / "etc/containerd/certs.d/nvcr.io/hosts.toml"
    return path.exists() and SERVICE in path.read_text()


def test_the_agents_namespace_is_created(cluster, release):
    labels = cluster.get("/api/v1/namespaces/agents")["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "privileged"
    assert [pod["metadata"]["namespace"] for pod in release.pods("node-config")] == ["agents"] * 2
    for node in cluster.nodes:
        release.await_cache_use(node)


def test_a_cap_larger_than_the_disk_is_warned_of(release):
    assert "WARNING: config.max_size (900TiB) is larger" in release.notes
    assert re.search(r"(?i)warn.*max_size", release.log())


def test_whoever_can_exec_administers_and_others_must_log_in(cluster, registries, release, node2):
    image = registries.make_app()
    release.client().post("/v2/team/app/blobs/uploads/").expect(401)
    release.client(headers=basic("ci", "password")).push("team/app", image, "1")
    cluster.run_pod(f"{SERVICE}:5000/team/app:1", node2)

    assert "team/app:1" in release.stowage("ls").stdout
    release.client().delete(f"/v2/team/app/manifests/{image.digest}").expect(401)
    release.stowage("rm", "127.0.0.1:5000/team/app:1")
    release.client().get("/v2/team/app/manifests/1").expect(404)


def test_a_login_for_one_upstream_keeps_the_other_defaults(cluster, registries, release, node2,
                                                           logins):
    cached = re.search(r"Registries that are cached: (.*)", release.notes)[1].split(", ")
    assert len(cached) == 8 and "Not cached" not in release.notes
    for reference in "nvcr.io/paid/app:1", "ghcr.io/free/app:1":
        image = registries.add_app(reference)
        cluster.run_pod(reference, node2)
        assert registries.downloaders(image) == {"cache"}


def test_a_private_image_that_bypasses_the_cache_names_passthrough(cluster, registries, release,
                                                                   node2, logins):
    image = registries.add_app("ghcr.io/private/app:1")
    cluster.kubectl("create", "secret", "docker-registry", "ann", "--docker-server=ghcr.io",
                    "--docker-username=ann", "--docker-password=secret")

    cluster.run_pod(image.reference, node2, imagePullSecrets=[{"name": "ann"}])

    assert registries.downloaders(image) == {"node"}
    assert re.search(r"passthrough", release.log())
    status = release.client(headers=basic("ci", "password")).get("/api/v1/status").expect(200)
    upstream, = [item for item in status.json()["upstreams"] if item["name"] == "ghcr.io"]
    assert "passthrough" in str(upstream.values())


def test_a_cached_private_image_is_served_in_an_outage_only_with_its_pull_secret(
        cluster, registries, release, node1, node2, logins):
    image = registries.add_app("quay.io/passed/app:1")
    for name, password in ("bob", "secret"), ("wrong", "guess"):
        cluster.kubectl("create", "secret", "docker-registry", name, "--docker-server=quay.io",
                        "--docker-username=bob", f"--docker-password={password}")
    cluster.run_pod(image.reference, node2, imagePullSecrets=[{"name": "bob"}])
    assert registries.downloaders(image) == {"cache"}

    with stopped(registries.upstream):
        for secrets in [], [{"name": "wrong"}]:
            pod = cluster.start_pod(image.reference, node1, imagePullSecrets=secrets)
            cluster.await_event(pod, "Failed to pull")
            cluster.delete(f"/api/v1/namespaces/default/pods/{pod}")
        cluster.run_pod(image.reference, node1, imagePullSecrets=[{"name": "bob"}])


def test_an_overwritten_file_is_repaired(cluster, registries, release, node2):
    started = time.monotonic()
    node2.write("etc/containerd/certs.d/nvcr.io/hosts.toml", 'server = "https://nvcr.io"\n')

    eventually(lambda: has_mirror(node2), "the repair", timeout=60)
    print(f"the file was repaired after {time.monotonic() - started:.1f} s")

    image = registries.add_app("nvcr.io/team/repaired:1")
    cluster.run_pod(image.reference, node2)
    assert registries.downloaders(image) == {"cache"}


def test_a_preloaded_image_is_pinned_pulled_to_matching_nodes_and_followed(
        registries, release, preloaded, node1, node2):
    assert PRELOADED in node2.images() and PRELOADED not in node1.images()
    assert registries.downloaders(preloaded) == {"cache"}
    assert release.listed(PRELOADED)["pinned"]

    moved = registries.upstream.add_image("nvidia/preloaded", "1")
    eventually(lambda: {"digest": moved.digest, "pinned": True, "complete": True}.items()
               <= release.listed(PRELOADED).items(), "the tag to be followed")


def test_a_pods_image_is_kept_for_as_long_as_it_runs(cluster, registries, release, node2):
    image = registries.add_app("nvcr.io/team/in-use:1")
    pod = cluster.run_pod(image.reference, node2)
    eventually(lambda: release.listed(image.reference)["pinned"], "the image to be kept")

    cluster.delete(f"/api/v1/namespaces/default/pods/{pod}")
    eventually(lambda: not release.listed(image.reference)["pinned"], "the image to be released")

    rights = cluster.kubectl("auth", "can-i", "--list", "--no-headers",
                             f"--as=system:serviceaccount:{release.namespace}:stowage").stdout
    assert [line.split() for line in rights.splitlines() if re.match(r"(?!selfsubject)\w", line)] \
        == [["pods", "[]", "[]", "[list]"]]


def test_a_new_node_gets_layers_in_an_outage_that_the_first_never_asked_for(
        cluster, registries, release, node1, node2):
    shared = make_layer()
    cluster.run_pod(registries.add_app("added.test/uncached:1", layers=[shared]).reference, node2)
    image = registries.add_app("nvcr.io/team/whole:1", layers=[shared, make_layer()])
    cluster.run_pod(image.reference, node2)
    eventually(lambda: release.listed(image.reference)["complete"], "the image to be completed")

    with dropping(cluster.network.hub, "input", f"ip daddr {UPSTREAM}"):
        cluster.run_pod(image.reference, node1)


def test_a_pods_event_says_why_the_upstream_failed(cluster, registries, release):
    with stopped(registries.upstream):
        pods = [cluster.start_pod("ghcr.io/team/unreachable:1", node) for node in cluster.nodes]
        for pod in pods:
            cluster.await_event(pod, "Failed to pull")

    for pod in pods:
        description = cluster.kubectl("describe", "pod", pod).stdout
        print(re.search(r"Failed to pull.*", description)[0])
        assert re.search(r"Stowage: upstream ghcr\.io: cannot reach.*connect", description)


def test_an_unreachable_cache_is_taken_out_and_put_back(cluster, registries, release, node1, node2):
    first, during, after = (registries.add_app(f"nvcr.io/team/{name}:1")
                            for name in ("first", "during", "after"))

    with dropping(node1.netns, "prerouting", "iif eth0"):
        started = time.monotonic()
        # This pull starts before the agent has noticed, so the runtime's dial timeout bounds it.
        early = cluster.start_pod(first.reference, node2)
        eventually(lambda: not has_mirror(node2), "the mirror to be taken out", timeout=20)
        print(f"the mirror was out after {time.monotonic() - started:.1f} s")
        print(f"a pull that started at once took {cluster.pull_time(early):.1f} s")
        assert cluster.pull_time(early) < STALL
        later = cluster.pull_time(cluster.run_pod(during.reference, node2))
        print(f"a pull that started after that took {later:.1f} s")
        assert later < STALL
        assert registries.downloaders(during) == {"node"}
        release.await_agent(node2, ready=False)

    release.await_agent(node2)
    cluster.run_pod(after.reference, node2)
    assert registries.downloaders(after) == {"cache"}


@pytest.mark.long
def test_containerd_1_waits_for_an_unreachable_cache_only_once(cluster, registries, release, node1):
    """It ignores dial_timeout, but reads hosts.toml again after it has resolved the tag."""
    image = registries.add_app("nvcr.io/team/old-runtime:1")
    release.await_cache_use(node1)

    with dropping(node1.netns, "input", "tcp sport 5000"):
        took = cluster.pull_time(cluster.run_pod(image.reference, node1))

    print(f"a pull that started at once on containerd 1.x took {took:.1f} s")
    assert took < 2 * STALL and registries.downloaders(image) == {"node"}


@pytest.mark.long
def test_a_name_that_leaves_preload_is_released(release):
    release.install(prepull={"enabled": False}, config={"preload": []})
    eventually(lambda: not release.listed(PRELOADED).get("pinned"), "the release of the image")
