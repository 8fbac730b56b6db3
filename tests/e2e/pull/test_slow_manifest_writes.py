"""Manifests are answered first and stored afterwards."""

import pytest

from harness import KIB, MIB, make_image, make_index, wait_until
from harness.disk import FaultyDisk

pytestmark = pytest.mark.concurrent

# Each sync takes 10 s, so any request that waits for one runs out of this.
QUICK = {"timeout": 3}


@pytest.fixture
def stowage(origin, make_stowage):
    server = make_stowage(start=False, upstreams={origin.name: origin.upstream(tag_ttl="1ms")})
    server.disk = FaultyDisk(server)
    return server.serve()


def test_cold_moved_and_deleted_tags_do_not_wait_for_the_disk(origin, stowage):
    same, _, gone = (origin.add_image("team/app", tag) for tag in ("same", "moved", "gone"))
    for tag in "same", "moved", "gone":
        stowage.get(f"/v2/{same.name}/manifests/{tag}").expect(200)
    moved = origin.add_image("team/app", "moved")
    origin.remove_tag("team/app", "gone")
    cold = origin.add("team/app", make_index(), "cold")

    def check():
        stowage.head(cold.tag_path, **QUICK).expect(200)
        for manifest in cold, *cold.children:
            assert stowage.get(manifest, **QUICK).body == manifest.data
        for manifest in same, moved, cold:
            assert stowage.get(manifest.tag_path, **QUICK).body == manifest.data
        stowage.get(gone.tag_path, **QUICK).expect(404)

    with stowage.disk.slow(sync=10):
        check()
        stowage.disk.await_delay()
        gets = len(origin.requests(method="GET"))
        check()
        assert [request.status for request in origin.requests(method="GET")[gets:]] in ([], [404])
        assert stowage.get("/api/v1/status").json()["upstreams"][0]["state"] == "up"
        origin.close()
        check()
    stowage.restart()
    check()


def test_what_waits_for_the_disk_is_bounded(origin, stowage):
    images = [origin.add("team/app", make_image(annotations={"pad": "x" * 900 * KIB}), f"v{number}")
              for number in range(24)]

    with stowage.disk.slow(sync=10):
        for image in images:
            assert stowage.get(image.tag_path, **QUICK).body == image.data
        unstored = stowage.log.count("are waiting for the disk")

    assert len(images) - unstored == 16 * MIB // images[0].size
    stowage.wait_until_stored(images[0])
    wait_until(lambda: stowage.get(images[-1].tag_path) and stowage.blob_file(images[-1]).exists())
