"""Servers that are each other's peers."""

import re

from .process import reserve_port

KEY = "the key that the members of a test's fleet share\n"


class Fleet(list):
    """The members. Each listens on a port of its own, and all have the same `peers`."""

    def __init__(self, make_stowage, folder, count, *upstreams, peers=None, start=True, **config):
        self.key_file = folder / "peer.key"
        self.key_file.write_text(KEY)
        self._ports = [reserve_port() for _ in range(count)]
        self.addresses = ["%s:%d" % port.getsockname() for port in self._ports]
        peers = {"members": self.addresses, "key_file": self.key_file} | (peers or {})
        super().__init__(make_stowage(*upstreams, listen=address, peers=peers, start=False,
                                      **config) for address in self.addresses)
        if start:
            for member in self:
                member.serve()

    def close(self):
        for port in self._ports:
            port.close()

    def source_of(self, member, blob):
        """The member that `member` last chose to fetch from, or None for the upstream."""
        kind, name = re.findall(rf"download source digest={blob.digest} (\w+)=(\S+)",
                                member.log)[-1]
        return self[self.addresses.index(name)] if kind == "peer" else None

    def holders(self, blob):
        return [member for member in self if member.blob_file(blob).exists()]


def received_from_peers(member):
    return member.metrics()['stowage_peer_bytes_total{direction="received"}']
