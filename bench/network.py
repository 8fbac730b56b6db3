"""Network namespaces joined by capped links. They have no names, so nothing outlives the run."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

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
        run("tc", "qdisc", "add", "dev", device, "root", "tbf", "rate", f"{megabits}mbit",
            "burst", "256kb", "latency", "50ms")
    return addresses
