"""From install to uninstall."""

import re

import pytest

from harness import ROOT, run
from rig.cluster import STALL, TIMEOUT, eventually, is_ready
from rig.node import CONTAINERD_CONFIG
from rig.release import CHART, SERVICE

OPERATORS_HOSTS = """\
# Ours.
server = "https://ghcr.io"

[host."https://added.test"]
  capabilities = ["pull"]
"""


def test_the_quick_start_runs_as_written_and_uninstalling_restores_the_nodes(
        cluster, registries, new_release, node1):
    section = (ROOT / "README.md").read_text().partition("\n## Kubernetes quick start\n")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    image = registries.add_app(re.search(r"--image[ =](\S+)", commands)[1])
    with new_release("stowage") as release:
        node1.write("etc/containerd/certs.d/ghcr.io/hosts.toml", OPERATORS_HOSTS)
        before = [node.runtime_files() for node in cluster.nodes]

        output = run("bash", "-exc", commands, env=cluster.env, cwd=ROOT, timeout=TIMEOUT).stdout

        assert registries.downloaders(image) == {"cache"}
        assert image.reference in output
        assert SERVICE.encode() in node1.runtime_files()["certs.d/ghcr.io/hosts.toml"]

        release.uninstall()

        assert [node.runtime_files() for node in cluster.nodes] == before
        later = registries.add_app("nvcr.io/team/after-uninstall:1")
        assert cluster.pull_time(cluster.run_pod(later.reference, node1)) < STALL
        assert registries.downloaders(later) == {"node"}


def test_a_runtime_that_ignores_the_files_is_reported_and_restarted_on_request(
        cluster, registries, release, node2):
    for node in cluster.nodes:
        node.write("etc/containerd/config.toml", CONTAINERD_CONFIG)
        node.restart_runtime()
    bypassing = registries.add_app("nvcr.io/team/bypassing:1")

    release.apply()

    for node in cluster.nodes:
        eventually(lambda: "restart" in release.ask_agent(node, "/readyz"), "the agent's reason")
        assert re.search(r"^stowage_node_uses_cache\{.*\} 0$", release.ask_agent(node, "/metrics"),
                         re.MULTILINE)
        assert "config_path" in cluster.log(release.agent(node))
    workload = cluster.run_pod(bypassing.reference, node2)
    assert registries.downloaders(bypassing) == {"node"}
    assert not any(map(is_ready, release.pods("node-config")))
    assert [node.restarts() for node in cluster.nodes] == [[], []]

    release.install(nodeConfig={"restart": {"enabled": True}})

    # Each restarted once, and the second only when the first was back.
    (_, first_end), (second_start, _) = sorted(
        restart for node in cluster.nodes for restart in node.restarts())
    assert first_end < second_start
    for node in cluster.nodes:
        image = registries.add_app(f"nvcr.io/team/{node.name}:1")
        cluster.run_pod(image.reference, node)
        assert registries.downloaders(image) == {"cache"}
    status, = cluster.pod(workload)["status"]["containerStatuses"]
    assert status["restartCount"] == 0 and "running" in status["state"]

    release.uninstall()
    for node in cluster.nodes:
        assert node.runtime_files() == {"config.toml": CONTAINERD_CONFIG.encode()}


@pytest.mark.long
def test_turning_the_agent_off_restores_the_nodes_but_restarting_it_does_not(cluster, release):
    before = [node.runtime_files() for node in cluster.nodes]
    release.install()

    def written():
        return [(node.root / "etc/containerd/certs.d/nvcr.io/hosts.toml").stat().st_mtime_ns
                for node in cluster.nodes]

    times = written()
    release.kubectl("rollout", "restart", "daemonset/stowage-nodes")
    release.await_rollout()
    assert written() == times

    release.apply(nodeConfig={"enabled": False})
    eventually(lambda: not release.pods("node-config"), "the agents to end")
    assert [node.runtime_files() for node in cluster.nodes] == before


@pytest.mark.long
def test_a_restart_that_fails_is_undone_and_stops_at_one_node(cluster, registries, release):
    services = {}
    for node in cluster.nodes:
        node.write("etc/containerd/config.toml", CONTAINERD_CONFIG)
        node.restart_runtime()
        # This containerd will not start on the changed config.
        services[node] = (node.root / "etc/services.d/containerd").read_text()
        node.write("etc/services.d/containerd",
                   "! grep -q config_path /etc/containerd/config.toml || exit\n" + services[node])

    def reporting(reason):
        return [node for node in cluster.nodes
                if f'reason="{reason}"' in release.ask_agent(node, "/metrics")]

    try:
        release.apply(nodeConfig={"restart": {"enabled": True}})
        failed, = eventually(lambda: reporting("restart_failed"), "a restart to fail")
        spared, = eventually(lambda: reporting("restart_waiting"), "the other node to wait")

        assert failed.runtime_files() == {"config.toml": CONTAINERD_CONFIG.encode()}
        cluster.run_pod(registries.add_app("nvcr.io/team/rolled-back:1").reference, failed)
        assert spared.restarts() == []
    finally:
        for node, service in services.items():
            node.write("etc/services.d/containerd", service)


@pytest.mark.long
@pytest.mark.parametrize("is_installed", [False, True], ids=["new", "behind-haproxy"])
def test_node_caches_are_turned_on_as_the_manual_says_and_off_again(
        cluster, registries, new_release, node2, is_installed):
    section = (ROOT / "docs/kubernetes.md").read_text().partition("## Run a cache on every node")[2]
    commands = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    with new_release("stowage") as release:
        if is_installed:
            cluster.add_volume(node2)
            release.install(replicas=2).await_replicas()
        before = [node.runtime_files() for node in cluster.nodes]

        run("bash", "-exc", commands, env=cluster.env, cwd=ROOT, timeout=TIMEOUT)

        release.await_rollout().await_peers("node-cache")
        image = registries.add_app(f"nvcr.io/team/on-every-node:{is_installed}")
        for command in "pin", "doctor":
            release.kubectl("exec", "daemonset/stowage-node-cache", "--", "stowage", command,
                            image.reference)
        for node in cluster.nodes:
            assert list((node.root / "var/lib/stowage-node").rglob(image.layers[-1].digest[7:]))
            assert b"127.0.0.1:5090" in node.runtime_files()["certs.d/nvcr.io/hosts.toml"]
        cluster.run_pod(image.reference, node2)
        assert registries.upstream.bytes_sent(image.layers[-1]) == image.layers[-1].size

        release.helm("upgrade", "stowage", CHART, "--reuse-values", "--set=nodeCache.enabled=false")
        eventually(lambda: [node.runtime_files() for node in cluster.nodes] == before,
                   "the nodes' files to be as they were", timeout=60)
