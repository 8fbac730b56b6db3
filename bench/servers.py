"""Stowage and its peers. All log each request to a file and present the same certificate."""

import http.client
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from .client import Repository, Session
from .content import MANIFEST_TYPE, REPOSITORY, Blob, Image, files_of_size
from .lab import Lab
from .origin import Origin
from .process import Command, Process, eventually, require

UPSTREAM = "origin.test"


def free_port(host: str = "127.0.0.1") -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def answers(repository: Repository, path: str) -> bool:
    try:
        with closing(Session(repository)) as session:
            return session.start("GET", path).status == 200
    except (OSError, http.client.HTTPException):
        return False


class Server:
    """Runs until it is closed or its lab is. `repositories` and `processes` go by HTTP and TLS."""

    name: str

    def __init__(self, lab: Lab, parent: Path | None = None) -> None:
        self.lab = lab
        self.folder = Path(tempfile.mkdtemp(prefix=f"{self.name}-", dir=parent or lab.scratch))
        self.data = self.folder / "data"
        self.log = lab.logs / f"{self.folder.name}.log"
        self.repositories: dict[str, Repository] = {}
        self.processes: dict[str, Process] = {}
        lab.callback(self.close)

    @property
    def repository(self) -> Repository:
        return self.repositories["HTTP"]

    @property
    def process(self) -> Process:
        return self.processes["HTTP"]

    def listen(self, transport: str, address: str, name: str = REPOSITORY) -> None:
        self.repositories[transport] = (
            Repository(f"https://{address}", name, self.lab.certificate[0]) if transport == "TLS"
            else Repository(f"http://{address}", name))

    def launch(self, command: Command, ready_path: str, *transports: str) -> None:
        process = Process(command, self.log)
        self.processes.update(dict.fromkeys(transports, process))
        process.wait_until(lambda: answers(self.repositories[transports[0]], ready_path))

    def file_of(self, blob: Blob) -> Path:
        """Where the blob is kept, once it is."""
        def stored() -> list[Path]:
            return [path for path in files_of_size(self.data, blob.size)
                    if blob.digest.partition(":")[2] in str(path) and "blobs" in path.parts]

        require(eventually(stored, 300, 0.05), f"{self.name} did not keep {blob.digest}")
        return stored()[0]

    def close(self) -> None:
        for process in self.processes.values():
            process.stop()
        if self.folder.exists():
            shutil.rmtree(self.folder)
            os.sync()  # or the next server would pay for this one's writes


class Stowage(Server):
    """A cache of `origin`, or without one a local registry. All else is at its default."""

    name = "stowage"

    def __init__(self, lab: Lab, origin: Origin | None = None, *, host: str = "127.0.0.1",
                 upstream: Mapping[str, object] | None = None, max_size: int | None = None,
                 parent: Path | None = None, settings: Mapping[str, object] | None = None) -> None:
        super().__init__(lab, parent)
        self.settings = settings or {}
        self.address = f"{host}:{free_port(host)}"
        self.upstreams: dict[str, object] = {}
        if origin:
            self.upstreams[UPSTREAM] = dict[str, object](url=origin.url) | dict(upstream or {})
        for transport in "HTTP", "TLS":
            self.listen(transport, self.address,
                        f"{UPSTREAM}/{REPOSITORY}" if origin else REPOSITORY)
        self.start(max_size)

    def start(self, max_size: int | None = None) -> None:
        certificate, key = self.lab.certificate
        config = self.folder / "config.yaml"
        config.write_text(json.dumps({
            "listen": self.address,
            "data_dir": str(self.data),
            "tls": {"cert": str(certificate), "key": str(key)},
            "upstreams": self.upstreams,
            **self.settings,
            **({"max_size": f"{max_size // 1024}KiB"} if max_size else {}),
        }))
        self.launch([self.lab.settings.binary, "serve", "--config", config], "/readyz",
                    "HTTP", "TLS")

    def stop(self) -> None:
        require(self.process.stop() == 0, f"stowage did not stop cleanly: see {self.log}")


class Distribution(Server):
    """A cache of `origin`, or without one a local registry. TLS takes a second process."""

    name = "distribution"

    def __init__(self, lab: Lab, origin: Origin | None = None, *, tls: bool = False,
                 host: str = "127.0.0.1", storage: Mapping[str, object] | None = None) -> None:
        super().__init__(lab)
        self.host = host
        self.storage = storage or {"filesystem": {"rootdirectory": str(self.data)}}
        self.data.mkdir()
        self.start("HTTP", origin, {})
        if tls:
            certificate, key = lab.certificate
            self.start("TLS", origin, {"tls": {"certificate": str(certificate), "key": str(key)}})

    def start(self, transport: str, origin: Origin | None, http: Mapping[str, object]) -> None:
        address = f"{self.host}:{free_port(self.host)}"
        self.listen(transport, address)
        config = self.folder / f"{transport}.yaml"
        config.write_text(json.dumps({
            "version": "0.1",
            "log": {"level": "error"},  # leaves the access log: one line a request, like the others
            "storage": {**self.storage, "cache": {"blobdescriptor": "inmemory"}},
            "http": {"addr": address, **http},
            **({"proxy": {"remoteurl": origin.url}} if origin else {}),
        }))
        self.launch(["docker-registry", "serve", config], "/v2/", transport)


class Nginx(Server):
    """One image as static files: the ceiling for a server that does no registry work."""

    name = "nginx"

    def __init__(self, lab: Lab, image: Image, *, access_log: bool = True) -> None:
        super().__init__(lab)
        self.access_log = f'"{self.log}"' if access_log else "off"
        plain, tls = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.listen("HTTP", plain)
        self.listen("TLS", tls)
        manifest = self.place(self.repository.manifest(image.digest))
        manifest.write_bytes(image.manifest)
        for layer in image.layers:
            self.place(self.repository.blob(layer)).symlink_to(layer.path)
        config = self.folder / "nginx.conf"
        config.write_text(self.config(plain, tls))
        self.launch(["nginx", "-p", self.folder, "-c", config],
                    self.repository.manifest(image.digest), "HTTP", "TLS")

    def place(self, url_path: str) -> Path:
        path = self.data / url_path.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def file_of(self, blob: Blob) -> Path:
        return blob.path

    def config(self, plain: str, tls: str) -> str:
        certificate, key = self.lab.certificate
        temporary = " ".join(f"{module}_temp_path temp;"
                             for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        return f"""
            daemon off;
            {"user root;" if os.geteuid() == 0 else ""}
            pid nginx.pid;
            error_log stderr;
            worker_processes auto;
            events {{ worker_connections 1024; }}
            http {{
                access_log {self.access_log};
                sendfile on;
                tcp_nopush on;
                keepalive_requests 100000000;
                default_type application/octet-stream;
                {temporary}
                server {{
                    listen {plain} reuseport;
                    listen {tls} ssl reuseport;
                    ssl_protocols TLSv1.3;
                    ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
                    ssl_certificate "{certificate}";
                    ssl_certificate_key "{key}";
                    root data;
                    location /v2/{REPOSITORY}/manifests/ {{ default_type {MANIFEST_TYPE}; }}
                }}
            }}
        """
