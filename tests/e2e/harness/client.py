"""A registry client that does exactly what it is told: no redirects, retries or logins."""

import base64
import contextlib
import http.client
import json
import socket
import ssl
from urllib.parse import urlsplit

from .content import DOCKER, MIB, OCI, Blob, Manifest
from .process import PATIENCE, join_address, new_socket

ACCEPT = ", ".join([DOCKER.manifest, DOCKER.index, OCI.manifest, OCI.index, "*/*"])


def basic(user, password):
    """Headers for a Basic login."""
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Truncated(Exception):
    """The connection ended before the reply did."""


class Response:
    """`status`, `headers` (any letter case) and `body`."""

    def __init__(self, status, headers, body):
        self.status, self.headers, self.body = status, headers, body

    def __repr__(self):
        return f"<Response {self.status}, {len(self.body)} bytes: {self.body[:400]!r}>"

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        """The code of the first error in a registry error body."""
        return self.json()["errors"][0]["code"]

    @property
    def message(self):
        return self.json()["errors"][0]["message"]

    def expect(self, status):
        assert self.status == status, f"expected {status}, got {self}"
        return self


class Pull:
    """A request that has been sent. Its reply is read only as far as the test asks."""

    def __init__(self, connection):
        self._connection = connection
        self._reply = None
        self.received = bytearray()

    def await_headers(self):
        if self._reply is None:
            try:
                self._reply = self._connection.getresponse()
            except ConnectionError as error:
                raise Truncated(f"no reply: {error!r}") from None
        return self._reply

    @property
    def status(self):
        return self.await_headers().status

    @property
    def headers(self):
        return self.await_headers().headers

    def read(self, limit=MIB):
        """The next bytes, which are not kept; empty at the end."""
        reply = self.await_headers()
        try:
            chunk = reply.read1(limit)
        except (http.client.IncompleteRead, ConnectionError, ssl.SSLError) as error:
            raise Truncated(repr(error)) from None
        if not chunk and reply.length:
            raise Truncated(f"{reply.length} bytes are missing")
        return chunk

    def await_bytes(self, count):
        """Reads until `received` holds `count` bytes."""
        assert self.status in (200, 206), self.response()
        while len(self.received) < count:
            chunk = self.read(min(MIB, count - len(self.received)))
            assert chunk, f"the body ended after {len(self.received)} of {count} bytes"
            self.received += chunk

    def response(self):
        """Reads to the end, whatever the status. Raises Truncated if the body is cut short."""
        try:
            while chunk := self.read():
                self.received += chunk
            return Response(self.status, self.headers, bytes(self.received))
        finally:
            self.disconnect()

    def finish(self):
        """The whole body of a successful reply."""
        response = self.response()
        assert response.status in (200, 206), response
        return response.body

    def verify(self, blob):
        """Compares the rest of the body with `blob` as it arrives, in flat memory."""
        assert self.status == 200, self.response()
        offset, chunk = 0, bytes(self.received) or self.read()
        while chunk:
            same = chunk == blob.read(offset, min(offset + len(chunk), blob.size))
            assert same, f"wrong bytes in the {len(chunk)} from offset {offset}"
            offset += len(chunk)
            chunk = self.read()
        assert offset == blob.size
        self.disconnect()

    def disconnect(self):
        if self._reply:
            self._reply.close()
        self._connection.close()


class Client:
    """Speaks to one address, on a new connection for each request.

    A `target` is a path, a URL (only its path and query are used), or placed content. `tls` is
    False, True (trust `ca_file`) or an SSLContext. Keywords of the request methods: headers,
    body (bytes, or an iterable for chunked encoding), tls, timeout, source.
    """

    def __init__(self, host, port, ca_file=None, tls=False, headers=None, netns=None):
        self.host, self.port, self.ca_file, self.netns = host, port, ca_file, netns
        self._tls = tls
        self._headers = headers or {}
        self._opened = []

    @property
    def address(self):
        return join_address(self.host, self.port)

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://{self.address}"

    def client(self, headers=None, tls=None, host=None, netns=None):
        """A client of the same server that always sends `headers`, or comes another way."""
        other = Client(host or self.host, self.port, self.ca_file,
                       self._tls if tls is None else tls, self._headers | (headers or {}),
                       netns or self.netns)
        other._opened = self._opened
        return other

    def tls_context(self):
        return ssl.create_default_context(cafile=self.ca_file)

    def connect(self, tls=None, timeout=PATIENCE, source=None, server_name=None):
        """A raw socket, past the handshake if there is one. `source` is a local address."""
        tls = self._tls if tls is None else tls
        sock = self._track(new_socket(self.host, self.netns))
        sock.settimeout(timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if source:
            sock.bind((source, 0))
        sock.connect((self.host, self.port))
        if not tls:
            return sock
        context = self.tls_context() if tls is True else tls
        return self._track(context.wrap_socket(sock, server_hostname=server_name or self.host))

    def connection(self, **options):
        """An http.client connection, for several requests in a row."""
        connection = http.client.HTTPConnection(self.host, self.port)
        connection.auto_open = False
        connection.sock = self.connect(**options)
        return connection

    def raw(self, data, **options):
        """Sends bytes, and returns all that arrives until the server closes the connection."""
        received = b""
        with self.connect(**options) as sock, contextlib.suppress(ConnectionError):
            with contextlib.suppress(ConnectionError):
                sock.sendall(data)
            while chunk := sock.recv(MIB):
                received += chunk
        return received

    def start(self, method, target, headers=None, body=None, **options):
        """Sends a request and returns its Pull without waiting for a reply."""
        path = target.path if isinstance(target, Blob) else target
        if not path.startswith("/"):
            path = urlsplit(path)._replace(scheme="", netloc="").geturl()
        headers = {"Accept": ACCEPT} | self._headers | (headers or {})
        connection = self.connection(**options)
        # A server that refuses a body may answer and close before all of it is sent.
        with contextlib.suppress(ConnectionError):
            connection.request(method, path, body,
                               {k: v for k, v in headers.items() if v is not None})
        return Pull(connection)

    def start_pull(self, target, **options):
        pull = self.start("GET", target, **options)
        self._opened.append(pull.disconnect)
        return pull

    def request(self, method, target, **options):
        return self.start(method, target, **options).response()

    def get(self, target, **options):
        return self.request("GET", target, **options)

    def head(self, target, **options):
        return self.request("HEAD", target, **options)

    def post(self, target, **options):
        return self.request("POST", target, **options)

    def put(self, target, **options):
        return self.request("PUT", target, **options)

    def patch(self, target, **options):
        return self.request("PATCH", target, **options)

    def delete(self, target, **options):
        return self.request("DELETE", target, **options)

    def pull(self, content, **options):
        """Pulls a placed blob, or a whole image (by its tag, if any), and checks every byte."""
        if not isinstance(content, Manifest):
            return self.start("GET", content, **options).verify(content)
        target = content.tag_path if content.tag else content
        self.start("GET", target, **options).verify(content)
        for part in content.children + content.blobs:
            self.pull(part, **options)

    def start_upload(self, name, **options):
        """Opens an upload and returns its location."""
        return self.post(f"/v2/{name}/blobs/uploads/", **options).expect(202).headers["Location"]

    def finish_upload(self, location, digest, headers=None, **options):
        """The closing PUT. Returns its Response."""
        return self.put(f"{location}{'&' if '?' in location else '?'}digest={digest}",
                        headers={"Content-Type": "application/octet-stream"} | (headers or {}),
                        **options)

    def put_manifest(self, name, manifest, tag=None, headers=None, **options):
        """Sends the manifest alone. Returns the Response."""
        return self.put(f"/v2/{name}/manifests/{tag or manifest.digest}", body=manifest.data,
                        headers={"Content-Type": manifest.media_type} | (headers or {}), **options)

    def push(self, name, content, tag=None, headers=None, **options):
        """Pushes a blob, or an image with all its parts, expecting success. Returns it placed."""
        if isinstance(content, Manifest):
            for part in content.children + content.blobs:
                self.push(name, part, headers=headers, **options)
            self.put_manifest(name, content, tag, headers, **options).expect(201)
            return content.at(name, tag)
        location = self.start_upload(name, headers=headers, **options)
        headers = {"Content-Length": str(content.size)} | (headers or {})
        self.finish_upload(location, content.digest, headers, body=content.chunks(),
                           **options).expect(201)
        return content.at(name)

    def disconnect_all(self):
        while self._opened:
            self._opened.pop()()

    def _track(self, sock):
        self._opened.append(sock.close)
        return sock
