"""An upstream's referrers: registries that lack the API, and real clients in an outage."""

import json

import pytest

from harness import OCI, Reply, make_image, make_index, read_tree
from harness.runtimes import Tool

SIGNATURE, SBOM, OTHER = (f"application/vnd.example.{name}" for name in ("sig", "sbom", "other"))


class Cosign(Tool):
    program = "cosign"


@pytest.fixture
def image(origin):
    return origin.add("team/app", make_index(), "v1")


def path_of(image):
    return f"/v2/{image.name}/referrers/{image.digest}"


def tag_of(image):
    return image.digest.replace(":", "-")


def attach(origin, image, *types):
    """Returns the new referrers' descriptors."""
    return [origin.add("team/app", make_image(subject=image.descriptor(), artifactType=kind))
            .descriptor() | {"artifactType": kind} for kind in types]


def listed(stowage, image, query=""):
    return stowage.get(path_of(image) + query).expect(200).json()["manifests"]


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 406, 501, 200])
def test_any_sign_of_no_api_leads_to_the_tag(origin, stowage, image, status):
    origin.fail(status, "referrers", body="<html>What?</html>")
    assert listed(stowage, image) == []
    entries = attach(origin, image, SIGNATURE)
    origin.add("team/app", make_index([], manifests=entries), tag_of(image))

    assert listed(stowage, image) == entries
    assert stowage.get("/api/v1/status").json()["upstreams"][0]["state"] == "up"
    origin.close()
    assert listed(stowage, image) == entries


def test_a_broken_api_does_not_mean_no_referrers(origin, stowage, image):
    stowage.get(image.tag_path).expect(200)
    origin.fail(500, "referrers")

    stowage.get(path_of(image)).expect(502)


def test_gitlabs_tag_that_is_the_subject_means_none(origin, stowage, image):
    origin.fail(404, "referrers")
    origin.add("team/app", image, tag_of(image))

    assert listed(stowage, image) == []


@pytest.mark.parametrize("pushed", [False, True])
def test_a_repeated_filter_takes_any_of_its_types(origin, stowage, image, pushed):
    if pushed:
        image = stowage.push("own", make_image(), "v1")
        for kind in SIGNATURE, SBOM, OTHER:
            stowage.push("own", make_image(subject=image.descriptor(), artifactType=kind))
    else:
        attach(origin, image, SIGNATURE, SBOM, OTHER)

    found = listed(stowage, image, f"?artifactType={SIGNATURE}&artifactType={SBOM}")

    assert sorted(entry["artifactType"] for entry in found) == [SBOM, SIGNATURE]


@pytest.mark.parametrize("fault", [503, 401, 200])
def test_one_kept_list_answers_every_filter(origin, stowage, image, fault):
    entries = attach(origin, image, SIGNATURE, SBOM)
    listed(stowage, image, f"?artifactType={SIGNATURE}")
    origin.fail(fault, body="<html>Log in to the Wi-Fi</html>")
    stowage.restart()

    assert listed(stowage, image) == entries
    assert listed(stowage, image, f"?artifactType={SBOM}") == entries[1:]
    stowage.wait_for_log("referrers.*cache=stale")


def test_an_upstreams_pages_are_gathered_and_paged_again(origin, stowage, image):
    entries = [entry | {"annotations": {"pad": "x" * 900_000}}
               for entry in attach(origin, image, SIGNATURE, SIGNATURE, SIGNATURE)]

    def page(request):
        at = int(request.query.get("cursor", 0))
        link = f'<{request.path}?cursor={at + 1}>; rel="next"' if at < 2 else None
        return Reply(200, {"manifests": [entries[at]]}, {"Content-Type": OCI.index, "Link": link})

    origin.hook(page, "referrers")
    first = stowage.get(path_of(image)).expect(200)
    second = stowage.get(first.headers["Link"].partition(">")[0][1:]).expect(200)

    assert first.json()["manifests"] + second.json()["manifests"] == entries
    assert "Link" not in second.headers


def test_endless_pages_are_an_upstream_error(origin, stowage, image):
    origin.set_headers({"Link": '</v2/x?again=1>; rel="next"'}, "referrers")

    assert "100 pages" in stowage.get(path_of(image)).expect(502).message


def test_a_cached_image_whose_referrers_were_never_asked_for(origin, stowage, image):
    """Docker 29 asks for both during a pull, and takes only a list or a 404."""
    stowage.get(image.tag_path).expect(200)
    origin.close()

    reply = stowage.get(path_of(image)).expect(200)

    assert reply.json()["manifests"] == [] and "only what is cached" in reply.headers["Warning"]
    stowage.get(f"/v2/{image.name}/manifests/{tag_of(image)}").expect(404)
    stowage.get(path_of(image.children[0])).expect(502)


@pytest.fixture(params=["api", "tags"])
def upstream(request, sealed, make_stowage, make_registry):
    """A real registry with the referrers API, or one without it."""
    return make_stowage(tls={"names": ["registry.test"]}) if request.param == "api" \
        else make_registry()


def cut_off(upstream, cache):
    upstream.stop()
    cache.restart()


def test_oras_discovers_and_pulls_in_an_outage(upstream, make_stowage, oras, tmp_path):
    cache = make_stowage(upstreams={"registry.test": upstream.upstream()})
    upstream.push("team/app", make_image(), "v1")
    (tmp_path / "sbom.json").write_text("{}")
    digest = json.loads(oras("attach", "--plain-http", "--artifact-type", SBOM, "--format", "json",
                             f"{upstream.address}/team/app:v1", "sbom.json",
                             cwd=tmp_path).stdout)["digest"]
    name = f"{cache.address}/registry.test/team/app"

    def use(folder):
        assert digest in oras("discover", "--plain-http", "--format", "json", f"{name}:v1").stdout
        oras("pull", "--plain-http", "--output", tmp_path / folder, f"{name}@{digest}")
        assert read_tree(tmp_path / folder) == {"sbom.json": b"{}"}

    use("before")
    cut_off(upstream, cache)
    use("during")


@pytest.mark.parametrize("bundle", ["true", "false"], ids=["referrer", "sig-tag"])
def test_cosign_verifies_in_an_outage(upstream, make_stowage, new_folder, bundle):
    cache = make_stowage(upstreams={"registry.test": upstream.upstream()})
    image = upstream.push("team/app", make_image(), "v1")
    cosign = Cosign(new_folder("cosign"))
    cosign.env["COSIGN_PASSWORD"] = ""
    cosign("generate-key-pair", cwd=cosign.root)
    cosign("sign", "--yes", "--key", "cosign.key", "--use-signing-config=false",
           "--tlog-upload=false", f"--new-bundle-format={bundle}",
           f"{upstream.address}/team/app@{image.digest}", cwd=cosign.root)

    def verify():
        assert image.digest in cosign(
            "verify", "--key", "cosign.pub", "--insecure-ignore-tlog",
            f"{cache.address}/registry.test/team/app:v1", cwd=cosign.root).stdout

    verify()
    cut_off(upstream, cache)
    verify()


def test_a_new_dockerd_pulls_in_an_outage(make_dockerd, make_origin, make_stowage):
    hub = make_origin("docker.io")
    index = hub.add("library/app", make_index(), "v1")
    cache = make_stowage(hub, default_upstream=hub.name)
    cache.pull(index)
    hub.close()
    cache.restart()
    docker = make_dockerd({"registry-mirrors": [cache.url]}, "28", "containerd")

    assert index.digest in docker("pull", "app:v1").stdout
