"""A bucket that is down, misconfigured or unsafe."""

import email.utils
import re
import time

import pytest

from harness import Reply, make_image
from harness.s3 import KEY, REGION, SECRET, s3_error


def assert_refuses_pushes(server, reason):
    """The same reason is in the log, in the reply to a push, and in doctor's report."""
    server.wait_for_log(f"bucket unusable.*{reason}")
    reply = server.post("/v2/app/blobs/uploads/").expect(503)
    assert re.search(reason, reply.message)
    done = server.command("doctor", f"{server.address}/app:v1")
    assert done.returncode == 1 and re.search(reason, " ".join(done.stdout.split())), done.stdout
    assert SECRET not in server.log + reply.text + done.stdout


@pytest.mark.parametrize("setting, reason", [
    ({"access_key": KEY[:-1] + "f"}, "does not know the access key from s3.access_key"),
    ({"secret_key": SECRET[::-1]}, "the secret key for the bucket .* is wrong"),
    ({"region": "elsewhere"}, "is not in the region elsewhere"),
    ({"bucket": "no-such-bucket"}, "has no bucket named no-such-bucket"),
])
def test_a_wrong_setting_is_named(bucket, make_stowage, setting, reason):
    server = make_stowage(s3=bucket.settings(**setting))
    assert_refuses_pushes(server, reason)
    assert re.search(reason, server.get("/v2/app/manifests/v1").expect(503).message)
    if "region" in setting and bucket.store.name == "minio":
        assert f"set s3.region to {REGION}" in server.log


def test_a_wrong_clock_is_named(make_stowage, proxy):
    def store_is_two_days_ahead(request, forward):
        if "x-amz-date" in request.headers:
            request.headers.replace_header(
                "x-amz-date", time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() - 172800)))
        reply = forward(request)
        reply.headers["Date"] = email.utils.formatdate(time.time() + 172800, usegmt=True)
        return reply

    proxy.hook = store_is_two_days_ahead
    assert_refuses_pushes(make_stowage(s3=proxy.settings()), "clock is 2880 minutes behind")


@pytest.mark.parametrize("fault, reason", [
    ("listing", "gives listings that are out of date"),
    ("read", "does not give back what was just written"),
    ("expiry", "accepts a signed request after it has expired"),
    ("console", "is not what S3 sends"),
])
def test_an_unsafe_store_is_only_read(bucket, make_stowage, proxy, replica, fault, reason):
    def misbehave(request, forward):
        if "probes" not in request.key:
            return forward(request)
        if fault == "listing" and "list-type" in request.query:
            return Reply(200,
                         "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>")
        if fault == "read" and request.body == b"second":
            return Reply(200)
        if fault == "expiry" and request.method == "DELETE":
            return Reply(bucket.request("DELETE", request.key).status)
        return Reply(200, "<html></html>") if fault == "console" else forward(request)

    image = replica.push("app", make_image(), "v1")
    proxy.hook = misbehave
    server = make_stowage(s3=proxy.settings())
    assert_refuses_pushes(server, reason)
    server.delete(image).expect(503)
    server.pull(image)


@pytest.mark.parametrize("outage", ["refuses", "fails", "silent"])
def test_what_is_cached_pulls_while_the_bucket_is_down(make_replica, origin, proxy,
                                                       replica, outage):
    server = make_replica(origin, via=proxy, default_upstream=origin.name,
                          limits={"upstream_timeout": "2s"})
    cached, uncached = (replica.push("app", make_image(), tag) for tag in ("v1", "v2"))
    deleted = replica.push("app", make_image(), "deleted")
    upstream = origin.add("library", make_image(), "v1").at("library", "v1")
    for image in cached, deleted, upstream:
        server.pull(image)
        for blob in image.blobs:
            server.wait_until_stored(blob)
    replica.delete(deleted.tag_path).expect(202)
    server.get(deleted.tag_path).expect(404)

    if outage == "refuses":
        proxy.stop()
    else:
        proxy.hook = lambda request, _: \
            request.await_hangup() if outage == "silent" else s3_error(500, "InternalError")
    server.pull(cached)
    server.pull(upstream)
    server.head(cached.layers[0]).expect(200)
    assert server.get(f"/v2/app/referrers/{cached.digest}").expect(200).json()["manifests"] == []
    assert "is unavailable" in server.post("/v2/app/blobs/uploads/").expect(503).message
    server.get("/readyz").expect(200)
    if outage != "silent":
        server.get(uncached.tag_path).expect(503)
        server.get(deleted.tag_path).expect(503)
        server.put_manifest("app", cached, "again").expect(503)
        assert server.get("/v2/app/tags/list").expect(200).json()["tags"] == ["v1"]
        server.restart().pull(cached)

    proxy.hook = None
    if outage == "refuses":
        proxy.start()
    server.pull(uncached)
    replica.pull(server.push("app", make_image(), "v3"))


def test_a_bucket_over_tls_needs_its_ca(ca, make_proxy, make_replica, make_stowage):
    proxy = make_proxy(tls=ca.issue("localhost", "127.0.0.1"))
    make_stowage(s3=proxy.settings()).wait_for_log("bucket unusable.*set s3.ca_file")
    server = make_replica(via=proxy, s3={"ca_file": proxy.tls.ca})
    server.pull(server.push("app", make_image(), "v1"))
