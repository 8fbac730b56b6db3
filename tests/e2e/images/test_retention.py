"""Retention rules and `stowage prune`, in the data folder and in a bucket."""

import contextlib
import json
import re
import time
from pathlib import Path

import pytest
import yaml

from attached import SBOM, cosign_tag, push_attached, size_of
from harness import (
    KIB, basic, in_parallel, make_blob, make_image, make_index, run, run_stowage, wait_until,
    write_htpasswd,
)
from harness.fleet import Fleet
from harness.s3 import StoreProxy, blob_key

GUIDE = Path(__file__).parents[3] / "docs/cleanup.md"
MOMENT = "10ms"


def rules(*each):
    return {"retention": [{"repositories": ["ci/*"]} | rule for rule in each]}


def prune(server, *flags):
    return json.loads(server.command("prune", "--json", *flags, check=True).stdout)


def removed(result):
    return [entry["image"].partition("/")[2] for entry in result["removed"]]


def tags(server, name="ci/app"):
    return server.get(f"/v2/{name}/tags/list").expect(200).json()["tags"]


def reload(server, **changes):
    count = server.log.count("config reloaded")
    server.reload(**changes)
    server.wait_for_log("config reloaded", count + 1)


def small(*layers):
    return make_image(layers)


def await_expiry(server, *names):
    wait_until(lambda: sorted(removed(prune(server, "--dry-run"))) == sorted(names), names)


def test_prune_removes_what_the_dry_run_says_and_frees_that_much(make_server):
    server = make_server()
    kept_layer, old_layer, between = (make_blob(8 * KIB) for _ in range(3))
    release = server.push("ci/app", small(), "v1")
    server.put_manifest("ci/app", release, "alias").expect(201)
    signed, attachments = push_attached(server, "ci/app", "signed")
    first = server.push("ci/app", small(kept_layer, old_layer, between), "first")
    second = server.push("ci/app", small(old_layer), "second")
    platform = server.push("ci/app", small(), "amd64")
    server.push("ci/app", small(), "pinned")
    server.command("pin", f"{server.address}/ci/app:pinned", check=True)
    other = server.push("ci/other", small(between), "old")
    kept = [release, server.push("ci/app", make_index([platform, small(kept_layer)]), "last"),
            server.push("ci/other", small(), "last"), server.push("team/app", small(), "old")]
    kept.append(server.push("ci/app", small(), cosign_tag(release, ".sig")))
    server.push("team/app", small(), "new")
    assert prune(server)["rules"] == 0 and "no retention rules" in server.command("prune").stdout

    reload(server, **rules({"repositories": ["*"], "untagged_after": "1h"}, {"keep_last": 1},
                           {"keep_tags": ["v*"]}))
    before = server.get("/api/v1/usage").json()["size"]
    plan, summary = prune(server, "--dry-run"), server.get("/api/v1/prune").json()
    assert removed(plan) == [f"ci/app:{tag}" for tag in "alias signed first second amd64".split()] \
        + ["ci/other:old"]
    assert [(entry["rule"], entry["only_tag"], entry["attachments"], entry["freed"])
            for entry in plan["removed"] if "signed" not in entry["image"]] == [
        (2, True, 0, 0), (2, False, 0, first.size + first.config.size),
        (2, False, 0, size_of(second)), (2, True, 0, 0), (2, False, 0, size_of(other))]
    assert plan["removed"][1]["attachments"] == 6 and (plan["tags"], plan["images"]) == (6, 4)
    assert [entry["freed"] for entry in summary["repositories"]] == [
        plan["freed"] - size_of(other), size_of(other)]
    assert "first" in tags(server)
    server.post("/api/v1/prune", body=b'{"dryrun": true}',
                headers={"Content-Type": "application/json"}).expect(400)

    assert prune(server) == plan | {"dry_run": False}
    assert prune(server)["removed"] == []
    wait_until(lambda: server.get("/api/v1/usage").json()["size"] == before - plan["freed"])
    assert tags(server) == ["last", "pinned", cosign_tag(release, ".sig"), "v1"]
    for image in [signed, *attachments, first, second, other]:
        server.get(image).expect(404)
    for image in kept:
        server.pull(image)
    if not server.in_bucket:
        assert sum(path.stat().st_size for path in server.files("blobs")) == before - plan["freed"]


def test_what_is_pulled_stays_and_untagged_images_go(make_server):
    server = make_server(**rules({"keep_used_within": "2s", "untagged_after": MOMENT}))
    in_use = server.push("ci/app", make_index([small()]), "in-use")
    server.push("ci/app", small(), "idle")
    by_digest, replaced = (server.push("ci/app", small(), "main") for _ in range(2))
    server.put_manifest("ci/app", in_use, "main").expect(201)
    stray = server.push("ci/app", small(), cosign_tag(small(), ".sig"))
    server.push("ci/signatures", stray, stray.tag)

    def expired():
        server.head(in_use.tag_path).expect(200)
        server.get(by_digest).expect(200)
        return "ci/app:idle" in removed(prune(server, "--dry-run"))

    wait_until(expired, "the idle tag to expire")
    expired()
    assert {entry["image"].partition("/")[2]: entry["reason"]
            for entry in prune(server)["removed"]} == {
        "ci/app:idle": "not_kept", f"ci/app@{replaced.digest}": "untagged",
        f"ci/app:{stray.tag}": "untagged"}
    assert tags(server) == ["in-use", "main"] and tags(server, "ci/signatures") == [stray.tag]
    server.get(by_digest).expect(200)


def test_keep_tags_keeps_the_signature_of_an_image_that_is_elsewhere(make_stowage):
    server = make_stowage(**rules({"keep_tags": ["v*", "*.sig"], "untagged_after": MOMENT}))
    server.push("ci/app", small(), "v1")
    server.push("ci/app", small(), cosign_tag(small(), ".sig"))
    other = server.push("ci/app", small(), cosign_tag(small(), ".att"))
    await_expiry(server, f"ci/app:{other.tag}")


def test_a_push_under_way_keeps_its_platforms(make_server):
    server = make_server(**rules({"keep_tags": ["new"], "untagged_after": MOMENT}))
    reused, dropped = small(), small()
    server.push("ci/app", make_index([reused, dropped]), "old")
    fresh = server.push("ci/app", small())
    server.head(reused.at("ci/app")).expect(200)

    assert removed(prune(server)) == ["ci/app:old"] and removed(prune(server)) == []
    if not server.in_bucket:
        wait_until(lambda: not server.blob_file(dropped).exists(), "garbage collection")
    server.get(dropped.at("ci/app")).expect(404)
    index = make_index([reused, fresh])
    server.put_manifest("ci/app", index, "new").expect(201)
    assert removed(prune(server)) == []
    server.pull(index.at("ci/app", "new"))


def test_the_schedule_runs_only_while_there_are_rules(make_server):
    def threads():
        return [path for path in Path(f"/proc/{server.pid}/task").glob("*/comm")
                if path.read_text() == "retention\n"]

    server = make_server(retention_interval="50ms", immutable_tags=[{"tags": ["release"]}])
    for tag in ["release", "old", "new"]:
        server.push("ci/app", small(), tag)
    assert not threads()
    reload(server, **rules({"keep_last": 1}))
    server.wait_for_log("pruned repository=ci/app tag=old digest=sha256:.* rule=1")
    assert tags(server) == ["new", "release"] and threads()
    server.reload(retention=None)
    wait_until(lambda: not threads(), "the thread to end")


def test_the_order_of_an_import_is_not_taken_for_age(make_server):
    server = make_server(**rules({"keep_last": 1}))
    for tag in ["a", "b"]:
        image = server.push("ci/app", small(), tag)
        server.put_manifest("ci/app", image, f"{tag}?import=1").expect(201)
    assert removed(prune(server)) == []
    server.push("ci/app", small(), "c")
    assert removed(prune(server)) == ["ci/app:a", "ci/app:b"]


def test_rules_need_the_host_to_match_imported_images(make_stowage, tmp_path):
    write_htpasswd(tmp_path / "users", {"ops": "secret", "ann": "secret"})
    server = make_stowage(**rules({"repositories": ["*"], "keep_tags": ["none"]}), auth={
        "htpasswd": str(tmp_path / "users"), "rules": [
            {"users": ["ops"], "allow": ["pull", "push", "import", "admin"]},
            {"users": ["ann"], "repositories": ["team/*"], "allow": ["pull", "delete"]}]})
    ops, ann = (server.client(basic(user, "secret")) for user in ["ops", "ann"])
    for name in ["private", "team/app", "origin.test/app"]:
        ops.push(name, small(), "v1")

    def seen(client, route):
        reply = client.get(f"/api/v1/{route}").expect(200).json()
        return sorted(entry["name"].replace(server.address, "") for entry in reply["repositories"])

    assert seen(ops, "prune") == ["/private", "/team/app"]
    assert seen(ann, "prune") == seen(ann, "usage") == ["/team/app"]
    ann.post("/api/v1/prune", body=b'{"dry_run": false}',
             headers={"Content-Type": "application/json"}).expect(403)
    reload(server, **rules({"repositories": ["origin.test/*"], "keep_tags": ["none"]}))
    assert seen(ops, "prune") == ["origin.test/app"]


@pytest.mark.parametrize("rule, complaint", [
    ({"keep_last": 3}, "has no repositories"),
    ({"repositories": ["ci/*"], "keep_tags": []}, "removes nothing"),
    ({"repositories": ["ci/*"], "keep_last": 0}, "too small"),
    ({"repositories": ["ci/*"], "keep_used_within": "0s"}, "too small"),
])
def test_a_rule_that_is_unclear_is_refused(make_stowage, rule, complaint):
    server = make_stowage(retention=[rule], start=False)
    server.write_config()
    assert complaint in run_stowage("check", "--config", server.config_path).stderr


@pytest.mark.parametrize("change", [
    "tag", "pull", *(pytest.param(change, marks=pytest.mark.long) for change in ["pin", "index"])])
def test_another_replicas_change_during_a_prune_is_respected(make_stowage, bucket, cleanup, change):
    proxy = cleanup.enter_context(contextlib.closing(StoreProxy(bucket)))
    config = rules({"keep_tags": ["new"], "keep_used_within": "1h"})
    pruner, other = (make_stowage(s3=via.settings(), **config) for via in [proxy, bucket])
    other.wait_for_log("bucket ready")
    pruner.wait_for_log("bucket ready")
    image = other.push("ci/app", small(), "old")
    other.push("ci/app", small(), "unwanted")
    proxy.age_everything()
    changes = [{
        "tag": lambda: other.put_manifest("ci/app", image, "old").expect(201),
        "pin": lambda: other.command("pin", f"{other.address}/ci/app:old", check=True),
        "pull": lambda: (other.get(image.tag_path), other.get("/api/v1/images")),
        "index": lambda: other.put_manifest("ci/app", make_index([image]), "new").expect(201),
    }[change]]

    def change_before_the_notice(request, forward):
        if request.method == "PUT" and "/deleting/" in request.key and changes:
            changes.pop()()
            proxy.old -= {key for key in proxy.old if change == "tag" and "/old/" in key}
        return forward(request)

    proxy.hook = change_before_the_notice
    result = prune(pruner)
    assert not changes and "ci/app:unwanted" in removed(result) and result["images"] == 1
    assert tags(other) == (["new"] if change == "index" else ["old"])
    other.get(image).expect(200)


def test_a_bucket_is_adopted_and_leftovers_go_later(make_stowage, bucket, cleanup):
    proxy = cleanup.enter_context(contextlib.closing(StoreProxy(bucket)))
    server = make_stowage(s3=proxy.settings(), **rules({"keep_last": 1}))
    server.wait_for_log("bucket ready")
    held = server.push("ci/app", small(), "a")
    server.push("ci/app", small(), "b")
    proxy.old.update(bucket.keys("repositories/"))
    assert removed(prune(server)) == []

    server.push("ci/app", small(), "c")
    server.head(held).expect(200)
    assert [entry["deferred"] for entry in prune(server)["removed"]] == [True, False]
    assert removed(prune(server)) == []
    assert len(server.get("/api/v1/images").json()["images"]) == 1
    proxy.old.update(key for key in bucket.keys() if key.endswith("/held"))
    assert removed(prune(server)) == [f"ci/app@{held.digest}"]
    server.get(held).expect(404)


@pytest.mark.long
def test_peers_share_pins_and_keep_attachments_of_each_others_images(make_stowage, new_folder,
                                                                     cleanup):
    fleet = Fleet(make_stowage, new_folder("fleet"), 2, limits={"upload_timeout": "2s"},
                  **rules({"keep_tags": ["v*"], "untagged_after": MOMENT}))
    cleanup.callback(fleet.close)
    image = fleet[0].push("ci/app", small(), "pinned")
    fleet[1].push("ci/app", small(), "v1")
    signature = fleet[1].push("ci/app", small(), cosign_tag(image, ".sig"))
    fleet[1].command("pin", f"{fleet[1].address}/ci/app:pinned", check=True)
    assert [removed(prune(member)) for member in fleet] == [[], []]
    fleet[0].pull(signature)

    built = fleet[0].push("ci/app", small(), "alias")
    signature = fleet[0].push("ci/app", small(), cosign_tag(built, ".sig"))
    fleet[0].put_manifest("ci/app", built, "build").expect(201)
    fleet[1].put_manifest("ci/app", built, "v2").expect(201)
    assert removed(prune(fleet[0])) == ["ci/app:alias"]
    fleet[1].command("rm", f"{fleet[1].address}/ci/app:build", check=True)
    fleet[1].get(signature.tag_path).expect(200)
    fleet[1].command("rm", f"{fleet[1].address}/ci/app@{built.digest}", check=True)
    fleet[1].get(signature.tag_path).expect(404)


@pytest.mark.long
@pytest.mark.concurrent
def test_pushes_that_race_with_prunes_stay_whole(make_server):
    config = rules({"keep_tags": ["worker-*"], "untagged_after": MOMENT})
    servers = [make_server(retention_interval="20ms", **config)]
    if servers[0].in_bucket:
        servers.append(make_server(retention_interval="20ms", **config))
    shared = make_blob()
    deadline = time.monotonic() + 15

    def work(number):
        server = servers[number % len(servers)]
        while time.monotonic() < deadline:
            platform = server.push("ci/app", small(shared), f"build-{number}")
            index = server.push("ci/app", make_index([platform, small(shared)]), f"worker-{number}")
            server.pull(index)
        return index

    for index in in_parallel(work, range(4)):
        servers[-1].pull(index)
    assert any("pruned" in server.log for server in servers)
    assert not any("retention failed" in server.log for server in servers)


def test_the_guide_works_with_cosign_and_oras(sealed, make_stowage, oras, tmp_path):
    def cosign(*arguments):
        return run("cosign", *arguments, cwd=tmp_path,
                   env={"COSIGN_PASSWORD": "", "HOME": tmp_path})

    guide = GUIDE.read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    config["retention"][0] |= {"keep_used_within": MOMENT, "untagged_after": MOMENT}
    server = make_stowage(**config)
    name = f"{server.address}/ci/app"
    images = [server.push("ci/app", small(), f"build-{number}") for number in range(101, 113)]
    cosign("generate-key-pair")
    for image, bundle in [(images[0], "false"), (images[1], "false"), (images[1], "true")]:
        cosign("sign", "--key=cosign.key", "--tlog-upload=false", "--use-signing-config=false",
               f"--new-bundle-format={bundle}", f"{name}@{image.digest}")
    (tmp_path / "sbom.json").write_text("{}")
    oras("attach", "--plain-http", "--distribution-spec=v1.1-referrers-tag", "--artifact-type",
         SBOM, f"{name}:build-102", "sbom.json", cwd=tmp_path)
    assert len(server.get("/api/v1/images").json()["images"]) == len(images)
    await_expiry(server, "ci/app:build-101", "ci/app:build-102")

    output = ""
    for line in "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines():
        program, *arguments = line.replace("127.0.0.1:5000", server.address).split()
        assert program == "stowage"
        output += server.command(*arguments, check=True).stdout
    assert f"{name} (12 images)" in output and f"{name}:build-102 (+3 attached)" in output
    assert "would remove 2 tags and 2 images" in output and "removed 1 tag and 1 image," in output

    assert set(tags(server)) == {cosign_tag(images[0], ".sig"),
                                 *(image.tag for image in images if image is not images[1])}
    assert len(server.get("/api/v1/images").json()["images"]) == len(images) - 1
    cosign("verify", "--key=cosign.pub", "--insecure-ignore-tlog", f"{name}:build-101")


def test_platforms_of_an_index_that_the_bucket_has_lost_stay(make_stowage, bucket):
    pusher, platform = make_stowage(s3=bucket.settings()), small()
    index = pusher.push("ci/app", make_index([platform]), "v1")
    later = small()
    pusher.push("ci/other", later, later.digest)
    bucket.request("DELETE", blob_key(index))
    server = make_stowage(s3=bucket.settings(), limits={"upload_timeout": "4s"},
                          **rules({"untagged_after": MOMENT}))
    server.wait_for_log("bucket ready")

    await_expiry(server, f"ci/other@{later.digest}")

    assert "ci/app" not in json.dumps(prune(server)["removed"])
    server.get(f"/v2/ci/app/manifests/{platform.digest}").expect(200)
