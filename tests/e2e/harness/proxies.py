"""Real proxies, run in a Namespace: tinyproxy, tinyproxy behind TLS, and microsocks."""

import socket

from .process import need

USER, PASSWORD = "proxy-user", "proxy-secret"


class Proxy:
    """`kind` is http, https (give a Certificate) or socks5. It demands USER and PASSWORD.

    It dials from `source`, an address of its own, by which `carried` knows its requests.
    """

    def __init__(self, spawn, netns, folder, kind, port, certificate=None):
        self.kind, self.port, self.source = kind, port, f"127.0.1.{port % 250}"
        self._spawn, self._netns = spawn, netns
        if kind == "socks5":
            self._start(port, need("microsocks"), "-i", "127.0.0.1", "-p", port, "-b", self.source,
                        "-u", USER, "-P", PASSWORD)
            return
        plain_port = port if kind == "http" else port + 1000
        config = folder / "tinyproxy.conf"
        config.write_text(f"Listen 127.0.0.1\nPort {plain_port}\nBind {self.source}\n"
                          f"BasicAuth {USER} {PASSWORD}\nFilter \"{folder}/forbidden\"\n")
        (folder / "forbidden").write_text("^forbidden\\.test$\n")
        self._start(plain_port, need("tinyproxy"), "-d", "-c", config)
        if kind == "https":
            self._start(port, need("socat"),
                        f"OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,verify=0,nodelay,"
                        f"cert={certificate.cert},key={certificate.key}",
                        f"TCP:127.0.0.1:{plain_port},nodelay")

    def url(self, password=PASSWORD):
        login = f"{USER}:{password}@" if password else ""
        return f"{self.kind}://{login}127.0.0.1:{self.port}"

    def carried(self, origin):
        """Whether the origin's requests came through this proxy: all of them, or none."""
        ways = {request.peer[0] == self.source for request in origin.log}
        assert len(ways) == 1, origin.log
        return ways.pop()

    def _start(self, port, *argv):
        def accepts():
            with self._netns.entered(), socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self._spawn(*self._netns.prefix, *argv).wait_for(accepts, "the proxy to listen")
