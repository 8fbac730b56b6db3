"""The HTTP server under the scripted origin: connections, requests and replies."""

import contextlib
import http.server
import json
import re
import socket
import ssl
import struct
import threading
from urllib.parse import parse_qsl

from .process import join_address, reserve_port


class Request:
    """One request, as the log keeps it and as hooks see it.

    method, target (as sent), path, query (a dict), headers, body, peer (host, port), peer_cert;
    kind: ping, token, manifests, blobs, tags, referrers or other; repo and reference;
    status and sent (body bytes), once it is being answered.
    """

    def __init__(self, handler):
        self.method, self.target, self.headers = handler.command, handler.path, handler.headers
        self.path, _, query = self.target.partition("?")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.body = handler.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.peer = handler.client_address[:2]
        self.socket = handler.connection
        secure = isinstance(self.socket, ssl.SSLSocket)
        self.peer_cert = self.socket.getpeercert() if secure else None
        self.status, self.sent = None, 0
        self.repo = self.reference = None
        if match := re.search(r"/v2/(.+)/(manifests|blobs|tags|referrers)/([^/]+)$", self.path):
            self.repo, self.kind, self.reference = match.groups()
        elif self.path.endswith("/v2/"):
            self.kind = "ping"
        else:
            self.kind = "token" if self.path == "/token" else "other"

    def __repr__(self):
        return f"<{self.method} {self.target} {self.headers.get('Range', '')} {self.status}>"

    def await_hangup(self):
        """Says nothing until the peer, or the end of the test, closes the connection."""
        self.socket.recv(1)
        raise Hangup()


class Reply:
    """`body` is bytes, text, JSON data, or an iterator of bytes (chunked without `length`).

    A header's value may be a list, to repeat it, or None, to leave it out. With neither
    Content-Length nor `chunked`, the body ends when the connection does.
    """

    def __init__(self, status=200, body=b"", headers=None, length=None):
        self.status, self.headers = status, dict(headers or {})
        if isinstance(body, (dict, list)):
            body = json.dumps(body)
            self.headers.setdefault("Content-Type", "application/json")
        if isinstance(body, str):
            body = body.encode()
        if isinstance(body, bytes):
            body, length = [body], len(body)
        self.chunks, self.chunked = body, length is None
        self.headers.setdefault("Content-Length", length)

    @classmethod
    def error(cls, status, code, headers=None):
        message = code.lower().replace("_", " ")
        return cls(status, {"errors": [{"code": code, "message": message}]}, headers)


class Hangup(Exception):
    """Raised by a hook or a body to close the connection, with a TCP reset if asked."""

    def __init__(self, reset=False):
        self.reset = reset


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        request = Request(self)
        try:
            self._send(request, self.server.answer(request))
        except Hangup as hangup:
            self.close_connection = True
            if hangup.reset:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER,
                                           struct.pack("ii", 1, 0))

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = answer

    def _send(self, request, reply):
        request.status = reply.status
        headers, has_body = dict(reply.headers), request.method != "HEAD"
        if reply.chunked and has_body:
            headers |= {"Content-Length": None, "Transfer-Encoding": "chunked"}
        elif headers["Content-Length"] is None and has_body:
            headers["Connection"] = "close"
        self.send_response_only(reply.status)
        for name, values in headers.items():
            for value in values if isinstance(values, list) else [values]:
                if value is not None:
                    self.send_header(name, str(value))
        self.end_headers()
        if not has_body:
            return
        for chunk in filter(len, reply.chunks):
            # Counted first, so that whoever holds the bytes finds them counted.
            request.sent += len(chunk)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if reply.chunked else chunk)
        if reply.chunked:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Server:
    """A thread per connection. Subclasses define `answer(request)`, which returns a Reply.

    `tls` is a Certificate; with `client_ca` the peer must show one too. `connections` counts
    those accepted. The port is kept while the server is stopped, and refuses connections.
    """

    def __init__(self, tls=None, host="127.0.0.1", port=0, netns=None, client_ca=None):
        self.tls, self.host, self.netns = tls, host, netns
        self._holder = reserve_port(host, port, netns)
        self.port = self._holder.getsockname()[1]
        self.address = join_address(host, self.port)
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.connections = 0
        self._open = set()
        self._listener = self._acceptor = self._context = None
        if tls:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.load_cert_chain(tls.cert, tls.key)
        if client_ca:
            self._context.verify_mode = ssl.CERT_REQUIRED
            self._context.load_verify_locations(client_ca)
        self.start()

    def start(self):
        self._listener = reserve_port(self.host, self.port, self.netns)
        self._listener.listen(512)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def stop(self):
        if self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._listener.close()
            self._listener = None
        self.drop_connections()

    def drop_connections(self):
        for sock in list(self._open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self):
        self.stop()
        self._holder.close()

    def _accept(self):
        while True:
            try:
                sock, peer = self._listener.accept()
            except OSError:
                return
            self.connections += 1
            if self._context:
                try:
                    sock = self._context.wrap_socket(sock, True, do_handshake_on_connect=False)
                except OSError:
                    continue
            self._open.add(sock)
            threading.Thread(target=self._converse, args=(sock, peer), daemon=True).start()

    def _converse(self, sock, peer):
        with sock, contextlib.suppress(OSError):
            if self._context:
                sock.do_handshake()
            elif sock.recv(1, socket.MSG_PEEK) == b"\x16":
                # What a plain-HTTP registry says to a TLS handshake.
                sock.recv(1 << 16)
                sock.sendall(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
                sock.shutdown(socket.SHUT_RDWR)
            _Handler(sock, peer, self)
        self._open.discard(sock)
