"""The network: one namespace with a bridge, where the control plane, DNS and the registries run."""

import contextlib
import signal

from harness import Namespace, Process, need, run

HUB = "10.200.0.1"  # the API server, DNS, and the registry of the cluster's own images
UPSTREAM = "10.200.0.2"  # the registries of the images that tests pull
SERVICES = "10.96.0.0/16"
API_SERVICE = "10.96.0.1"

# These names lead to the rig's own registries, so that the chart runs with its default values.
HUB_NAMES = ("registry.example.com", "registry.k8s.io", "registry-1.docker.io")
UPSTREAM_NAMES = ("nvcr.io", "ghcr.io", "quay.io", "added.test")


class Network:
    """The calling thread, and all that it starts, is in the hub's namespace until `stack` ends."""

    def __init__(self, stack, folder):
        self.hub = stack.enter_context(contextlib.closing(Namespace()))
        stack.enter_context(self.hub.entered())
        self.hub.ip("link add bridge0 type bridge")
        self.hub.ip("link set bridge0 address 02:00:00:00:00:01 up")
        for address in HUB, UPSTREAM:
            self.hub.add_address(f"{address}/24", "bridge0")

        self._folder, self._hosts, self._dns = folder, folder / "hosts", None
        self._fixed = {(name, HUB) for name in HUB_NAMES} \
            | {(name, UPSTREAM) for name in UPSTREAM_NAMES}
        self.publish(set())
        self._dns = start(stack, folder / "dns.log", need("dnsmasq"), "--no-daemon",
                          "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/",
                          f"--addn-hosts={self._hosts}", f"--listen-address={HUB}",
                          "--bind-interfaces")
        self._dns.wait_for_log("read .*hosts")

    def publish(self, records):
        """Makes DNS answer for the registries and for `records`, a set of (name, address)."""
        text = "".join(f"{address} {name}\n" for name, address in sorted(self._fixed | records))
        if not self._dns or text != self._hosts.read_text():
            self._hosts.write_text(text)
            if self._dns:
                self._dns.popen.send_signal(signal.SIGHUP)

    def attach(self, name, namespace):
        self.hub.ip(f"link add {name} type veth peer name eth0 netns {namespace.name}")
        self.hub.ip(f"link set {name} master bridge0 up")
        namespace.ip("link set eth0 up")
        namespace.run("sysctl", "-qw", "net.ipv4.ip_forward=1")


@contextlib.contextmanager
def dropping(namespace, hook, *matches):
    """Packets that match an nftables expression vanish at `hook`, as they do in a real outage."""
    rules = "".join(f"{match} drop\n" for match in matches)
    table = f"inet outage{abs(hash(rules))}"
    namespace.run("nft", "-f", "-", input=f"table {table} {{\nchain drops {{\n"
                  f"type filter hook {hook} priority -10\n{rules}}}\n}}\n")
    try:
        yield
    finally:
        run(*namespace.prefix, "nft", f"delete table {table}")


def start(stack, log, *argv, **options):
    """A Process that ends with `stack`, or with the tests if they are killed."""
    process = Process(["setpriv", "--pdeathsig=KILL", *argv], log, **options)
    stack.callback(process.kill)
    return process
