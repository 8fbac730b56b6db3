"""Commands, pushes and zstd variants take effect for the whole fleet."""

import itertools
import json

import pytest

from harness import KIB, MIB, make_blob, make_image, make_index, wait_until

NODE = {"User-Agent": "containerd/v1.7.20"}


def listed(member, *arguments):
    return {image["image"]: image for image in
            json.loads(member.command("ls", "--json", *arguments, check=True).stdout)}


@pytest.mark.concurrent
def test_warm_fills_every_member_with_one_copy(make_fleet, origin):
    fleet, image = make_fleet(4, origin), origin.add_image("app", layers=[MIB, KIB])

    done = fleet[0].command("warm", f"{image.name}:latest", check=True)

    assert "on 4 of 4 members" in done.stdout
    for blob in image.blobs:
        assert fleet.holders(blob) == fleet and origin.bytes_sent(blob) == blob.size


def test_warm_says_that_a_member_is_down_and_fails_if_one_refuses(make_fleet, origin):
    fleet, image = make_fleet(3, origin), origin.add_image("app", layers=[6 * MIB])
    fleet[1].stop()

    done = fleet[0].command("warm", f"{image.name}:latest", check=True)
    assert "on 2 of 3 members" in done.stdout and "some members are down" in done.stderr

    fleet[2].restart(data_dir="small", max_size="4MiB")
    done = fleet[0].command("warm", f"{image.name}:latest")
    assert done.returncode == 1 and f"on {fleet[2].address}" in done.stderr
    assert "raise max_size" in done.stderr


def test_pin_unpin_and_rm_work_through_any_member(make_fleet, origin):
    fleet, image = make_fleet(3, origin), origin.add_image("app")
    name = f"{image.name}:latest"

    fleet[0].command("pin", name, check=True)
    assert listed(fleet[1])[name]["pinned"] and listed(fleet[1])[name]["members"] == 3
    assert "pinned" in fleet[1].command("rm", name).stderr

    fleet[1].command("unpin", name, check=True)
    fleet[2].command("rm", name, check=True)
    assert listed(fleet[0]) == {}
    wait_until(lambda: not fleet.holders(image.layers[0]), "the layer to go")
    assert "no such image" in fleet[0].command("rm", name).stderr


def test_preload_costs_the_fleet_one_copy(make_fleet, origin):
    image = origin.add_image("app", layers=[MIB])
    fleet = make_fleet(3, origin, start=False)
    for member in fleet:
        member.serve()
    for member in fleet:
        member.reload(preload=[f"{image.name}:latest"])

    wait_until(lambda: fleet.holders(image.layers[0]) == fleet, "every member to have it")
    assert origin.bytes_sent(image.layers[0]) == image.layers[0].size


def test_ls_pages_through_the_images_of_all_members(make_fleet):
    fleet, names = make_fleet(3), []
    for member, repository, tag in zip(itertools.cycle(fleet), ["a", "a/b", "a-b", "b"] * 2,
                                       "12345678"):
        member.push(repository, make_image(), tag)
        names.append((repository, tag))

    found, after = [], ""
    while after is not None:
        page = fleet[0].get("/api/v1/images?limit=3" + (after and f"&after={after}")).json()
        found += [(image["repository"], image["tag"]) for image in page["images"]]
        after = page["next"]

    assert found == sorted(names)
    assert len(listed(fleet[0], f"{fleet[0].address}/a-b")) == 2


def test_an_image_that_was_pushed_to_one_member_is_served_by_all(make_fleet):
    fleet = make_fleet(3)
    for member in fleet:
        assert member.get("/v2/_catalog").json() == {"repositories": []}
    image = fleet[0].push("team/app", make_index(), "1")
    signature = fleet[1].push("team/app", make_image(subject=image.descriptor()))
    fleet[1].push("team/app", make_image(), "2")

    for member in fleet:
        member.pull(image)
        assert member.get("/v2/team/app/tags/list").json()["tags"] == ["1", "2"]
        assert member.get("/v2/_catalog").json() == {"repositories": ["team/app"]}
        referrers = member.get(f"/v2/team/app/referrers/{image.digest}").json()["manifests"]
        assert [entry["digest"] for entry in referrers] == [signature.digest]
    fleet[2].get(image.children[0].layers[0].at("team/other")).expect(404)


def test_the_latest_push_of_a_tag_wins_and_a_delete_reaches_all(make_fleet):
    fleet = make_fleet(3)
    fleet[0].push("app", make_image(), "1")
    fleet[0].stop()
    newer = fleet[1].push("app", make_image(), "1")
    fleet[0].serve()
    wait_until(lambda: fleet[1].metrics()["stowage_peer_members_down"] == 0, "the member")

    for member in fleet:
        member.pull(newer)
    fleet[2].delete(newer.tag_path).expect(202)
    fleet[2].delete(newer.path).expect(202)

    for member in fleet:
        for target in newer.tag_path, newer.path:
            member.get(target).expect(404)
    fleet[2].delete(newer.path).expect(404)


@pytest.mark.concurrent
def test_each_request_of_a_push_may_reach_another_member(make_fleet):
    fleet = make_fleet(3)
    turns, image = itertools.cycle(fleet), make_image([make_blob(9 * MIB), KIB])

    for blob in image.blobs:
        location, half = next(turns).start_upload("app"), blob.size // 2
        for start, end in (0, half), (half, blob.size):
            location = next(turns).patch(
                location, body=blob.read(start, end),
                headers={"Content-Range": f"{start}-{end - 1}"}).expect(202).headers["Location"]
        next(turns).finish_upload(location, blob.digest).expect(201)
        next(turns).head(blob.at("app")).expect(200)
    last = next(turns)
    last.put_manifest("app", image, "1").expect(201)

    for member in fleet:
        assert not member.files("tmp")
        if member is not last:
            member.stop()
    last.pull(image.at("app", "1"))


def test_a_name_that_was_pushed_elsewhere_does_not_go_to_the_default_upstream(make_fleet, origin):
    fleet = make_fleet(2, origin, default_upstream=origin.name)
    cached = origin.add_image("team/app")
    fleet[1].pull(cached.at("team/app", "latest"))

    pushed = fleet[0].push("team/app", make_image(), "latest")

    fleet[0].stop()
    fleet[1].get(pushed.tag_path).expect(404)
    fleet[0].serve()
    wait_until(lambda: fleet[1].get(pushed.tag_path).status == 200, "the member")
    fleet[1].pull(pushed)

    fleet[0].delete(pushed.path).expect(202)
    fleet[1].pull(cached.at("team/app", "latest"))


def pull_variant(member, image):
    def variant():
        response = member.get(image.tag_path, headers=NODE).expect(200)
        return response.json() if b"+zstd" in response.body else None

    wait_until(variant, "a zstd variant")
    digest = member.head(image.tag_path, headers=NODE).headers["Docker-Content-Digest"]
    layer = member.get(f"/v2/{image.name}/manifests/{digest}").expect(200).json()["layers"][0]
    assert len(member.get(f"/v2/{image.name}/blobs/{layer['digest']}").expect(200).body) \
        == layer["size"]
    return digest


def conversions(fleet):
    return sum(member.log.count("layer converted to zstd") for member in fleet)


def test_a_layer_is_converted_once_for_the_fleet(make_fleet, origin):
    fleet = make_fleet(3, upstreams={origin.name: origin.upstream(zstd=True)})
    image = origin.add_image("app", layers=[MIB + 64 * KIB])
    sharing = origin.add_image("other", layers=[image.layers[0], KIB])

    for content, member in zip((image, sharing), fleet):
        member.pull(content)
        assert len({pull_variant(each, content) for each in fleet}) == 1

    assert conversions(fleet) == 1
    assert origin.bytes_sent(image.layers[0]) == image.layers[0].size


def test_the_variant_of_a_pushed_image_is_served_by_all(make_fleet):
    fleet = make_fleet(2, zstd_pushed=True)

    image = fleet[0].push("app", make_image([MIB + 64 * KIB]), "1")

    assert pull_variant(fleet[1], image) == pull_variant(fleet[0], image)
    assert conversions(fleet) == 1


def test_every_member_serves_all_parts_of_a_split_image(make_fleet, origin):
    fleet = make_fleet(3, upstreams={origin.name: origin.upstream(split_layers=True)},
                       limits={"min_part_size": "1MiB"})
    image = origin.add_image("app", layers=[{f"{n}": make_blob(MIB).data for n in range(4)}])

    fleet[0].pull(image)

    for member in fleet:
        digest = pull_variant(member, image)
        variant = member.get(f"/v2/{image.name}/manifests/{digest}").expect(200).json()
        assert len(variant["layers"]) > 1
        for part in variant["config"], *variant["layers"]:
            member.get(f"/v2/{image.name}/blobs/{part['digest']}").expect(200)
