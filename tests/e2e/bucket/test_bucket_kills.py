"""Replicas are killed in the middle of their work, and then lose their disks."""

import collections
import http.client
import itertools
import os
import random
import re
import shutil
import signal
import threading

import pytest

from harness import KIB, LONG, MIB, GeneratedBlob, Truncated, in_parallel, make_blob, make_image
from harness.process import PATIENCE
from harness.s3 import blob_key, s3_error

SEED = int(os.environ.get("STOWAGE_SEED", 1))

# The changes to the store that only one operation makes, and how many of them it makes at least.
OPERATIONS = {
    "upload": (r"(PUT|POST) _stowage/uploads/|PUT .*/_layers/", 4),
    "manifest": (r"PUT _stowage/(pushing|claims)/|PUT .*/_manifests/", 5),
    "deletion": (r"DELETE .*/_manifests/", 3),
    "collection": (r"DELETE (blobs/|.*/_layers/)", 3),
}


class Killer:
    """Kills a server while it waits for the store to answer, so never between two operations."""

    def __init__(self):
        self.random, self.kills = random.Random(SEED), collections.Counter()
        self._lock, self._struck = threading.Lock(), threading.Semaphore(0)
        self._pattern = None

    def watch(self, proxy, server):
        def hook(request, forward):
            if not self._is_due(request):
                return forward(request)
            os.kill(server.pid, signal.SIGKILL)
            # The store may or may not get a request that was on its way.
            reply = forward(request) if self.random.random() < 0.5 else s3_error(500, "Lost")
            self._victim = server
            self._struck.release()
            return reply

        proxy.hook = hook

    def _is_due(self, request):
        with self._lock:
            if not self._pattern or not re.match(self._pattern, f"{request.method} {request.key}"):
                return False
            self._left -= 1
            if self._left < 0:
                self._pattern = None
            return self._left < 0

    def strike(self, operation):
        """Returns the server that it has killed."""
        with self._lock:
            self._pattern, changes = OPERATIONS[operation]
            self._left = self.random.randrange(changes)
        assert self._struck.acquire(timeout=2 * PATIENCE), f"no {operation} came"
        assert self._victim.wait() == -signal.SIGKILL
        self.kills[operation] += 1
        return self._victim


class Refused(Exception):
    pass


class Pusher:
    """Pushes and deletes images, and sends each request to any of the servers."""

    def __init__(self, number, bucket, servers, layers):
        self.number, self.bucket, self.servers, self.layers = number, bucket, servers, layers
        self.random, self.name = random.Random(SEED * 10 + number), f"app{number % 2}"
        self.kept, self.deleted, self.counts = [], [], collections.Counter()

    def send(self, operation, request, *statuses):
        try:
            reply = request(self.random.choice(self.servers))
        except ConnectionRefusedError:
            raise Refused
        except (OSError, Truncated, http.client.HTTPException):
            self.counts[f"{operation} cut"] += 1
            raise Refused
        # A client that was held up for a whole upload_timeout has lost what it had uploaded.
        if reply.status == 503 or reply.status not in statuses and \
                reply.code in ("MANIFEST_BLOB_UNKNOWN", "BLOB_UPLOAD_UNKNOWN"):
            self.counts[f"{operation} refused"] += 1
            raise Refused
        assert reply.status in statuses, reply.text
        return reply

    def upload(self, blob):
        if self.send("check", lambda s: s.head(blob.at(self.name)), 200, 404).status == 200:
            return
        location = self.send("upload", lambda s: s.post(f"/v2/{self.name}/blobs/uploads/"),
                             202).headers["Location"]
        self.send("upload", lambda s: s.patch(location, body=blob.chunks()), 202)
        self.send("upload", lambda s: s.finish_upload(location, blob.digest), 201)

    def push(self, tag):
        image = make_image([self.random.choice(self.layers)]).at(self.name, tag)
        for blob in image.blobs:
            self.upload(blob)
        self.send("manifest", lambda s: s.put_manifest(self.name, image, tag), 201)
        self.kept.append(image)
        self.counts["pushed"] += 1

    def delete(self):
        image = self.kept.pop(self.random.randrange(len(self.kept)))
        assert all(map(self.bucket.has, image.walk())), f"{image.tag_path} was lost"
        self.send("deletion", lambda s: s.delete(image), 202)
        self.deleted.append(image)
        self.counts["deleted"] += 1

    def run(self, stop):
        for serial in itertools.count():
            if stop.is_set():
                return
            try:
                if len(self.kept) > (10 if LONG else 1):
                    self.delete()
                else:
                    self.push(f"{self.number}-{serial}")
            except Refused:
                stop.wait(0.02)


@pytest.mark.concurrent
@pytest.mark.timeout(3600 if LONG else 120)
def test_killing_replicas_loses_nothing_that_was_acknowledged(bucket, make_proxy, make_replica):
    """Images share a few layers, which keep becoming garbage and being pushed again."""
    killer, old, stop, servers = Killer(), set(), threading.Event(), []
    for _ in range(3):
        proxy = make_proxy(old=old)
        servers.append(make_replica(via=proxy, s3={"gc_interval": "1s"},
                                    limits={"upload_timeout": "8s"}))
        killer.watch(proxy, servers[-1])
    layers = [make_blob(KIB) for _ in range(100)] + [GeneratedBlob(17 * MIB)] * LONG
    pushers = [Pusher(number, bucket, servers, layers) for number in range(4 if LONG else 2)]
    rounds = 50 if LONG else 1

    def kill_repeatedly():
        for _, operation in itertools.product(range(rounds), OPERATIONS):
            # The first collection need not wait for the pushers' garbage to grow old.
            for _ in range(3 if operation == "collection" and not killer.kills[operation] else 0):
                garbage = make_blob()
                old.add(blob_key(garbage))
                bucket.request("PUT", blob_key(garbage), garbage.data).expect(200)
            server = killer.strike(operation)
            if killer.random.random() < 0.25:
                shutil.rmtree(server.data_dir)
            server.serve()

    def until_one_ends(work):
        try:
            work()
        finally:
            stop.set()

    in_parallel(until_one_ends, [kill_repeatedly, *(lambda p=p: p.run(stop) for p in pushers)])
    counts = sum((pusher.counts for pusher in pushers), collections.Counter())
    print("kills:", dict(killer.kills), "clients:", dict(counts))
    assert killer.kills == dict.fromkeys(OPERATIONS, rounds)
    assert all(counts[f"{operation} cut"] >= rounds
               for operation in ("upload", "manifest", "deletion"))

    for server in servers:
        server.kill()
        shutil.rmtree(server.data_dir)
        server.serve(s3=bucket.settings())
    for pusher, server in zip(pushers, itertools.cycle(servers)):
        for image in pusher.kept:
            server.pull(image)
        for image in pusher.deleted:
            assert (server.get(image).status, server.get(image.tag_path).status) == (404, 404)
    assert any(pusher.kept for pusher in pushers)

    # A push or a deletion that was cut short has left a whole image under its tag, or no tag.
    for name in servers[0].get("/v2/_catalog").json()["repositories"]:
        for tag in servers[0].get(f"/v2/{name}/tags/list").json()["tags"]:
            document = servers[1].get(f"/v2/{name}/manifests/{tag}").expect(200).json()
            for part in document["config"], *document["layers"]:
                servers[2].get(f"/v2/{name}/blobs/{part['digest']}").expect(200)
