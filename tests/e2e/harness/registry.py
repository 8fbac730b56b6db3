"""CNCF distribution (Debian's docker-registry), as a real upstream and as a peer."""

import re
from pathlib import Path

import yaml

from .client import Client, basic
from .process import Process, need, reserve_port, run


def write_htpasswd(path, users):
    """Writes {user: password} as bcrypt, at the lowest cost. Returns the path."""
    lines = [run("htpasswd", "-niB", "-C", 4, user, input=password).stdout.strip() + "\n"
             for user, password in users.items()]
    Path(path).write_text("".join(lines))
    return path


class Registry(Client):
    """A server, and a client of it that is logged in as the first of `users`.

    `name` is the host that Stowage's config knows it by. `tls` is a Certificate.
    """

    def __init__(self, folder, name="registry.test", tls=None, users=None, host="127.0.0.1",
                 port=0):
        self.folder, self.name = Path(folder), name
        self.process = None
        self._holder = reserve_port(host, port)
        super().__init__(host, self._holder.getsockname()[1], tls and tls.ca, bool(tls),
                         basic(*next(iter(users.items()))) if users else None)
        config = {
            "version": "0.1",
            "log": {"level": "info"},
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "data")},
                        "delete": {"enabled": True}},
            "http": {"addr": self.address, "secret": "test"},
        }
        if tls:
            config["http"]["tls"] = {"certificate": str(tls.cert), "key": str(tls.key)}
        if users:
            path = write_htpasswd(self.folder / "htpasswd", users)
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(path)}}
        (self.folder / "config.yml").write_text(yaml.safe_dump(config))

    def serve(self):
        self.process = Process([need("docker-registry"), "serve", self.folder / "config.yml"],
                               self.folder / "log")
        self.process.wait_for_log("listening on")
        return self

    def stop(self):
        if self.process:
            self.process.kill()

    def close(self):
        self.disconnect_all()
        self.stop()
        self._holder.close()

    def upstream(self, **settings):
        """Its entry in `upstreams`."""
        return {"url": self.url} | ({"ca_file": self.ca_file} if self.ca_file else {}) | settings

    def add(self, repo, content, tag=None):
        """Pushes content, and returns it placed at NAME/REPO, as Origin.add does."""
        self.push(repo, content, tag)
        return content.at(f"{self.name}/{repo}", *([tag] if tag else []))

    def bytes_sent(self, blob):
        """Body bytes of the finished GETs of a blob, by its access log."""
        pattern = rf'"GET /v2/\S+/blobs/{blob.digest}\S* HTTP/[\d.]+" 20[06] (\d+)'
        return sum(map(int, re.findall(pattern, self.process.log)))
