"""What Stowage aims for. A target bounds a median, or the ratio of two from the same run."""

import operator
from dataclasses import dataclass

from .results import Results

COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt,
               "=": operator.eq}
FLAT = 1.05  # "the same" or "flat" memory: within the allocator's own variation


@dataclass(frozen=True)
class Verdict:
    measure: str
    target: str
    value: float | None
    met: bool | None  # None: not measured
    reduced: bool = False


@dataclass(frozen=True)
class Target:
    measure: str
    comparison: str
    bound: float
    against: str | None = None
    subject: str = "stowage"

    def __str__(self) -> str:
        subject = "" if self.subject == "stowage" else f"{self.subject} "
        against = f"x {self.against}" if self.against else ""
        return f"{subject}{self.comparison} {self.bound:.3g}{against}"

    def judge(self, results: Results) -> Verdict:
        measure = results.measures.get(self.measure)
        if not measure or not {self.subject, self.against or self.subject} <= set(measure.samples):
            return Verdict(self.measure, str(self), None, None)
        value = measure.medians[self.subject]
        if self.against:
            value /= measure.medians[self.against]
        text = str(self) if self.against else f"{self} {measure.unit}"
        return Verdict(self.measure, text, value, COMPARISONS[self.comparison](value, self.bound),
                       measure.reduced)


TARGETS = [
    *(Target(f"Warm HTTP throughput, {clients}", ">=", bound, "nginx")
      for clients in ("1 client", "8 clients") for bound in (0.95, 1)),
    Target("Warm HTTP server CPU, 8 clients", "<=", 1 / 4, "distribution"),
    Target("Warm HTTP server CPU, 8 clients", "<=", 1 / 6, "distribution"),
    Target("Warm TLS throughput, 1 client", ">=", 1.1, "nginx"),
    Target("Warm TLS throughput, 1 client", ">=", 1.3, "nginx"),
    Target("Warm TLS throughput, 1 client", ">", 1, "distribution"),
    *(Target(f"Warm TLS server CPU, {clients}", "<=", 0.8, peer)
      for clients in ("1 client", "8 clients") for peer in ("nginx", "distribution")),
    Target("Warm HTTP server CPU, 8 clients", "<=", 1, "nginx"),
    *(Target(f"Warm TLS {measure}, {clients}{kind}", comparison, bound, "nginx")
      for measure, comparison, bound in (("server CPU", "<=", 0.6), ("throughput", ">=", 1.35))
      for clients in ("1 client", "8 clients") for kind in ("", " discarding")),
    Target("Manifests by digest, HTTP", ">=", 1, "nginx"),
    Target("Manifests by digest, TLS", ">=", 0.9, "nginx"),
    Target("Manifests by digest, TLS", ">=", 12, "distribution"),
    Target("Manifest p99 during 8 streams, HTTP", "<", 1, "distribution"),
    Target("Manifest p99 during 8 streams, TLS", "<", 1, "distribution"),
    Target("Blob not in the page cache", ">=", 0.95, "plain read"),
    Target("Blob not in the page cache", ">=", 1.2, "nginx"),
    Target("Cold time, 1 client", "<=", 1, "distribution"),
    Target("Cold upstream traffic, 8 clients", "<=", 1),
    Target("Idle memory", "<=", 20),
    Target("Peak memory by blob size", "<=", FLAT, "layer", "ten times the layer"),
    Target("Cold time behind 1 Gbit/s, 8 clients", "<=", 1.1, "one direct download"),
    Target("Cold throughput, 50 MB/s a connection", ">=", 3.5, "distribution", "4 connections"),
    Target("Cold throughput, 50 MB/s a connection", ">=", 6.5, "distribution", "8 connections"),
    Target("Extra upstream traffic after 20 cuts", "<", 5),
    Target("Push throughput", ">=", 1.2, "distribution"),
    Target("Push peak memory by blob size", "<=", FLAT, "a tenth of the layer", "layer"),
    Target("Files left by 16 pushes of one blob", "=", 1),
    Target("64 TLS pulls: peak memory", "<", 64),
    Target("1000 TLS pulls: peak memory", "<=", 128),
    Target("1000 TLS pulls: errors", "<=", 0),
    Target("1000 TLS pulls: threads left over", "<=", 0),
    Target("1000 TLS pulls: descriptors left over", "<=", 0),
    Target("Rollout: errors", "<=", 0),
    Target("Rollout: upstream traffic", "<=", 1.05),
    Target("Rollout: time", "<=", 1.15, "the uplink alone"),
    Target("Rollout: cached manifest p99", "<", 50),
    Target("Blob lookup", "<=", 1.5, "a tenth", "full store"),
    Target("Tag lookup", "<=", 1.5, "a tenth", "full store"),
    Target("Miss that evicts one blob", "<=", 1.5, "a tenth", "full store"),
    *(Target(f"Server CPU to remove and collect an image: {kind}, {spread}", "<=", 1.5,
             "1,000 images", "10,000 images")
      for kind in ("pushed", "cached") for spread in ("one repository", "a repository each")),
    Target("Ready after a clean stop", "<", 1, None, "full store"),
    Target("Soak: memory", "<=", FLAT, "second quarter", "last quarter"),
    Target("Soak: highest disk usage", "<=", 1, "max_size"),
    Target("Soak: errors", "<=", 0),
    Target("Pull and unpack, containerd 1.x", ">=", 1.35, "stowage", "distribution"),
    Target("Pull and unpack, containerd 2.x", ">=", 2, "stowage", "distribution"),
    Target("Split pull and unpack, tmpfs", ">=", 1.9, "stowage", "distribution"),
    Target("Split pull and unpack, tmpfs", ">=", 2.8, "stowage, parallel", "distribution"),
    Target("S3 push throughput, one request", ">=", 1.2, "distribution"),
    Target("S3 push throughput, PATCH, then PUT", ">=", 1.2, "distribution"),
    Target("S3 first pull", "<=", 1, "distribution"),
    Target("S3 first pull", "<=", 1, "distribution without redirects"),
    Target("S3 first pull behind 1 Gbit/s", "<=", 1, "distribution"),
    Target("S3 reads for 8 cold clients", "<=", 1),
    Target("S3 repeated pull", ">=", 1, "without s3"),
    Target("S3 push peak memory, ten times the layer", "<=", 64),
    *(Target(f"{command} over 100,000 tags", "<", 10, "a tenth", "all tags")
      for command in ("du", "prune --dry-run", "prune")),
    *(Target(f"Pulling a {kind} beside 100,000 tags", "<=", 1.5, "idle", f"during {command}")
      for kind in ("manifest", "layer") for command in ("du", "prune")),
    *(target for way in ("Import of", "Export to") for form in ("folder", "tar file")
      for target in (Target(f"{way} a {form}: time", "<=", 1, "skopeo"),
                     Target(f"{way} a {form}: peak memory", "<=", 64))),
    *(Target(f"Import and export of a {form}: the server's peak memory", "<=", 64)
      for form in ("folder", "tar file")),
    Target("Fleet throughput", ">=", 2.5, "1 replica", "3 replicas"),
    *(Target(f"Peers: {case}", "<=", bound, "one direct download") for case, bound in (
        ("16 nodes", 1.15), ("64 nodes", 1.3), ("12 layers on 32 nodes", 1.5),
        ("a quarter killed", 2), ("a slow node in the middle", 1.6), ("a slow node first", 1.6),
        ("a late node", 1.1))),
    *(Target(f"Peers: {case}, upstream traffic", "<=", bound) for case, bound in (
        ("16 nodes", 1.05), ("64 nodes", 1.05), ("12 layers on 32 nodes", 1.05),
        ("a quarter killed", 2), ("a late node", 0))),
    *(Target(f"Peers: {nodes} nodes, requests for the tag", "<=", 3) for nodes in (16, 64)),
    Target("Peers: a quarter killed, failed pulls", "<=", 0),
    Target("Peers: delay when all are unreachable", "<=", 2),
    Target("Peers: idle memory", "<=", 24),
    Target("Peers: peak memory", "<=", 64),
]


def judge(results: Results) -> list[Verdict]:
    return [target.judge(results) for target in TARGETS]
