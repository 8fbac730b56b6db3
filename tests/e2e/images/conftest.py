import pytest


@pytest.fixture(params=["disk", "bucket"])
def make_server(request, make_stowage, bucket):
    """make_stowage, for a server that keeps pushed images on disk and for one with a bucket."""
    s3 = bucket.settings() if request.param == "bucket" else None

    def make(*upstreams, **config):
        server = make_stowage(*upstreams, **config, **{"s3": s3} if s3 else {})
        if s3:
            server.wait_for_log("bucket ready")
        server.in_bucket = bool(s3)
        return server

    return make
