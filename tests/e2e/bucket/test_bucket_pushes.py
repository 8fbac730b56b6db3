"""Pushes and pulls through several servers that share a bucket."""

import threading

from harness import (
    DOCKER, KIB, MIB, Blob, GeneratedBlob, basic, in_parallel, make_blob, make_image, make_index,
    wait_until, write_htpasswd,
)
from harness.fleet import Fleet, received_from_peers
from harness.s3 import blob_key, s3_error
from harness.status import await_item, blob_bytes

PART = 16 * MIB


def patch(server, location, blob, start, end):
    reply = server.patch(location, body=blob.read(start, end),
                         headers={"Content-Range": f"{start}-{end - 1}"}).expect(202)
    assert reply.headers["Range"] == f"0-{end - 1}"


def tags(server, name, query=""):
    return server.get(f"/v2/{name}/tags/list{query}").expect(200).json()["tags"]


def test_the_status_names_the_bucket_as_a_pulls_source(make_replica):
    first, second = make_replica(), make_replica()
    image = first.push("team/app", make_image(), "v1")

    second.pull(image)

    await_item(second, "pulls", image="team/app:v1",
               sources={"store": 0, "upstream": 0, "peer": 0, "bucket": blob_bytes(image)})


def test_what_one_replica_takes_another_serves_at_once(make_replica):
    first, second = make_replica(), make_replica()
    old = first.push("team/app", make_index(types=DOCKER), "latest")
    second.pull(old)
    assert second.head(old.tag_path).headers["Content-Type"] == DOCKER.index

    new = first.push("team/app", make_image(), "latest")
    second.pull(new)
    for tag in "a", "a-b", "a.b", "b":
        first.put_manifest("team/app", new, tag).expect(201)
    first.push("team/app/sub", make_image(), "v1")
    first.push("team-b", make_image(), "v1")
    first.push("only/blobs", make_blob())

    assert tags(second, "team/app") == ["a", "a-b", "a.b", "b", "latest"]
    assert tags(second, "team/app", "?n=2&last=a") == ["a-b", "a.b"]
    assert second.get("/v2/_catalog").json()["repositories"] == \
        ["team-b", "team/app", "team/app/sub"]
    assert second.get("/v2/_catalog?n=1&last=team-b").json()["repositories"] == ["team/app"]
    assert second.get("/v2/team/tags/list").code == "NAME_UNKNOWN"
    second.get(new.layers[0].at("team-b")).expect(404)
    second.get(new.at("team-b")).expect(404)


def test_tag_ttl_spares_the_bucket_and_bounds_the_delay(make_replica, proxy, replica):
    patient = make_replica(via=proxy, s3={"tag_ttl": "1h"})
    hasty = make_replica(s3={"tag_ttl": "200ms"})
    old = replica.push("app", make_image(), "latest")
    patient.pull(old)
    hasty.pull(old)
    new = replica.push("app", make_image(), "latest")

    proxy.log.clear()
    patient.pull(old)
    assert not proxy.log
    wait_until(lambda: hasty.get(new.tag_path).body == new.data, "the tag to move")
    patient.pull(patient.push("app", make_image(), "latest"))


def test_each_request_of_an_upload_may_go_to_another_replica(bucket, make_replica):
    servers = [make_replica() for _ in range(3)]
    blob = GeneratedBlob(PART + 2 * MIB + 5)
    location = servers[0].start_upload("app")
    patch(servers[1], location, blob, 0, 77)
    patch(servers[2], location, blob, 77, MIB + 1)
    patch(servers[0], location, blob, MIB + 1, PART + MIB)
    servers[0].kill()

    assert servers[1].get(location).expect(204).headers["Range"] == f"0-{PART + MIB - 1}"
    servers[1].patch(location, body=b"x", headers={"Content-Range": "5-5"}).expect(416)
    assert not bucket.has(blob)
    servers[2].finish_upload(location, blob.digest,
                             body=blob.read(PART + MIB, blob.size)).expect(201)

    servers[1].pull(blob.at("app"))
    assert servers[1].get(location).code == "BLOB_UPLOAD_UNKNOWN"
    assert not bucket.keys("_stowage/uploads/")


def test_many_small_chunks_and_other_shapes_of_upload(bucket, replica):
    blob, location = make_blob(40), replica.start_upload("app")
    for offset in range(40):
        patch(replica, location, blob, offset, offset + 1)
    replica.finish_upload(location, blob.digest).expect(201)
    replica.pull(blob.at("app"))

    for blob in Blob(b""), make_blob(), make_blob(algorithm="sha512"):
        replica.post(f"/v2/one/blobs/uploads/?digest={blob.digest}", body=blob.data).expect(201)
        replica.pull(blob.at("one"))
        location = replica.start_upload("two")
        replica.patch(location, body=blob.data).expect(202)
        replica.finish_upload(location, blob.digest).expect(201)
        replica.pull(blob.at("two"))

    location = replica.start_upload("app")
    replica.patch(location, body=b"cancelled").expect(202)
    replica.delete(location).expect(204)
    replica.get("/v2/app/blobs/uploads/..").expect(404)
    assert not bucket.keys("_stowage/uploads/")


def test_wrong_bytes_never_become_visible(bucket, replica):
    for size in KIB, PART + 1:
        wrong = GeneratedBlob(size, 1).read(0, size)
        for algorithm in "sha256", "sha512":
            blob = GeneratedBlob(size, 2, algorithm)
            reply = replica.finish_upload(replica.start_upload("app"), blob.digest, body=wrong)
            assert reply.code == "DIGEST_INVALID"
            assert not bucket.multipart_uploads(blob_key(blob))
    assert not bucket.keys("blobs/") + bucket.keys("repositories/") + \
        bucket.keys("_stowage/uploads/")


def test_parts_go_up_together_while_the_blob_arrives(make_replica, proxy):
    """The blob is also larger than max_size."""
    server, blob = make_replica(via=proxy, max_size="44MiB"), GeneratedBlob(3 * PART + 3)
    both = threading.Barrier(3, timeout=40)

    def hold_first_parts(request, forward):
        if request.query.get("partNumber") in ("1", "2"):
            both.wait()
        return forward(request)

    def body():
        yield from blob.chunks(0, 2 * PART + 3)
        both.wait()
        yield from blob.chunks(2 * PART + 3)

    proxy.hook = hold_first_parts
    server.finish_upload(server.start_upload("app"), blob.digest, body=body()).expect(201)
    assert not any("x-amz-copy-source" in request.headers for request in proxy.log)
    assert not server.files("tmp")
    server.pull(blob.at("app"))


def test_a_part_that_was_replaced_fails_the_upload(bucket, make_replica, proxy):
    """As when a request that the client gave up on goes on writing through another replica."""
    server, blob = make_replica(via=proxy), GeneratedBlob(PART)
    location = server.start_upload("app")
    patch(server, location, blob, 0, PART)
    part, = [request for request in proxy.log if "partNumber" in request.query]
    bucket.store.request("PUT", part.path, part.query, b"other bytes")

    reply = server.finish_upload(location, blob.digest)
    assert reply.status != 201 and not bucket.has(blob) or \
        bucket.request("GET", blob_key(blob)).body == blob.read(0, PART)


def test_a_push_is_acknowledged_only_when_the_bucket_has_it(make_replica, proxy, replica):
    server, image = make_replica(via=proxy), make_image()
    for refused in "blobs/", "/_layers/":
        proxy.hook = lambda r, forward: \
            s3_error(500, "InternalError") if r.method == "PUT" and refused in r.key else forward(r)
        reply = server.finish_upload(server.start_upload("app"), image.config.digest,
                                     body=image.config.data)
        assert (reply.status, reply.code) == (503, "UNAVAILABLE")
        replica.head(image.config.at("app")).expect(404)

    proxy.hook = None
    assert server.put_manifest("app", image, "v1").code == "MANIFEST_BLOB_UNKNOWN"
    server.push("app", image)
    proxy.hook = lambda r, forward: \
        s3_error(500, "InternalError") if "/current/" in r.key else forward(r)
    server.put_manifest("app", image, "v1").expect(503)

    failures = iter([s3_error(503, "SlowDown")] * 2)
    proxy.hook = lambda r, forward: next(failures, None) or forward(r)
    replica.pull(server.push("app", image, "v1"))


def test_cold_clients_share_one_read_and_copies_are_evicted(make_replica, proxy, replica):
    cold = make_replica(via=proxy, max_size="12MiB")
    first, second = (replica.push("app", GeneratedBlob(7 * MIB, seed)) for seed in (1, 2))

    def sent(blob):
        return sum(request.sent for request in proxy.log if request.key == blob_key(blob))

    in_parallel(lambda _: cold.pull(first), range(8))
    cold.wait_until_stored(first)
    assert cold.get(first, headers={"Range": "bytes=5-9"}).expect(206).body == first.read(5, 10)
    assert sent(first) == first.size

    cold.pull(second)
    cold.wait_until_stored(second)
    assert not cold.blob_file(first).exists()
    cold.pull(first)
    assert sent(first) == 2 * first.size


def test_peers_stand_in_front_of_the_bucket(make_stowage, new_folder, cleanup, proxy):
    fleet = Fleet(make_stowage, new_folder("fleet"), 3, s3=proxy.settings())
    cleanup.callback(fleet.close)
    image = fleet[0].push("app", make_image([GeneratedBlob(4 * MIB)]), "v1")
    layer, = image.layers
    fleet[1].pull(image)
    fleet[1].wait_until_stored(layer)

    in_parallel(lambda member: member.pull(image), [fleet[0], fleet[2]])
    assert sum(request.sent for request in proxy.log if request.key == blob_key(layer)) == \
        layer.size
    assert received_from_peers(fleet[2]) >= layer.size
    fleet[2].get(layer.at("other")).expect(404)
    assert [item["tag"] for item in fleet[2].get("/api/v1/images").json()["images"]] == ["v1"]
    fleet[2].command("rm", f"{fleet[2].address}/app:v1", check=True)
    fleet[1].get(image).expect(404)


def test_damage_in_the_bucket_is_not_served(bucket, replica, make_replica):
    image = replica.push("app", make_image(), "v1")
    layer, cold = image.layers[0], make_replica()
    bucket.request("PUT", blob_key(layer), bytes(layer.size)).expect(200)
    bucket.request("PUT", blob_key(image), b"{}").expect(200)

    assert "damaged" in cold.get(image.tag_path).expect(500).message
    cold.start_pull(layer)
    cold.wait_for_log("the bucket sent wrong bytes")
    replica.push("app", image, "v1")
    cold.pull(image)


def test_mounts_and_uploads_follow_the_rules(make_replica, tmp_path):
    users = write_htpasswd(tmp_path / "htpasswd", {"ann": "a", "bob": "b"})
    server = make_replica(auth={"htpasswd": users, "rules": [
        {"users": ["ann"], "allow": ["pull", "push"]},
        {"users": ["bob"], "repositories": ["open/*"], "allow": ["pull", "push"]}]})
    ann, bob = server.client(basic("ann", "a")), server.client(basic("bob", "b"))
    secret, shared = ann.push("private", make_blob()), ann.push("open/base", make_blob())

    bob.post(f"/v2/open/app/blobs/uploads/?mount={shared.digest}&from=open/base").expect(201)
    bob.pull(shared.at("open/app"))
    for source in "&from=private", "&from=open/base", "":
        bob.post(f"/v2/open/app/blobs/uploads/?mount={secret.digest}{source}").expect(202)
    ann.pull(secret)
    bob.get(secret.at("open/app")).expect(404)

    location = ann.start_upload("open/app")
    bob.get(location).expect(404)
    ann.get(location.replace("open/app", "open/base")).expect(404)


def test_layers_that_default_upstream_answered_for_are_copied(make_replica, origin, replica):
    base = origin.add("app", make_image(), "base")
    server = make_replica(origin, default_upstream=origin.name)
    server.pull(base.at("app", "base"))

    image = make_image(layers=base.layers)
    server.push("app", image.config)
    server.put_manifest("app", image, "mine").expect(201)
    replica.pull(image.at("app", "mine"))
    server.get("/v2/app/manifests/base").expect(404)


def test_real_clients_push_and_pull(sealed, docker, skopeo, make_replica, proxy):
    first, second = make_replica(via=proxy), make_replica(via=proxy)
    image = first.push("base", make_image(), "v1")

    docker("pull", f"{second.address}/base:v1")
    docker("tag", f"{second.address}/base:v1", f"{first.address}/docker:v1")
    docker("push", f"{first.address}/docker:v1")
    skopeo("copy", "--src-tls-verify=false", "--dest-tls-verify=false",
           f"docker://{second.address}/docker:v1", f"docker://{first.address}/skopeo:v1")
    copied = second.get("/v2/skopeo/manifests/v1").expect(200).json()
    assert copied["config"]["digest"] == image.config.digest
    for layer in copied["layers"]:
        assert len(second.get(f"/v2/skopeo/blobs/{layer['digest']}").expect(200).body) == \
            layer["size"]
