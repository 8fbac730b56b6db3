"""What a connection costs, and how replies of every kind follow each other on it."""

import http.client
import socket

import pytest

from harness import KIB, MIB, make_blob, make_image, wait_until

both_schemes = pytest.mark.parametrize("tls", [False, True], ids=["http", "tls"])


def request(path, *headers, version="1.1"):
    return "\r\n".join([f"GET {path} HTTP/{version}", "Host: localhost", *headers, "", ""]).encode()


class Replies:
    """Reads one reply after another from a socket."""

    def __init__(self, sock):
        self.file = sock.makefile("rb")

    def makefile(self, mode):
        return self

    def close(self):
        """http.client calls this after each reply."""

    def __getattr__(self, name):
        return getattr(self.file, name)

    def next(self):
        reply = http.client.HTTPResponse(self)
        reply.begin()
        reply.body = reply.read()
        return reply


@pytest.mark.concurrent
@both_schemes
def test_idle_connections_hold_no_threads(make_stowage, tls):
    server = make_stowage()
    threads = server.proc_status("Threads")
    socks = [server.connect(tls=tls) for _ in range(40)]

    for _ in range(2):
        for sock in socks:
            sock.sendall(request("/v2/"))
        assert [Replies(sock).next().status for sock in socks] == [200] * len(socks)
        wait_until(lambda: server.proc_status("Threads") <= threads, "spare threads to end")


@pytest.mark.concurrent
@both_schemes
def test_blocked_requests_hold_up_no_others(make_stowage, origin, tls):
    server = make_stowage(origin)
    blob = origin.add_blob("app", 64 * KIB)
    gate = origin.pause_at(blob, KIB)
    pulls = [server.start_pull(blob, tls=tls) for _ in range(24)]

    for pull in pulls:
        pull.await_bytes(1)
    server.get("/v2/", tls=tls).expect(200)
    gate.open()

    assert all(pull.finish() == blob.data for pull in pulls)


@pytest.mark.concurrent
@both_schemes
def test_pipelined_replies_arrive_whole_and_in_order(make_stowage, origin, tls):
    server = make_stowage(origin)
    large, empty = server.push("app", make_blob(2 * MIB + 1)), server.push("app", make_blob(0))
    image = server.push("app", make_image(annotations={"pad": "x" * MIB}), "v1")
    missing = origin.add_blob("app", MIB)
    origin.ranges, origin.chunked = False, True
    sock = server.connect(tls=tls)
    wanted = [large, image, empty, missing, large, image]

    sock.sendall(b"".join(request(item.path) for item in wanted)
                 + request(large.path, "Range: bytes=1-2", "Connection: close"))

    replies = Replies(sock)
    for item in wanted:
        reply = replies.next()
        assert (reply.status, reply.will_close) == (200, False) and reply.headers["Date"]
        assert reply.body == item.data
    last = replies.next()
    assert (last.status, last.will_close, last.body) == (206, True, large.data[1:3])
    assert replies.read() == b""


@both_schemes
def test_reply_does_not_wait_for_the_next_request_to_be_answered(make_stowage, origin, tls):
    server = make_stowage(origin, limits={"upstream_timeout": "5m"})
    blob = origin.add_blob("app", KIB)
    origin.hang("blobs")
    sock = server.connect(tls=tls)

    sock.sendall(request("/v2/") + request(blob.path))

    assert Replies(sock).next().status == 200
    assert blob.digest not in server.log


@both_schemes
def test_http_1_0_gets_a_blob_of_unknown_length_without_chunks(make_stowage, origin, tls):
    server = make_stowage(origin)
    blob = origin.add_blob("app", MIB)
    origin.ranges, origin.chunked = False, True
    gate = origin.pause_at(blob, KIB)
    sock = server.connect(tls=tls)

    sock.sendall(request(blob.path, "Connection: keep-alive", version="1.0"))
    start = sock.recv(1)
    gate.open()

    head, _, body = (start + sock.makefile("rb").read()).partition(b"\r\n\r\n")
    assert b"Content-Length" not in head and b"Transfer-Encoding" not in head
    assert body == blob.data


@both_schemes
def test_end_of_input_that_arrives_with_data_is_noticed(make_stowage, tls):
    server = make_stowage(limits={"idle_timeout": "5m"})
    sock = server.connect(tls=tls)

    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    sock.sendall(b"POST /v2/app/blobs/uploads/ HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nx")
    socket.socket.shutdown(sock, socket.SHUT_WR)

    server.wait_for_log("request method=POST .*the connection was cut")


@pytest.mark.concurrent
def test_more_tls_pulls_than_batch_buffers_get_the_right_bytes(make_stowage):
    server = make_stowage()
    blob = server.push("app", make_blob(MIB + 12345))
    socks = [server.connect(tls=True) for _ in range(36)]
    for sock in socks:
        sock.sendall(request(blob.path) * 8)
        assert sock.recv(1) == b"H"

    last = server.connection(tls=True)
    last.request("GET", blob.path)

    assert last.getresponse().read() == blob.data
