"""What a client may send, and how the binary is built and run.

Connections, handshakes and slow headers are in test_tls.py; upstreams' limits in test_upstream_*.
"""

import json
import re
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from harness import (
    BINARY, KIB, MIB, Blob, Client, Manifest, digest_of, in_parallel, make_blob, make_image,
    make_index, need, run, wait_until,
)
from harness.disk import await_rest, open_files

MANIFEST_SIZE, JSON_DEPTH, CHILDREN, NESTING = 4393216, 32, 4096, 8

UPLOAD = "POST /v2/app/blobs/uploads/ HTTP/1.1\r\nHost: x\r\n"
CHUNKED = "Transfer-Encoding: chunked\r\n"
AMBIGUOUS = {
    "length and chunked": UPLOAD + "Content-Length: 5\r\n" + CHUNKED,
    "chunked and length": UPLOAD + CHUNKED + "Content-Length: 5\r\n",
    "two lengths": UPLOAD + "Content-Length: 5\r\nContent-Length: 0\r\n",
    "two equal lengths": UPLOAD + "Content-Length: 5\r\ncontent-length: 5\r\n",
    "a list of lengths": UPLOAD + "Content-Length: 5, 5\r\n",
    "a signed length": UPLOAD + "Content-Length: +5\r\n",
    "a negative length": UPLOAD + "Content-Length: -5\r\n",
    "a hexadecimal length": UPLOAD + "Content-Length: 0x5\r\n",
    "an empty length": UPLOAD + "Content-Length:\r\n",
    "a length that wraps": UPLOAD + f"Content-Length: {2 ** 64 + 5}\r\n",
    "the length that means unknown": UPLOAD + f"Content-Length: {2 ** 64 - 1}\r\n",
    "chunked twice": UPLOAD + CHUNKED * 2,
    "an unknown coding": UPLOAD + "Transfer-Encoding: gzip\r\n",
    "identity": UPLOAD + "Transfer-Encoding: identity\r\n",
    "a list of codings": UPLOAD + "Transfer-Encoding: gzip, chunked\r\n",
    "chunked in HTTP/1.0": UPLOAD.replace("1.1", "1.0") + "Connection: keep-alive\r\n" + CHUNKED,
    "a space before the colon": UPLOAD + "Content-Length : 5\r\n",
    "a tab before the colon": UPLOAD + "Transfer-Encoding\t: chunked\r\n",
    "a folded coding": UPLOAD + "Transfer-Encoding:\r\n chunked\r\n",
    "a folded length": UPLOAD + "Content-Length: 0\r\n 5\r\n",
    "a length folded into another header": UPLOAD + "X: y\r\n Content-Length: 5\r\n",
    "a name made whole by folding": UPLOAD + "Content-: 5\r\n Length\r\n",
    "a bare carriage return": UPLOAD + "X: y\rContent-Length: 5\r\n",
    "no colon": UPLOAD + "Content-Length 5\r\n",
    "two hosts": UPLOAD + "Host: y\r\n",
    "two logins": UPLOAD + "Authorization: Bearer a\r\nAuthorization: Bearer b\r\n",
}
NEXT_REQUEST = "GET /healthz HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


def statuses(server, text, **options):
    return [int(code) for code in re.findall(rb"HTTP/1\.[01] (\d{3}) ",
                                             server.raw(text.encode(), **options))]


def test_ambiguous_framing_is_refused_and_ends_the_connection(stowage):
    body = "\r\n0\r\n\r\n" + NEXT_REQUEST
    for plain in (UPLOAD + CHUNKED, UPLOAD + "Content-Length: 5\r\n"):
        assert statuses(stowage, plain + body) == [202, 200]
    # libmicrohttpd refuses some lengths itself, as too large; 0.9.75 then repeats its headers.
    answers = {name: set(statuses(stowage, head + body)) for name, head in AMBIGUOUS.items()}
    assert {name: codes for name, codes in answers.items() if codes not in ({400}, {413})} == {}


@pytest.mark.parametrize("size", ["-1", "0x1", "g", "1" + "0" * 16, ""])
def test_a_malformed_chunk_stores_nothing(stowage, size):
    head = UPLOAD.replace("uploads/", f"uploads/?digest={Blob(b'a').digest}") + CHUNKED
    answers = statuses(stowage, f"{head}\r\n{size}\r\na\r\n0\r\n\r\n{NEXT_REQUEST}")
    assert answers in ([400], [413], [])
    await_rest(stowage)
    assert not stowage.files("blobs")


def test_url_and_header_sizes(stowage):
    stowage.get("/v2/?" + "a" * (8 * KIB - 16)).expect(200)
    assert "8.0 KiB" in stowage.get("/v2/?" + "a" * 8 * KIB).expect(414).message
    stowage.get("/v2/", headers={"X": "a" * 31 * KIB}).expect(200)
    many = {f"X-{number}": "a" * 300 for number in range(100)}
    stowage.get("/v2/?" + "a" * (8 * KIB - 16), headers=many).expect(200)
    assert "32.0 KiB" in stowage.get("/v2/", headers={"X": "a" * 32 * KIB}).expect(431).message
    assert "128 parameters" in stowage.get("/v2/?" + "a&" * 129).expect(400).message

    # Past the connection's buffer, the refusal may be lost in the reset that follows it.
    start = "GET /v2/ HTTP/1.1\r\nHost: x\r\n"
    assert statuses(stowage, "GET /" + "a" * MIB) in ([414], [])
    assert statuses(stowage, start + "X: " + "a" * MIB) in ([431], [])
    assert statuses(stowage, start + "X: y\r\n" * 100_000) in ([431], [])
    stowage.get("/v2/").expect(200)


def test_encoded_separators_and_dot_segments_reach_nothing(stowage, origin):
    stowage.push("team/app", make_image(), "v1")
    stowage.get("/v2/team/%61pp/manifests/v1").expect(200)
    for name in ("team%2Fapp", "team%2fapp", "team%5Capp", "team%252Fapp", "team/app%00",
                 "team/app%", "team/app%zz", "team/x/../app", "team/x/%2e%2e/app", "team//app",
                 "team/./app", "team\\app", "team/app%3F", "team/app%0D%0AX:y"):
        for prefix in ("", f"{origin.name}/"):
            stowage.get(f"/v2/{prefix}{name}/manifests/v1").expect(400)
    stowage.get("/v2/team/app/manifests%2Fv1").expect(400)
    stowage.get("/v2/team/app/blobs/sha256:..%2F..%2Ftls%2Fca.key").expect(400)
    stowage.get("/v2%2Fteam/app/manifests/v1").expect(404)
    assert not origin.log


def test_name_and_tag_lengths(stowage):
    image = make_image(algorithm="sha512", subject=make_image(algorithm="sha512").descriptor())
    stowage.pull(stowage.push("n" * 255, image))
    stowage.pull(stowage.push("n" * 255, make_image(), "t" * 128))
    assert "255" in stowage.put_manifest("n" * 256, image, "v1").expect(400).message
    assert "128" in stowage.put_manifest("n" * 255, image, "t" * 129).expect(400).message


def padded(size):
    image = make_image([], annotations={"pad": ""})
    return Manifest(image.document | {"annotations": {"pad": "x" * (size - image.size)}},
                    image.blobs)


def test_manifest_size(stowage, origin):
    largest, over = padded(MANIFEST_SIZE), padded(MANIFEST_SIZE + 1)
    stowage.pull(stowage.push("app", largest, "v1"))
    stowage.pull(origin.add("app", largest, "v1"))
    for body in (over.data, over.chunks()):
        assert "4.2 MiB" in stowage.put("/v2/app/manifests/v2", body=body).expect(413).message
    stowage.put("/v2/app/manifests/v2", headers={"Content-Length": str(1 << 40)}).expect(413)
    for origin.chunked in (False, True):
        assert "4.2 MiB" in stowage.get(origin.add("app", over)).expect(502).message


def test_json_depth(stowage):
    def nested(depth):
        return make_image([], extra=json.loads("[" * (depth - 1) + "]" * (depth - 1)))

    stowage.push("app", nested(JSON_DEPTH))
    assert "32" in stowage.put_manifest("app", nested(JSON_DEPTH + 1)).expect(400).message
    stowage.put("/v2/app/manifests/v1", body=b"[" * (4 * MIB)).expect(400)


def with_values(text):
    """A manifest with the JSON array `text` in it, which no library needs to build."""
    image = make_image([], extra="here")
    image.data = image.data.replace(b'"here"', text.encode())
    image.size, image.digest = len(image.data), digest_of(image.data)
    return image


def growth(server, action):
    before = server.proc_status("VmRSS")
    action()
    grown = server.proc_status("VmHWM") - before
    print(f"the peak grew by {grown / MIB:.1f} MiB")
    return grown


def test_json_with_too_many_values_is_refused(stowage):
    for item in "{}", "[]", "0", '""':
        dense = with_values("[" + ",".join([item] * (4 * MIB // (len(item) + 1))) + "]")

        assert "12.0 MiB" in stowage.put_manifest("app", dense).expect(413).message


def costly_manifest(kind):
    """At the limit on bytes, and just within that on values unless `kind` says otherwise."""
    if kind == "too many values":
        return with_values("[" + ",".join(["{}"] * 1_390_000) + "]")
    if kind == "one string":
        return padded(MANIFEST_SIZE)
    values = ("[" + ",".join(["{}"] * 37_000) + "]" if kind == "objects"
              else "{" + ",".join(f'"{key:08}":""' for key in range(62_000)) + "}")
    return with_values(values + " " * (4 * MIB - len(values)))


@pytest.mark.release
@pytest.mark.parametrize("kind", ["objects", "keys", "one string", "too many values"])
def test_a_manifest_costs_under_32_mib(stowage, origin, kind):
    def handle():
        if kind == "too many values":
            stowage.put_manifest("app", costly_manifest(kind)).expect(413)
        else:
            stowage.pull(stowage.push("app", costly_manifest(kind), "v1"))
        stowage.pull(origin.add("app", costly_manifest(kind), "v1"))

    assert growth(stowage, handle) < 32 * MIB


@pytest.mark.release
@pytest.mark.parametrize("way", ["push", "stored", "upstream"])
def test_many_large_manifests_at_once_take_turns(stowage, origin, way):
    image = stowage.push("app", costly_manifest("objects"), "v1")

    def handle(number):
        if way == "push":
            wait_until(lambda: stowage.put_manifest("app", image, f"t{number}").status != 429)
            stowage.head(f"/v2/app/manifests/t{number}").expect(200)
        else:
            placed = image if way == "stored" else origin.add(f"app{number}", image, "v1")
            stowage.start("GET", placed.tag_path).verify(image)

    assert growth(stowage, lambda: in_parallel(handle, range(24))) < 96 * MIB


def test_layers_in_a_manifest(stowage):
    image = stowage.push("app", make_image([make_blob()]))
    for count, status in ((CHILDREN, 201), (CHILDREN + 1, 413)):
        wide = Manifest(image.document | {"layers": image.document["layers"] * count})
        reply = stowage.put_manifest("app", wide).expect(status)
    assert str(CHILDREN) in reply.message


def test_index_nesting(stowage):
    top = stowage.push("app", make_image())
    for _ in range(NESTING):
        top = make_index([top])
        stowage.put_manifest("app", top).expect(201)
    assert "limit of 8" in stowage.put_manifest("app", make_index([top])).expect(400).message


def test_open_uploads(make_stowage):
    server = make_stowage(limits={"uploads": 3})
    locations = [server.start_upload("app") for _ in range(3)]
    assert "limits.uploads" in server.post("/v2/app/blobs/uploads/").expect(429).message
    server.delete(locations.pop()).expect(204)
    server.push("app", make_blob())
    for location in locations:
        server.get(location).expect(204)


def test_an_idle_upload_expires(make_stowage):
    server = make_stowage(limits={"upload_timeout": "500ms"})
    location = server.start_upload("app")
    wait_until(lambda: not server.files("tmp"))
    server.get(location).expect(404)


def test_stalled_peers_let_go_of_their_files(make_stowage):
    blob = make_blob(24 * MIB)
    server = make_stowage(limits={"idle_timeout": "900ms"})
    blob = server.push("app", blob)
    started = time.monotonic()
    for tls in (False, True):
        server.start_pull(blob, tls=tls).await_bytes(1)
        server.connect(tls=tls).sendall(f"{UPLOAD}Content-Length: {MIB}\r\n\r\nx".encode())
    assert str(server.blob_file(blob)) in open_files(server).values()
    server.wait_for_log("the connection was cut", 4)
    await_rest(server)
    assert time.monotonic() - started > 0.9 and not server.files("tmp")


@pytest.mark.release
def test_the_binary_is_hardened():
    elf = run(need("readelf"), "--wide", "--program-headers", "--dynamic", "--dyn-syms",
              BINARY).stdout
    for sign in (r"FLAGS_1.* PIE", r"BIND_NOW", r"GNU_RELRO", r"GNU_STACK.* RW +0x",
                 r"__stack_chk_fail", r"__v?snprintf_chk"):
        assert re.search(sign, elf), sign
    assert "TEXTREL" not in elf


@pytest.mark.release
def test_it_runs_without_root_or_capabilities(cleanup, spawn, origin):
    # Unlike pytest's own folders, this one can be reached by another user.
    home = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    shutil.chown(home, 65534, 65534)
    binary = shutil.copy(BINARY, home)
    config = home / "stowage.yaml"
    config.write_text(json.dumps({"listen": "127.0.0.1:0", "data_dir": "data",
                                  "upstreams": {origin.name: origin.upstream()}}))
    process = spawn(need("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups",
                    "--inh-caps=-all", "--bounding-set=-all", "--no-new-privs",
                    binary, "serve", "--config", config)
    port = int(process.wait_for_log(r"listening address=\S+:(\d+)")[1])
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    assert re.search(r"Uid:\s+65534\s", status) and re.search(r"CapPrm:\s+0+\n", status)

    client = Client("127.0.0.1", port, home / "data/tls/ca.crt", tls=True)
    client.pull(origin.add_image("app"))
    client.pull(client.push("app", make_image(), "v1"))
    client.get("/readyz").expect(200)
    assert process.stop() == 0
