"""The pull side of the distribution API, and the process around it."""

import json
import re

import pytest

from harness import (
    GIB, KIB, MIB, GeneratedBlob, digest_of, make_blob, make_image, need, run_stowage,
)

ABSENT = digest_of(b"absent")
HEX = ABSENT.split(":")[1]

both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])


def assert_error(response, status, code, *words):
    assert (response.status, response.code) == (status, code), response
    assert response.headers["Content-Type"].startswith("application/json")
    for word in words:
        assert word in response.message


@pytest.fixture
def stored(origin, stowage):
    """A blob of 1000 bytes that is in the cache."""
    blob = origin.add_blob("team/app", 1000)
    stowage.pull(blob)
    stowage.wait_until_stored(blob)
    return blob


@both_schemes
def test_ping(stowage, origin, tls):
    response = stowage.get("/v2/", tls=tls).expect(200)

    assert response.headers["Docker-Distribution-API-Version"] == "registry/2.0"
    assert stowage.head("/v2/", tls=tls).status == 200
    assert origin.log == []


@both_schemes
@pytest.mark.parametrize("size", [0, 1, 3 * MIB + 1])
def test_blob_is_the_same_cold_and_warm(origin, stowage, size, tls):
    blob = origin.add_blob("team/app", size)

    cold = stowage.get(blob, tls=tls)
    stowage.wait_until_stored(blob)
    origin.stop()
    warm = stowage.get(blob, tls=tls)

    for response in cold, warm:
        assert response.expect(200).body == blob.data
        assert response.headers["Content-Length"] == str(size)
        assert response.headers["Docker-Content-Digest"] == blob.digest
        assert response.headers["ETag"] == f'"{blob.digest}"'
        assert response.headers["Accept-Ranges"] == "bytes"


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_head_describes_content_and_keeps_the_connection(origin, stowage, warm):
    image = origin.add_image("team/app", "v1")
    layer = image.layers[0]
    if warm:
        stowage.pull(image)

    connection = stowage.connection()
    for path, content in (image.tag_path, image), (image.path, image), (layer.path, layer):
        connection.request("HEAD", path)
        reply = connection.getresponse()
        reply.read()

        assert reply.status == 200
        assert reply.headers["Content-Length"] == str(content.size)
        assert reply.headers["Docker-Content-Digest"] == content.digest


@both_schemes
def test_one_connection_carries_hits_misses_and_errors(origin, stowage, tls):
    blob = origin.add_blob("team/app", 300 * KIB)
    connection = stowage.connection(tls=tls)

    for path, status in (blob.path, 200), (f"/v2/app/blobs/{ABSENT}", 404), (blob.path, 200):
        connection.request("GET", path)
        reply = connection.getresponse()
        body = reply.read()

        assert reply.status == status
        assert (body == blob.data) == (status == 200)


def test_ranges(stowage, stored):
    cases = {"0-0": (0, 0), "0-": (0, 999), "500-599": (500, 599), "500-": (500, 999),
             "999-": (999, 999), "-100": (900, 999), "-5000": (0, 999), "900-5000": (900, 999),
             f"900-{2**32 + 5}": (900, 999)}

    for asked, (first, last) in cases.items():
        for tls in False, True:
            response = stowage.get(stored, headers={"Range": f"bytes={asked}"}, tls=tls)

            assert response.status == 206, asked
            assert response.headers["Content-Range"] == f"bytes {first}-{last}/1000"
            assert response.body == stored.data[first:last + 1]


def test_unsatisfiable_ranges(stowage, stored):
    for asked in "1000-", "1000-2000", "500-0", "-0", f"{2**32}-", f"{2**32 + 5}-{2**32 + 9}":
        response = stowage.get(stored, headers={"Range": f"bytes={asked}"})

        assert response.status == 416, asked
        assert response.headers["Content-Range"] == "bytes */1000"


def test_odd_ranges_get_the_whole_blob_or_a_refusal(stowage, stored):
    for asked in "bytes=0-,5-9", "lines=1-2", "bytes=", "bytes=a-b", f"bytes={2**64 + 5}-":
        response = stowage.get(stored, headers={"Range": asked})

        assert response.status in (400, 416) or response.expect(200).body == stored.data, asked


def test_cold_range_past_4_gib(origin, stowage):
    # The download never ends, so its digest need not be worked out.
    blob = GeneratedBlob(MIB)
    blob.size = 4 * GIB + 64 * MIB
    blob = origin.add("team/app", blob)
    origin.rate = 32 * MIB
    first = 4 * GIB + 12345

    response = stowage.get(blob, headers={"Range": f"bytes={first}-{first + 999}"})
    stowage.kill()

    assert response.expect(206).body == blob.read(first, first + 1000)
    assert response.headers["Content-Range"] == f"bytes {first}-{first + 999}/{blob.size}"


def test_matching_etag_saves_the_body(origin, stowage):
    image = origin.add_image("team/app", "v1")
    stowage.pull(image)

    for path, content in (image.tag_path, image), (image.path, image), \
            (image.config.path, image.config):
        etag = stowage.get(path).headers["ETag"]
        same = stowage.get(path, headers={"If-None-Match": etag})
        other = stowage.get(path, headers={"If-None-Match": f'"{ABSENT}"'})

        assert etag == f'"{content.digest}"'
        assert (same.status, same.body, same.headers["ETag"]) == (304, b"", etag)
        assert other.expect(200).body == content.data


def test_sha512(origin, stowage):
    image = origin.add_image("team/app", None, algorithm="sha512")

    stowage.pull(image)
    for blob in image.blobs:
        stowage.wait_until_stored(blob)
    origin.stop()

    for part in image.walk():
        response = stowage.get(part).expect(200)
        assert (response.body, response.headers["Docker-Content-Digest"]) \
            == (part.data, part.digest)


def test_tag_list(origin, stowage):
    for tag in "v2", "v1", "v3":
        origin.add_image("team/app", tag)

    first = stowage.get("/v2/origin.test/team/app/tags/list?n=2").expect(200)
    rest = stowage.get(re.fullmatch(r'<(.+)>; rel="next"', first.headers["Link"])[1]).expect(200)

    assert first.json()["tags"] == ["v1", "v2"]
    assert rest.json()["tags"] == ["v3"]
    assert "Link" not in rest.headers


def test_missing_things_get_the_error_bodies_of_the_spec(origin, stowage):
    origin.add_image("team/app")
    stowage.push("local", make_image(), "v1")

    for name in "origin.test/team/app", "local":
        assert_error(stowage.get(f"/v2/{name}/manifests/v9"), 404, "MANIFEST_UNKNOWN")
        assert_error(stowage.get(f"/v2/{name}/manifests/{ABSENT}"), 404, "MANIFEST_UNKNOWN")
        assert_error(stowage.get(f"/v2/{name}/blobs/{ABSENT}"), 404, "BLOB_UNKNOWN")
        assert stowage.head(f"/v2/{name}/blobs/{ABSENT}").status == 404
    assert_error(stowage.get("/v2/nothing/tags/list"), 404, "NAME_UNKNOWN")
    assert_error(stowage.post("/v2/local/manifests/v1"), 405, "UNSUPPORTED")
    assert stowage.get("/v2/local/nonsense").status == 404
    assert stowage.get("/v1/_ping").status == 404


def test_ns_and_path_prefix_share_one_cache(origin, stowage):
    blob = origin.add_blob("team/app", 100 * KIB)

    by_ns = stowage.get(f"/v2/team/app/blobs/{blob.digest}?ns=origin.test")
    by_prefix = stowage.get(f"/v2/origin.test/team/app/blobs/{blob.digest}")

    assert by_ns.body == by_prefix.body == blob.data
    assert by_ns.headers["OCI-Namespace"] == "origin.test"
    assert origin.bytes_sent(blob) == blob.size


def test_host_with_a_port(make_origin, make_stowage):
    origin = make_origin("registry.lan:5000")
    image = origin.add_image("app", "v1")
    stowage = make_stowage(origin)

    for path in ("app/manifests/v1?ns=registry.lan%3A5000", "app/manifests/v1?ns=REGISTRY.lan:5000",
                 "registry.lan_5000/app/manifests/v1"):
        assert stowage.get(f"/v2/{path}").expect(200).body == image.data


def test_own_name_as_ns_means_local(origin, make_stowage):
    stowage = make_stowage(origin, tls={"names": ["cache.lan"]})
    image = stowage.push("app", make_image(), "v1")

    for host in "cache.lan", f"cache.lan:{stowage.port}", stowage.address:
        assert stowage.get(f"{image.tag_path}?ns={host}").expect(200).body == image.data


def test_loopback_name_as_ns_means_local_unless_it_is_an_upstream(origin, make_stowage):
    stowage = make_stowage(upstreams={"localhost:6000": origin.upstream()})
    ours, theirs = stowage.push("app", make_image(), "v1"), origin.add_image("app", "v1")

    for host in "localhost:5001", "LOCALHOST", "127.0.0.9:32000", "[::1]:5001", "k3d.localhost:1":
        assert stowage.get(f"{ours.tag_path}?ns={host}").expect(200).body == ours.data
    assert stowage.get(f"{ours.tag_path}?ns=localhost:6000").expect(200).body == theirs.data
    for host in "localhost.test:5001", "notlocalhost:5001", "192.0.2.1:5001":
        stowage.get(f"{ours.tag_path}?ns={host}").expect(404)


def test_unconfigured_host_is_never_contacted(make_origin, stowage):
    stranger = make_origin()
    stranger.add_image("app")

    response = stowage.get(f"/v2/app/manifests/latest?ns={stranger.address}")

    assert response.status == 404
    assert stranger.address in response.message
    assert stranger.connections == 0


def test_bare_name_stays_local_by_default(origin, stowage):
    origin.add_image("team/app")

    assert stowage.get("/v2/team/app/manifests/latest").status == 404
    assert origin.log == []


def test_default_upstream_yields_to_a_local_repository(origin, make_stowage):
    stowage = make_stowage(origin, default_upstream=origin.name)
    theirs = origin.add_image("team/app", "v1")
    origin.add_image("team/app", "v2")
    assert stowage.get("/v2/team/app/manifests/v1").expect(200).body == theirs.data

    ours = stowage.push("team/app", make_image(), "v1")

    assert stowage.get("/v2/team/app/manifests/v1").expect(200).body == ours.data
    assert stowage.get("/v2/team/app/manifests/v2").status == 404
    assert stowage.get(theirs.tag_path).expect(200).body == theirs.data


def test_docker_hub_spellings_mean_one_repository(make_origin, make_stowage):
    hub = make_origin("docker.io")
    blob = hub.add_blob("library/ubuntu", 10 * KIB)
    stowage = make_stowage(hub, default_upstream="docker.io")

    for name, query in [("docker.io/ubuntu", ""), ("docker.io/library/ubuntu", ""),
                        ("index.docker.io/ubuntu", ""), ("ubuntu", ""), ("library/ubuntu", ""),
                        ("ubuntu", "?ns=docker.io"), ("library/ubuntu", "?ns=docker.io"),
                        ("library/ubuntu", "?ns=registry-1.docker.io")]:
        assert stowage.get(f"/v2/{name}/blobs/{blob.digest}{query}").body == blob.data, name

    assert {request.repo for request in hub.requests("blobs")} == {"library/ubuntu"}
    assert hub.bytes_sent(blob) == blob.size


def test_only_docker_hub_has_a_library(origin, stowage):
    stowage.pull(origin.add_image("ubuntu"))

    assert {request.repo for request in origin.requests("manifests")} == {"ubuntu"}


def test_name_may_hold_the_words_of_the_api(origin, stowage):
    for name in "blobs", "a/manifests/b", "tags/list", "a/blobs/uploads", "v2/referrers":
        stowage.pull(origin.add_image(name, "list"))


def test_malformed_requests_name_the_mistake_and_stay_here(origin, stowage):
    cases = [
        ("Team/App/manifests/v1", "NAME_INVALID", "lowercase"),
        ("team//app/manifests/v1", "NAME_INVALID", "both sides"),
        ("team/../app/manifests/v1", "NAME_INVALID", "both sides"),
        ("app-/manifests/v1", "NAME_INVALID", "both sides"),
        ("app:v1/manifests/v1", "NAME_INVALID", "colon"),
        ("app@sha256/manifests/v1", "NAME_INVALID", "@"),
        ("a" * 256 + "/manifests/v1", "NAME_INVALID", "255"),
        (f"app/blobs/{HEX}", "DIGEST_INVALID", "no algorithm"),
        (f"app/blobs/{ABSENT[:-1]}", "DIGEST_INVALID", "63 hex digits"),
        (f"app/blobs/sha512:{HEX}", "DIGEST_INVALID", "128"),
        (f"app/blobs/sha256:{HEX.upper()}", "DIGEST_INVALID", "lowercase"),
        (f"app/blobs/md5:{HEX[:32]}", "DIGEST_INVALID", "md5"),
        ("app/manifests/sha256:totallywrong", "DIGEST_INVALID", "64"),
    ]

    for path, code, word in cases:
        assert_error(stowage.get(f"/v2/{path}?ns=origin.test"), 400, code, word)
    # No such tag can exist, and the conformance suite expects to hear just that.
    for tag, word in (".hidden", "start"), ("v" * 129, "128"), ("v1+build", "only letters"):
        assert_error(stowage.get(f"/v2/app/manifests/{tag}?ns=origin.test"), 404,
                     "MANIFEST_UNKNOWN", word)
    assert stowage.get("/v2/app/manifests/v1?ns=origin.test/x").status == 400
    assert origin.log == []


@pytest.mark.parametrize("path", [
    f"app/manifests/sha256@{ABSENT}",
    f"app/manifests/sha256:{ABSENT}",
    f"app/blobs/sha256@{ABSENT}",
    f"app@sha256/manifests/{ABSENT}",
], ids=["at", "colon", "blob", "in-name"])
def test_doubled_algorithm_is_refused_with_the_correction(origin, stowage, path):
    """`name@sha256@sha256:<hex>`, as clients that split at the first or last @ send it."""
    response = stowage.get(f"/v2/{path}?ns=origin.test")

    assert response.status == 400
    assert "twice" in response.message
    assert re.search(f"write (\\S*app@)?{ABSENT}", response.message)
    assert origin.log == []


def test_text_log_has_a_line_for_each_request(origin, stowage):
    blob = origin.add_blob("team/app", 1234)

    for outcome in "miss", "hit":
        stowage.pull(blob)
        stowage.wait_for_log(
            rf"^\d{{4}}-\d\d-\d\dT[\d:.]+Z info request method=GET path={blob.path} status=200 "
            rf"bytes=1234 ms=\d+ client=127\.0\.0\.1\S* .*cache={outcome}")
        stowage.wait_until_stored(blob)
    stowage.get("/v2/App/manifests/v1")
    stowage.wait_for_log(r'request .*status=400 .*error=".*lowercase')

    assert stowage.log.count(" request ") == 3
    assert f"data folder path={stowage.data_dir}" in stowage.log
    assert f"certificate authority path={stowage.ca_file}" in stowage.log


def test_json_log(origin, make_stowage):
    stowage = make_stowage(origin, log={"format": "json"})
    blob = origin.add_blob("team/app", 1234)
    origin.fail(503, "manifests")

    stowage.pull(blob)
    stowage.get("/v2/origin.test/team/app/manifests/v1").expect(502)
    stowage.raw(b'GET /v2/"\\\xff\x1b[2J/manifests/%0Aforged HTTP/1.0\r\n\r\n')
    stowage.stop()

    events = [json.loads(line) for line in stowage.log.splitlines()]
    requests = {event["status"]: event for event in events if event["msg"] == "request"}
    failure = next(event for event in events if event["msg"] == "upstream failed")
    assert all({"time", "level", "msg"} <= event.keys() for event in events)
    assert requests[200].items() >= {"method": "GET", "path": blob.path, "bytes": 1234,
                                     "cache": "miss"}.items()
    assert "origin.test" in requests[502]["error"]
    assert failure["upstream"] == "origin.test" and "503" in failure["error"]
    assert "\x1b" not in stowage.log


def test_sigterm_lets_a_pull_finish(origin, stowage):
    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause_at(blob, 512 * KIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(256 * KIB)

    stowage.process.popen.terminate()
    stowage.wait_for_log("drain|stopping")
    gate.open()

    assert pull.finish() == blob.data
    assert stowage.wait() == 0


def test_second_process_on_a_data_folder_is_refused(origin, stowage, make_stowage):
    blob = origin.add_blob("team/app", MIB)
    gate = origin.pause_at(blob, 512 * KIB)
    pull = stowage.start_pull(blob)
    pull.await_bytes(256 * KIB)

    second = make_stowage(data_dir=stowage.data_dir, start=False).launch()

    assert second.wait() == 1
    assert str(stowage.data_dir) in second.log
    assert re.search("another|in use", second.log)
    gate.open()
    assert pull.finish() == blob.data
    stowage.wait_until_stored(blob)


def test_check_accepts_a_good_file_without_starting(make_stowage, origin):
    stowage = make_stowage(origin, start=False)
    stowage.write_config(max_size="200 GB")

    done = run_stowage("check", "--config", stowage.config_path)

    assert done.returncode == 0, done.stderr
    assert not stowage.data_dir.exists()
    assert origin.connections == 0


@pytest.mark.parametrize("command", ["check", "serve"])
def test_bad_config_is_reported_with_file_line_and_remedy(tmp_path, command):
    path = tmp_path / "stowage.yaml"
    path.write_text("listen: 127.0.0.1:0\ndata_dir: data\nupstreams: {}\nmax_sise: 1GiB\n")

    done = run_stowage(command, "--config", path)

    assert done.returncode == 2
    for word in f"{path}:4", "max_sise", "max_size":
        assert word in done.stderr


def test_check_names_a_missing_file(tmp_path):
    done = run_stowage("check", "--config", tmp_path / "absent.yaml")

    assert done.returncode == 2
    assert "absent.yaml" in done.stderr


@pytest.mark.release
def test_warm_plain_blob_leaves_by_sendfile_and_is_never_read(make_stowage, tmp_path):
    stowage = make_stowage()
    blob = stowage.push("app", make_blob(8 * MIB))
    stowage.push("app", make_image([blob]), "v1")
    stowage.prefix = [need("strace"), "-ff", "-y", "-o", tmp_path / "trace"]
    stowage.restart()

    stowage.pull(blob)
    stowage.stop()

    # -y prints the file behind each descriptor.
    calls = [line for trace in tmp_path.glob("trace.*") for line in trace.read_text().splitlines()
             if f"{stowage.blob_file(blob).name}>" in line]
    sent = [re.search(r"= (\d+)$", call) for call in calls if call.startswith("sendfile(")]
    assert sum(int(match[1]) for match in sent if match) == blob.size
    assert [call for call in calls if re.match(r"p?read(v2?|64)?\(|mmap|copy_file", call)] == []
