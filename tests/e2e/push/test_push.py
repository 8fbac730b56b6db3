"""Uploads, manifests, lists and deletes in local repositories."""

import json

import pytest
from harness import (DOCKER, KIB, MIB, OCI, Blob, Manifest, bearer, in_parallel, make_blob,
                     make_image, make_index, make_layer, wait_until)

UPLOADS = "/v2/team/app/blobs/uploads/"
ARTIFACT = "application/vnd.example.sbom+json"


def chunk(stowage, location, data, first):
    return stowage.patch(location, body=data,
                         headers={"Content-Range": f"{first}-{first + len(data) - 1}"})


def break_off(stowage, method, location, data, declared):
    """Sends part of a body and hangs up; returns once the server has noticed."""
    before = stowage.log.count(f"method={method}")
    with stowage.connect() as sock:
        sock.sendall(f"{method} {location} HTTP/1.1\r\nHost: x\r\n"
                     f"Content-Length: {declared}\r\n\r\n".encode() + data)
    stowage.wait_for_log(f"method={method}", before + 1)


def await_gone(stowage, *contents):
    wait_until(lambda: not any(stowage.blob_file(item).exists() for item in contents),
               "garbage collection")


@pytest.mark.parametrize("algorithm", ["sha256", "sha512"])
@pytest.mark.parametrize("size", [0, 300 * KIB])
def test_monolithic_upload(stowage, algorithm, size):
    blob = make_blob(size, algorithm).at("team/app")

    created = stowage.post(f"{UPLOADS}?digest={blob.digest}", body=blob.data).expect(201)

    assert created.headers["Docker-Content-Digest"] == blob.digest
    assert stowage.get(created.headers["Location"]).body == blob.data


@pytest.mark.parametrize("algorithm", ["sha256", "sha512"])
def test_chunked_upload_with_data_in_the_closing_put(stowage, algorithm):
    blob = make_blob(3000, algorithm).at("team/app")
    location = stowage.start_upload("team/app")

    assert chunk(stowage, location, blob.data[:1000], 0).expect(202).headers["Range"] == "0-999"
    for wrong in (0, 2000):
        refusal = chunk(stowage, location, blob.data[:1000], wrong).expect(416)
        assert refusal.headers["Range"] == "0-999"
    chunk(stowage, location, blob.data[1000:2000], 1000).expect(202)
    assert stowage.get(location).expect(204).headers["Range"] == "0-1999"
    stowage.head(blob).expect(404)
    stowage.finish_upload(location, blob.digest, body=blob.data[2000:]).expect(201)

    stowage.pull(blob)
    assert stowage.get(location).expect(404).code == "BLOB_UPLOAD_UNKNOWN"


def test_an_upload_may_be_opened_with_its_digest(stowage):
    blob = make_blob().at("team/app")

    location = stowage.post(f"{UPLOADS}?digest={blob.digest}").expect(202).headers["Location"]

    stowage.finish_upload(location, blob.digest, body=blob.data).expect(201)
    stowage.pull(blob)


def test_streamed_upload(stowage):
    blob = make_blob(3 * MIB).at("team/app")
    location = stowage.start_upload("team/app")

    accepted = stowage.patch(location, body=blob.chunks()).expect(202)
    stowage.finish_upload(accepted.headers["Location"], blob.digest).expect(201)

    assert accepted.headers["Range"] == f"0-{blob.size - 1}"
    stowage.pull(blob)


@pytest.mark.parametrize("chunked", [False, True])
def test_chunk_that_disagrees_with_its_range_is_not_kept(stowage, chunked):
    blob = make_blob(100)
    location = stowage.start_upload("team/app")

    stowage.patch(location, body=iter([b"x" * 50]) if chunked else b"x" * 50,
                  headers={"Content-Range": "0-99"}).expect(416)

    stowage.finish_upload(location, blob.digest, body=blob.data).expect(201)


def test_broken_patch_is_resumed(stowage):
    blob = make_blob(MIB).at("team/app")
    location = stowage.start_upload("team/app")
    break_off(stowage, "PATCH", location, blob.data[:300 * KIB], blob.size)

    held = int(stowage.get(location).expect(204).headers["Range"].partition("-")[2]) + 1
    chunk(stowage, location, blob.data[held:], held).expect(202)
    stowage.finish_upload(location, blob.digest).expect(201)

    assert held > 1
    stowage.pull(blob)


def test_broken_put_leaves_nothing_and_can_be_sent_again(stowage):
    blob = make_blob(MIB).at("team/app")
    location = stowage.start_upload("team/app")

    break_off(stowage, "PUT", f"{location}?digest={blob.digest}", blob.data[:-1], blob.size)

    stowage.head(blob).expect(404)
    assert stowage.disk_usage("tmp") == 0
    stowage.finish_upload(location, blob.digest, body=blob.data).expect(201)


def test_wrong_digest_leaves_nothing(stowage):
    blob, other = make_blob().at("team/app"), make_blob().at("team/app")

    refusal = stowage.finish_upload(stowage.start_upload("team/app"), other.digest, body=blob.data)

    assert refusal.expect(400).code == "DIGEST_INVALID" and blob.digest in refusal.message
    assert stowage.files("blobs") == stowage.files("tmp") == []


def test_cancelled_and_abandoned_uploads_go(make_stowage):
    stowage = make_stowage(limits={"upload_timeout": "1s"})
    cancelled, abandoned = (stowage.start_upload("team/app") for _ in range(2))
    stowage.patch(abandoned, body=b"data").expect(202)
    unnamed = stowage.push("team/other", make_blob())
    image = stowage.push("team/other", make_image())

    stowage.delete(cancelled).expect(204)
    stowage.get(cancelled).expect(404)
    wait_until(lambda: not stowage.files("tmp"))
    stowage.get(abandoned).expect(404)
    await_gone(stowage, unnamed)
    stowage.pull(image)


def test_upload_belongs_to_its_repository(stowage):
    location = stowage.start_upload("team/app")

    stowage.patch(location.replace("team/app", "team/other"), body=b"x").expect(404)


@pytest.mark.concurrent
def test_sixteen_pushes_of_one_blob_leave_one_file(stowage):
    blob = make_blob(MIB)

    placed = in_parallel(lambda i: stowage.push(f"team/app{i % 4}", blob), range(16))

    assert stowage.files("blobs") == [stowage.blob_file(blob)] and not stowage.files("tmp")
    for item in placed:
        stowage.pull(item)


@pytest.mark.parametrize("source, status", [
    ("&from=team/base", 201), ("", 201), ("&from=team/none", 202), ("&from=No!", 202)])
def test_mount(stowage, source, status):
    blob = stowage.push("team/base", make_blob())

    stowage.post(f"{UPLOADS}?mount={blob.digest}{source}").expect(status)

    stowage.head(blob.at("team/app")).expect(200 if status == 201 else 404)


def test_mount_from_the_cache_keeps_the_blob(origin, stowage):
    blob = origin.add_blob("library/base")
    stowage.pull(blob)
    stowage.restart()

    stowage.post(f"{UPLOADS}?mount={blob.digest}&from={blob.name}").expect(201)

    stowage.pull(blob.at("team/app"))


@pytest.mark.parametrize("types", [OCI, DOCKER], ids=["oci", "docker"])
def test_index_survives_a_kill(stowage, types):
    index = stowage.push("team/app", make_index(types=types), "v1")
    stowage.kill()
    stowage.serve()

    stowage.pull(index)
    assert stowage.head(index.tag_path).headers["Content-Type"] == types.index


def test_references_are_checked(stowage):
    image = make_image()
    for blob in image.blobs[:-1]:
        stowage.push("team/app", blob)
    stowage.push("team/other", image.blobs[-1])

    refusal = stowage.put_manifest("team/app", image, "v1").expect(400)
    assert refusal.code == "MANIFEST_BLOB_UNKNOWN" and image.blobs[-1].digest in refusal.message
    assert stowage.put_manifest("team/app", make_index([image])).code == "MANIFEST_BLOB_UNKNOWN"

    wrong_size = make_image([], config=image.config.descriptor() | {"size": 1})
    assert stowage.put_manifest("team/app", wrong_size).expect(400).code == "MANIFEST_INVALID"
    assert stowage.get("/v2/_catalog").json() == {"repositories": []}


def test_foreign_layer_need_not_be_pushed(stowage):
    foreign = Blob(b"elsewhere", "application/vnd.oci.image.layer.nondistributable.v1.tar+gzip")
    image = make_image([foreign])
    stowage.push("team/app", image.config)

    stowage.put_manifest("team/app", image, "v1").expect(201)


@pytest.mark.parametrize("body, content_type, reference, code", [
    (b"{", OCI.manifest, "v1", "MANIFEST_INVALID"),
    (b"", OCI.manifest, "v1", "MANIFEST_INVALID"),
    (make_index([]).data, OCI.manifest, "v1", "MANIFEST_INVALID"),
    (make_index([]).data, OCI.index, "sha256:" + "0" * 64, "DIGEST_INVALID"),
    (make_index([]).data, OCI.index, "-tag", "MANIFEST_INVALID"),
], ids=["json", "empty", "type", "digest", "tag"])
def test_bad_manifest_is_refused(stowage, body, content_type, reference, code):
    refusal = stowage.put(f"/v2/team/app/manifests/{reference}", body=body,
                          headers={"Content-Type": content_type})

    assert refusal.expect(400).code == code
    assert not stowage.files("blobs")


def test_push_never_lands_in_an_upstreams_namespace(origin, stowage):
    for path in (f"/v2/{origin.name}/app/blobs/uploads/", f"{UPLOADS}?ns={origin.name}"):
        assert origin.name in stowage.post(path).expect(403).message
    assert not origin.log


def follow(stowage, path, member):
    pages = []
    while path:
        response = stowage.get(path).expect(200)
        pages.append(response.json()[member])
        path = response.headers.get("Link", "<").partition(">")[0][1:]
    return pages


def test_tags_and_catalog_are_paged(origin, stowage):
    image = stowage.push("a", make_index([]))
    tagged = stowage.put(f"{image.path}?tag=v2&tag=v1&tag=v10", body=image.data).expect(201)
    for name in ("a/b", "a-b", "c"):
        stowage.push(name, image)
    stowage.pull(origin.add_image("cached"))

    assert sorted(tagged.headers.get_all("OCI-Tag")) == ["v1", "v10", "v2"]
    assert follow(stowage, "/v2/a/tags/list?n=2", "tags") == [["v1", "v10"], ["v2"]]
    assert follow(stowage, "/v2/a/tags/list?n=0", "tags") == [[]]
    assert follow(stowage, "/v2/a/tags/list?last=v1", "tags") == [["v10", "v2"]]
    assert follow(stowage, "/v2/c/tags/list", "tags") == [[]]
    assert follow(stowage, "/v2/_catalog?n=2", "repositories") == [["a", "a-b"], ["a/b", "c"]]
    assert stowage.get("/v2/none/tags/list").expect(404).code == "NAME_UNKNOWN"


def test_referrers(stowage):
    subject = make_image()
    sbom = make_image(subject=subject.descriptor(), artifactType=ARTIFACT, annotations={"a": "b"})
    plain = make_image(subject=subject.descriptor())
    path = f"/v2/team/app/referrers/{subject.digest}"
    assert stowage.get(path).expect(200).json()["manifests"] == []
    stowage.push("team/app", sbom)
    stowage.push("team/app", plain)
    entry = sbom.descriptor() | {"artifactType": ARTIFACT, "annotations": {"a": "b"}}

    assert stowage.put_manifest("team/app", sbom).headers["OCI-Subject"] == subject.digest
    assert sorted(map(json.dumps, stowage.get(path).json()["manifests"])) == sorted(map(
        json.dumps, [entry, plain.descriptor() | {"artifactType": OCI.config}]))
    filtered = stowage.get(f"{path}?artifactType={ARTIFACT}")
    assert filtered.json()["manifests"] == [entry]
    assert filtered.headers["OCI-Filters-Applied"] == "artifactType"

    stowage.delete(plain.at("team/app")).expect(202)
    assert stowage.get(path).json()["manifests"] == [entry]


def test_long_list_of_referrers_is_paged(stowage):
    subject = make_index([])
    referrers = [make_index([], subject=subject.descriptor(), annotations={"a": str(i) * 900 * KIB})
                 for i in range(3)]
    for referrer in referrers:
        stowage.push("team/app", referrer)

    pages = follow(stowage, f"/v2/team/app/referrers/{subject.digest}", "manifests")

    assert [len(page) for page in pages] == [2, 1]
    assert {entry["digest"] for page in pages for entry in page} == {r.digest for r in referrers}


def test_deleting_a_tag_keeps_the_manifest_and_deleting_that_takes_its_tags(stowage):
    image = stowage.push("team/app", make_image(), "v1")
    stowage.put_manifest("team/app", image, "v2").expect(201)

    stowage.delete(image.tag_path).expect(202)
    stowage.get(image.tag_path).expect(404)
    stowage.get(image).expect(200)

    stowage.delete(image).expect(202)
    for path in (image.path, "/v2/team/app/manifests/v2", "/v2/team/app/tags/list"):
        stowage.get(path).expect(404)
    stowage.delete(image).expect(404)


def test_what_is_still_needed_cannot_be_deleted(stowage):
    index = stowage.push("team/app", make_index(), "v1")

    for part in (index.children[0], index.children[0].layers[0]):
        assert "delete that first" in stowage.delete(part).expect(405).message
    stowage.pull(index)


def test_delete_reclaims_what_only_it_needed(stowage):
    in_repository, elsewhere, in_referrer, alone = (make_layer() for _ in range(4))
    doomed = make_image([in_repository, elsewhere, in_referrer, alone])
    tagged = stowage.push("team/app", make_image([in_repository]), "kept")
    index = stowage.push("team/app", make_index([doomed, tagged]), "v1")
    kept = [
        tagged,
        stowage.push("team/other", make_image([elsewhere]), "v1"),
        stowage.push("team/app", make_image([in_referrer], subject=tagged.descriptor())),
    ]

    stowage.delete(index).expect(202)
    await_gone(stowage, index, doomed, doomed.config, alone)

    stowage.get(elsewhere.at("team/app")).expect(404)
    for image in kept:
        stowage.pull(image)


@pytest.mark.concurrent
def test_delete_harms_no_pull_or_push_in_progress(stowage):
    pulled = stowage.push("team/pulled", make_image([make_blob(32 * MIB), make_blob()]), "v1")
    old = stowage.push("team/pushed", make_image(), "v1")
    witness = stowage.push("team/witness", make_image(), "v1")
    new = make_image([old.layers[0]])

    pull = stowage.start_pull(pulled.layers[0])
    pull.await_bytes(KIB)
    stowage.head(old.layers[0]).expect(200)
    for image in (pulled, old, witness):
        stowage.delete(image).expect(202)
    await_gone(stowage, *witness.blobs)

    pull.verify(pulled.layers[0])
    stowage.pull(pulled.layers[1])
    stowage.push("team/pushed", new.config)
    stowage.put_manifest("team/pushed", new, "v2").expect(201)
    stowage.pull(new.at("team/pushed", "v2"))


def test_push_that_skips_what_the_default_upstream_has_is_kept_whole(origin, make_stowage):
    stowage = make_stowage(origin, default_upstream=origin.name)
    upstreams = origin.add("team/app", make_index(), "latest")
    own = Manifest(upstreams.document | {"annotations": {"own": "yes"}},
                   children=upstreams.children).at("team/app", "latest")
    stowage.head(own.children[0].layers[0]).expect(200)

    stowage.put_manifest("team/app", own, "latest").expect(201)

    origin.close()
    stowage.restart(default_upstream=None)
    stowage.pull(own)


def test_outage_of_the_default_upstream_does_not_stop_a_push(origin, make_stowage):
    stowage = make_stowage(origin, default_upstream=origin.name)
    image = make_image().at("team/app")
    origin.fail(503)

    stowage.head(image.config).expect(404)
    stowage.pull(stowage.push("team/app", image, "v1"))


def test_known_outage_of_the_default_upstream_does_not_hold_up_a_push(origin, make_stowage):
    stowage = make_stowage(origin, default_upstream=origin.name, limits={"upstream_timeout": "1h"})
    image = make_image().at("team/app")
    origin.fail(503)
    stowage.head(image.config).expect(404)
    origin.clear_faults()
    origin.hang()

    stowage.head(image.config, timeout=10).expect(404)
    stowage.pull(stowage.push("team/app", image, "v1"))


def test_rate_limit_met_while_copying_from_the_default_upstream_is_reported(origin, make_stowage):
    stowage = make_stowage(origin, default_upstream=origin.name)
    image = origin.add_image("team/app")
    origin.fail(429, headers={"Retry-After": "20"})

    refusal = stowage.put_manifest("team/app", image, "v1").expect(429)

    assert origin.name in refusal.message and "Retry-After" in refusal.headers


@pytest.mark.parametrize("headers", [
    {"Accept": f"{OCI.manifest}, */*"},
    {"User-Agent": "crane/0.20.2 go-containerregistry/v0.20.2"},
], ids=["containerd", "crane"])
def test_default_upstream_never_makes_a_client_skip_its_push(origin, make_stowage, headers):
    stowage = make_stowage(origin, default_upstream=origin.name)
    image = origin.add_image("team/app").at("team/app", "latest")

    stowage.head(image.tag_path, headers=headers).expect(404)

    stowage.get(image.tag_path, headers=headers).expect(200)


def test_push_is_not_asked_for_a_login_to_the_default_upstream(origin, make_stowage):
    origin.require_token({"carol": "secret"})
    stowage = make_stowage(default_upstream=origin.name,
                           upstreams={origin.name: origin.upstream(passthrough=True)})
    image = make_image().at("team/new", "v1")
    stowage.head(image.tag_path).expect(401)
    token = bearer(stowage.get("/token").json()["token"])

    stowage.head(image.config).expect(404)
    stowage.head(image.tag_path, headers=token).expect(404)
    stowage.pull(stowage.push("team/new", image, "v1"))


def test_missing_tag_of_a_local_name_with_a_dot_is_not_blamed_on_upstreams(stowage):
    stowage.push("my.team/app", make_image(), "v1")

    assert "upstream" not in stowage.get("/v2/my.team/app/manifests/v2").expect(404).message
    assert "upstreams" in stowage.get("/v2/my.team/other/manifests/v2").expect(404).message
