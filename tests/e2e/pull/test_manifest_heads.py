"""A HEAD costs the upstream a HEAD, because Docker Hub counts each GET as a pull."""

import time

import pytest

from harness import files_of, make_index, wait_until


def methods(origin):
    return [request.method for request in origin.requests("manifests")]


@pytest.mark.parametrize("path", ["tag_path", "path"])
def test_head_of_an_uncached_manifest(origin, stowage, path):
    index = origin.add("team/app", make_index(), "v1")

    def check():
        headers = stowage.head(getattr(index, path)).expect(200).headers
        assert (headers["Docker-Content-Digest"], headers["Content-Type"],
                headers["Content-Length"]) == (index.digest, index.media_type, str(index.size))

    check()
    check()
    assert methods(origin) == ["HEAD", "HEAD"]

    # A node that has the image asks for nothing more, and must start its pod in an outage too.
    origin.close()
    stowage.restart()
    check()
    stowage.get(getattr(index, path)).expect(502)


@pytest.mark.parametrize("headers", [{"Docker-Content-Digest": None},
                                     {"Content-Type": "text/plain"}, {"Content-Length": "0"}])
def test_incomplete_headers_are_made_up_from_the_body(origin, stowage, headers):
    image = origin.add_image("team/app")
    origin.set_headers(headers, lambda request: request.method == "HEAD")

    got = stowage.head(image.tag_path).expect(200).headers

    assert (got["Docker-Content-Digest"], got["Content-Type"], got["Content-Length"]) \
        == (image.digest, image.media_type, str(image.size))
    assert methods(origin) == ["HEAD", "GET"]


@pytest.mark.parametrize("path", ["tag_path", "path"])
def test_an_upstream_that_refuses_head_is_sent_one_get(origin, stowage, path):
    image = origin.add_image("team/app")
    origin.fail(405, lambda request: request.method == "HEAD")

    stowage.head(getattr(image, path)).expect(200)

    assert stowage.get(image).body == image.data
    assert methods(origin) == ["HEAD", "GET"]


def test_a_wrong_digest_header_is_corrected_on_the_clients_retry(origin, stowage):
    image, wrong = origin.add_image("team/app"), "sha256:" + "0" * 64
    origin.set_headers({"Docker-Content-Digest": wrong})
    stowage.head(image.tag_path).expect(200)
    stowage.get(f"/v2/{image.name}/manifests/{wrong}").expect(404)

    assert stowage.head(image.tag_path).headers["Docker-Content-Digest"] == image.digest


def test_tag_ttl_covers_a_head(origin, make_stowage):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(tag_ttl="1h")})
    image = origin.add_image("team/app")

    for _ in range(2):
        stowage.head(image.tag_path).expect(200)
    stowage.get(image).expect(200)
    stowage.get(image.tag_path).expect(200)

    assert methods(origin) == ["HEAD", "GET"]


@pytest.mark.parametrize("restart", [False, True])
def test_the_tag_is_kept_after_a_head_and_a_get_by_digest(origin, stowage, restart):
    image = origin.add_image("team/app", "v1")
    stowage.head(image.tag_path).expect(200)
    if restart:
        stowage.restart()
    stowage.get(image).expect(200)
    origin.close()
    stowage.restart()

    assert stowage.get(image.tag_path).body == image.data
    assert restart or f"{image.name}:v1" in stowage.command("ls").stdout


def test_a_moved_tag_stays_pullable_until_its_new_manifest_is_fetched(origin, stowage):
    old = origin.add_image("team/app")
    stowage.get(old.tag_path).expect(200)
    new = origin.add_image("team/app")

    def resolve():
        return stowage.head(new.tag_path).expect(200).headers["Docker-Content-Digest"]

    assert resolve() == new.digest and methods(origin) == ["GET", "HEAD"]
    outage = origin.fail(503)
    assert resolve() == old.digest
    outage.remove()
    wait_until(lambda: resolve() == new.digest)
    stowage.get(new).expect(200)
    origin.close()
    assert resolve() == new.digest


@pytest.mark.concurrent
def test_a_tag_moves_although_the_upstream_is_always_too_slow(origin, stowage):
    stowage.get(origin.add_image("team/app").tag_path).expect(200)
    new = origin.add_image("team/app")
    origin.hook(lambda _: time.sleep(2.3), lambda request: request.method == "HEAD")

    wait_until(lambda: stowage.head(new.tag_path).headers["Docker-Content-Digest"] == new.digest)


def test_containerd_costs_one_get_and_pulls_again_in_an_outage(make_containerd, origin, stowage):
    image = origin.add_image("team/app", "v1")
    first, second = make_containerd(), make_containerd("2")
    for node in first, second:
        node.mirror(origin.name, stowage.url)

    first.pull(f"{image.name}:v1")
    assert methods(origin) == ["HEAD", "GET"]
    for blob in image.blobs:
        stowage.wait_until_stored(blob)
    origin.close()
    second.pull(f"{image.name}:v1", "--local")

    assert second.files(f"{image.name}:v1") == files_of(image)
