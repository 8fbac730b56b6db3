"""node-config --watch keeps a node's files right, and says whether the runtime uses them."""

import http.server
import json
import re
import shlex
import shutil
import ssl
import threading

import pytest

from harness import BINARY, Client, need, run_stowage, wait_until
from harness.node_files import CONFIG, HOSTS, K3S, configure, snapshot, undo, write
from harness.status import status

IMAGE = "origin.test/app:latest"
CA = "etc/containerd/certs.d/stowage-ca.crt"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/team/leases/turn"
DAEMONSET = "/apis/apps/v1/namespaces/team/daemonsets/nodes"


class Agent:
    def __init__(self, process):
        self.process = process
        self.client = Client("127.0.0.1", int(process.wait_for_log(r"listening port=(\d+)")[1]))

    def metrics(self):
        return self.client.get("/metrics").body.decode()

    def wait_for(self, reason):
        """Waits for a reason, and returns the reply of /readyz, which has to agree with it."""
        self.process.wait_for(lambda: f'reason="{reason}"' in self.metrics(), reason)
        is_ready = reason in ("ok", "unverified")
        assert f'reason="{reason}"}} {int(is_ready)}\n' in self.metrics()
        return self.client.get("/readyz").expect(200 if is_ready else 503).body.decode()

    def stop(self):
        assert self.process.stop() == 0, self.process.log


class Kubernetes(http.server.ThreadingHTTPServer):
    """As much of the API as the agent uses: GET, and PUT with a resourceVersion."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self, status, value):
            self.send_response(status)
            self.send_header("Content-Length", len(body := json.dumps(value).encode()))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            assert self.headers["Authorization"] == "Bearer secret"
            found = self.server.objects.get(self.path, 404)
            self.answer(*((found, {}) if isinstance(found, int) else (200, found)))

        def do_PUT(self):
            value = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with self.server.lock:
                if value["metadata"] != self.server.objects[self.path]["metadata"]:
                    return self.answer(409, {})
                value["metadata"]["resourceVersion"] += "1"
                self.server.objects[self.path] = value
            self.answer(200, value)

    def __init__(self, ca, folder):
        super().__init__(("127.0.0.1", 0), self.Handler)
        context, certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ca.issue()
        context.load_cert_chain(certificate.cert, certificate.key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.lock = threading.Lock()
        self.objects = {LEASE: {"metadata": {"resourceVersion": "1"}, "spec": {}},
                        DAEMONSET: {"metadata": {}}}
        account = "secrets/kubernetes.io/serviceaccount"
        write(folder, {f"{account}/token": "secret\n", f"{account}/namespace": "team",
                       f"{account}/ca.crt": ca.cert.read_text()})
        self.pod = ["unshare", "--mount", "sh", "-c",
                    f'mount -n --bind {shlex.quote(str(folder))} /run && exec "$@"', "sh", "env",
                    "KUBERNETES_SERVICE_HOST=127.0.0.1",
                    f"KUBERNETES_SERVICE_PORT={self.server_port}"]

    @property
    def holder(self):
        return self.objects[LEASE]["spec"].get("holderIdentity")


@pytest.fixture
def kubernetes(sealed, cleanup, ca, new_folder):
    api = cleanup.enter_context(Kubernetes(ca, new_folder("run")))
    threading.Thread(target=api.serve_forever, daemon=True).start()
    cleanup.callback(api.shutdown)
    return api


@pytest.fixture
def root(new_folder):
    return new_folder("node")


@pytest.fixture
def watch(spawn, cleanup):
    def start(server, root, *flags, runtime="containerd", prefix=()):
        agent = Agent(spawn(*prefix, BINARY, "node-config", runtime, "--write", root, "--watch",
                            "--server", server.url, "--listen", "127.0.0.1:0", *flags))
        cleanup.callback(agent.client.disconnect_all)
        cleanup.callback(agent.stop)
        return agent

    return start


def text_of(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def install_systemctl(root):
    """Gives a node a systemctl that notes its arguments, and exits when told with which status."""
    (root / "bin").mkdir()
    shutil.copy(need("busybox"), root / "bin/sh")
    (root / "bin/sleep").symlink_to("sh")
    write(root, {"bin/systemctl": '#!/bin/sh\necho "$@" >>/calls\n'
                 'for i in $(seq 400); do [ -s /status ] && exit $(cat /status); sleep 0.1; done'})
    (root / "bin/systemctl").chmod(0o755)
    for applet in "cat", "seq":
        (root / "bin" / applet).symlink_to("sh")


@pytest.mark.concurrent
def test_files_that_others_spoil_are_repaired(watch, stowage, root):
    agent = watch(stowage, root)
    assert "cannot be asked" in agent.wait_for("unverified")
    right = {path: text_of(root / path) for path in (HOSTS, CA)}

    write(root, {HOSTS: "not TOML", CONFIG: "version = 2\n"})
    (root / CA).unlink()

    wait_until(lambda: "config_path" in text_of(root / CONFIG)
               and all(text_of(root / path) == text for path, text in right.items()))
    assert "stowage_node_repairs_total 0" not in agent.metrics()
    agent.stop()
    assert text_of(root / HOSTS) == right[HOSTS]
    undo("containerd", root)
    assert (text_of(root / HOSTS), text_of(root / CONFIG)) == ("not TOML", "version = 2\n")


def test_the_server_hears_when_the_node_bypasses_it(watch, stowage, root):
    (root / CONFIG).mkdir(parents=True)
    watch(stowage, root, prefix=["env", "NODE_NAME=gpu-7"])

    [node] = wait_until(lambda: status(stowage)["nodes"]["problems"])

    assert (node["name"], node["runtime"], node["reason"]) == ("gpu-7", "containerd", "files_wrong")
    assert CONFIG in node["detail"]
    (root / CONFIG).rmdir()
    wait_until(lambda: status(stowage)["nodes"]
               == {"count": 1, "bypassing": 0, "silent": 0, "problems": []})


def test_new_upstreams_and_a_new_ca_reach_the_node(watch, stowage, origin, root):
    watch(stowage, root).wait_for("unverified")
    stowage.stop()
    shutil.rmtree(stowage.data_dir / "tls")

    stowage.serve(upstreams={"new.test": origin.upstream()})

    wait_until(lambda: not (root / HOSTS).parent.exists()
               and text_of(root / HOSTS.replace("origin", "new"))
               and text_of(root / CA) == stowage.ca_file.read_text())


def test_a_cache_that_drops_packets_is_taken_out_and_put_back(watch, sealed, make_containerd,
                                                              stowage, origin):
    origin.add_image("app")
    node = make_containerd("1.6", True, start=False)
    node.write(HOSTS, theirs := f'[host."{origin.url}"]\n')
    agent = watch(stowage, node.root, "--alias", "cache.test")
    agent.wait_for("unverified")
    node.start()
    agent.wait_for("ok")
    right = snapshot(node.root / "etc/containerd")

    sealed.run("nft", "-f", "-", input="table inet test {\nchain in {\ntype filter hook input "
               f"priority 0;\ntcp dport {stowage.port} drop\n}}\n}}\n")

    assert "taken out" in agent.wait_for("cache_down")
    assert text_of(node.root / HOSTS) == theirs and node.cri_pull(IMAGE) is None
    for own in stowage.address, "cache.test":
        assert text_of(node.root / HOSTS.replace("origin.test", own))
    sealed.run("nft", "delete table inet test")
    agent.wait_for("ok")
    assert snapshot(node.root / "etc/containerd") == right


def test_an_agent_that_starts_in_an_outage_takes_the_mirror_out(watch, stowage, root):
    configure(stowage, "containerd", root)
    stowage.stop()

    agent = watch(stowage, root)

    agent.wait_for("cache_down")
    assert not (root / HOSTS).exists()
    stowage.serve()
    agent.wait_for("unverified")
    assert stowage.address in text_of(root / HOSTS)


def test_a_file_that_cannot_be_merged_is_the_reason(watch, stowage, root):
    write(root, {K3S: "mirrors: {a: b}\n"})
    agent = watch(stowage, root, runtime="k3s")

    assert K3S in agent.wait_for("files_wrong")
    write(root, {K3S: ""})
    agent.wait_for("unverified")


def test_the_agent_is_not_ready_until_containerd_is_restarted(watch, make_containerd, stowage):
    node = make_containerd("2", True)
    agent = watch(stowage, node.root)

    assert "systemctl restart containerd" in agent.wait_for("restart_needed")
    node.stop()
    agent.wait_for("runtime_down")
    node.start()
    agent.wait_for("ok")
    assert re.search(r"reason=restart_needed.*does not read", agent.process.log)
    assert re.search(r"reason=runtime_down.*not (running|initialized)", agent.process.log)


def test_nodes_restart_one_at_a_time_and_only_once(watch, make_containerd, kubernetes, stowage):
    def start_agent(name):
        return watch(stowage, nodes[name].root, "--restart", "--restart-lease", "turn",
                     prefix=[*kubernetes.pod, f"NODE_NAME={name}"])

    nodes = {name: make_containerd("1.7", True) for name in "ab"}
    for node in nodes.values():
        install_systemctl(node.root)
    agents = {name: start_agent(name) for name in nodes}

    first = wait_until(lambda: kubernetes.holder)
    second, = set(nodes) - {first}
    assert "its turn" in agents[second].wait_for("restart_waiting")
    for name in first, second:
        wait_until(lambda: text_of(nodes[name].root / "calls"))
        assert kubernetes.holder == name
        nodes[name].stop()
        nodes[name].start()
        nodes[name].write("status", "0")
        agents[name].wait_for("ok")
    wait_until(lambda: not kubernetes.holder)

    agents[first].stop()
    start_agent(first).wait_for("ok")
    assert {text_of(node.root / "calls") for node in nodes.values()} == {"restart containerd\n"}


def test_a_runtime_that_does_not_come_back_gets_its_old_files(watch, make_containerd, kubernetes,
                                                              stowage):
    node = make_containerd("1.7", True)
    install_systemctl(node.root)
    before = snapshot(node.root / "etc/containerd")
    agent = watch(stowage, node.root, "--restart", "--restart-lease", "turn", prefix=kubernetes.pod)
    wait_until(lambda: text_of(node.root / "calls"))

    node.stop()
    node.write("status", "1")

    assert "undone" in agent.wait_for("restart_failed")
    assert snapshot(node.root / "etc/containerd") == before
    assert text_of(node.root / "calls").count("restart") == 2 and kubernetes.holder


@pytest.mark.parametrize("answer, is_undone", [
    ({"metadata": {}}, False), (503, False),
    ({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}, True), (404, True), (401, True),
])
def test_the_files_go_only_with_the_daemonset(watch, kubernetes, stowage, root, answer, is_undone):
    agent = watch(stowage, root, "--daemonset", "nodes", prefix=kubernetes.pod)
    agent.wait_for("unverified")
    written = snapshot(root)
    kubernetes.objects[DAEMONSET] = answer

    agent.stop()

    assert snapshot(root) == ({} if is_undone else written)


@pytest.mark.parametrize("flags", [["--undo"], ["--json"], ["--listen", "a:b"],
                                   ["--daemonset", "../a"], ["--restart-lease", "a"]])
def test_wrong_usage_changes_nothing(origin, root, flags):
    done = run_stowage("node-config", "k3s", "--server", origin.url, "--write", root, "--watch",
                       *flags)

    assert done.returncode == 2 and origin.connections == 0 and not snapshot(root)
