"""Real HAProxy, which runs deploy/haproxy.cfg with its EDIT lines changed."""

import re

from .client import Client
from .launch import accepts
from .process import ROOT, need, reserve_port

SHIPPED = (ROOT / "deploy/haproxy.cfg").read_text()


def start_haproxy(spawn, cleanup, folder, keys, replicas, *edits):
    """Returns a Client, with another as `secure`. An edit is (pattern, replacement)."""
    plain, secure = (cleanup.enter_context(reserve_port()).getsockname()[1] for _ in range(2))
    servers = "".join(f"    server replica{number} {replica.address} id {number}\n"
                      for number, replica in enumerate(replicas, 1))
    text = SHIPPED
    for pattern, replacement in (
        *edits,
        (r"log /dev/log local0 notice", "log stderr format raw local0"),
        (r"bind :5000", f"bind 127.0.0.1:{plain}"),
        (r"bind :5443", f"bind 127.0.0.1:{secure}"),
        (r"abns@stowage-tls", f"abns@stowage-tls-{plain}"),
        (r"/etc/stowage/keys", str(keys)),
        (r"-m str docker\.io", "-m str origin.test ported.test:5000"),
        (r"( +server .* id \d+\n)+", servers),
        (r"\S+ no-check track", f"{replicas[0].address} no-check track"),
    ):
        text, count = re.subn(pattern, replacement, text)
        assert count, f"deploy/haproxy.cfg has no line like {pattern}"
    path = folder / "haproxy.cfg"
    path.write_text(text)

    proxy = Client("127.0.0.1", plain)
    proxy.secure = Client("127.0.0.1", secure, keys / "ca.crt", tls=True)
    proxy.process = spawn(need("haproxy"), "-db", "-f", path)
    proxy.process.wait_for(lambda: accepts(proxy) and accepts(proxy.secure), "its ports")
    cleanup.callback(proxy.disconnect_all)
    return proxy
