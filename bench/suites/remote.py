"""Any registry that is already running, seen from this machine."""

import base64
import json
import os
import re
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlencode, urlsplit

from ..client import Repository, Session, get, load, pull, verify
from ..content import ARCHITECTURE, Descriptor, digest_of
from ..lab import Lab, clients_text
from ..process import require


def split_image(image: str) -> tuple[str, str]:
    found = re.fullmatch(r"([\w./-]+?)(?::([\w.-]+))?(?:@(\w+:\w+))?", image)
    require(found, f"--image {image} is not NAME, NAME:TAG or NAME@DIGEST")
    assert found
    return found[1], found[3] or found[2] or "latest"


def log_in(repository: Repository, reference: str) -> Repository:
    """Answers the registry's challenge, if it makes one."""
    with closing(Session(repository)) as session:
        response = session.start("HEAD", repository.manifest(reference))
    challenge = response.headers["WWW-Authenticate"]
    if not challenge:
        return repository
    login = os.environ.get("BENCH_LOGIN")
    basic = f"Basic {base64.b64encode(login.encode()).decode()}" if login else ""
    if not challenge.lower().startswith("bearer"):
        return replace(repository, authorization=basic)

    fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    realm = urlsplit(fields["realm"])
    require(realm.scheme == "https" or repository.url.startswith("http:"),
            "the registry's token service does not use HTTPS")
    query = urlencode({"service": fields.get("service", ""),
                       "scope": f"repository:{repository.name}:pull"})
    service = replace(repository, url=f"{realm.scheme}://{realm.netloc}", authorization=basic)
    reply = json.loads(get(service, f"{realm.path}?{query}"))
    token = reply.get("token") or reply["access_token"]
    return replace(repository, authorization=f"Bearer {token}")


def largest_layer(repository: Repository, reference: str) -> tuple[str, Descriptor]:
    """Returns the digest of this platform's manifest too."""
    body = get(repository, repository.manifest(reference))
    if entries := json.loads(body).get("manifests"):
        ours = [entry for entry in entries
                if entry.get("platform", {}).get("architecture") == ARCHITECTURE]
        body = get(repository, repository.manifest((ours or entries)[0]["digest"]))
    layers = [Descriptor(layer["digest"], layer["size"])
              for layer in json.loads(body).get("layers", [])]
    require(layers, "the image has no layers")
    return digest_of(body), max(layers, key=lambda layer: layer.size)


def measure(lab: Lab) -> None:
    settings = lab.settings
    assert settings.url and settings.image
    address = urlsplit(settings.url)
    require(address.scheme in ("http", "https") and "@" not in address.netloc,
            "--url must be like https://registry.lan:5000, with any login in BENCH_LOGIN")
    name, reference = split_image(settings.image)
    registry = Repository(f"{address.scheme}://{address.netloc}", name, settings.ca_file)

    def fresh() -> Repository:  # a token may last no longer than a minute
        return log_in(registry, reference)

    manifest, layer = largest_layer(fresh(), reference)
    gigabytes = layer.size / 1e9
    lab.record("Remote layer size", "GB", registry.url, gigabytes)
    lab.record("Remote first pull", "GB/s", registry.url, gigabytes / pull(fresh(), layer))
    verify(fresh(), layer)
    for _ in range(settings.rounds):
        for clients in 1, 8:
            lab.record(f"Remote throughput, {clients_text(clients)}", "GB/s", registry.url,
                       clients * gigabytes / pull(fresh(), layer, clients))
        replies = load(fresh(), [registry.manifest(manifest)], 32, settings.seconds)
        lab.record("Remote manifests by digest", "replies/s", registry.url, replies.per_second)
        lab.record("Remote manifest p99", "ms", registry.url, replies.p99_ms)
