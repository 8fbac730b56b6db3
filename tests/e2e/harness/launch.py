"""Servers that are started as an operator would start them, with no config file of the harness."""

import contextlib

from .client import Client


def accepts(client):
    """Whether its port takes connections."""
    with contextlib.suppress(ConnectionRefusedError), client.connect(tls=False):
        return True
    return False


def await_server(process, **options):
    """A Client of the `stowage serve` that is this Process, once it listens on loopback."""
    port = process.wait_for_log(r"listening.*?address\W+[\d.]*:(\d+)", **options)[1]
    return Client("127.0.0.1", int(port))
