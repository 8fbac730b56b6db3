"""The suites, in the order in which they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..lab import Lab
from . import (
    cold, crowd, fleet, peers, push, remote, removal, retention, rollout, s3, scale, soak,
    transfer, unpack, warm,
)


@dataclass(frozen=True)
class Suite:
    measure: Callable[[Lab], None]
    summary: str
    programs: Sequence[str] = ()
    options: Sequence[str] = ()  # that it cannot run without
    by_default: bool = True


PEERS = ["docker-registry", "nginx"]
S3 = ["docker-registry", "minio"]
SUITES = {
    "warm": Suite(warm.throughput, "throughput and server CPU, HTTP and TLS", PEERS),
    "ceiling": Suite(warm.ceiling, "the same for clients that discard the body", PEERS),
    "manifests": Suite(warm.manifests, "replies a second; p99 during 8 streams", [*PEERS, "wrk"]),
    "unlogged": Suite(warm.manifests_unlogged, "replies a second against nginx without its log",
                      ["nginx", "wrk"]),
    "disk": Suite(warm.from_disk, "a blob that is not in the page cache", ["nginx"]),
    "cold": Suite(cold.loopback, "time and upstream traffic of a miss", ["docker-registry"]),
    "memory": Suite(cold.memory, "idle; peak for the layer and for ten times its size",
                    ["docker-registry"]),
    "uplink": Suite(cold.uplink, "8 cold clients behind 1 Gbit/s (root)",
                    ["docker-registry", "ip", "tc"]),
    "capped": Suite(cold.capped, "an origin that gives a connection 50 MB/s", ["docker-registry"]),
    "cuts": Suite(cold.cuts, "a download that is cut 20 times"),
    "push": Suite(push.measure, "speed and memory; 16 pushes of one blob", ["docker-registry"]),
    "crowd": Suite(crowd.measure, "64 and 1,000 TLS pulls at once; 200 idle clients"),
    "rollout": Suite(rollout.measure, "500 clients, 50 cold images, a slow uplink (root)",
                     ["ip", "tc"]),
    "scale": Suite(scale.measure, "100,000 blobs and 10,000 tags against a tenth", ["wrk"]),
    "removal": Suite(removal.measure, "removing 10,000 images against 1,000"),
    "retention": Suite(retention.measure, "du and prune over 100,000 tags against a tenth", ["wrk"],
                       by_default=False),
    "fleet": Suite(fleet.measure, "three replicas behind HAProxy against one (root)",
                   ["haproxy", "ip", "tc"]),
    "peers": Suite(peers.measure, "up to 64 nodes that share layers, on slow links (root)",
                   ["docker-registry", "ip", "tc"]),
    "s3-push": Suite(s3.pushes, "pushes into MinIO", S3, by_default=False),
    "s3-pull": Suite(s3.pulls, "first and repeated pulls from MinIO", S3, by_default=False),
    "s3-uplink": Suite(s3.uplink, "a first pull from MinIO behind 1 Gbit/s (root)",
                       [*S3, "ip", "tc"], by_default=False),
    "s3-memory": Suite(s3.memory, "a push of ten times the layer into MinIO", S3, by_default=False),
    "layout": Suite(transfer.folders, "import and export of five layers, against skopeo",
                    ["skopeo", "time"], by_default=False),
    "archive": Suite(transfer.tar_files, "the same with tar files", ["skopeo", "time", "tar"],
                     by_default=False),
    "soak": Suite(soak.measure, "mixed load at max_size", by_default=False),
    "unpack": Suite(unpack.measure, "containerd pulls a real --layer as zstd and as gzip (root)",
                    ["docker-registry", "containerd", "ctr", "unpigz"], ["layer"], False),
    "split": Suite(unpack.split, "the same with split layers, on containerd 2.2.3 or later (root)",
                   ["docker-registry", "containerd", "ctr", "unpigz", "ip", "tc"], ["layer"],
                   False),
    "remote": Suite(remote.measure, "the largest layer of --image at --url", ["wrk"],
                    ["url", "image"], False),
}
