"""Network namespaces: hosts of the test's own, with no route to anything else. Needs root."""

import contextlib
import ctypes
import os
import shutil
from pathlib import Path

from .process import need, run

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _set_namespace(file):
    if _libc.setns(file.fileno(), _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "setns")


class Namespace:
    """A host with only loopback. Origin, Stowage and Client take one as `netns`."""

    def __init__(self):
        self.name = f"stowage-{os.getpid()}-{os.urandom(3).hex()}"
        self.prefix = [need("ip"), "netns", "exec", self.name]
        self._etc = Path("/etc/netns", self.name)
        run("ip", "netns", "add", self.name)
        self.ip("link set lo up")

    def ip(self, command):
        """Runs `ip COMMAND` here."""
        return run("ip", "-n", self.name, *command.split())

    def run(self, *argv, **options):
        return run(*self.prefix, *argv, **options)

    def add_address(self, address, device="lo"):
        """`address` may carry a prefix length."""
        self.ip(f"address add {address} dev {device}" + (" nodad" if ":" in address else ""))

    def link(self, other, here, there, device="eth0"):
        """Joins two namespaces by a veth pair. `here` and `there` list addresses as ADDR/LEN."""
        self.ip(f"link add {device} type veth peer name {device} netns {other.name}")
        for side, addresses in ((self, here), (other, there)):
            for address in addresses:
                side.add_address(address, device)
            side.ip(f"link set {device} up")

    def write_etc(self, name, text):
        """Gives commands run here their own /etc/NAME, such as hosts or resolv.conf.

        Write it once before a process starts; that process then sees later changes.
        """
        self._etc.mkdir(parents=True, exist_ok=True)
        (self._etc / name).write_text(text)

    @contextlib.contextmanager
    def entered(self):
        """Moves the calling thread here. Sockets that it makes meanwhile stay here."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as here:
            _set_namespace(here)
            try:
                yield
            finally:
                _set_namespace(home)

    def close(self):
        shutil.rmtree(self._etc, ignore_errors=True)
        run("ip", "netns", "delete", self.name)
