"""To and from distribution, and from the data folder into the bucket."""

import json
import os

import pytest

from derive.variants import LARGE, await_variant, child, layer_path, unpacked
from harness import (
    MIB, OCI, Client, GeneratedBlob, make_blob, make_image, make_index, need, reserve_port, run,
)
from harness.s3 import KEY, REGION, SECRET, blob_key, s3_error

# Debian has distribution 2.8. To test with another release, set this to the path of its program.
DISTRIBUTION = os.environ.get("STOWAGE_DISTRIBUTION", "docker-registry")


def variables(proxy):
    return {"REGISTRY_STORAGE": "s3", "REGISTRY_STORAGE_DELETE_ENABLED": "true",
            "REGISTRY_STORAGE_REDIRECT_DISABLE": "true", "OTEL_TRACES_EXPORTER": "none"} | {
        f"REGISTRY_STORAGE_S3_{name}": value for name, value in {
            "BUCKET": proxy.bucket.name, "REGION": REGION, "REGIONENDPOINT": proxy.address,
            "SECURE": "false", "ACCESSKEY": KEY, "SECRETKEY": SECRET,
            "ROOTDIRECTORY": "/my registry/", "FORCEPATHSTYLE": "true",
            "CHUNKSIZE": 5 * MIB}.items()}


@pytest.fixture
def theirs(sealed, proxy, spawn, tmp_path):
    """A client of distribution. `collect` runs its garbage collection."""
    config = tmp_path / "config.yml"
    with reserve_port() as holder:
        client = Client(*holder.getsockname())
        config.write_text(json.dumps({"version": "0.1", "storage": {"s3": {}},
                                      "http": {"addr": client.address}}))
        spawn(need(DISTRIBUTION), "serve", config,
              env=variables(proxy)).wait_for_log("listening on")
    client.collect = lambda *flags: run(need(DISTRIBUTION), "garbage-collect", *flags, config,
                                        env=variables(proxy))
    return client


def test_stowage_and_distribution_serve_each_others_bucket(theirs, oras, proxy, make_stowage,
                                                           tmp_path):
    (tmp_path / "note").write_text("attached")

    def attach(server, image, kind):
        oras("attach", "--plain-http", "--artifact-type", f"test/{kind}",
             f"{server.address}/{image.name}@{image.digest}", "note", cwd=tmp_path)

    def attached(server, image):
        found = json.loads(oras("discover", "--plain-http", "--format", "json",
                                f"{server.address}/{image.name}@{image.digest}").stdout)
        return {item["artifactType"].removeprefix("test/"): item["digest"]
                for item in found.get("referrers") or found.get("manifests") or []}

    old = theirs.push("team/old", make_index(), "v1")
    attach(theirs, old, "first")
    ours = make_stowage(env=variables(proxy))
    ours.pull(old)
    assert set(attached(ours, old)) == {"first"}

    new = ours.push("team/new", make_index(), "v1")
    ours.put_manifest("team/old", old, "v2").expect(201)
    attach(ours, old, "second")
    attach(theirs, old, "third")
    attach(ours, new, "only")
    theirs.pull(new)
    assert set(attached(theirs, old)) == {"first", "second", "third"}
    assert attached(theirs, old) == attached(ours, old)
    assert set(attached(theirs, new)) == {"only"}

    ours.delete(f"/v2/team/old/manifests/{attached(ours, old)['first']}").expect(202)
    ours.delete("/v2/team/old/manifests/v1").expect(202)
    assert set(attached(theirs, old)) == set(attached(ours, old)) == {"second", "third"}
    for path in "_catalog", "team/old/tags/list", "team/new/tags/list":
        assert theirs.get(f"/v2/{path}").expect(200).json() == ours.get(f"/v2/{path}").json()
    theirs.delete(new).expect(202)
    ours.get(new.tag_path).expect(404)


@pytest.mark.long
def test_going_back_to_distribution_and_returning(theirs, proxy, make_stowage):
    """Its garbage collection keeps all that was pushed, and takes the variants."""
    ours = make_stowage(env=variables(proxy), zstd_pushed=True)
    large = ours.push("a/b", make_image([GeneratedBlob(17 * MIB)]), "large")
    index = ours.push("a", make_index([make_image([LARGE])]), "v1")
    signature = ours.push("a", make_image([], subject=index.descriptor(), artifactType="test/sig"))
    variant, garbage = await_variant(ours, index), ours.push("a", make_blob())
    ours.patch(ours.start_upload("a"), body=b"abandoned").expect(202)
    ours.stop()

    theirs.collect()
    theirs.get(garbage).expect(404)
    theirs.get(variant).expect(404)
    larger = theirs.push("a/b", make_image([*large.layers, GeneratedBlob(11 * MIB, 1)]), "larger")
    ours.serve()
    for image in large, larger, index, signature:
        theirs.pull(image)
        ours.pull(image)
    ours.head(garbage).expect(404)
    assert [item["digest"] for item in
            ours.get(f"/v2/a/referrers/{index.digest}").json()["manifests"]] == [signature.digest]
    platform = child(ours, await_variant(ours, index), 0)
    assert unpacked(ours, platform) == index.children[0].layers[0].tar
    theirs.get(layer_path(platform)).expect(200)


def test_pushed_images_move_into_the_bucket_and_the_move_resumes(make_stowage, proxy, replica):
    server = make_stowage()
    assert "has no bucket" in server.command("move-to-s3").stderr
    first = server.push("a", make_index(), "v1")
    signature = server.push("a", make_image(subject=first.descriptor(), artifactType="test/sig"))
    second, untagged = server.push("b", make_image(), "v1"), server.push("b", make_image())
    replaced = server.push("b", make_image(), "latest")
    images = [first, signature, second, untagged]

    server.restart(s3=proxy.settings())
    server.wait_for_log("run stowage move-to-s3")
    newer = replica.push("b", make_image(), "latest")
    proxy.hook = lambda r, forward: \
        s3_error(500, "InternalError") if r.key == blob_key(second.layers[1]) else forward(r)
    done = server.command("move-to-s3")
    assert done.returncode == 1 and "moving b" in done.stderr
    for image in images:
        server.pull(image)

    proxy.hook = None
    server.kill()
    done = server.serve().command("move-to-s3")
    assert done.returncode == 0 and "b:latest stays as it is in the bucket" in done.stdout
    for image in *images, newer, replaced.at("b"):
        replica.pull(image)
    referrers = replica.get(f"/v2/a/referrers/{first.digest}").expect(200)
    assert referrers.headers["Content-Type"] == OCI.index
    assert [item["digest"] for item in referrers.json()["manifests"]] == [signature.digest]

    uploaded = [r.key for r in proxy.log if r.method == "PUT" and r.status == 200]
    assert [uploaded.count(blob_key(blob)) for blob in second.blobs] == [1, 1, 1]
    assert "moved 0 repositories" in server.command("move-to-s3").stdout
    assert json.loads(server.command("move-to-s3", "--json").stdout)["repositories"] == 0
    assert server.restart(s3=None).get("/v2/_catalog").json()["repositories"] == []
