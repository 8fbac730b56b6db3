"""Network namespaces joined by capped links. They have no names, so nothing outlives the run."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .process import require, run

CLONE_NEWNET = 0x40000000
CURRENT = "/proc/thread-self/ns/net"
libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> None:
    require(result == 0, f"network namespaces need root: {os.strerror(ctypes.get_errno())}")


@contextmanager
def inside(namespace: int) -> Iterator[None]:
    """Sockets, threads and processes that this thread makes meanwhile belong to the namespace."""
    with open(CURRENT, "rb") as previous:
        check(libc.setns(namespace, CLONE_NEWNET))
        try:
            yield
        finally:
            check(libc.setns(previous.fileno(), CLONE_NEWNET))


@contextmanager
def new_namespace() -> Iterator[int]:
    """An empty network but for loopback, as a descriptor."""
    with open(CURRENT, "rb") as previous, inside(previous.fileno()):
        check(libc.unshare(CLONE_NEWNET))
        run("ip", "link", "set", "lo", "up")
        namespace = open(CURRENT, "rb")
    with namespace:
        yield namespace.fileno()


def configure(program: str, *commands: str) -> None:
    """Runs commands of ip or tc in the thread's namespace."""
    with tempfile.NamedTemporaryFile("w", buffering=1) as batch:
        print(*commands, sep="\n", file=batch)
        run(program, "-batch", batch.name)


def cap(device: str, megabits: float) -> str:
    return f"qdisc add dev {device} root tbf rate {megabits}mbit burst 256kb latency 50ms"


def link(near: int, far: int, number: int, megabits: int) -> tuple[str, str]:
    """Joins two namespaces, caps what `far` sends, and returns the address of each end."""
    device = f"link{number}"
    addresses = f"10.77.{number}.1", f"10.77.{number}.2"
    with inside(near):
        run("ip", "link", "add", device, "type", "veth", "peer", "name", device,
            "netns", f"/proc/{os.getpid()}/fd/{far}")
    for namespace, address in zip((near, far), addresses):
        with inside(namespace):
            run("ip", "address", "add", f"{address}/24", "dev", device)
            run("ip", "link", "set", device, "up")
    with inside(far):
        configure("tc", cap(device, megabits))
    return addresses


class Bridge:
    """Machines with the numbers 0 to `size` - 1 on one bridge, which has a namespace of its own.

    All know each other's hardware addresses, since the kernel's ARP table has one limit for all
    namespaces. So a packet for a machine that was not added is dropped without an answer.
    """

    def __init__(self, stack: ExitStack, size: int) -> None:
        self.stack = stack
        self.size = size
        self.namespace = stack.enter_context(new_namespace())
        with inside(self.namespace):
            configure("ip", "link add name bridge0 up type bridge")

    @staticmethod
    def address(number: int) -> str:
        return f"10.78.0.{number + 1}"

    @staticmethod
    def hardware_address(number: int) -> str:
        return f"02:00:00:00:00:{number + 1:02x}"

    def add(self, number: int, megabits: float) -> int:
        """Returns the namespace of a new machine, whose link is capped in both directions."""
        machine, port = self.stack.enter_context(new_namespace()), f"port{number}"
        with inside(self.namespace):
            configure("ip", f"link add name {port} up master bridge0 type veth peer name eth0 "
                      f"address {self.hardware_address(number)} "
                      f"netns /proc/{os.getpid()}/fd/{machine}")
            configure("tc", cap(port, megabits))
        with inside(machine):
            configure("ip", f"address add {self.address(number)}/24 dev eth0", "link set eth0 up",
                      *(f"neighbor add {self.address(other)} lladdr {self.hardware_address(other)} "
                        "dev eth0" for other in range(self.size) if other != number))
            configure("tc", cap("eth0", megabits))
        return machine
