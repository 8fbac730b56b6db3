"""Real S3 stores, a small client for them, and a proxy that watches and disturbs requests."""

import contextlib
import datetime
import fcntl
import hashlib
import hmac
import http.client
import json
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from .client import Response
from .process import PATIENCE, Process, need, reserve_port, run
from .wire import Reply, Server

REGION = "test-1"
KEY, SECRET = "GK" + "0123456789abcdef01234567", "5ec7e7" * 10 + "abcd"
ROOT = "docker/registry/v2/"
SCHEDULE = "_stowage/schedule/"


def start_minio(folder, host="127.0.0.1"):
    """Returns the Process and its port."""
    with reserve_port(host) as holder:
        port = holder.getsockname()[1]
        process = Process(
            [need("minio"), "server", "--address", f"{host}:{port}", "--certs-dir",
             folder / "certs", folder / "data"], folder / "log",
            {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_SITE_REGION": REGION,
             "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"})
        process.wait_for_log("API: ")
    return process, port


def start_garage(folder):
    """Returns the Process and its port."""
    with reserve_port() as api, reserve_port() as rpc:
        port, rpc_port = api.getsockname()[1], rpc.getsockname()[1]
        (folder / "garage.toml").write_text(f"""
            metadata_dir = "{folder}/meta"
            data_dir = "{folder}/data"
            replication_factor = 1
            compression_level = "none"
            rpc_bind_addr = "127.0.0.1:{rpc_port}"
            rpc_public_addr = "127.0.0.1:{rpc_port}"
            rpc_secret = "{SECRET}"
            [s3_api]
            s3_region = "{REGION}"
            api_bind_addr = "127.0.0.1:{port}"
        """)
        garage = [need("garage"), "-c", folder / "garage.toml"]
        process = Process([*garage, "server"], folder / "log")
        process.wait_for_log("S3 API server listening")
    node = run(*garage, "node", "id", "-q").stdout.partition("@")[0]
    run(*garage, "layout", "assign", "-z", "test", "-c", "10G", node)
    run(*garage, "layout", "apply", "--version", 1)
    run(*garage, "key", "import", "--yes", KEY, SECRET)
    run(*garage, "key", "allow", "--create-bucket", KEY)
    return process, port


@contextlib.contextmanager
def _locked_record(path):
    with open(path, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        record = json.loads(file.read() or '{"users": 0}')
        yield record
        file.truncate(0)
        json.dump(record, file)


@contextlib.contextmanager
def shared_store(name, base):
    """A Store that pytest's workers share: the first starts it, and the last ends it."""
    with _locked_record(base / name) as record:
        if record["users"] == 0:
            folder = tempfile.mkdtemp(prefix=f"{name}-", dir=base)
            process, port = {"minio": start_minio, "garage": start_garage}[name](Path(folder))
            record.update(pid=process.popen.pid, port=port, folder=folder)
        record["users"] += 1
    yield Store(name, record["port"])
    with _locked_record(base / name) as record:
        record["users"] -= 1
        if record["users"] == 0:
            os.kill(record["pid"], signal.SIGKILL)
            shutil.rmtree(record["folder"], ignore_errors=True)


def texts(document, name):
    """The text of each element of that name."""
    return [element.text for element in ElementTree.fromstring(document).iter()
            if element.tag.rpartition("}")[2] == name]


class Store:
    """A running store. It can be reached from a test that has entered another namespace too."""

    def __init__(self, name, port, host="127.0.0.1"):
        self.name, self.host, self.port = name, host, port
        self.url = f"http://{host}:{port}"
        self._outside = ThreadPoolExecutor(1)
        self._outside.submit(int).result()

    def send(self, method, target, headers, body):
        connection = http.client.HTTPConnection(self.host, self.port)
        connection.sock = self._outside.submit(
            socket.create_connection, (self.host, self.port), PATIENCE).result()
        try:
            connection.request(method, target, body, headers)
            reply = connection.getresponse()
            return Response(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def request(self, method, path, query=None, body=b"", service="s3", headers=None):
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%SZ")
        scope = f"{now[:8]}/{REGION}/{service}/aws4_request"
        path, query = quote(path), urlencode(sorted((query or {}).items()), quote_via=quote)
        signed = {"host": f"{self.host}:{self.port}",
                  "x-amz-content-sha256": hashlib.sha256(body).hexdigest(), "x-amz-date": now}
        canonical = "\n".join([method, path, query, *(f"{k}:{v}" for k, v in signed.items()), "",
                               ";".join(signed), signed["x-amz-content-sha256"]])
        text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        key = f"AWS4{SECRET}".encode()
        for part in [*scope.split("/"), text]:
            key = hmac.digest(key, part.encode(), "sha256")
        authorization = (f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, "
                         f"SignedHeaders={';'.join(signed)}, Signature={key.hex()}")
        return self.send(method, f"{path}?{query}".rstrip("?"),
                         signed | {"authorization": authorization} | (headers or {}), body)

    def temporary_keys(self):
        """MinIO's own key, secret and session token."""
        reply = self.request("POST", "/", body=b"Action=AssumeRole&Version=2011-06-15",
                             service="sts",
                             headers={"content-type": "application/x-www-form-urlencoded"})
        return [texts(reply.expect(200).body, name)[0]
                for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")]


def blob_key(blob):
    algorithm, digits = blob.digest.split(":")
    return f"blobs/{algorithm}/{digits[:2]}/{digits}/data"


class Bucket:
    """A new bucket. Keys are relative to docker/registry/v2/."""

    def __init__(self, store):
        self.store, self.name = store, f"test-{os.urandom(6).hex()}"
        store.request("PUT", f"/{self.name}").expect(200)

    def settings(self, **settings):
        """The s3 section of a config."""
        return {"bucket": self.name, "endpoint": self.store.url, "region": REGION,
                "access_key": KEY, "secret_key": SECRET} | settings

    def request(self, method, key, body=b""):
        return self.store.request(method, f"/{self.name}/{ROOT}{key}", body=body)

    def has(self, blob):
        return self.request("HEAD", blob_key(blob)).status == 200

    def keys(self, prefix=""):
        found, query = [], {"list-type": 2, "prefix": ROOT + prefix}
        while True:
            page = self.store.request("GET", f"/{self.name}", query).expect(200).body
            found += [key.removeprefix(ROOT) for key in texts(page, "Key")]
            if texts(page, "IsTruncated") == ["false"]:
                return found
            query["continuation-token"] = texts(page, "NextContinuationToken")[0]

    def multipart_uploads(self, key):
        """The ids of those that are open. MinIO lists them only for a whole key."""
        query = {"uploads": "", "prefix": ROOT + key}
        return texts(self.store.request("GET", f"/{self.name}", query).expect(200).body, "UploadId")


def s3_error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>scripted</Message></Error>")


class StoreProxy(Server):
    """Passes requests on to a bucket's store, and keeps them in `log`.

    A request has `key`, which for a listing is its prefix. `hook(request, forward)` may answer in
    the store's place. The keys in `old` are listed as years old, until they are written again.
    """

    def __init__(self, bucket, old=None, **options):
        self.bucket, self.log, self.hook = bucket, [], None
        self.old = set() if old is None else old
        super().__init__(**options)

    def settings(self, **settings):
        return self.bucket.settings(endpoint=self.url, **settings)

    def age_everything(self):
        self.old.update(self.bucket.keys())

    def answer(self, request):
        request.key = request.query.get("prefix", request.path).partition(ROOT)[2]
        self.log.append(request)
        return self.hook(request, self.forward) if self.hook else self.forward(request)

    def forward(self, request):
        if request.method in ("PUT", "POST"):
            self.old.discard(request.key)
        del request.headers["Accept-Encoding"]  # a listing must stay readable
        reply = self.bucket.store.send(request.method, request.target, request.headers,
                                       request.body or None)
        request.size, request.body = len(request.body), b""
        body = reply.body
        if "list-type" in request.query:
            body = re.sub(f"(<Key>{ROOT}([^<]*)</Key><LastModified>)\\d+", self._age, reply.text)
        dropped = {"transfer-encoding", "connection", request.method != "HEAD" and "content-length"}
        return Reply(reply.status, body,
                     {k.title(): v for k, v in reply.headers.items() if k.lower() not in dropped})

    def _age(self, match):
        return match[1] + "2020" if match[2] in self.old else match[0]


class Collector:
    """A server that collects garbage when it is told to, by holding its look at the schedule."""

    def __init__(self, make_replica, proxy, **config):
        self.proxy, self.hook = proxy, None
        self._idle, self._go = threading.Event(), threading.Semaphore(0)
        proxy.bucket.request("PUT", SCHEDULE + "collected").expect(200)
        proxy.hook = self._intercept
        self.server = make_replica(via=proxy, s3={"gc_interval": "100ms"},
                                   limits={"upstream_timeout": "1h"} | config)

    def _intercept(self, request, forward):
        if request.key == SCHEDULE:
            self._idle.set()
            self._go.acquire()
            self.proxy.old.add(SCHEDULE + "collected")
        elif self.hook:
            return self.hook(request, forward)
        return forward(request)

    def run(self):
        assert self._idle.wait(PATIENCE)
        self._idle.clear()
        self._go.release()
        assert self._idle.wait(PATIENCE)
