"""What the end-to-end tests are made of. Fixtures are in ../conftest.py.

content   blobs, layers, images and indexes
origin    a scripted upstream registry, for faults
wire      the HTTP server under it
client    HTTP and TLS requests, streaming pulls, pushes
server    the stowage process and its commands
status    what /api/v1/status tells
registry  distribution, as a real upstream
s3        MinIO and Garage, and a proxy in front of them
runtimes  containerd, dockerd, podman, skopeo, oras and helm
haproxy   HAProxy with the shipped config
browser   headless Chromium
launch    servers that are started as an operator would
kubernetes  rendered manifests, and their containers in sandboxes
certs     a test certificate authority
oidc      an issuer of OIDC tokens
netns     network namespaces
qemu      a virtual machine with another kernel
process   child processes, ports and waiting
"""

from .certs import Authority
from .client import Client, Truncated, basic, bearer
from .content import (
    DOCKER, GIB, KIB, MIB, OCI, Blob, GeneratedBlob, Manifest, digest_of, make_blob, make_image,
    make_index, make_layer,
)
from .netns import Namespace
from .origin import Origin
from .process import LONG, ROOT, Process, in_parallel, need, reserve_port, run, wait_until
from .registry import Registry, write_htpasswd
from .runtimes import files_of, read_tree, write_layout
from .server import BINARY, Stowage, run_stowage
from .wire import Hangup, Reply

__all__ = [
    "Authority", "BINARY", "Blob", "Client", "DOCKER", "GIB", "GeneratedBlob", "Hangup", "KIB",
    "LONG", "MIB", "Manifest", "Namespace", "OCI", "Origin", "Process", "ROOT", "Registry", "Reply",
    "Stowage", "Truncated", "basic", "bearer", "digest_of", "files_of", "in_parallel", "make_blob",
    "make_image", "make_index", "make_layer", "need", "read_tree", "reserve_port", "run",
    "run_stowage", "wait_until", "write_htpasswd", "write_layout",
]
