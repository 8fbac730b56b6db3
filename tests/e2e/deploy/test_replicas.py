"""Replicas behind real HAProxy, which runs deploy/haproxy.cfg with its EDIT lines changed."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    KIB, MIB, ROOT, Blob, GeneratedBlob, Truncated, bearer, files_of, in_parallel, make_blob,
    make_image, run, wait_until, write_htpasswd,
)
from harness.haproxy import SHIPPED, start_haproxy

TLS_TO_REPLICAS = re.search(r"# +(ssl verify .*)", SHIPPED)[1]


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    run(ROOT / "deploy/make-keys", folder, "fleet.test", "192.0.2.9")
    return folder


@pytest.fixture
def make_replicas(make_stowage, origin, keys):
    def make(count=3, tls=None, auth=None, **config):
        shared = {"tls": {"ca_cert": keys / "ca.crt", "ca_key": keys / "ca.key"} | (tls or {}),
                  "auth": {"token_key_file": keys / "token.key"} | (auth or {})}
        replicas = [make_stowage(origin, **shared, **config) for _ in range(count)]
        for replica in replicas:
            replica.ca_file = keys / "ca.crt"
        return replicas

    return make


@pytest.fixture
def make_proxy(spawn, cleanup, new_folder, keys):
    """make_proxy(replicas, (pattern, replacement)...) is a Client, with another as `secure`."""
    def make(replicas, *edits):
        return start_haproxy(spawn, cleanup, new_folder("haproxy"), keys, replicas, *edits)

    return make


def holders(replicas, blob):
    def find():
        return [replica for replica in replicas if replica.blob_file(blob).exists()]

    return wait_until(find, f"{blob} to be stored")


def by_ns(content, host="origin.test"):
    """The path that containerd asks for."""
    path = content.tag_path if getattr(content, "tag", None) else content.path
    return f"/v2/{path.split('/', 3)[3]}?ns={host}"


def seeded_blobs(origin, count, size=64):
    """The same on every run, so that the shares of the ring are too."""
    return [origin.add("team/app", Blob(random.Random(seed).randbytes(size)))
            for seed in range(count)]


def test_thirty_clients_on_twelve_cold_blobs_cost_one_copy_each(origin, make_replicas, make_proxy):
    replicas = make_replicas()
    proxies = [make_proxy(replicas), make_proxy(replicas)]
    blobs = seeded_blobs(origin, 12, 256 * KIB)
    gate = origin.pause("blobs")

    def client(number):
        proxy = proxies[number % 2].secure if number % 3 else proxies[number % 2]
        for blob in blobs[number % 12:] + blobs[:number % 12]:
            proxy.start("GET", by_ns(blob) if number % 5 else blob).verify(blob)

    with ThreadPoolExecutor(30) as pool:
        clients = pool.map(client, range(30))
        try:
            gate.await_hits(12)
        finally:
            gate.open()
        list(clients)

    assert [origin.bytes_sent(blob) for blob in blobs] == [blob.size for blob in blobs]
    places = [holders(replicas, blob) for blob in blobs]
    assert all(len(place) == 1 for place in places)
    assert {place[0] for place in places} == set(replicas)


def test_only_the_digest_places_a_blob(origin, make_replicas, make_proxy):
    replicas = make_replicas(upstreams={"ported.test:5000": origin.upstream()})
    proxy = make_proxy(replicas)
    for blob in seeded_blobs(origin, 6):
        elsewhere = origin.add("other/blobs/base", blob)
        for path in (blob.path, elsewhere.path, by_ns(blob), by_ns(elsewhere) + "&n=1",
                     blob.path.replace(":", "%3A"), by_ns(blob, "ported.test%3A5000"),
                     blob.path.replace("origin.test", "ported.test_5000")):
            proxy.start("GET", path).verify(blob)
            assert len(holders(replicas, blob)) == 1, path
    assert len([replica for replica in replicas if replica.files("blobs")]) > 1


def test_a_tag_is_kept_by_one_replica(origin, make_replicas, make_proxy):
    replicas = make_replicas(upstreams={origin.name: origin.upstream(tag_ttl="1h")})
    proxy = make_proxy(replicas)
    for number in range(9):
        image = origin.add_image(f"team/app{number}", layers=())
        proxy.get(image.tag_path).expect(200)
        asked = len(origin.log)
        for path in (by_ns(image), image.tag_path, image.path, by_ns(image.at(image.name))):
            assert proxy.get(path).expect(200).body == image.data
        assert len(origin.log) == asked
    assert all("/manifests/" in replica.log for replica in replicas)


def test_a_fourth_replica_moves_about_a_quarter(origin, make_replicas, make_proxy):
    replicas = make_replicas(4)
    blobs = seeded_blobs(origin, 200)

    def places(fleet):
        proxy = make_proxy(fleet)
        in_parallel(lambda part: [proxy.head(blob).expect(200) for blob in blobs[part::4]],
                    range(4))
        proxy.process.wait_for_log("HEAD /v2/", len(blobs))
        return {digest: server for server, digest
                in re.findall(r"spread/(\w+) .*/blobs/(\S+) ", proxy.process.log)}

    before, after = places(replicas[:3]), places(replicas)
    moved = [digest for digest in before if before[digest] != after[digest]]
    assert 0.18 <= len(moved) / len(blobs) <= 0.32
    assert {after[digest] for digest in moved} == {"replica4"}


def test_containerd_finishes_when_a_replica_is_killed(containerd, origin, make_replicas,
                                                      make_proxy):
    replicas = make_replicas()
    proxy = make_proxy(replicas)
    image = origin.add_image("team/app", layers=(2 * MIB, KIB, KIB))
    reference = f"{origin.name}/team/app:latest"
    containerd.mirror(origin.name, proxy.secure.url, proxy.secure.ca_file)
    gate = origin.pause_at(image.layers[0], MIB)

    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(containerd.pull, reference, check=False)
        try:
            wait_until(lambda: re.search(r"layer-\S+\s+1(\.\d+)? ?MB",
                                         containerd("content", "active").stdout),
                       "containerd to have half of the layer")
            victim, = [replica for replica in replicas if replica.disk_usage("tmp") >= MIB]
            victim.kill()
        finally:
            gate.open()
    if attempt.result().returncode:
        containerd.pull(reference)

    assert containerd.files(reference) == files_of(image)
    assert victim not in holders(replicas, image.layers[0])


def test_a_cut_download_is_never_passed_off_as_whole(origin, make_replicas, make_proxy):
    replicas = make_replicas(1)
    blob = origin.add_blob("team/app", MIB)
    origin.pause_at(blob, 256 * KIB)
    pull = make_proxy(replicas).start_pull(blob)
    pull.await_bytes(128 * KIB)
    replicas[0].kill()
    with pytest.raises(Truncated):
        pull.finish()


def test_no_request_fails_before_a_dead_replica_is_noticed(origin, make_replicas, make_proxy):
    replicas = make_replicas()
    proxy = make_proxy(replicas, ("inter 5s", "inter 1h"), ("fall 2", "fall 1000"))
    blobs = seeded_blobs(origin, 12)
    for blob in blobs:
        proxy.pull(blob)
    places = [holders(replicas, blob)[0] for blob in blobs]
    places[0].kill()

    for blob, place in zip(blobs, places):
        proxy.pull(blob)
        assert origin.bytes_sent(blob) == blob.size * (2 if place is places[0] else 1)


def test_a_replica_leaves_and_rejoins_by_its_health(origin, make_replicas, make_proxy):
    replicas = make_replicas()
    proxy = make_proxy(replicas, (r"inter \ds", "inter 100ms"))
    blobs = seeded_blobs(origin, 12)
    for blob in blobs:
        proxy.pull(blob)
    assert replicas[1] in [holders(replicas, blob)[0] for blob in blobs]

    replicas[1].stop()
    proxy.process.wait_for_log("spread/replica2 is DOWN")
    replicas[1].serve()
    proxy.process.wait_for_log("spread/replica2 is UP")
    for blob in blobs:
        proxy.pull(blob)
        assert origin.bytes_sent(blob) == blob.size


def test_pushed_images_live_on_the_first_replica(make_replicas, make_proxy):
    replicas = make_replicas(auth={"anonymous": "push"}, tls={"names": ["fleet.test"]})
    proxy = make_proxy(replicas, ("-m str localhost", "-m str fleet.test"),
                       (r"-m str gcr\.io", "-m beg fleet."))
    names = ["app", "team/app", "not.listed/app", "origin.test"]
    for name in names:
        image = proxy.secure.push(name, make_image(), "v1")
        proxy.pull(image)
        for part in image.walk():
            proxy.start("GET", f"{part.path}?ns=fleet.test%3A5000").verify(part)
    proxy.pull(proxy.push("big", GeneratedBlob(8 * MIB)))

    assert proxy.get("/v2/_catalog").json()["repositories"] == sorted(names)
    assert not replicas[1].files("blobs") and not replicas[2].files("blobs")


def test_no_replica_stands_in_for_the_first(origin, make_replicas, make_proxy):
    replicas = make_replicas(auth={"anonymous": "push"}, default_upstream=origin.name)
    proxy = make_proxy(replicas, (r"inter \ds", "inter 100ms"))
    public = origin.add_image("team/app")
    private = proxy.push("team/app", make_image(), "latest")
    proxy.pull(private)
    proxy.pull(origin.add_image("library/base").at("library/base", "latest"))

    replicas[0].kill()
    proxy.process.wait_for_log("first/replica1 is DOWN")
    proxy.get(private.tag_path).expect(503)
    proxy.get("/v2/").expect(200)
    proxy.pull(public)


def test_pushed_prefixes_let_default_upstream_spread(origin, make_replicas, make_proxy):
    replicas = make_replicas(auth={"anonymous": "push"}, default_upstream=origin.name)
    proxy = make_proxy(replicas, ("-m beg /v2/", "-m beg /v2/ours/"))
    for blob in seeded_blobs(origin, 12):
        proxy.pull(blob.at("team/app"))
        proxy.pull(blob)
        assert origin.bytes_sent(blob) == blob.size
    wait_until(lambda: all(replica.files("blobs") for replica in replicas), "a blob on each")

    proxy.pull(proxy.push("ours/app", make_image(), "v1"))
    assert "acl pushed" in proxy.post("/v2/team/app/blobs/uploads/").expect(403).message


def test_clients_of_a_proxy_on_the_same_machine_are_not_loopback(make_replicas, make_proxy):
    replicas = make_replicas(1)
    proxy = make_proxy(replicas)
    replicas[0].push("team/app", make_blob())
    for headers in ({}, {"Connection": "X-Forwarded-For"}, {"X-Forwarded-For": "127.0.0.1"}):
        assert proxy.post("/v2/team/app/blobs/uploads/", headers=headers).status == 403


def test_the_first_port_takes_http_and_tls(origin, make_replicas, make_proxy, keys, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"ci": "password"})
    proxy = make_proxy(make_replicas(1, auth={"htpasswd": users, "anonymous": "pull"}))
    proxy.ca_file = keys / "ca.crt"
    blob = origin.add_blob("team/app", 4 * MIB)

    for tls, scheme in (False, "http"), (True, "https"):
        connection = proxy.connection(tls=tls)
        for _ in range(3):
            connection.request("GET", blob.path)
            assert connection.getresponse().read() == blob.data
        # The replica learns the client's scheme and address, whichever way it came.
        refusal = proxy.post("/v2/team/app/blobs/uploads/", tls=tls, source="127.0.0.9").expect(401)
        assert f'realm="{scheme}://{proxy.address}/v2/token"' in refusal.headers["WWW-Authenticate"]
    proxy.process.wait_for_log(r"^127\.0\.0\.9:.*POST /v2/team/app", 2)


def test_one_login_works_on_every_replica(skopeo, origin, make_replicas, make_proxy, tmp_path):
    users = write_htpasswd(tmp_path / "users", {"ci": "secret"})
    replicas = make_replicas(auth={"htpasswd": users})
    proxy = make_proxy(replicas)
    for client in proxy, proxy.secure:
        challenge = client.get("/v2/", headers={"X-Forwarded-Proto": "https"}).expect(401)
        assert f'realm="{client.url}/v2/token"' in challenge.headers["WWW-Authenticate"]

    form = "grant_type=password&username=ci&password=secret"
    token = proxy.post("/token", body=form.encode()).expect(200).json()["token"]
    for replica in replicas:
        replica.get("/v2/", headers=bearer(token), tls=True).expect(200)

    image = origin.add_image("team/app", layers=[KIB] * 6)
    address = proxy.secure.address
    skopeo.trust(address, proxy.secure.ca_file)
    skopeo("copy", "--src-creds", "ci:secret", "--dest-creds", "ci:secret",
           f"docker://{address}/{image.name}:latest", f"docker://{address}/ours/app:v1")
    replicas[0].pull(image.at("ours/app", "v1"), headers=bearer(token))


def test_replicas_that_require_tls(origin, make_replicas, make_proxy):
    replicas = make_replicas(2, tls={"required": True})
    proxy = make_proxy(replicas, ("rise 2", f"rise 2 {TLS_TO_REPLICAS}"))
    proxy.secure.pull(origin.add_image("team/app"))
    for name in "fleet.test", "192.0.2.9":
        proxy.secure.connect(server_name=name).close()


def test_make_keys_keeps_what_nodes_and_replicas_hold(tmp_path):
    def make(*names, **options):
        done = run(ROOT / "deploy/make-keys", tmp_path, *names, **options)
        return done, {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    _, first = make("a.test")
    _, second = make("b.test", "2001:db8::1")
    assert sorted(second) == ["ca.crt", "ca.key", "proxy.pem", "token.key"]
    assert [name for name in first if first[name] != second[name]] == ["proxy.pem"]
    assert [path.name for path in tmp_path.iterdir() if path.stat().st_mode & 0o77] == ["ca.crt"]

    done, third = make("b.test:5443", check=False)
    assert done.returncode == 2 and "leave out any scheme and port" in done.stderr
    assert third == second
