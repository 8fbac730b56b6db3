"""quotas."""

import os

import pytest
from harness import KIB, MIB, Blob, in_parallel, make_blob, make_image, wait_until
from harness.s3 import blob_key

QUOTAS = [{"repositories": ["team/*"], "max_size": "1MiB"}]
PART = 400 * KIB


def upload(server, name, blob):
    return server.post(f"/v2/{name}/blobs/uploads/?digest={blob.digest}", body=blob.data)


def test_repositories_share_a_quota_that_counts_each_blob_once(make_servers):
    server, other = make_servers(quotas=QUOTAS)
    image = server.push("team/a", make_image([make_blob(PART)]), "v1")
    server.push("team/b", image, "v1")
    server.push("team/b", make_blob(PART))

    for replica in server, other:
        refusal = upload(replica, "team/c", make_blob(PART)).expect(403)
        assert refusal.code == "DENIED"
        assert "quota of 1.0 MiB for team/* has no room for 400.0 KiB more: 808.0 KiB is in use" \
            in refusal.message
    upload(server, "teams/a", make_blob(2 * MIB)).expect(201)
    upload(server, "team/c", make_blob(216 * KIB)).expect(201)

    server.post("/v2/team/a/blobs/uploads/").expect(403)
    server.put_manifest("team/a", image, "v2").expect(201)
    server.post(f"/v2/team/c/blobs/uploads/?mount={image.config.digest}&from=team/a").expect(201)
    server.restart().pull(image)
    upload(server, "team/a", make_blob(1)).expect(403)


def test_uploads_under_way_count_until_they_end(make_servers):
    server, other = make_servers(quotas=QUOTAS)
    locations = [server.start_upload("team/a") for _ in range(3)]
    for location in locations[:2]:
        server.patch(location, body=os.urandom(PART)).expect(202)

    for replica in server, other:
        upload(replica, "team/b", make_blob(PART)).expect(403)
    assert "quota" in server.patch(locations[2], body=iter([os.urandom(PART)])).expect(403).message
    server.get(locations[2]).expect(404)

    server.delete(locations[0]).expect(204)
    upload(other, "team/b", make_blob(PART)).expect(201)


@pytest.mark.long
def test_an_upload_in_chunks_counts_once(make_servers):
    servers, blob = make_servers(quotas=QUOTAS), make_blob(MIB)
    location = servers[0].start_upload("team/a")

    for i, chunk in enumerate(blob.chunks()):
        servers[i % 2].patch(location, body=bytes(chunk)).expect(202)

    servers[0].finish_upload(location, blob.digest).expect(201)


@pytest.mark.long
def test_a_failed_upload_gives_its_room_back(make_servers):
    server, _ = make_servers(quotas=QUOTAS)
    blob = make_blob(2 * PART)
    server.finish_upload(server.start_upload("team/a"), make_blob().digest, body=blob.data) \
        .expect(400)
    server.start("PATCH", server.start_upload("team/a"), {"Content-Length": str(blob.size)},
                 blob.data[:PART]).disconnect()
    server.wait_for_log("method=PATCH")

    wait_until(lambda: upload(server, "team/a", blob).status == 201)


def test_mounts_manifests_and_copied_layers_count(make_servers, origin):
    server, _ = make_servers(origin, quotas=QUOTAS, default_upstream=origin.name)
    large = server.push("other", make_blob(2 * MIB))
    cached = origin.add("team/base", make_image([large]), "v1")

    mount = server.post(f"/v2/team/a/blobs/uploads/?mount={large.digest}&from=other").expect(202)
    server.finish_upload(mount.headers["Location"], large.digest, body=large.data).expect(403)
    server.get(large.at("team/a")).expect(404)
    assert "quota" in server.put_manifest("team/base", cached, "v1").expect(403).message

    padded = make_image([], annotations={"padding": "x" * MIB})
    server.push("team/a", padded.config)
    assert "quota" in server.put_manifest("team/a", padded, "v1").expect(403).message


@pytest.mark.concurrent
def test_pushes_at_the_same_time_cannot_exceed_it(make_servers):
    server, _ = make_servers(quotas=QUOTAS)
    blobs = [make_blob(200 * KIB) for _ in range(12)]
    locations = [server.start_upload(f"team/{i}") for i in range(12)]

    statuses = in_parallel(lambda i: server.finish_upload(
        locations[i], blobs[i].digest, body=blobs[i].data).status, range(12))

    assert 4 <= statuses.count(201) <= 5 and set(statuses) == {201, 403}


def test_every_matching_quota_applies_and_a_reload_changes_them(make_stowage):
    server = make_stowage()
    server.push("team/a", make_blob(PART))
    inner = {"repositories": ["team/a", "team/b"], "max_size": "500KiB"}
    server.reload(quotas=[*QUOTAS, inner])
    server.wait_for_log("reloaded")

    assert "team/a, team/b" in upload(server, "team/b", make_blob(PART)).expect(403).message
    upload(server, "team/c", make_blob(PART)).expect(201)

    server.reload(quotas=[inner | {"max_size": "1MiB"}])
    wait_until(lambda: upload(server, "team/b", make_blob(PART)).status == 201)


def test_a_full_quota_drops_the_layers_of_its_own_failed_pushes(make_stowage):
    server = make_stowage(quotas=QUOTAS, limits={"upload_timeout": "48s"})
    other, own = (server.push(name, make_blob(2 * PART)) for name in ("other", "team/a"))
    image = server.push("team/a", make_image(), "v1")
    # A kill ends the holds, which would otherwise last for the whole of so short a timeout.
    server.kill()
    server.serve()

    wait_until(lambda: upload(server, "team/b", make_blob(PART)).status == 201)

    server.get(own).expect(404)
    server.pull(other)
    server.pull(image)


def test_a_real_client_shows_the_refusal_and_rm_makes_room(docker, make_stowage):
    server = make_stowage(quotas=QUOTAS)
    name = f"{server.address}/team/app"
    server.push("team/app", make_image([2 * PART]), "old")
    docker.load(make_image([PART]), f"{name}:new")

    assert "the quota of 1.0 MiB" in docker("push", f"{name}:new", check=False).stderr

    server.command("rm", f"{name}:old", check=True)
    docker("push", f"{name}:new")


@pytest.mark.long
def test_in_a_bucket_a_refusal_starts_a_collection(make_stowage, bucket):
    server = make_stowage(quotas=QUOTAS, s3=bucket.settings(), limits={"upload_timeout": "4s"})
    image = server.push("team/app", make_image([2 * PART]), "old")
    server.delete(image).expect(202)

    wait_until(lambda: upload(server, "team/app", make_blob(PART)).status == 201)

    assert not bucket.has(image.layers[0])


@pytest.mark.long
def test_a_bucket_with_many_blobs_is_measured_by_listing(make_stowage, bucket):
    def store(number):
        blob = Blob(b"%05d" % number * KIB)
        bucket.request("PUT", blob_key(blob), blob.data)
        bucket.request("PUT", f"repositories/team/a/_layers/{blob.digest.replace(':', '/')}/link",
                       blob.digest.encode())

    for number in range(1024):
        store(number)
    server = make_stowage(quotas=QUOTAS, s3=bucket.settings())

    assert "8.0 MiB is in use" in upload(server, "team/a", make_blob()).expect(403).message
