"""What the server fetches and pins by itself: preload, pods' images, and complete_images."""

from pathlib import Path

import pytest

from harness import KIB, MIB, Reply, basic, make_image, make_index, wait_until

pytestmark = pytest.mark.concurrent


def ref(image):
    return f"{image.name}:{image.tag}" if image.tag else f"{image.name}@{image.digest}"


def pinned(server):
    """The digests of the images that are listed as pinned."""
    images = server.get("/api/v1/images").expect(200).json()["images"]
    return {image["digest"] for image in images if image["pinned"]}


def await_pinned(server, *images):
    wait_until(lambda: pinned(server) == {image.digest for image in images}, f"pins on {images}")


def is_stored(server, content):
    return all(server.blob_file(part).exists() for part in content.walk())


def flood(server, origin):
    for _ in range(4):
        server.command("warm", ref(origin.add_image("filler", layers=[2 * MIB])), check=True)


def threads(server):
    names = set()
    for task in Path(f"/proc/{server.pid}/task").iterdir():
        try:
            names.add((task / "comm").read_text().strip())
        except OSError:
            pass
    return names & {"preload", "pods", "complete"}


# preload


def test_preload_follows_a_tag_once_the_new_image_is_whole(make_stowage, origin):
    old = origin.add_image("app", layers=[MIB])
    server = make_stowage(origin, preload=[ref(old)], preload_interval="100ms", max_size="8MiB")
    await_pinned(server, old)
    flood(server, origin)
    assert is_stored(server, old)

    new = make_image([MIB])
    gate = origin.pause_at(new.layers[0], KIB)
    origin.add("app", new, "latest")
    gate.await_hits()
    assert pinned(server) == {old.digest}
    gate.open()
    await_pinned(server, new)
    flood(server, origin)
    assert is_stored(server, new) and not is_stored(server, old)
    assert origin.bytes_sent(new.layers[0]) == new.layers[0].size


def test_preload_retries_and_one_image_does_not_hold_up_the_rest(make_stowage, origin):
    slow, good = origin.add_image("slow"), origin.add_image("good")
    origin.pause_at(slow.layers[0], 100)
    names = [ref(slow), "origin.test/late", "other.test/a", ref(good)]
    server = make_stowage(origin, preload=names)
    await_pinned(server, good)
    server.wait_for_log("preload failed.*origin.test/late")
    assert "add other.test to extra_upstreams" in server.log
    await_pinned(server, good, origin.add_image("late"))
    server.stop()


def test_preload_pins_the_platforms_that_are_listed(make_stowage, origin):
    index = origin.add("app", make_index(["linux/arm64", "linux/riscv64", "linux/s390x"]), "v1")
    items = [{"image": ref(index), "platforms": [name]} for name in ["arm64", "linux/s390x"]]
    server = make_stowage(origin, preload=items, max_size="8MiB")
    server.wait_for_log("preloaded")
    flood(server, origin)
    assert [is_stored(server, child) for child in index.children] == [True, False, True]

    server.reload(preload=items[:1])
    server.wait_for_log("preloaded", 2)
    flood(server, origin)
    assert [is_stored(server, child) for child in index.children] == [True, False, False]


@pytest.mark.parametrize("change", ["reload", "restart"])
def test_a_name_that_leaves_is_released_but_an_operators_pin_stays(make_stowage, origin, change):
    first, shared = origin.add_image("a"), origin.add_image("c")
    last = origin.add("b", make_image())
    server = make_stowage(origin, preload=[ref(first), ref(last), ref(shared)])
    await_pinned(server, first, last, shared)
    for command in ["rm", "unpin"]:
        for image in [first, last]:
            assert "`preload`" in server.command(command, ref(image)).stderr
    server.command("pin", ref(shared), ref(last), check=True)
    server.command("unpin", ref(last), check=True)

    origin.fail(503)
    getattr(server, change)(preload=[ref(last)])
    await_pinned(server, last, shared)
    getattr(server, change)(preload=None)
    await_pinned(server, shared)
    wait_until(lambda: not threads(server), "the thread to end")

    origin.clear_faults()
    server.reload(preload=[ref(first)])
    await_pinned(server, first, shared)


def test_a_preloaded_image_outlasts_its_deletion_upstream(make_stowage, origin):
    image = origin.add_image("app")
    server = make_stowage(origin, preload=[ref(image)])
    await_pinned(server, image)
    origin.remove_tag("app", "latest")
    server.restart().pull(image)


def test_a_preload_that_cannot_fit_evicts_nothing(make_stowage, origin):
    huge = origin.add_image("huge", layers=[MIB] * 5)
    server = make_stowage(origin, preload=[ref(huge)], max_size="4MiB")
    server.wait_for_log("preload failed.*max_size")
    assert not origin.requests("blobs")


# kubernetes.keep_pod_images


class ApiServer:
    """Pages through `pods` as Kubernetes does, for the bearer of `token`."""

    def __init__(self, origin, token_file):
        self.origin, self.token_file, self.pods = origin, token_file, []
        self.set_token("s3cret-1")
        origin.hook(self.answer, lambda request: not self.broken(request))

    def broken(self, request):
        return False

    def set_token(self, token):
        self.token = token
        self.token_file.with_suffix(".new").write_text(token + "\n")
        self.token_file.with_suffix(".new").rename(self.token_file)

    def answer(self, request):
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return Reply(401, {"kind": "Status"})
        assert (request.method, request.path) == ("GET", "/api/v1/pods")
        assert request.query["fieldSelector"] == "status.phase!=Succeeded,status.phase!=Failed"
        start = int(request.query.get("continue", "+/0")[2:])
        end = start + int(request.query["limit"])
        more = {"continue": f"+/{end}"} if end < len(self.pods) else {}
        return Reply(200, {"kind": "PodList", "metadata": more, "items": self.pods[start:end]})

    def settings(self):
        return {"keep_pod_images": True, "interval": "100ms", "url": self.origin.url,
                "token_file": self.token_file, "ca_file": self.origin.tls.ca}


@pytest.fixture
def api(make_origin, tmp_path):
    return ApiServer(make_origin("kubernetes.test", tls=True), tmp_path / "token")


def pod(image, init=None, running=None, padding=0):
    return {
        "metadata": {"annotations": {"padding": "x" * padding}},
        "spec": {"containers": [{"image": image}], "initContainers": init and [{"image": init}]},
        "status": {"containerStatuses": [{"imageID": running or ""}]},
    }


def test_the_images_of_pods_are_kept_until_the_pods_are_gone(make_stowage, origin, api):
    server = make_stowage(origin, kubernetes=api.settings(), max_size="8MiB")
    old, init, direct, idle = (origin.add_image(name) for name in ["app", "init", "direct", "idle"])
    server.command("warm", *map(ref, [old, init, direct, idle]), check=True)
    new = origin.add_image("app")
    server.command("warm", ref(new), check=True)
    api.pods = [pod("origin.test/uncached")] * 150 + [
        pod(ref(new), ref(init), f"{old.name}@{old.digest}"),
        pod(f"stowage.test:5000/{ref(direct)}"), pod("Not a name")]
    await_pinned(server, old, new, init, direct)
    flood(server, origin)
    assert [is_stored(server, image) for image in [old, new, init, direct, idle]] \
        == [True, True, True, True, False]
    assert "a pod uses it" in server.command("rm", ref(new)).stderr
    assert not origin.requests(lambda request: request.repo == "uncached")

    api.set_token("s3cret-2")
    api.pods = [pod(ref(init))]
    await_pinned(server, init)
    server.reload(kubernetes=None)
    await_pinned(server)
    wait_until(lambda: not threads(server), "the thread to end")
    assert "s3cret" not in server.log


def test_retention_keeps_the_pushed_images_of_pods(make_stowage, api):
    server = make_stowage(kubernetes=api.settings() | {"interval": "1h"},
                          retention=[{"repositories": ["*"], "keep_tags": ["none"]}])
    index = server.push("app", make_index(), "by-platform")
    for tag in ["by-tag", "unused"]:
        server.push("app", make_image(), tag)
    api.pods = [pod("stowage.test:5000/app:by-tag"),
                pod("other.test/app:gone", running=f"other.test/app@{index.children[0].digest}")]

    token, api.token = api.token, "another"
    assert "the images of pods are unknown" in server.command("prune").stderr
    api.token = token
    server.command("prune", check=True)
    assert server.get("/v2/app/tags/list").json()["tags"] == ["by-platform", "by-tag"]


def test_layers_that_arrive_later_are_kept_too(make_stowage, origin, api):
    image = origin.add_image("app")
    api.pods = [pod(ref(image))]
    server = make_stowage(origin, kubernetes=api.settings())
    server.get(image.tag_path).expect(200)
    await_pinned(server, image)
    server.command("warm", ref(image), check=True)
    wait_until(lambda: server.metrics()["stowage_disk_evictable_bytes"] == 0, "the layers' pin")


@pytest.mark.parametrize("status, cause", [(403, "ClusterRole"), (410, "410"), (200, "not a")])
def test_a_listing_that_fails_halfway_releases_nothing(make_stowage, origin, api, status, cause):
    image = origin.add_image("app")
    api.pods = [pod("other")] * 100 + [pod(ref(image))]
    server = make_stowage(origin, kubernetes=api.settings())
    server.command("warm", ref(image), check=True)
    await_pinned(server, image)

    api.origin.fail(status, body={"kind": "Status"})
    api.broken = lambda request: "continue" in request.query
    server.restart().wait_for_log(f"listing pods failed.*{cause}", 2)
    assert pinned(server) == {image.digest}


def test_large_pods_are_listed_in_shorter_pages(make_stowage, origin, api):
    image = origin.add_image("app")
    api.pods = [pod("other", padding=200 * KIB)] * 30 + [pod(ref(image))]
    server = make_stowage(origin, kubernetes=api.settings())
    server.command("warm", ref(image), check=True)
    await_pinned(server, image)
    assert min(int(request.query["limit"]) for request in api.origin.log) == 12


def test_in_a_pod_the_environment_names_the_api_server(make_stowage, origin, api):
    settings = api.settings() | {"url": None}
    make_stowage(origin, kubernetes=settings).wait_for_log("listing pods failed.*kubernetes.url")
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": api.origin.port}
    make_stowage(origin, kubernetes=settings, env=env).wait_for_log("keeping the images of pods")


# complete_images


def completing(make_stowage, origin, **settings):
    return make_stowage(upstreams={origin.name: origin.upstream(complete_images=True, **settings)})


def test_the_platform_that_was_pulled_is_completed(make_stowage, origin):
    index = origin.add("app", make_index(["linux/amd64", "linux/s390x"]), "v1")
    other, pulled = index.children
    server = completing(make_stowage, origin)
    server.get(index.tag_path).expect(200)
    assert not threads(server)

    outage = origin.fail(503, pulled.layers[0])
    for part in [pulled, pulled.config, pulled.layers[1], pulled]:
        server.get(part).expect(200)
    server.wait_for_log("image not completed yet")
    outage.remove()
    server.wait_for_log("image completed")
    assert is_stored(server, pulled) and not any(origin.requests(part) for part in other.walk())
    assert origin.bytes_sent("blobs") == sum(blob.size for blob in pulled.blobs)
    wait_until(lambda: not threads(server), "the thread to end")


def test_a_private_image_is_completed_with_its_clients_login(make_stowage, origin):
    image = origin.add_image("app")
    origin.require_basic("me", "s3cret")
    server = completing(make_stowage, origin, passthrough=True)
    server.get(image.tag_path, headers=basic("me", "s3cret")).expect(200)
    server.wait_for_log("image completed")
    assert is_stored(server, image) and "s3cret" not in server.log


def test_what_is_off_starts_no_thread(stowage, origin):
    stowage.get(origin.add_image("app").tag_path).expect(200)
    assert not threads(stowage) and not origin.requests("blobs")
