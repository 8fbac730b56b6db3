"""Five failures that clusters have met in the field, each ending with a pod that runs."""

import contextlib
import re
import threading

import pytest

from harness import MIB, Client, Registry, make_layer, need, run
from harness.launch import accepts
from rig.cluster import eventually, is_ready
from rig.network import HUB, HUB_NAMES, UPSTREAM, UPSTREAM_NAMES, dropping, start
from rig.node import PAUSE
from rig.release import SERVICE

pytestmark = pytest.mark.long

PUSHABLE = {"auth": {"anonymous": "push"}}


def test_a_plain_http_registry_on_a_bare_address(cluster, registries, release, node1, node2,
                                                 tmp_path):
    with contextlib.closing(Registry(tmp_path, host=UPSTREAM, port=5000)) as registry:
        theirs = registry.serve().push("gpu/app", registries.make_app([64 * MIB]), "1")
        reference = f"{registry.address}/gpu/app:1"
        cluster.await_event(cluster.start_pod(reference, node1),
                            "server gave HTTP response to HTTPS client")

        release.install(config=PUSHABLE | {
            "extra_upstreams": {registry.address: {"url": registry.url}}})

        cluster.run_pod(reference, node2)
        assert release.listed(reference)["digest"] == theirs.digest

    # Stowage in the registry's place: pushed to by HTTP, and pulled from by HTTPS.
    release.client().push("gpu/app", registries.make_app([64 * MIB]), "1")
    cluster.run_pod(f"{SERVICE}:5000/gpu/app:1", node2)


def test_a_reboot_with_a_new_address_while_dns_and_the_upstream_are_down(cluster, registries,
                                                                         release, node1, node2):
    release.install(config={"extra_upstreams": {"nvcr.io": {"tag_ttl": "1s"}}})
    image = registries.add_app("nvcr.io/team/survivor:1")
    cluster.run_pod(image.reference, node2)
    client, old_address = release.client(tls=True), release.pods("registry")[0]["status"]["podIP"]

    with dropping(cluster.network.hub, "input", "th dport 53", f"ip daddr {UPSTREAM}"):
        node1.power_off()
        node1.address = "10.200.0.111"
        cluster.route()
        node1.power_on()
        eventually(lambda: any(is_ready(pod) and pod["status"]["hostIP"] == node1.address
                               and pod["status"]["podIP"] != old_address
                               for pod in release.pods("registry")), "the cache to return")
        release.await_cache_use(node1)

        cluster.run_pod(image.reference, node1)
        client.get("/readyz").expect(200)


def test_only_the_cache_has_the_proxy(cluster, registries, release, node2, tmp_path):
    hub = cluster.network.hub
    hub.write_etc("hosts", f"{HUB} {' '.join(HUB_NAMES)}\n{UPSTREAM} {' '.join(UPSTREAM_NAMES)}\n")
    (tmp_path / "proxy.conf").write_text(f"Listen {HUB}\nPort 3128\nBasicAuth cache secret\n")
    release.add_secret("proxy", HTTPS_PROXY=f"http://cache:secret@{HUB}:3128")
    image = registries.add_app("nvcr.io/team/behind-proxy:1")

    with contextlib.ExitStack() as stack:
        start(stack, tmp_path / "proxy.log", *hub.prefix, need("tinyproxy"), "-d", "-c",
              tmp_path / "proxy.conf").wait_for(lambda: accepts(Client(HUB, 3128)), "the proxy")
        release.install(proxySecret="proxy")
        stack.enter_context(dropping(hub, "input", "iif bridge0 tcp dport 443"))
        node2.remove_image(PAUSE)

        cluster.run_pod(image.reference, node2)

    assert release.listed(PAUSE) and release.listed(image.reference)["digest"] == image.digest


@contextlib.contextmanager
def watching_disk(folder):
    """Gives a list that grows by the bytes in use, several times a second."""
    samples, stopped = [], threading.Event()

    def watch():
        while not stopped.wait(0.1):
            samples.append(int(run("du", "-sB1", folder, check=False).stdout.split()[0]))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        stopped.set()
        thread.join()


def test_a_full_cache_that_is_killed_mid_download(cluster, registries, release, node1, node2):
    release.install(config=PUSHABLE | {
        "max_size": "96MiB", "kubernetes": {"keep_pod_images": True, "interval": "1s"}})
    release.client().push("team/kept", registries.make_app([8 * MIB]), "1")
    in_use = registries.add_app("nvcr.io/team/still-running:1", layers=[8 * MIB])
    cluster.run_pod(in_use.reference, node2)
    eventually(lambda: release.listed(in_use.reference)["pinned"], "the image to be kept")
    interrupted = registries.add_app("nvcr.io/team/interrupted:1", layers=[24 * MIB])

    def container():
        return release.pods("registry")[0]["status"]["containerStatuses"][0]

    with watching_disk(release.volume) as samples:
        for _ in range(6):
            layer = registries.upstream.add("team/filler", make_layer(24 * MIB))
            release.client().pull(layer)
        gate = registries.upstream.pause_at(interrupted.layers[-1], 12 * MIB)
        pod = cluster.start_pod(interrupted.reference, node2)
        gate.await_hits()

        node1.run("ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL",
                  container()["containerID"].rpartition("/")[2])
        gate.open()

        eventually(lambda: cluster.pod(pod)["status"]["phase"] == "Running", "the pod to run")
        eventually(lambda: container()["restartCount"] and container()["ready"],
                   "the cache to return")
        release.await_cache_use(node1)
        cluster.run_pod(f"{SERVICE}:5000/team/kept:1", node1)
        with dropping(cluster.network.hub, "input", f"ip daddr {UPSTREAM}"):
            cluster.run_pod(in_use.reference, node1)

    assert 48 * MIB < max(samples) <= 96 * MIB
    release.stowage("verify")


def test_a_doubled_digest_is_refused_at_once_and_corrected(cluster, registries, release, node2):
    release.install()
    image = registries.add_app("nvcr.io/team/doubled:1")

    refusal = release.stowage("warm", f"{image.name}@sha256@{image.digest}", check=False)

    assert refusal.returncode == 2
    assert not registries.upstream.requests(lambda request: request.repo == "team/doubled")
    corrected = re.search(rf"{image.name}@sha256:[0-9a-f]{{64}}", refusal.stderr)[0]
    cluster.run_pod(corrected, node2)
    assert registries.downloaders(image) == {"cache"}
