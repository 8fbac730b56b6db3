"""warm and pin take an image's signatures and other attachments."""

import json

import pytest

from attached import SBOM, cosign_tag
from harness import KIB, MIB, OCI, make_image, make_index, run


def attach(origin, subject, **options):
    return origin.add("app", make_image(subject=subject.descriptor(), artifactType=SBOM, **options))


def is_stored(server, content):
    return all(server.blob_file(part).exists() for part in content.walk())


def flood(server, origin):
    for _ in range(4):
        origin.add_image("filler", layers=[2 * MIB])
        server.command("warm", "origin.test/filler", check=True)


def warm(server, *arguments, command="warm"):
    return json.loads(server.command(command, "--json", *arguments, check=True).stdout)


def test_cosign_and_oras_work_in_an_outage_after_a_warm(sealed, registry, make_stowage, oras,
                                                        tmp_path):
    def cosign(*arguments):
        return run("cosign", *arguments, cwd=tmp_path,
                   env={"COSIGN_PASSWORD": "", "HOME": tmp_path})

    images = {}
    cosign("generate-key-pair")
    for bundle in ["true", "false"]:
        images[bundle] = registry.add("app", make_index(), bundle)
        cosign("sign", "--key=cosign.key", "--tlog-upload=false", "--use-signing-config=false",
               f"--new-bundle-format={bundle}", f"{registry.address}/app@{images[bundle].digest}")
    (tmp_path / "sbom.json").write_text("{}")
    oras("attach", "--plain-http", "--artifact-type", SBOM, f"{registry.address}/app:false",
         "sbom.json", cwd=tmp_path)

    server = make_stowage(registry)
    assert warm(server, "registry.test/app:true")["attachments"] == 1
    assert warm(server, "registry.test/app:false")["attachments"] == 2
    registry.stop()
    server.restart()

    name = f"{server.address}/registry.test/app"
    for bundle, image in images.items():
        verified = cosign("verify", "--key=cosign.pub", "--insecure-ignore-tlog",
                          f"{name}:{bundle}")
        assert image.digest in verified.stdout
    found = json.loads(oras("discover", "--plain-http", "--format=json", f"{name}:false").stdout)
    (sbom,) = found.get("manifests") or found["referrers"]
    oras("pull", "--plain-http", "--output", tmp_path / "out", f"{name}@{sbom['digest']}")
    assert (tmp_path / "out/sbom.json").read_text() == "{}"


def test_a_pin_holds_the_attachments_of_its_platforms(make_stowage, origin):
    server = make_stowage(origin, max_size="8MiB")
    index = origin.add("app", make_index(["linux/amd64", "linux/arm64", "linux/s390x"]), "v1")
    amd64, arm64, unwanted = (attach(origin, child) for child in index.children)
    sbom = attach(origin, index)
    tagged = [origin.add_image("app", cosign_tag(subject, suffix)) for subject, suffix in [
        (index, ".sig"), (index, ".att"), (index, ".sbom"), (sbom, ".sig")]]
    wanted = [amd64, arm64, sbom, attach(origin, sbom), *tagged]

    for platform in ["amd64", "arm64"]:
        result = warm(server, "origin.test/app:v1", "--platform", platform, command="pin")
    assert result["attachments"] == len(wanted) and not origin.requests(unwanted)
    flood(server, origin)
    listed = json.loads(server.command("ls", "--json", "origin.test/app").stdout)
    assert [(entry["pinned"], entry["attachments"]) for entry in listed] == [(True, len(wanted))]

    outage = origin.fail(503)
    assert warm(server, "origin.test/app:v1", command="pin")["attachments"] == len(wanted)
    for attachment in wanted:
        server.pull(attachment)
    referrers = server.get(f"/v2/origin.test/app/referrers/{index.digest}").expect(200).json()
    assert [entry["digest"] for entry in referrers["manifests"]] == [sbom.digest]
    server.get(f"/v2/origin.test/app/manifests/{cosign_tag(index.children[0], '.sig')}").expect(404)

    outage.remove()
    server.command("unpin", "origin.test/app:v1", check=True)
    flood(server, origin)
    assert not any(is_stored(server, attachment) for attachment in wanted)


def test_a_pin_holds_a_referrer_list_that_is_kept_under_a_tag(make_stowage, origin):
    server = make_stowage(origin, max_size="8MiB")
    image = origin.add_image("app")
    sbom = attach(origin, image)
    listing = origin.add("app", make_index([sbom], manifests=[sbom.descriptor()]),
                         cosign_tag(image))
    origin.fail(404, "referrers")
    warm(server, "origin.test/app", command="pin")
    flood(server, origin)
    assert listing.media_type == OCI.index and is_stored(server, listing)


@pytest.mark.parametrize("fault, cause", [("missing", "404"), ("refused", "403"),
                                          ("huge", "max_size")])
def test_a_bad_attachment_is_a_warning(make_stowage, origin, fault, cause):
    server = make_stowage(origin, max_size="4MiB")
    image = origin.add_image("app")
    bad = origin.add_image("app", cosign_tag(image, ".sig"),
                           layers=[MIB] * 5 if fault == "huge" else [KIB])
    good = attach(origin, image)
    if fault == "missing":
        origin.remove("app", bad.layers[0])
    if fault == "refused":
        origin.fail(403, bad)

    result = server.command("pin", "origin.test/app", check=True)
    assert "1 attachment)" in result.stdout
    assert "may lack signatures" in result.stderr and cause in result.stderr
    assert is_stored(server, image) and is_stored(server, good)
    assert fault != "huge" or not any(origin.requests(layer) for layer in bad.layers)


def test_attachments_are_limited(stowage, origin):
    image = origin.add_image("app")
    for n in range(260):
        origin.add("app", make_index([], subject=image.descriptor(), annotations={"n": f"{n}"}))
    result = warm(stowage, "origin.test/app")
    assert result["attachments"] == 256 and "limit of 256" in result["attachments_error"]
