"""Names and manifests: what a name means, and that its manifest arrives untouched."""

import time

import pytest

from harness import DOCKER, OCI, Manifest, make_image, make_index, wait_until


@pytest.mark.parametrize("types", [DOCKER, OCI], ids=["docker", "oci"])
@pytest.mark.parametrize("make", [make_image, make_index], ids=["image", "index"])
@pytest.mark.parametrize("first", ["tag_path", "path"], ids=["tag-first", "digest-first"])
def test_manifest_keeps_its_bytes_and_type(origin, stowage, make, types, first):
    manifest = origin.add("team/app", make(types=types), "v1")

    def check(path):
        for method, body in ("GET", manifest.data), ("HEAD", b""):
            response = stowage.request(method, path).expect(200)
            assert response.body == body
            assert response.headers["Content-Type"] == manifest.media_type
            assert response.headers["Content-Length"] == str(manifest.size)
            assert response.headers["Docker-Content-Digest"] == manifest.digest

    for path in getattr(manifest, first), manifest.tag_path, manifest.path:
        check(path)
    origin.stop()
    stowage.restart()
    for path in manifest.tag_path, manifest.path:
        check(path)


def test_manifest_without_a_media_type_field_keeps_the_upstreams_type(origin, stowage):
    document = make_image().document
    del document["mediaType"]
    manifest = origin.add("team/app", Manifest(document, media_type=OCI.manifest), "v1")

    for path in manifest.tag_path, manifest.path:
        response = stowage.get(path).expect(200)
        assert (response.body, response.headers["Content-Type"]) == (manifest.data, OCI.manifest)


def test_upstream_is_asked_for_every_type_whatever_the_client_accepts(origin, stowage):
    index = origin.add("team/app", make_index(), "v1")

    stowage.get(index.tag_path, headers={"Accept": DOCKER.manifest})

    for request in origin.requests("manifests"):
        accepted = ",".join(request.headers.get_all("Accept"))
        for media_type in DOCKER.manifest, DOCKER.index, OCI.manifest, OCI.index:
            assert media_type in accepted
    assert stowage.get(index.tag_path).expect(200).body == index.data


def test_digest_is_worked_out_when_the_upstream_gives_none(origin, stowage):
    image = origin.add_image("team/app")
    origin.set_headers({"Docker-Content-Digest": None})

    for _ in range(2):
        assert stowage.head(image.tag_path).headers["Docker-Content-Digest"] == image.digest


def test_one_platform_is_fetched_and_a_repeat_costs_one_head(origin, stowage):
    index = origin.add("team/app", make_index(["linux/amd64", "linux/arm64"]), "v1")
    amd64, arm64 = index.children

    def pull():
        stowage.head(index.tag_path).expect(200)
        stowage.get(index).expect(200)
        stowage.pull(amd64)

    pull()
    cold = len(origin.log)
    pull()
    stowage.stop()

    assert [request.method for request in origin.log[cold:]] in ([], ["HEAD"])
    assert [request for blob in arm64.blobs for request in origin.requests(blob)] == []


def test_one_name_means_three_images(make_origin, make_stowage):
    first, second = make_origin("first.test"), make_origin("second.test")
    stowage = make_stowage(first, second)
    images = {
        "?ns=first.test": first.add_image("team/app", "v1"),
        "?ns=second.test": second.add_image("team/app", "v1"),
        "": stowage.push("team/app", make_image(), "v1"),
    }

    for image in images.values():
        stowage.pull(image)

    for query, image in images.items():
        assert stowage.get(f"/v2/team/app/manifests/v1{query}").body == image.data
        for other in images.values():
            for part in other, other.layers[0]:
                response = stowage.get(f"/v2/team/app/{part.route}/{part.digest}{query}")
                assert response.status == (200 if other is image else 404)


def test_moved_tag_is_seen_at_once_by_default(origin, stowage):
    old = origin.add_image("team/app", "v1")
    stowage.pull(old)

    new = origin.add_image("team/app", "v1")

    stowage.pull(new)
    assert stowage.get(old).expect(200).body == old.data


def test_tag_is_trusted_within_its_ttl(origin, make_stowage):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(tag_ttl="1h")})
    old = origin.add_image("team/app", "v1")
    stowage.get(old.tag_path).expect(200)
    asked = len(origin.log)

    origin.add_image("team/app", "v1")

    assert stowage.get(old.tag_path).body == old.data
    assert len(origin.log) == asked


def test_moved_tag_is_served_once_its_ttl_has_passed(origin, make_stowage):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(tag_ttl="1s")})
    old = origin.add_image("team/app", "v1")
    started = time.monotonic()
    stowage.get(old.tag_path).expect(200)

    new = origin.add_image("team/app", "v1")
    wait_until(lambda: stowage.get(new.tag_path).body == new.data, "the new digest", timeout=10)

    assert time.monotonic() - started > 0.95
