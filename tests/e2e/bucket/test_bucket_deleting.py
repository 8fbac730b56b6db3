"""Deleting and garbage collection, also while others push."""

import json
import os
import random
import re
import threading

import pytest

from harness import (
    LONG, MIB, Blob, GeneratedBlob, in_parallel, make_blob, make_image, make_index, wait_until,
)
from harness.process import PATIENCE
from harness.s3 import Collector, blob_key, s3_error

SEED = int(os.environ.get("STOWAGE_SEED", 1))


def listed(server, *arguments):
    return {image["tag"] or image["digest"]: image
            for image in json.loads(server.command("ls", "--json", *arguments, check=True).stdout)}


def test_deletions_show_on_every_replica_and_spare_what_is_needed(bucket, make_replica):
    first, second = make_replica(), make_replica()
    index = first.push("app", make_index(), "v1")
    child, moved = index.children[0], first.push("app", make_image(), "v2")
    first.put_manifest("app", index, "moved").expect(201)
    first.put_manifest("app", moved, "moved").expect(201)
    first.put_manifest("app", index, "also").expect(201)
    second.pull(index)

    assert index.digest in first.delete(child).expect(405).message
    assert child.digest in first.delete(child.config).expect(405).message
    first.delete("/v2/app/manifests/v2").expect(202)
    first.delete("/v2/app/manifests/v2").expect(404)
    for part in index, child, child.config:
        first.delete(part).expect(202)
        second.get(part).expect(404)
    assert second.get("/v2/app/tags/list").json()["tags"] == ["moved"]
    second.pull(moved.at("app", "moved"))
    assert not bucket.keys("_stowage/deleting/") + bucket.keys("_stowage/pushing/")


def test_ls_rm_and_warm_work_on_the_bucket(make_replica, origin, replica):
    index, untagged = replica.push("app", make_index(), "v1"), replica.push("app", make_image())
    replica.put_manifest("app", index, "v2").expect(201)
    server = make_replica(origin)
    server.pull(origin.add("cached", make_image(), "upstream"))
    server.command("warm", f"{server.address}/app@{untagged.digest}", check=True)
    assert all(server.blob_file(blob).exists() for blob in untagged.blobs)

    images = listed(server)
    assert set(images) == {"v1", "v2", untagged.digest, "upstream"}
    assert images["v1"]["size"] == sum(part.size for part in index.walk())
    assert images["v1"]["platforms"] == ["linux/amd64", "linux/arm64"]
    paged, query = [], "/api/v1/images?limit=1"
    while (page := server.get(query).expect(200).json())["images"]:
        paged += [image["tag"] or image["digest"] for image in page["images"]]
        query = f"/api/v1/images?limit=1&after={page['next']}"
    assert paged == ["v1", "v2", untagged.digest, "upstream"]

    server.command("rm", f"{server.address}/app:v1", check=True)
    replica.pull(index.at("app", "v2"))
    server.command("rm", f"{server.address}/app:v2", check=True)
    assert set(listed(replica)) == {untagged.digest}


def test_referrers_pushed_at_once_are_all_listed(make_replica):
    servers = [make_replica(), make_replica()]
    image = servers[0].push("app", make_image(), "v1")
    referrers = [make_image([], subject=image.descriptor(), artifactType=f"test/{i}")
                 for i in range(4)]
    referrers = in_parallel(lambda i: servers[i % 2].push("app", referrers[i]), range(4))
    tag = f"/v2/app/manifests/{image.digest.replace(':', '-')}"

    while referrers:
        for path in f"/v2/app/referrers/{image.digest}", tag:
            items = servers[0].get(path).expect(200).json()["manifests"]
            assert [item["digest"] for item in items] == \
                sorted(referrer.digest for referrer in referrers)
        servers[1].delete(referrers.pop()).expect(202)
    servers[0].get(tag).expect(404)
    assert set(listed(servers[0])) == {"v1"}


def test_collection_takes_old_garbage_and_nothing_else(bucket, collector, replica):
    kept, deleted = replica.push("a/b", make_index(), "v1"), replica.push("a", make_image(), "v1")
    shared = replica.push("c", make_image(deleted.layers[:1]))
    checked, legacy_layer = replica.push("a", make_blob()), replica.push("a", make_blob())
    replica.delete(deleted).expect(202)
    legacy = Blob(json.dumps({"schemaVersion": 1,
                              "fsLayers": [{"blobSum": legacy_layer.digest}]}).encode())
    bucket.request("PUT", blob_key(legacy), legacy.data)
    bucket.request("PUT",
                   f"repositories/a/_manifests/revisions/{legacy.digest.replace(':', '/')}/link",
                   legacy.digest.encode())
    abandoned, active = replica.start_upload("a"), replica.start_upload("a")
    replica.patch(abandoned, body=GeneratedBlob(16 * MIB + 1).chunks()).expect(202)
    record, = [key for key in bucket.keys("_stowage/uploads/") if "multipart-" in key]
    staged = bucket.request("GET", record).text.split("\n")[0]
    assert bucket.multipart_uploads(staged)

    before = bucket.keys("blobs/")
    collector.run()
    assert bucket.keys("blobs/") == before

    collector.proxy.age_everything()
    young = collector.server.push("a", make_blob())
    collector.server.head(checked).expect(200)
    collector.server.patch(active, body=b"more").expect(202)
    collector.run()
    collector.server.wait_for_log("garbage collected.*blobs=3 .*uploads=1")

    assert set(bucket.keys("blobs/")) == \
        set(map(blob_key, [*kept.walk(), *shared.walk(), young, checked, legacy, legacy_layer]))
    for content in kept, shared, young, checked, legacy_layer:
        replica.pull(content)
    replica.head(deleted.layers[0]).expect(404)
    replica.get(abandoned).expect(404)
    replica.get(active).expect(204)
    assert not bucket.multipart_uploads(staged) and not bucket.keys("_stowage/claims/")


def test_abandoned_uploads_go_even_if_collection_is_off(bucket, make_replica, proxy, replica):
    image, unnamed = replica.push("a", make_image(), "v1"), replica.push("a", make_blob())
    replica.patch(replica.start_upload("a"), body=b"abandoned").expect(202)
    proxy.age_everything()

    make_replica(via=proxy, s3={"gc_interval": "0s"})

    wait_until(lambda: not any(bucket.keys(f"_stowage/{folder}/")
                               for folder in ("uploads", "claims", "holds")), "the clean-up")
    for content in image, unnamed:
        replica.pull(content)


def test_collection_stops_at_a_manifest_that_it_cannot_read(bucket, collector, replica):
    image = replica.push("app", make_image(), "v1")
    collector.proxy.age_everything()
    collector.hook = lambda r, forward: \
        s3_error(500, "InternalError") if r.key == blob_key(image) else forward(r)
    collector.run()
    collector.server.wait_for_log("garbage collection failed")
    assert all(map(bucket.has, image.walk()))


def test_a_deletion_that_was_held_up_is_refused_by_the_store(bucket, make_replica, proxy):
    """The collector stalls at its last step. Its notice expires, and a push then uses the blob."""
    limits = {"upload_timeout": "4s"}
    collector, server = Collector(make_replica, proxy, **limits), make_replica(limits=limits)
    image = make_image([])
    server.push("app", image.config)
    proxy.age_everything()
    replies = []

    def push_first(request, forward):
        if request.method != "DELETE" or "/_layers/" not in request.key:
            return forward(request)
        wait_until(lambda: server.put_manifest("app", image, "v1").status == 201, "the push")
        replies.append(forward(request))
        return replies[-1]

    collector.hook = push_first
    collector.run()
    assert [reply.status // 100 for reply in replies] == [4]
    make_replica().pull(image.at("app", "v1"))


class Scheduler:
    """Lets one actor's requests reach the store at a time, and switches after seeded counts."""

    def __init__(self, seed, actors):
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._running, self._busy = list(actors), False
        self._switch()

    def _switch(self, preferred=()):
        self._turn = self._random.choice(preferred or self._running or [None])
        self._left = self._random.choice([1, 1, 2, 3, 5, 8, 13])

    def hook(self, actor):
        def may_go():
            return not self._busy and (self._turn == actor or actor not in self._running)

        def take_turn(request, forward):
            with self._changed:
                assert self._changed.wait_for(may_go, PATIENCE)
                self._busy = True
            try:
                return forward(request)
            finally:
                with self._changed:
                    self._busy, self._left = False, self._left - 1
                    # An actor that reads the other's notice is about to wait for it.
                    if request.method == "GET" and re.search(r"/(deleting|pushing)/.", request.key):
                        self._switch([other for other in self._running if other != actor])
                    elif self._left <= 0:
                        self._switch()
                    self._changed.notify_all()

        return take_turn

    def run(self, actor, action):
        try:
            return action()
        finally:
            with self._changed:
                self._running.remove(actor)
                self._switch()
                self._changed.notify_all()


@pytest.mark.concurrent
@pytest.mark.parametrize("rival", ["collection", "blob", "entry", "tag"])
@pytest.mark.timeout(1800 if LONG else 120)
def test_seeded_interleavings_lose_nothing_that_was_acknowledged(bucket, make_proxy,
                                                                 make_replica, replica, rival):
    old = set()
    pushes, deletions = make_proxy(old=old), make_proxy(old=old)
    pusher = make_replica(via=pushes)
    collector = Collector(make_replica, deletions)
    outcomes = set()

    for seed in range(SEED * 1000, SEED * 1000 + (150 if LONG else 8)):
        pushes.hook = collector.hook = None
        pushed = make_image([]).at("app", "latest")
        if rival in ("entry", "tag"):
            victim = replica.push("app", make_image([]), "latest")
            pushed = make_index([victim]).at("app", "latest") if rival == "entry" else pushed
        for blob in pushed.blobs:
            replica.push("app", blob)
        if rival == "blob":
            victim = pushed.config
        if rival == "collection":
            pushes.age_everything()

        scheduler = Scheduler(seed, ["push", "rival"])
        pushes.hook, collector.hook = scheduler.hook("push"), scheduler.hook("rival")

        def push():
            # A collection makes many requests before it decides anything, so the push starts late.
            for _ in range(seed % 4 * 4 if rival == "collection" else 0):
                pusher.get("/v2/app/manifests/none").expect(404)
            return pusher.put_manifest("app", pushed, "latest")

        actions = {"push": push, "rival": collector.run if rival == "collection"
                   else lambda: collector.server.delete(victim)}
        reply, deleted = in_parallel(lambda actor: scheduler.run(actor, actions[actor]), actions)

        outcomes.add(reply.status)
        if reply.status == 201:
            assert all(map(bucket.has, pushed.walk())), f"seed {seed}"
            replica.pull(pushed)
            assert not deleted or deleted.status == (202 if rival == "tag" else 405), f"seed {seed}"
        else:
            assert reply.code == "MANIFEST_BLOB_UNKNOWN", f"seed {seed}"
            assert not deleted or deleted.status == 202, f"seed {seed}"
        for key in bucket.keys("repositories/app/_manifests/revisions/"):
            bucket.request("DELETE", key)
    assert 201 in outcomes and (not LONG or rival == "tag" or 400 in outcomes)
