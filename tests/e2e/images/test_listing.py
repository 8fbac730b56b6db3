"""Sorting, paging and searching the list of images, and the details of one."""

import json
from urllib.parse import quote

import pytest

from attached import SBOM, attach_all, cosign_tag, push_attached, size_of
from harness import KIB, basic, make_image, make_index, wait_until, write_htpasswd


def page(server, query="", **options):
    return server.get(f"/api/v1/images?{query}", **options).expect(200).json()


def tags(server, query="", **options):
    return [image["tag"] for image in page(server, query, **options)["images"]]


def test_sorting_and_paging(make_server):
    server = make_server()
    images = {tag: server.push(name, make_image([size * KIB]), tag) for name, tag, size in [
        ("b", "middle", 8), ("a", "small", 1), ("c", "large", 32), ("a", "unused", 4)]}
    for tag in ["small", "small", "small", "large", "large", "middle"]:
        server.get(images[tag].tag_path).expect(200)
        page(server, "limit=1")  # has the bucket told, in this order

    assert tags(server, "sort=name") == ["small", "unused", "middle", "large"]
    assert tags(server, "sort=size") == ["large", "middle", "unused", "small"]
    assert tags(server, "sort=size&order=asc&offset=1&limit=2") == ["unused", "middle"]
    assert tags(server, "sort=last_used") == ["middle", "large", "small", "unused"]
    assert page(server, "offset=9") == {"images": [], "next": None, "total": 4}
    assert "total" not in page(server)
    for order, field in [("size", "size"), ("used", "last_used"), ("pulls", "pulls")]:
        values = [image[field] for image in json.loads(
            server.command("ls", "--json", "--sort", order, check=True).stdout)]
        assert values == sorted(values, reverse=True)
    assert server.command("ls", "--sort", "age").returncode == 2
    for query in ["sort=age", "order=up", "offset=-1", "sort=size&after=/a:b",
                  "search=" + "a" * 1025]:
        server.get(f"/api/v1/images?{query}").expect(400)

    server.head(images["unused"].tag_path).expect(200)
    server.get(images["small"].tag_path).expect(200)
    server.restart()
    assert [image["pulls"] for image in page(server, "sort=pulls")["images"]] == [4, 2, 1, 0]
    assert set(tags(server, "sort=last_used&limit=2")) == {"small", "unused"}


@pytest.mark.long
def test_the_largest_of_many_are_found(stowage):
    small, large = stowage.push("app", make_image([])), stowage.push("app", make_image([KIB]))
    for start in range(0, 4500, 90):
        query = "&".join(f"tag=t{number:04}" for number in range(start, start + 90))
        stowage.put_manifest("app", small, f"{small.digest}?{query}").expect(201)
    stowage.put_manifest("app", large, f"{large.digest}?tag=t0007&tag=t4400").expect(201)

    assert tags(stowage, "sort=size&limit=3&offset=1") == ["t4400", "t0000", "t0001"]
    assert page(stowage, "sort=size&limit=3")["total"] == 4500


def test_search_takes_what_people_paste(make_stowage, make_origin):
    hub = make_origin("docker.io")
    server = make_stowage(hub)
    ubuntu = hub.add_image("library/ubuntu", "24.04")
    server.command("warm", "ubuntu:24.04", check=True)
    pushed = server.push("team/app", make_image(), "V1")

    for found, texts in [
        (["24.04"], ["docker pull ubuntu:24.04 ", "UBUNTU", "docker.io/ubuntu:24.04",
                     f"{server.address}/docker.io/library/ubuntu:24.04", 'image: "ubuntu"',
                     f"ubuntu:old@{ubuntu.digest}", "index.docker.io/library/ubuntu"]),
        (["V1"], ["app:v1", f"{server.url}/team/app", pushed.digest, pushed.digest[7:19]]),
        (["V1", "24.04"], ["", " ", f"{server.address}/"]),
        ([], [f"ubuntu@{pushed.digest}", "ubuntu:22", "é"]),
    ]:
        for text in texts:
            assert tags(server, f"sort=name&search={quote(text)}") == found, text


def test_attachments_are_shown_and_removed_with_their_image(make_server):
    server = make_server()
    index, attachments = push_attached(server, "app", "v1")
    server.put_manifest("app", index, "v2").expect(201)
    other = server.push("app", make_image(), "other")
    server.put_manifest("app", other, cosign_tag(other)).expect(201)
    # One SBOM under the tags of two images, and a signature with a name of its own.
    shared = server.push("app", make_image([64]), cosign_tag(index, ".sbom"))
    server.put_manifest("app", shared, cosign_tag(other, ".sbom")).expect(201)
    named = server.push("app", make_image([64], subject=index.descriptor()), "named")

    assert {image["tag"]: image["attachments"] for image in page(server)["images"]} == {
        "v1": 8, "v2": 8, "other": 1, cosign_tag(other): 1, "named": 0}
    name = f"{server.address}/app"
    details = server.get(f"/api/v1/image?image={name}:v1").expect(200).json()
    assert details["size"] == size_of(index) and details["variant"] is None
    assert [(entry["platform"], entry["size"], [layer["digest"] for layer in entry["layers"]])
            for entry in details["manifests"]] == [
        (child.platform, size_of(child), [layer.digest for layer in child.layers])
        for child in index.children]
    # A bucket has replaced the list of referrers with its own, and has one for each subject.
    listing, attachments = attachments[0], attachments[1:]
    kinds = {entry["digest"]: entry["kind"] for entry in details["attached"]}
    assert [kinds.pop(attachment.digest) for attachment in attachments] == [
        "sbom", "signature", "signature", "sbom", "sbom", "attestation"]
    assert {digest for digest in kinds if kinds[digest] != "index"} == {shared.digest, named.digest}
    assert SBOM in [entry["artifact_type"] for entry in details["attached"]]
    server.get(f"/api/v1/image?image={name}:v3").expect(404)

    server.command("rm", f"{name}:v1", check=True)
    for attachment in attachments:
        server.get(attachment).expect(200)
    server.command("rm", f"{name}:v2", check=True)
    left = {"named", cosign_tag(index)} if server.in_bucket else {"named"}  # which lists `named`
    assert set(tags(server)) == {*left, "other", cosign_tag(other)}
    for attachment in [listing, *attachments[:-2]]:
        server.get(attachment).expect(404)
    server.pull(shared.at("app", cosign_tag(other, ".sbom")))
    server.pull(named)

    server.delete(other).expect(202)
    server.get(shared).expect(404)
    wait_until(lambda: set(server.get("/v2/app/tags/list").json()["tags"]) == left,
               "the attachments of the platforms to go")
    wait_until(lambda: server.head(attachments[-2]).status == 404, "a platform's referrer to go")


def test_tags_that_attach_images_to_each_other_hide_neither(stowage):
    first, second = stowage.push("app", make_image()), stowage.push("app", make_image())
    stowage.put_manifest("app", first, cosign_tag(second, ".sig")).expect(201)
    stowage.put_manifest("app", second, cosign_tag(first, ".sig")).expect(201)
    assert len(tags(stowage)) == 2
    stowage.command("rm", f"{stowage.address}/app@{first.digest}", check=True)
    assert tags(stowage) == []


def test_a_cached_image_is_removed_with_its_attachments(stowage, origin):
    index = origin.add("app", make_index(), "v1")
    attach_all(lambda manifest, tag: origin.add("app", manifest, tag), index)
    stowage.command("warm", "--platform=all", "origin.test/app:v1", check=True)
    assert [image["attachments"] for image in page(stowage)["images"]] == [6]

    stowage.command("rm", "origin.test/app:v1", check=True)
    assert stowage.files("blobs") == []


def test_everyone_sees_only_what_they_may_pull(make_stowage, tmp_path):
    write_htpasswd(tmp_path / "users", {"ops": "secret", "ann": "secret"})
    server = make_stowage(auth={"htpasswd": str(tmp_path / "users"), "rules": [
        {"users": ["ops"], "allow": ["pull", "push"]},
        {"users": ["ann"], "repositories": ["team/*"], "allow": ["pull"]}]})
    for name in ["private", "team/app"]:
        server.push(name, make_image(), "v1", headers=basic("ops", "secret"))

    ann = server.client(basic("ann", "secret"))
    assert page(ann, "sort=size")["total"] == 1 and page(ann, "sort=name&search=priv")["total"] == 0
    ann.get(f"/api/v1/image?image={server.address}/private:v1").expect(404)
    ann.get(f"/api/v1/image?image={server.address}/team/app:v1").expect(200)


def test_a_pinned_pushed_image_cannot_be_deleted(make_server):
    server = make_server()
    image, name = server.push("app", make_image(), "v1"), f"{server.address}/app:v1"
    server.command("pin", name, check=True)
    assert [entry["pinned"] for entry in page(server)["images"]] == [True]
    assert "pinned" in server.command("rm", name).stderr
    server.delete(image).expect(405)
    server.command("unpin", name, check=True)
    server.command("rm", name, check=True)
    assert tags(server) == []
