"""Random work from many clients, with kills, checked against a model and against the cap.

Each client owns a repository, so that its model is exact, but all draw on the same layers and the
same upstream. $STOWAGE_SEED picks the operations; how threads interleave is up to the machine.
"""

import collections
import contextlib
import http.client
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import KIB, LONG, MIB, OCI, Blob, Manifest, Truncated, wait_until
from harness.disk import CapWatch, assert_tidy, await_rest, provoke_collection

SEED = int(os.environ.get("STOWAGE_SEED", 1))
KILLS = 1000 if LONG else 8
CLIENTS, CAP, MOST_IMAGES = 6, 16 * MIB, 3
TAGS = ("a", "b", "c")
CUT = (Truncated, ConnectionError, http.client.HTTPException)


class NoRoom(Exception):
    """Downloads in flight may hold all the room. Such a refusal must change nothing."""


def accepted(reply, status):
    if reply.status == 507:
        raise NoRoom
    return reply.expect(status)


def image_of(rng, layers):
    config = Blob(rng.randbytes(64), OCI.config)
    return Manifest({"schemaVersion": 2, "mediaType": OCI.manifest, "config": config.descriptor(),
                     "layers": [layer.descriptor() for layer in layers]}, [config, *layers])


class World:
    """What the clients share. The upstream holds more than the cap, so pulls evict."""

    def __init__(self, server, origin, rng):
        self.server, self.origin = server, origin
        self.killed = threading.Event()
        self.done = []
        self.layers = [Blob(rng.randbytes(rng.randrange(150 * KIB))) for _ in range(12)]
        large = [Blob(rng.randbytes(rng.randrange(MIB))) for _ in range(24)]
        self.images = [origin.add(f"repo{n % 3}", image_of(rng, [layer, rng.choice(self.layers)]),
                                  f"v{n}") for n, layer in enumerate(large)]
        self.resumable = [origin.add("repo0", Blob(rng.randbytes(6 * MIB))) for _ in range(2)]
        self.flaky = [origin.add("flaky", Blob(rng.randbytes(200 * KIB))) for _ in range(20)]


class Client:
    """The model is `images` and `tags`, with `blobs` that were pushed and are in no image yet.

    `attempt` is the model as it will be if the request that is under way takes effect.
    """

    def __init__(self, world, name, rng):
        self.world, self.server, self.name, self.rng = world, world.server, name, rng
        self.images, self.tags, self.attempt = {}, {}, None
        self.blobs, self.offered = [], []

    def work(self):
        operations = [self.push] * 4 + [self.pull] * 4 + [
            self.delete, self.untag, self.read_back, self.pull_range, self.pull_through_a_fault,
            self.abandon_pull, self.abandon_push]
        while not self.world.killed.is_set():
            operation = self.rng.choice(operations)
            try:
                operation()
                self.world.done.append(operation.__name__)
            except NoRoom:
                self.attempt = None
                self.world.done.append("no room")
            except CUT:
                if not self.world.killed.is_set():
                    raise

    def change(self, images, tags, request):
        self.attempt = images, tags
        request()
        (self.images, self.tags), self.attempt = self.attempt, None

    def push(self):
        if len(self.images) == MOST_IMAGES:
            self.delete()
        tag = self.rng.choice(TAGS)
        image = image_of(self.rng, self.rng.sample(self.world.layers, 2)).at(self.name)
        for blob in image.blobs:
            self.offered.append(blob)
            self.upload(blob)
            self.blobs.append(blob)
        self.change(self.images | {image.digest: image}, self.tags | {tag: image.digest},
                    lambda: accepted(self.server.put_manifest(self.name, image, tag), 201))
        self.blobs = []
        del self.offered[-len(image.blobs):]

    def upload(self, blob):
        source = f"client{self.rng.randrange(2 * CLIENTS)}"
        reply = self.server.post(
            f"/v2/{self.name}/blobs/uploads/?mount={blob.digest}&from={source}")
        if reply.status == 201:
            return
        location, split = accepted(reply, 202).headers["Location"], self.rng.randrange(blob.size)
        accepted(self.server.patch(location, body=blob.chunks(0, split)), 202)
        accepted(self.server.finish_upload(location, blob.digest, body=blob.data[split:]), 201)

    def delete(self):
        if not self.images:
            return
        image = self.rng.choice(list(self.images.values()))
        self.blobs = []  # they may go with the image, if it names them too
        self.change({digest: kept for digest, kept in self.images.items() if kept is not image},
                    {tag: digest for tag, digest in self.tags.items() if digest != image.digest},
                    lambda: self.server.delete(image).expect(202))
        self.server.get(image).expect(404)

    def untag(self):
        tag = self.rng.choice(TAGS)
        status = 202 if tag in self.tags else 404
        self.change(self.images, {kept: to for kept, to in self.tags.items() if kept != tag},
                    lambda: self.server.delete(f"/v2/{self.name}/manifests/{tag}").expect(status))

    def read_back(self):
        assert self.served_tags() == self.tags
        for content in [*self.images.values(), *self.blobs]:
            self.server.pull(content)

    def pull(self):
        world = self.world
        self.server.pull(self.rng.choice(world.images + world.resumable))

    def pull_range(self):
        blob = self.rng.choice(self.world.images).layers[0]
        first, last = sorted(self.rng.sample(range(blob.size), 2))
        reply = self.server.get(blob, headers={"Range": f"bytes={first}-{last}"}).expect(206)
        assert reply.body == blob.data[first:last + 1]

    def pull_through_a_fault(self):
        origin, blob = self.world.origin, self.rng.choice(self.world.flaky)
        fault = self.rng.choice([origin.cut_at, origin.flip_at])(
            blob, self.rng.randrange(blob.size))
        try:
            with contextlib.suppress(Truncated):
                reply = self.server.get(blob)
                assert reply.status == 502 or reply.expect(200).body == blob.data
        finally:
            fault.remove()

    def abandon_pull(self):
        pull = self.server.start("GET", self.rng.choice(self.world.resumable))
        try:
            pull.await_bytes(1)
        finally:
            pull.disconnect()

    def abandon_push(self):
        self.server.start("POST", f"/v2/{self.name}/blobs/uploads/", body=bytes(KIB),
                          headers={"Content-Length": str(MIB)}).disconnect()

    def served_tags(self):
        replies = {tag: self.server.get(f"/v2/{self.name}/manifests/{tag}") for tag in TAGS}
        served = {tag: Blob(reply.expect(200).body).digest
                  for tag, reply in replies.items() if reply.status != 404}
        listing = self.server.get(f"/v2/{self.name}/tags/list")
        assert (listing.json()["tags"] if listing.status != 404 else []) == sorted(served)
        return served

    def recover(self):
        """The request that was cut took effect wholly or not at all, and nothing else changed."""
        if self.attempt:
            candidates = self.images | self.attempt[0]
            found = {digest: image for digest, image in candidates.items()
                     if self.server.head(image).status != 404}, self.served_tags()
            assert found in [(self.images, self.tags), self.attempt]
            (self.images, self.tags), self.attempt = found, None
        self.read_back()

        named = {blob.digest for image in self.images.values() for blob in image.blobs}
        for blob in self.offered:
            if blob.digest not in named:
                assert self.server.delete(blob).status in (202, 404)
        self.blobs, self.offered = [], []


@pytest.mark.concurrent
def test_nothing_is_lost_or_wrong_and_the_cap_holds(make_stowage, origin):
    print(f"STOWAGE_SEED={SEED}")
    rng = random.Random(SEED)
    server = make_stowage(origin, max_size=CAP)
    world = World(server, origin, rng)
    clients = [Client(world, f"client{n}", random.Random(rng.random())) for n in range(CLIENTS)]

    with CapWatch(server, pause=0.02) as watch, ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(KILLS):
            goal = len(world.done) + rng.randrange(1, 20 if LONG else 50)
            world.killed.clear()
            runs = [pool.submit(client.work) for client in clients]
            try:
                wait_until(lambda: len(world.done) >= goal or any(run.done() for run in runs))
                time.sleep(rng.random() / 200)
                assert server.process.running
            finally:
                world.killed.set()
                server.kill()
            for run in runs:
                run.result()
            origin.log.clear()
            assert "damaged" not in server.log
            assert_tidy(server.serve())
            list(pool.map(Client.recover, clients))

    done = collections.Counter(world.done)
    print(f"{KILLS} kills; peak {watch.peak} of {CAP} bytes; {dict(done)}")
    assert done["push"] > KILLS / 2 and done["pull"] > KILLS / 2 and watch.peak > CAP / 2

    # With every image deleted, only the cache may be left, and all of that can be evicted.
    for client in clients:
        while client.images:
            client.delete()
    await_rest(server)
    provoke_collection(server)
    upstream = [*world.resumable, *world.flaky, *(p for i in world.images for p in i.walk())]
    assert set(server.files("blobs")) <= {server.blob_file(blob) for blob in upstream}
    server.push("last", Blob(bytes(CAP - 4 * MIB)))
