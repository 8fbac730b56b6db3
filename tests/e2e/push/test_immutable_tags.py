"""immutable_tags."""

import pytest
from harness import in_parallel, make_image, wait_until
from harness.fleet import Fleet

RULES = [{"repositories": ["release/*"], "tags": ["v*", "sha*"]}]


def check_is_fixed(first, second):
    image = first.push("release/app", make_image(), "v1")
    other = second.push("release/app", make_image(), "latest")

    refusal = second.put_manifest("release/app", other, "v1").expect(403)
    assert refusal.code == "DENIED" and image.digest in refusal.message
    second.put_manifest("release/app", other, "new?tag=v2&tag=v1").expect(403)
    for target in image.tag_path, image.path:
        assert "release/app:v1 is immutable" in second.delete(target).expect(403).message
    for name in "release/app:v1", f"release/app@{image.digest}":
        assert "is immutable" in second.command("rm", f"{second.address}/{name}").stderr
    second.push("release/app", image, "v1")

    for server in first, second:
        server.pull(image)
        assert server.get("/v2/release/app/tags/list").json()["tags"] == ["latest", "v1"]
    return image, other


def test_a_tag_can_be_neither_moved_nor_deleted_until_its_rule_goes(make_servers):
    first, second = make_servers(immutable_tags=RULES)
    image, other = check_is_fixed(first, second)

    for name, tag in [("release/app", "latest"), ("dev/app", "v1"),
                      ("release/app", image.digest.replace(":", "-") + ".sig")]:
        second.push(name, make_image([]), tag)
        second.delete(second.push(name, make_image([]), tag)).expect(202)
    second.push("release/app", image, "alias")
    second.command("rm", f"{second.address}/release/app:alias", check=True)
    second.delete("/v2/release/app/manifests/v9").expect(404)
    second.pull(image)

    second.reload(immutable_tags=None)
    wait_until(lambda: second.put_manifest("release/app", other, "v1").status == 201)


def test_every_member_of_a_fleet_keeps_the_tag(make_stowage, tmp_path, cleanup):
    fleet = Fleet(make_stowage, tmp_path, 2, immutable_tags=RULES)
    cleanup.callback(fleet.close)
    check_is_fixed(*fleet)


@pytest.mark.concurrent
def test_a_tag_that_waits_for_its_move_to_a_bucket_is_kept(make_stowage, bucket):
    server = make_stowage(immutable_tags=RULES)
    image = server.push("release/app", make_image(), "v1")
    server.restart(s3=bucket.settings())
    server.wait_for_log("bucket ready")
    server.put_manifest("release/app", server.push("release/app", make_image()), "v1").expect(403)
    server.command("move-to-s3", check=True)
    server.pull(image)


def test_of_pushes_at_the_same_time_exactly_one_gets_the_tag(make_servers):
    servers = make_servers(immutable_tags=RULES)
    images = [servers[0].push("release/app", make_image([])) for _ in range(4)]

    for tag in "v1", "v2":
        statuses = in_parallel(
            lambda i: servers[i % 2].put_manifest("release/app", images[i], tag).status, range(4))

        assert sorted(statuses) == [201, 403, 403, 403]
        servers[0].pull(images[statuses.index(201)].at("release/app", tag))
