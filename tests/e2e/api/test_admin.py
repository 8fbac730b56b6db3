"""warm, ls, rm, pin, unpin and verify, and the API behind them."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import termios

import pytest

from harness import (
    BINARY, KIB, MIB, Reply, basic, make_image, make_index, make_layer, reserve_port, run_stowage,
    wait_until, write_htpasswd,
)
from harness.content import NATIVE

JSON = {"Content-Type": "application/json"}
ORDERS = ["warm", "pin", "unpin", "remove", "verify"]


def ref(image):
    return f"{image.name}:{image.tag}" if image.tag else f"{image.name}@{image.digest}"


def done(server, *arguments, **options):
    return server.command(*arguments, check=True, **options).stdout


def failed(server, *arguments, status=1, **options):
    result = server.command(*arguments, **options)
    assert result.returncode == status, result
    return result.stderr


def listed(server, *names, **options):
    images = json.loads(done(server, "ls", "--json", *names, **options))
    return {image["image"]: image for image in images}


def stored(server, content):
    return [server.blob_file(part).exists() for part in content.walk()]


def order(server, route, image="origin.test/app", headers=None):
    return server.post(f"/api/v1/{route}", body=json.dumps({"image": image}).encode(),
                       headers=JSON | (headers or {}))


@pytest.fixture
def hub(make_origin):
    return make_origin("docker.io")


# Every command.


@pytest.mark.parametrize("command", ["warm", "ls", "rm", "pin", "unpin", "verify"])
def test_help_has_an_example(command):
    text = run_stowage(command, "--help", check=True).stdout
    assert f"Example: stowage {command}" in text and "--server" in text and "--json" in text


def test_wrong_usage_is_found_before_any_request(stowage, origin):
    good = ref(origin.add_image("app"))
    for arguments, cause in [
        (["warm", good, "UPPER/case"], "UPPER"),
        (["warm"], "no image"),
        (["warm", good, "--platform", "linux/"], "not a platform"),
        (["warm", "--file", "/nonexistent"], "/nonexistent"),
        (["pin", "https://origin.test/app"], "scheme"),
        (["rm", good, "--platform", "all"], "unknown flag"),
        (["rm", "app\x1b[2J"], "app?[2J"),
        (["ls", "app@sha256:12"], "sha256"),
        (["ls", "--server", "http://me:secret@127.0.0.1:1"], "STOWAGE_PASSWORD"),
        (["ls", "--server", f"{stowage.url}/v2/"], "without a path"),
        (["verify", good], "takes no image"),
    ]:
        message = failed(stowage, *arguments, status=2)
        assert cause in message and "secret" not in message and "\x1b" not in message
    assert "/api/" not in stowage.log


def test_a_missing_server_is_reported_once():
    with reserve_port() as holder:
        address = "127.0.0.1:%d" % holder.getsockname()[1]
        result = run_stowage("warm", "a", "b", "c", "--server", address)
    assert result.returncode == 1 and result.stderr.count("is stowage serve running") == 1
    assert address in result.stderr and "2 more were not tried" in result.stderr


def test_tls_mistakes_name_their_fix(make_stowage):
    server = make_stowage(tls={"required": True})
    secure = f"https://{server.address}"
    assert f"--server {secure}" in failed(server, "ls")
    assert "--ca FILE" in failed(server, "ls", "--server", secure)
    assert listed(server, "--server", server.address, "--ca", server.ca_file) == {}
    assert listed(server, env={"STOWAGE_SERVER": secure, "STOWAGE_CA": server.ca_file}) == {}


def test_another_server_cannot_drive_the_terminal(origin):
    origin.fail(200, times=1, body=b"<p>")
    assert "does not answer as Stowage" in run_stowage("ls", "--server", origin.url).stderr
    origin.hook(lambda _: Reply(500, {"errors": [{"message": "a\x1b[2J\x9b2J\rb"}]}))
    assert run_stowage("ls", "--server", origin.url).stderr == "stowage: a?[2J??2J?b\n"


def test_output_that_cannot_be_written_is_a_failure(stowage):
    result = run_stowage("ls", "--server", stowage.url,
                         prefix=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    assert result.returncode == 1 and "No space left" in result.stderr


# warm


def test_a_warmed_image_is_pulled_without_its_upstream(make_stowage, hub):
    image, server = hub.add_image("library/ubuntu"), make_stowage(hub)
    assert done(server, "warm", "ubuntu").startswith("warmed docker.io/library/ubuntu:latest (")
    again = json.loads(done(server, "warm", "--json", "ubuntu"))
    size = sum(blob.size for blob in image.blobs)
    assert (again["digest"], again["size"], again["fetched"]) == (image.digest, size, 0)
    assert hub.bytes_sent("blobs") == size

    hub.fail(503)
    server.pull(image)
    assert "did not confirm" in server.command("warm", "ubuntu", check=True).stderr


def test_a_list_may_be_untidy(stowage, origin, tmp_path):
    a, b, c = (ref(origin.add_image(name)) for name in "abc")
    text = f"\ufeff# rollout\r\n\r\n  {a}  # first\r\n{b} {c}"
    (tmp_path / "list").write_bytes(text.encode())
    assert re.findall(r"warmed (\S+)", done(stowage, "warm", "--file", tmp_path / "list")) \
        == [a, b, c]
    assert done(stowage, "warm", "-", input=text).count("cached already") == 3
    assert "standard input:2:" in failed(stowage, "warm", "--file", "-", input=f"{a}\nB!", status=2)
    (tmp_path / "list").write_bytes(text.encode("utf-16"))
    assert done(stowage, "warm", "--file", tmp_path / "list").count("cached already") == 3
    (tmp_path / "list").write_bytes(text.encode("utf-32"))
    assert "UTF-8" in failed(stowage, "warm", "--file", tmp_path / "list", status=2)


def test_one_failure_does_not_stop_the_rest(stowage, origin):
    broken, good = origin.add_image("broken"), origin.add_image("good")
    origin.remove("broken", broken.layers[1])
    result = stowage.command("warm", "--json", "origin.test/missing", "other.test/app",
                             ref(broken), ref(good))
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 1 and "3 of 4 images failed" in result.stderr
    assert ["error" in line for line in lines] == [True, True, True, False]
    assert "not a configured upstream" in lines[1]["error"]
    assert all(stored(stowage, good))


PLATFORMS = ["linux/amd64", "linux/arm64", "linux/arm/v6", "linux/arm/v7", "windows/amd64"]


@pytest.mark.parametrize("flags, expected", [
    ([], [NATIVE]),
    (["--platform", "all"], PLATFORMS),
    (["--platform", "linux/arm"], ["linux/arm/v6", "linux/arm/v7"]),
    (["--platform", "linux/arm64/v8,x86_64", "--platform", "linux/arm/v7"],
     ["linux/amd64", "linux/arm64", "linux/arm/v7"]),
])
def test_platforms_are_chosen(stowage, origin, flags, expected):
    index = origin.add("app", make_index(PLATFORMS), "v1")
    done(stowage, "warm", ref(index), *flags)
    assert [child.platform for child in index.children if any(stored(stowage, child))] == expected
    (image,) = listed(stowage).values()
    assert image["complete"] and image["platforms"] == expected


def test_a_missing_platform_names_those_there_are(stowage, origin):
    index = origin.add("app", make_index([make_index(PLATFORMS[:2])]), "v1")
    assert "no linux/s390x; choose with --platform among linux/amd64, linux/arm64" in failed(
        stowage, "warm", ref(index), "--platform", "linux/amd64,linux/s390x")
    assert not origin.requests("blobs")


@pytest.mark.concurrent
def test_layers_come_at_once_and_outlive_the_command(stowage, origin, spawn):
    image = origin.add_image("app", layers=[KIB] * 3)
    gates = [origin.pause_at(layer, 100) for layer in image.layers]
    command = spawn(BINARY, "warm", "--server", stowage.url, ref(image))
    for gate in gates:
        gate.await_hits()
    command.kill()
    stowage.wait_for_log("request .*path=/api/v1/warm")
    origin.clear_faults()
    for layer in image.layers:
        stowage.wait_until_stored(layer)


def test_a_terminal_gets_a_bar_that_fits(stowage, origin, spawn):
    image = origin.add_image("a/rather/long/name/" * 3 + "app", layers=[MIB])
    origin.rate = MIB
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = spawn("sh", "-c", f'exec "$@" 2>{os.ttyname(terminal)}', "sh", BINARY, "warm",
                    "--server", stowage.url, ref(image), env={"TERM": "xterm"})
    assert command.wait() == 0 and command.log.startswith("warmed ")
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError), open(screen, "rb", 0) as output:
        while piece := output.read(MIB):
            drawn += piece
    frames = drawn.decode().replace("\x1b[K", "").split("\r")
    assert any(re.search(r"app:latest \[=*> *\] +\d+%, .*/s, \d+s left", frame) for frame in frames)
    assert max(map(len, frames)) < 80 and frames[-1] == ""


def test_warm_says_why_an_upstream_refuses(stowage, origin):
    image = origin.add_image("app")
    origin.flip_at(image.layers[0], 10, times=None)
    assert "wrong bytes" in failed(stowage, "warm", ref(image))
    origin.require_basic("me", "secret")
    message = failed(stowage, "warm", "origin.test/private", "origin.test/other")
    assert "401" in message and "2 of 2 images failed" in message and "STOWAGE_USER" not in message


def test_attestations_come_with_their_platform(stowage, origin):
    images = [make_image(platform=platform) for platform in PLATFORMS[:2]]
    proofs = [make_image(platform="unknown/unknown") for _ in images]
    entries = make_index(images + proofs).document["manifests"]
    for entry, image in zip(entries[2:], images):
        entry["annotations"] = {"vnd.docker.reference.digest": image.digest}
    index = origin.add("app", make_index(images + proofs, manifests=entries), "v1")
    done(stowage, "warm", ref(index), "--platform", "arm64")
    assert [all(stored(stowage, proof)) for proof in proofs] == [False, True]
    assert listed(stowage)[ref(index)]["platforms"] == ["linux/arm64"]


@pytest.mark.parametrize("command", ["warm", "pin"])
def test_an_image_larger_than_the_cache_fails(make_stowage, origin, command):
    server = make_stowage(origin, max_size="4MiB")
    image = origin.add_image("app", layers=[MIB] * 6)
    assert "max_size" in failed(server, command, ref(image))
    assert not any(entry["pinned"] for entry in listed(server).values())


# ls


def test_ls_shows_each_kind_of_image(stowage, origin):
    tagged, by_digest = origin.add_image("app", "v1"), origin.add("app", make_index())
    partial = origin.add("multi", make_index(), "v1")
    pushed = stowage.push("team/app", make_index(), "v2")
    stowage.pull(tagged)
    stowage.pull(by_digest)
    stowage.get(partial.tag_path).expect(200)
    stowage.pull(partial.children[0])
    stowage.get(partial.children[1]).expect(200)
    for part in [*tagged.walk(), *by_digest.walk(), *partial.children[0].walk()]:
        stowage.wait_until_stored(part)

    local = f"{stowage.address}/{ref(pushed)}"
    wait_until(lambda: sum(image["complete"] for image in listed(stowage).values()) == 3)
    images = listed(stowage)
    assert list(images) == [local, ref(tagged), ref(by_digest), ref(partial)]
    assert images[ref(tagged)] | {"last_used": None} == {
        "image": ref(tagged), "upstream": "origin.test", "repository": "app", "tag": "v1",
        "digest": tagged.digest, "size": sum(part.size for part in tagged.walk()),
        "last_used": None, "complete": True, "pinned": False, "platforms": [],
        "partial_platforms": [], "pulls": 1, "pushed": None, "attachments": 0,
    }
    table = done(stowage, "ls")
    assert re.search(rf"{local} +pushed +[\d.]+ KiB +just now +0 +complete +"
                     "linux/amd64, linux/arm64", table)
    assert re.search(r"multi:v1 .* partial +linux/amd64, linux/arm64 \(partial\)$", table)
    assert list(listed(stowage, "origin.test/app")) == [ref(tagged), ref(by_digest)]
    assert list(listed(stowage, ref(tagged))) == [ref(tagged)]
    assert "no such image" in failed(stowage, "ls", "origin.test/app:v9")


def test_pages_of_any_size_give_the_same_list(stowage):
    for name in ["a", "a/b", "a-b"]:
        for tag in ["1", "2", None, None]:
            stowage.push(name, make_image([]), tag)
    whole = stowage.get("/api/v1/images").json()["images"]
    assert len(whole) == 12
    for limit in [1, 2, 5]:
        images, after = [], ""
        while after is not None:
            page = stowage.get(f"/api/v1/images?limit={limit}{after}").expect(200).json()
            images += page["images"]
            after = page["next"] and f"&after={page['next']}"
        assert images == whole
    for query in ["limit=0", "limit=1001", "after=x", "after=/a@b:c", f"after={'a' * 900}/b:c"]:
        stowage.get(f"/api/v1/images?{query}").expect(400)


@pytest.mark.parametrize("count", [1_050, pytest.param(10_000, marks=pytest.mark.release)])
def test_ls_pages_through_many_tags(stowage, count):
    image = stowage.push("app", make_image([]))
    tags = [f"t{number:05}" for number in range(count)]
    for start in range(0, len(tags), 50):
        query = "&".join(f"tag={tag}" for tag in tags[start:start + 50])
        stowage.put_manifest("app", image, f"{image.digest}?{query}").expect(201)
    assert [entry["tag"] for entry in json.loads(done(stowage, "ls", "--json"))] == tags


# rm


def test_rm_spares_what_other_images_share(stowage, origin):
    sibling_layer, cousin_layer, own_layer = make_layer(), make_layer(), make_layer()
    child = make_image([sibling_layer, cousin_layer, own_layer])
    doomed = origin.add("app", make_index([child]), "old")
    sibling = origin.add("app", make_image([sibling_layer]))
    cousin = origin.add_image("other", layers=[cousin_layer])
    done(stowage, "warm", ref(doomed), ref(sibling), ref(cousin))

    assert "part of another image" in failed(stowage, "rm", ref(doomed.children[0]))
    result = json.loads(done(stowage, "rm", "--json", ref(doomed)))
    gone = [part for part in doomed.walk() if not stowage.blob_file(part).exists()]
    assert {part.digest for part in gone} == {
        part.digest for part in (doomed, child, child.config, own_layer)}
    assert result["freed"] == sum(part.size for part in gone)
    assert {name: image["complete"] for name, image in listed(stowage).items()} == {
        ref(sibling): True, ref(cousin): True}
    assert "no such image" in failed(stowage, "rm", ref(doomed))
    stowage.pull(doomed)


@pytest.mark.parametrize("local", [False, True])
def test_an_image_goes_with_its_last_tag_or_by_digest(stowage, origin, local):
    image = make_image()
    name = f"localhost:{stowage.port}/app" if local else "origin.test/app"

    def store():
        for tag in "ab":
            stowage.push("app", image, tag) if local else origin.add("app", image, tag)
            done(stowage, "warm", f"{name}:{tag}")

    store()
    assert done(stowage, "rm", f"{name}:a").startswith("untagged") and all(stored(stowage, image))
    assert done(stowage, "rm", f"{name}:b").startswith("removed") and listed(stowage) == {}
    store()
    assert done(stowage, "rm", f"{name}@{image.digest}").startswith("removed")
    assert listed(stowage) == {} and not stowage.blob_file(image).exists()


def test_a_bare_name_that_was_pushed_is_never_guessed(make_stowage, hub):
    cached, server = hub.add_image("team/app", "v1"), make_stowage(hub)
    pushed = server.push("team/app", make_image(), "v1")
    local = f"{server.address}/team/app:v1"
    for command in ["warm", "pin", "rm", "unpin"]:
        message = failed(server, command, "team/app:v1")
        assert local in message and "docker.io/team/app:v1" in message
    assert not hub.log

    done(server, "warm", ref(cached))
    assert list(listed(server, "team/app")) == [local, ref(cached)]
    done(server, "rm", f"{server.address}/{ref(cached)}")
    assert list(listed(server)) == [local]
    server.pull(pushed)


def test_images_of_a_former_upstream_can_be_removed(stowage, origin):
    image = origin.add_image("app")
    done(stowage, "pin", ref(image))
    stowage.restart(upstreams={})
    done(stowage, "unpin", ref(image))
    done(stowage, "rm", *listed(stowage))
    assert stowage.files("blobs") == []


# pin


def test_a_pin_outlasts_eviction_deletion_and_a_restart(make_stowage, origin):
    server = make_stowage(origin, max_size="6MiB")
    image = origin.add_image("app", layers=[MIB])

    def flood():
        for _ in range(3):
            done(server, "warm", ref(origin.add_image("filler", layers=[2 * MIB])))

    assert done(server, "pin", ref(image)).startswith("pinned")
    origin.remove_tag("app", "latest")
    for part in image.walk():
        origin.remove("app", part)
    server.restart()
    flood()
    server.pull(image)
    assert listed(server)[ref(image)]["pinned"]
    for name in [ref(image), f"{image.name}@{image.digest}"]:
        assert "stowage unpin" in failed(server, "rm", name)
    order(server, "remove", ref(image)).expect(409)

    done(server, "unpin", ref(image))
    assert "not pinned" in failed(server, "unpin", ref(image))
    flood()
    assert not server.blob_file(image.layers[0]).exists()


def test_a_pin_stays_in_sight_when_its_tag_moves(stowage, origin):
    old = origin.add_image("app")
    done(stowage, "pin", ref(old))
    new = origin.add_image("app")
    stowage.pull(new)
    by_digest = f"{old.name}@{old.digest}"
    assert {name: image["pinned"] for name, image in listed(stowage).items()} == {
        ref(new): False, by_digest: True}
    done(stowage, "unpin", by_digest)
    done(stowage, "rm", by_digest)
    assert not any(stored(stowage, old))


def test_pinning_another_platform_keeps_the_first(stowage, origin):
    index = origin.add("app", make_index(), "v1")
    for platform in ["amd64", "arm64"]:
        done(stowage, "pin", ref(index), "--platform", platform)
    assert stowage.metrics()["stowage_disk_evictable_bytes"] == 0


# verify


@pytest.mark.concurrent
def test_verify_finds_damage_and_warm_mends_it(stowage, origin):
    image = origin.add_image("app")
    done(stowage, "pin", ref(image))
    assert re.fullmatch(r"checked 4 files, .*: 0 damaged\n", done(stowage, "verify"))

    layer = image.layers[0]
    stowage.blob_file(layer).write_bytes(bytes(layer.size))
    result = stowage.command("verify", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["damaged"]) == (1, 1)
    assert layer.digest in report["problems"][0] and not listed(stowage)[ref(image)]["complete"]

    done(stowage, "warm", ref(image))
    done(stowage, "verify")
    assert listed(stowage)[ref(image)]["complete"]


# Who may.


@pytest.mark.parametrize("route", ORDERS)
def test_a_web_page_or_a_proxied_client_cannot_give_orders(stowage, origin, route):
    origin.add_image("app")
    for headers, status in [
        ({"Origin": "https://page.test"}, 403),
        ({"Origin": stowage.url}, 403),
        ({"Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": f"rebound.test:{stowage.port}"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
        ({"Content-Type": "text/plain"}, 400),
        ({"Content-Type": None}, 400),
    ]:
        order(stowage, route, headers=headers).expect(status)
    stowage.get(f"/api/v1/{route}").expect(405)
    preflight = stowage.request("OPTIONS", f"/api/v1/{route}").expect(405)
    assert "Access-Control-Allow-Origin" not in preflight.headers and not origin.log
    assert order(stowage, route, headers={"Host": "localhost:8080"}).status in (200, 404)


def test_orders_need_the_admin_right(make_stowage, origin, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"ops": "pw", "dev": "pw"})
    server = make_stowage(origin, auth={"htpasswd": users, "rules": [
        {"users": ["ops"], "allow": ["pull", "admin"]},
        {"users": ["dev"], "repositories": ["team/*"], "allow": ["push"]},
    ]})
    ops, dev = ({"STOWAGE_USER": user, "STOWAGE_PASSWORD": "pw"} for user in ["ops", "dev"])
    image = ref(origin.add_image("app"))
    server.push("team/app", make_image(), "v1", headers=basic("dev", "pw"))
    local = f"{server.address}/team/app:v1"

    assert "set STOWAGE_USER" in failed(server, "warm", image)
    assert "check STOWAGE_USER" in failed(server, "ls", env=ops | {"STOWAGE_PASSWORD": "no"})
    assert "lacks the admin right" in failed(server, "warm", image, env=dev)
    done(server, "warm", image, env=ops)
    assert "lacks the delete right" in failed(server, "rm", local, env=ops)
    assert list(listed(server, env=dev)) == [local]
    assert list(listed(server, env=ops)) == [local, image]
    order(server, "warm", headers=basic("ops", "pw") | {"Origin": "https://page.test"}).expect(403)
    order(server, "warm", headers=basic("ops", "pw") | {"Host": "any.test"}).expect(200)


def test_malformed_orders_are_refused(stowage):
    for body in [b"", b"[]", b"{", b'{"image": 1}', b'{"image": ""}', b"[" * 9000,
                 b'{"image": "origin.test/a", "platforms": "all"}',
                 b'{"image": "origin.test/a", "platforms": [7]}']:
        stowage.post("/api/v1/warm", body=body, headers=JSON).expect(400)
    stowage.post("/api/v1/warm", body=b" " * 40 * KIB, headers=JSON).expect(413)


def test_info_names_upstreams_and_no_secret(make_stowage, origin):
    settings = origin.upstream(username="me", password="secret")
    server = make_stowage(upstreams={"origin.test": settings, "*.corp.test": origin.upstream()},
                          default_upstream="origin.test")
    info = server.get("/api/v1/info").expect(200).json()
    assert sorted((entry["name"], entry["pattern"]) for entry in info.pop("upstreams")) == [
        ("*.corp.test", True), ("origin.test", False)]
    assert info.pop("version") in run_stowage("--version").stdout
    assert info == {"port": server.port, "default_upstream": "origin.test", "tls_required": False,
                    "own_ca": True, "login_required": False, "has_users": False, "user": None,
                    "admin": True}
