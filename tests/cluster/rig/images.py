"""The images that pods run, made from this machine's programs, and the registries with them."""

import gzip
import io
import json
import re
import shutil
import tarfile
from pathlib import Path

import yaml

from harness import KIB, OCI, ROOT, Blob, Manifest, Origin, digest_of, make_layer, need, run
from harness.content import NATIVE

from .network import HUB, HUB_NAMES, UPSTREAM, UPSTREAM_NAMES


def _layer_of(folder):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, ".")
    layer = Blob(gzip.compress(archive.getvalue(), 1), OCI.layer)
    layer.diff_id = digest_of(archive.getvalue())
    return layer


def _image(layers, **settings):
    config = Blob(json.dumps({
        "os": "linux", "architecture": NATIVE.partition("/")[2], "config": settings,
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
    }).encode(), OCI.config)
    return Manifest({"schemaVersion": 2, "mediaType": OCI.manifest, "config": config.descriptor(),
                     "layers": [layer.descriptor() for layer in layers]}, [config, *layers])


class Registries:
    """`hub` has the images that the cluster and the chart need. `upstream` is for the tests'."""

    def __init__(self, stack, folder, ca):
        self._folder, self._ca = folder, ca
        self.hub = Origin(HUB_NAMES[0], tls=ca.issue(*HUB_NAMES), host=HUB, port=443)
        stack.callback(self.hub.close)
        self.upstream = Origin(UPSTREAM_NAMES[0], tls=ca.issue(*UPSTREAM_NAMES), host=UPSTREAM,
                               port=443)
        stack.callback(self.upstream.close)

        self.busybox = make_layer({"bin/busybox": Path(need("busybox")).read_bytes()})
        self.hub.add("pause", self.make_app(layers=[]), "3.10")
        self.hub.add("library/busybox", _image([self.busybox]), "1.37-musl")
        haproxy = need("haproxy")
        files = [haproxy, *re.findall(r"/\S+", run("ldd", haproxy).stdout)]
        layer = make_layer({path.lstrip("/"): Path(path).read_bytes() for path in files})
        self.hub.add("library/haproxy", _image([layer], Env=["PATH=/usr/sbin"],
                                               StopSignal="SIGUSR1"), "3.2")

    def make_app(self, layers=(64 * KIB,)):
        """An image that runs until it is stopped. `layers` are blobs or sizes."""
        layers = [item if isinstance(item, Blob) else make_layer(item) for item in layers]
        return _image([self.busybox, *layers], Entrypoint=["/bin/busybox"],
                      Cmd=["sleep", "86400"])

    def add_app(self, reference, **options):
        """Publishes a new image as HOST/NAME:TAG. The upstream answers to all of its names."""
        name, _, tag = reference.rpartition(":")
        image = self.make_app(**options)
        self.upstream.add(name.partition("/")[2], image, tag)
        image = image.at(name, tag)
        image.reference = reference
        return image

    def add_stowage(self, name, binary, checkout=ROOT):
        """Publishes what the Dockerfile makes, with the rig's CA as one more root."""
        root = self._folder / f"image-{name}"
        tag = yaml.safe_load((checkout / "deploy/chart/Chart.yaml").read_text())["appVersion"]
        run(checkout / "deploy/image-root", binary, root)
        subject = run("openssl", "x509", "-noout", "-hash", "-in", self._ca.cert).stdout.strip()
        shutil.copy(self._ca.cert, root / f"etc/ssl/certs/{subject}.0")
        last_stage = (checkout / "Dockerfile").read_text().rpartition("\nFROM ")[2]
        lines = dict(re.findall(r"^([A-Z]+) (.*)", last_stage, re.MULTILINE))
        self.hub.add(name, _image(
            [_layer_of(root)], Env=lines["ENV"].split(), User=lines["USER"],
            Entrypoint=json.loads(lines["ENTRYPOINT"]), Cmd=json.loads(lines["CMD"])), tag)

    def downloaders(self, image):
        """Who fetched the image's last layer from the upstream: "cache", "node", both or none."""
        return {"cache" if request.headers["User-Agent"].lower().startswith("stowage") else "node"
                for request in self.upstream.requests(image.layers[-1], "GET")
                if request.status in (200, 206)}
