"""doctor's verdict is that of a real pull."""

import json
import time

import pytest

from harness import Reply, make_image, make_index

REFUSAL = {"errors": [{"code": "DENIED", "message": "by policy"}]}


def is_get(request):
    return (request.kind, request.method) == ("manifests", "GET")


def cached(then, *command):
    def arrange(origin, stowage, image):
        if command:
            stowage.command(*command, f"{image.name}:v1", "--platform", "linux/amd64", check=True)
        stowage.pull(image)
        for blob in image.blobs:
            stowage.wait_until_stored(blob)
        then(origin, stowage, image)

    return arrange


def layer_cached_elsewhere(origin, stowage, image):
    stowage.get(image.tag_path).expect(200)
    stowage.pull(origin.add("other", make_index([image]), "v1"))
    for blob in image.blobs:
        stowage.wait_until_stored(blob)
    origin.close()


def manifest_only(origin, stowage, image):
    stowage.get(image.tag_path).expect(200)
    origin.fail(503, "manifests")


def every_other_request_fails(origin, *_):
    seen = set()

    def flaky(request):
        seen.symmetric_difference_update({request.path})
        return Reply(503) if request.path in seen else None

    origin.hook(flaky, lambda request: request.kind != "ping")


def passthrough(then):
    def arrange(origin, stowage, image):
        stowage.restart(upstreams={origin.name: origin.upstream(passthrough=True)})
        cached(then)(origin, stowage, image)

    return arrange


SITUATIONS = {
    "healthy": (True, lambda *_: None),
    "flaky": (True, every_other_request_fails),
    "no ping": (True, lambda origin, *_: origin.hook(lambda request: request.await_hangup(),
                                                     "ping")),
    "no HEAD": (True, lambda origin, *_: origin.fail(405, lambda r: r.method == "HEAD")),
    "down": (False, lambda origin, *_: origin.close()),
    "only GET is refused": (False, lambda origin, *_: origin.fail(412, is_get, body=REFUSAL)),
    "needs a login": (False, lambda origin, *_: origin.require_basic("u", "p")),
    "last layer is lost": (False, lambda origin, _, image: origin.remove("app", image.layers[-1])),
    "cached, down": (True, cached(lambda origin, *_: origin.close())),
    "cached, hung": (True, cached(lambda origin, *_: origin.hang())),
    "cached, slow": (True, cached(lambda origin, *_: origin.hook(lambda _: time.sleep(0.7)))),
    "cached, limited": (True, cached(lambda origin, *_: origin.fail(429))),
    "cached, login refused": (True, cached(lambda origin, *_: origin.require_basic("u", "p"))),
    "cached, refused by policy": (False, cached(lambda origin, *_: origin.fail(412, "manifests"))),
    "cached, deleted": (False, cached(lambda origin, *_: origin.remove_tag("app", "v1"))),
    "pinned, deleted": (True, cached(lambda origin, *_: origin.remove_tag("app", "v1"), "pin")),
    "layers cached for another repository, down": (True, layer_cached_elsewhere),
    "manifest cached, only layers are served": (True, manifest_only),
    "passthrough, cached, down": (True, passthrough(lambda origin, *_: origin.close())),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_doctor_agrees_with_skopeo(skopeo, origin, make_stowage, new_folder, situation):
    works, arrange = SITUATIONS[situation]
    stowage = make_stowage(origin, limits={"upstream_timeout": "500ms"})
    image = origin.add("app", make_image(platform="linux/amd64"), "v1")
    arrange(origin, stowage, image)

    report = json.loads(stowage.command("doctor", f"{image.name}:v1", "--json", "--platform",
                                        "linux/amd64", "--root", new_folder("node")).stdout)
    pull = skopeo("copy", "--src-tls-verify=false", f"docker://{stowage.address}/{image.name}:v1",
                  f"dir:{new_folder('copy')}", check=False)

    assert (report["ok"], pull.returncode == 0) == (works, works), (report, pull.stderr)
