"""The port: HTTP and TLS on it, its certificates, its deadlines and limits, and how it closes."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import ssl
import time

import pytest

from harness import (
    MIB, Authority, GeneratedBlob, Truncated, in_parallel, make_blob, make_image, need, run,
    wait_until,
)

VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]
REQUEST = b"GET /v2/ HTTP/1.1\r\nHost: localhost\r\n\r\n"

both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])


@pytest.fixture(scope="module")
def large():
    """More than all the buffers between the server and a client that does not read."""
    return GeneratedBlob(24 * MIB)


def strict_context(ca_file, version=None):
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if version:
        context.minimum_version = context.maximum_version = version
    return context


def certificate_of(server, name=None, ca_file=None):
    with server.connect(tls=strict_context(ca_file or server.ca_file), server_name=name) as sock:
        return sock.getpeercert()


def names_of(server, **options):
    return {value for _, value in certificate_of(server, **options)["subjectAltName"]}


def ping(connection):
    connection.request("GET", "/v2/")
    reply = connection.getresponse()
    reply.read()
    return reply.status


def await_close(sock):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while sock.recv(MIB):
            pass


def descriptors(server):
    return len(os.listdir(f"/proc/{server.pid}/fd"))


def refuses(server):
    try:
        server.connect().close()
    except ConnectionError:
        return True
    return False


def failed_start(server, **changes):
    server.launch(**changes)
    assert server.wait() != 0
    return server.log


# One port


@both_schemes
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_one_port_serves_both_schemes_and_families(sealed, make_stowage, host, tls):
    server = make_stowage(listen=":0")
    client = server.client(host=host, tls=tls)

    # Only loopback may push, so this also shows that the peer is known under TLS.
    client.pull(client.push("app", make_blob(MIB + 1)))

    server.wait_for_log(rf"request .*client={host}\b")


def test_host_without_ipv6_is_served(sealed, make_stowage):
    with open("/proc/sys/net/ipv6/conf/all/disable_ipv6", "w") as switch:
        switch.write("1")
    sealed.write_etc("hosts", "::1 localhost\n127.0.0.1 localhost\n")

    for listen in (":0", "localhost:0"):
        server = make_stowage(listen=listen, netns=sealed)
        server.client(host="127.0.0.1", tls=True).get("/v2/").expect(200)


def test_taken_port_is_named(make_stowage):
    first = make_stowage()

    log = failed_start(make_stowage(start=False), listen=first.address)

    assert f"port {first.port} is already in use" in log


def test_silent_clients_hold_up_nobody(make_stowage):
    server = make_stowage(limits={"header_timeout": "5m"})
    threads = server.proc_status("Threads")
    for _ in range(100):
        server.connect()

    server.get("/v2/", tls=True).expect(200)

    assert server.proc_status("Threads") < threads + 10


@pytest.mark.concurrent
@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
def test_large_blob_goes_up_and_down(make_stowage, large, version):
    server = make_stowage()
    client = server.client(tls=strict_context(server.ca_file, version))

    client.pull(client.push("app", large))


@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)
def test_server_chooses_aes_128_and_http_1_1(make_stowage, version):
    server = make_stowage()
    context = strict_context(server.ca_file, version)
    context.set_alpn_protocols(["h2", "http/1.1"])

    sock = server.connect(tls=context)

    assert sock.selected_alpn_protocol() == "http/1.1"
    assert sock.cipher()[0] in ("TLS_AES_128_GCM_SHA256", "ECDHE-ECDSA-AES128-GCM-SHA256")


def test_tls_1_1_is_refused_and_logged(make_stowage):
    server = make_stowage()

    done = run("openssl", "s_client", "-connect", server.address, "-tls1_1",
               "-cipher", "DEFAULT@SECLEVEL=0", check=False)

    assert done.returncode != 0
    server.wait_for_log(r"TLS handshake failed client=127\.0\.0\.1 .*unsupported protocol")


def test_tls_client_that_stops_sending_gets_its_whole_reply(make_stowage):
    server = make_stowage()
    blob = server.push("app", make_blob(4 * MIB))
    sock = server.connect(tls=True)

    sock.sendall(f"GET {blob.path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    socket.socket.shutdown(sock, socket.SHUT_WR)

    assert sock.makefile("rb").read().endswith(blob.data)


@pytest.mark.concurrent
def test_vanished_clients_leave_nothing_behind(make_stowage, large):
    server = make_stowage()
    blob = server.push("app", large)
    threads, files = server.proc_status("Threads"), descriptors(server)

    def vanish(number):
        pull = server.start_pull(blob, tls=number % 4 > 0)
        pull.await_bytes(1 + number * 10_000)
        pull.disconnect()

    in_parallel(vanish, range(24))

    wait_until(lambda: server.proc_status("Threads") <= threads, "threads to end")
    wait_until(lambda: descriptors(server) <= files, "descriptors to be closed")


# The own authority


def test_own_authority_is_served_and_its_key_is_private(make_stowage):
    server = make_stowage()

    assert server.get("/ca.crt").expect(200).body == server.ca_file.read_bytes()
    assert (server.data_dir / "tls/ca.key").stat().st_mode & 0o777 == 0o600
    assert {"localhost", "127.0.0.1", socket.gethostname().lower()} <= names_of(server)
    run(need("curl"), "--fail", "--cacert", server.ca_file, f"https://{server.address}/v2/")


def test_go_clients_trust_the_own_authority(skopeo, make_stowage):
    server = make_stowage()
    image = server.push("app", make_image(), "v1")
    skopeo.trust(server.address, server.ca_file)

    done = skopeo("inspect", "--raw", "--tls-verify=true", f"docker://{server.address}/app:v1")

    assert done.stdout.encode() == image.data


def test_new_names_come_under_the_same_authority(make_stowage):
    server = make_stowage(tls={"names": ["old.lan"]})
    authority = server.ca_file.read_bytes()

    server.restart(tls={"names": ["registry.lan", "192.0.2.7"]})

    assert server.ca_file.read_bytes() == authority
    assert "old.lan" not in names_of(server, name="registry.lan")
    assert "192.0.2.7" in names_of(server, name="192.0.2.7")


@pytest.mark.concurrent
def test_certificate_follows_an_address_change_without_the_disk(sealed, make_stowage):
    sealed.add_address("192.0.2.1")
    server = make_stowage(listen=":0")
    trust = strict_context(server.ca_file)
    earlier = server.connection(tls=trust)
    shutil.rmtree(server.data_dir / "tls")

    sealed.ip("address delete 192.0.2.1/32 dev lo")
    sealed.add_address("192.0.2.2")
    server.wait_for_log(r"certificate reissued .*192\.0\.2\.2")

    sock = server.client(host="192.0.2.2").connect(tls=trust)
    assert ("IP Address", "192.0.2.1") not in sock.getpeercert()["subjectAltName"]
    assert ping(earlier) == 200
    assert not (server.data_dir / "tls").exists()


@pytest.mark.parametrize("name", ["ca.crt", "ca.key"])
@pytest.mark.parametrize("damage", ["missing", "cut", "foreign"])
def test_damaged_authority_is_never_replaced(make_stowage, ca, name, damage):
    server = make_stowage()
    server.stop()
    path = server.data_dir / "tls" / name
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:100] if damage == "cut"
                         else (ca.folder / name).read_bytes())
    before = {file: file.read_bytes() for file in server.files("tls")}

    log = failed_start(server)

    assert str(path) in log and "restore it from a backup" in log
    assert {file: file.read_bytes() for file in server.files("tls")} == before


def test_configured_authority_issues_and_keeps_its_key_to_itself(make_stowage, new_folder):
    ca = Authority(new_folder("ca"))
    both = ca.folder / "both.pem"
    both.write_bytes(ca.key.read_bytes() + ca.cert.read_bytes())

    server = make_stowage(tls={"ca_cert": both, "ca_key": both})

    assert "localhost" in names_of(server, ca_file=ca.cert)
    assert server.get("/ca.crt").expect(200).body == ca.cert.read_bytes()
    assert not server.files("tls")


@pytest.mark.parametrize("kind", ["rsa:2048", "ed25519"])
def test_intermediate_authority_is_sent_along(make_stowage, ca, new_folder, kind):
    folder = new_folder("intermediate")
    cert, key = folder / "ca.crt", folder / "ca.key"
    run("openssl", "req", "-x509", "-newkey", kind, "-nodes", "-keyout", key, "-out", cert,
        "-CA", ca.cert, "-CAkey", ca.key, "-subj", "/CN=Intermediate",
        "-addext", "keyUsage=critical,keyCertSign")

    server = make_stowage(tls={"ca_cert": cert, "ca_key": key})

    assert "localhost" in names_of(server, ca_file=ca.cert)


# Configured certificates


@pytest.mark.concurrent
def test_configured_certificate_is_reloaded_once_it_is_whole(make_stowage, ca, new_folder):
    old, new = ca.issue("old.lan", "127.0.0.1"), ca.issue("new.lan", "127.0.0.1")
    folder = new_folder("secret")
    cert, key = shutil.copy(old.cert, folder), shutil.copy(old.key, folder)
    server = make_stowage(tls={"cert": cert, "key": key})
    server.get("/ca.crt").expect(404)

    shutil.copy(new.cert, cert)
    server.wait_for_log("keeping the current certificate .*is not the key of")
    assert "old.lan" in names_of(server, ca_file=ca.cert)

    shutil.copy(new.key, key)
    server.wait_for_log("certificate reloaded")
    assert "new.lan" in names_of(server, ca_file=ca.cert)


def test_unusable_certificate_stops_the_start(make_stowage, ca, new_folder):
    good, folder = ca.issue(), new_folder("secret")
    half_chain, locked = folder / "half.crt", folder / "locked.key"
    half_chain.write_bytes(good.cert.read_bytes() + ca.cert.read_bytes()[:200])
    run("openssl", "pkey", "-in", good.key, "-aes128", "-passout", "pass:secret", "-out", locked)
    server = make_stowage(start=False)

    for tls, cause in [
        ({"cert": half_chain, "key": good.key}, "cut short"),
        ({"cert": good.key, "key": good.cert}, "holds no certificate"),
        ({"cert": good.cert, "key": locked}, "without a passphrase"),
        ({"ca_cert": good.cert, "ca_key": good.key}, "may not sign certificates"),
    ]:
        assert cause in failed_start(server, tls=tls)


# Deadlines


@pytest.mark.parametrize("tls, opening", [
    pytest.param(False, b"", id="first byte"),
    pytest.param(False, b"\x16\x03\x01\x02\x00\x01", id="handshake"),
    pytest.param(True, b"", id="first request"),
])
def test_client_that_goes_quiet_is_cut(make_stowage, tls, opening):
    server = make_stowage(limits={"header_timeout": "600ms"})
    start = time.monotonic()
    sock = server.connect(tls=tls)

    sock.sendall(opening)
    await_close(sock)

    assert time.monotonic() - start >= 0.59


@both_schemes
@pytest.mark.parametrize("earlier", [b"", REQUEST], ids=["first request", "second request"])
def test_trickling_headers_are_cut(make_stowage, tls, earlier):
    server = make_stowage(limits={"header_timeout": "600ms"})
    sock = server.connect(tls=tls)
    sock.sendall(earlier + b"GET /v2/ HTTP/1.1\r\nX-Slow: ")

    with pytest.raises((ConnectionError, ssl.SSLError)):
        for _ in range(500):
            sock.sendall(b"x")
            time.sleep(0.02)


@pytest.mark.release
def test_wait_for_a_thread_does_not_count_against_the_client(make_stowage, tmp_path):
    (tmp_path / "slow.c").write_text("""
        #include <dlfcn.h>
        #include <unistd.h>
        int pthread_create(void *a, void *b, void *c, void *d)
        {
            int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "pthread_create");
            usleep(100000);
            return real(a, b, c, d);
        }""")
    run(need("cc"), "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", tmp_path / "slow.so",
        tmp_path / "slow.c")
    server = make_stowage(limits={"header_timeout": "1s"}, env={"LD_PRELOAD": tmp_path / "slow.so"})

    pulls = [server.start_pull("/v2/") for _ in range(25)]

    assert [pull.response().status for pull in pulls] == [200] * 25


@both_schemes
def test_slow_reply_has_no_deadline(make_stowage, origin, tls):
    server = make_stowage(origin, limits={"header_timeout": "600ms"})
    blob = origin.add_blob("app", MIB)
    gate = origin.pause_at(blob, MIB // 2)
    pull = server.start_pull(blob, tls=tls)
    pull.await_bytes(1)

    await_close(server.connect())
    gate.open()

    assert pull.finish() == blob.data


@both_schemes
def test_idle_connection_is_closed(make_stowage, tls):
    server = make_stowage(limits={"idle_timeout": "300ms", "header_timeout": "5m"})
    connection = server.connection(tls=tls)

    assert ping(connection) == 200
    assert connection.sock.recv(1) == b""


@both_schemes
def test_client_that_stops_reading_is_cut(make_stowage, large, tls):
    server = make_stowage()
    blob = server.push("app", large)
    server.restart(limits={"idle_timeout": "300ms"})
    pull = server.start_pull(blob, tls=tls)
    pull.await_bytes(1)

    server.wait_for_log(f"request method=GET .*{blob.digest}")

    with pytest.raises(Truncated):
        pull.finish()


# Limits


def occupy(server, tls):
    """A connection in the middle of a request, which `finish_request` completes."""
    sock = server.connect(tls=tls)
    sock.sendall(REQUEST[:-2] + b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\n")
    assert sock.recv(100).startswith(b"HTTP/1.1 100")
    return sock


def finish_request(sock):
    sock.sendall(b"x")
    return int(sock.recv(1000).split()[1])


@pytest.mark.concurrent
def test_burst_over_the_limit_is_refused_clearly(make_stowage):
    server = make_stowage(limits={"connections": 4})
    held = [occupy(server, tls) for tls in (False, False, True, True)]
    start = time.monotonic()

    for response in in_parallel(lambda _: server.get("/v2/"), range(60)):
        assert response.expect(503).code == "TOOMANYREQUESTS"
        assert "limits.connections" in response.message
    with pytest.raises(ssl.SSLError, match="alert internal error"):
        server.connect(tls=True)

    assert 1 <= server.log.count("connection refused") <= 1 + time.monotonic() - start
    for probe in "/healthz", "/readyz":
        server.get(probe).expect(200)
    for sock in held:
        assert finish_request(sock) == 200
        sock.close()
    wait_until(lambda: server.get("/v2/").status == 200, "a free connection")


def after_a_request(server, tls):
    connection = server.connection(tls=tls)
    assert ping(connection) == 200
    return connection.sock


def having_sent(server, data, tls=False):
    sock = server.connect(tls=tls)
    sock.sendall(data)
    return sock


IDLERS = {
    "silent": lambda server: server.connect(),
    "in a handshake": lambda server: having_sent(server, b"\x16\x03\x01"),
    "after a handshake": lambda server: server.connect(tls=True),
    "in headers": lambda server: having_sent(server, REQUEST[:-2]),
    "in headers, TLS": lambda server: having_sent(server, REQUEST[:-2], tls=True),
    "between requests": lambda server: after_a_request(server, False),
    "between requests, TLS": lambda server: after_a_request(server, True),
}


@pytest.mark.concurrent
@pytest.mark.parametrize("kind", IDLERS)
def test_idle_connections_make_room_at_the_limit(make_stowage, kind):
    server = make_stowage(limits={"connections": 4, "header_timeout": "5m"})
    busy = occupy(server, False)
    idle = [IDLERS[kind](server) for _ in range(3)]

    server.get("/healthz").expect(200)
    newcomers = [occupy(server, tls) for tls in (False, True, False)]

    for sock in idle:
        await_close(sock)
    assert [finish_request(sock) for sock in [busy, *newcomers]] == [200] * 4


def test_the_longest_idle_goes_first(make_stowage):
    server = make_stowage(limits={"connections": 2})
    older, newer = server.connection(), server.connection()
    assert ping(newer) == 200
    idle_since = time.monotonic()
    wait_until(lambda: ping(older) == 200 and time.monotonic() > idle_since + 0.3)

    server.get("/v2/").expect(200)

    await_close(newer.sock)
    assert ping(older) == 200


def test_connection_limit_fits_the_descriptor_limit(make_stowage):
    server = make_stowage(prefix=[need("prlimit"), "--nofile=64:256"])

    limit = int(server.wait_for_log(r"connection limit lowered.* connections=(\d+)")[1])
    held = [occupy(server, True) for _ in range(limit)]

    assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE) == (256, 256)
    server.get("/v2/").expect(503)
    assert [finish_request(sock) for sock in held] == [200] * limit


def test_running_out_of_descriptors_passes(make_stowage):
    server = make_stowage()
    _, most = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)

    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, most))
    pull = server.start_pull("/v2/")
    server.wait_for_log("cannot accept connections for now .*Too many open files")
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (most, most))

    assert pull.status == 200


# SIGTERM


@pytest.mark.concurrent
@both_schemes
def test_sigterm_closes_the_idle_and_finishes_the_busy(make_stowage, large, tls):
    server = make_stowage(limits={"header_timeout": "5m", "drain_timeout": "5m"})
    blob = server.push("app", large)
    silent, unused, idle = server.connect(), server.connect(tls=True), server.connection(tls=tls)
    assert ping(idle) == 200
    pull = server.start_pull(blob, tls=tls)
    pull.await_bytes(1)

    server.signal(signal.SIGTERM)
    for sock in (silent, idle.sock, unused):
        await_close(sock)

    assert refuses(server)
    pull.verify(blob)
    assert server.wait() == 0


@pytest.mark.concurrent
@both_schemes
def test_drain_ends_at_its_timeout(make_stowage, large, tls):
    server = make_stowage(limits={"drain_timeout": "200ms"})
    pull = server.start_pull(server.push("app", large), tls=tls)
    pull.await_bytes(1)

    server.signal(signal.SIGTERM)

    assert server.wait() == 0
    with pytest.raises(Truncated):
        pull.finish()
