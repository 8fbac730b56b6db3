"""Pushed images in a bucket. Each sample has a new server, and a new MinIO on the same machine."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from ..client import Repository, pull, push, push_in_two_steps, verify
from ..content import GIB, Blob, read_through
from ..lab import Lab, in_turn
from ..network import inside, link, new_namespace
from ..process import Process, require, run
from ..servers import Distribution, Server, Stowage, answers, free_port

BUCKET, REGION, KEY, SECRET = "bench", "us-east-1", "bench-key", "bench-secret"
REPEATS = 5


class Minio:
    def __init__(self, lab: Lab, host: str = "127.0.0.1") -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="minio-", dir=lab.scratch))
        address = f"{host}:{free_port(host)}"
        self.url = f"http://{address}"
        self.process = Process(
            ["env", f"MINIO_ROOT_USER={KEY}", f"MINIO_ROOT_PASSWORD={SECRET}", "MINIO_UPDATE=off",
             "MINIO_BROWSER=off", "minio", "server", "--address", address, "--certs-dir",
             self.folder / "certs", self.folder / "data"], lab.logs / f"{self.folder.name}.log")
        lab.callback(self.close)
        self.process.wait_until(lambda: answers(Repository(self.url, ""), "/minio/health/cluster"))
        run("curl", "-q", "--fail", "--silent", "--show-error", "--retry", "10", "--request", "PUT",
            "--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", f"{KEY}:{SECRET}", "--header",
            f"x-amz-content-sha256: {hashlib.sha256().hexdigest()}", f"{self.url}/{BUCKET}")

    def stowage(self, lab: Lab, max_size: int | None = None) -> Stowage:
        return Stowage(lab, max_size=max_size, settings={"s3": {
            "bucket": BUCKET, "endpoint": self.url, "region": REGION, "access_key": KEY,
            "secret_key": SECRET}})

    def distribution(self, lab: Lab, redirect: bool = True) -> Distribution:
        return Distribution(lab, storage={"redirect": {"disable": not redirect}, "s3": {
            "bucket": BUCKET, "regionendpoint": self.url, "region": REGION, "accesskey": KEY,
            "secretkey": SECRET}})

    def close(self) -> None:
        self.process.stop()
        if self.folder.exists():
            shutil.rmtree(self.folder)
            os.sync()


REGISTRIES: list[Callable[[Minio, Lab], Server]] = [Minio.stowage, Minio.distribution]
CLIENTS: dict[str, Callable[[Repository, Blob], float]] = {
    "one request": push, "PATCH, then PUT": push_in_two_steps}


def pushes(lab: Lab) -> None:
    read_through(lab.layer.path)
    for case, send in CLIENTS.items():
        for start in in_turn(REGISTRIES, lab.settings.rounds):
            with closing(Minio(lab)) as minio, closing(start(minio, lab)) as server:
                seconds = send(server.repository, lab.layer)
                lab.record(f"S3 push throughput, {case}", "GB/s", server.name,
                           lab.layer.size / 1e9 / seconds)
                lab.record("S3 push peak memory", "MiB", server.name, server.process.peak_mib())


def pulls(lab: Lab) -> None:
    minio = Minio(lab)
    with closing(minio.stowage(lab)) as stowage:
        push(stowage.repository, lab.layer)
    with closing(minio.distribution(lab)) as distribution:
        verify(distribution.repository, lab.layer)

    # By default distribution sends its client to the store, and carries no bytes itself.
    for subject in in_turn(["stowage", "distribution", "distribution without redirects"],
                           lab.settings.rounds):
        with closing(minio.stowage(lab) if subject == "stowage"
                     else minio.distribution(lab, subject == "distribution")) as server:
            lab.record("S3 first pull", "s", subject, pull(server.repository, lab.layer))

    cached, plain = minio.stowage(lab), Stowage(lab)
    before = minio.process.bytes_written()
    pull(cached.repository, lab.layer, clients=8, hashed=1)
    lab.record("S3 reads for 8 cold clients", "copies", cached.name,
               round((minio.process.bytes_written() - before) / lab.layer.size, 2))
    push(plain.repository, lab.layer)
    for server in cached, plain:
        read_through(server.file_of(lab.layer))
    for subject, server in in_turn([("stowage", cached), ("without s3", plain)],
                                   REPEATS * lab.settings.rounds):
        lab.record("S3 repeated pull", "GB/s", subject,
                   lab.layer.size / 1e9 / pull(server.repository, lab.layer))


def uplink(lab: Lab) -> None:
    site, far = lab.enter_context(new_namespace()), lab.enter_context(new_namespace())
    _, address = link(site, far, 0, megabits=1000)
    with inside(far):
        minio = Minio(lab, address)
        with closing(minio.stowage(lab)) as stowage:
            push(stowage.repository, lab.layer)
    lab.enter_context(inside(site))
    for start in in_turn(REGISTRIES, lab.settings.slow_rounds):
        with closing(start(minio, lab)) as server:
            lab.record("S3 first pull behind 1 Gbit/s", "s", server.name,
                       pull(server.repository, lab.layer))


def memory(lab: Lab) -> None:
    blob = lab.library.zeros(10 * lab.layer.size)
    require(shutil.disk_usage(lab.scratch).free > 1.1 * blob.size,
            f"the work folder needs {1.1 * blob.size / GIB:.1f} GiB free")
    stowage = Minio(lab).stowage(lab, max_size=GIB)
    push(stowage.repository, blob)
    lab.record("S3 push peak memory, ten times the layer", "MiB", stowage.name,
               stowage.process.peak_mib())
