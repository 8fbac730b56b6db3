"""Rules for pushes hold wherever the images are kept."""

import pytest


@pytest.fixture(params=["disk", "bucket"])
def make_servers(request, make_stowage, bucket):
    """make_servers(**config) gives two replicas on one bucket, or one server on disk twice."""
    def make(*upstreams, s3=None, **config):
        if request.param == "disk":
            return [make_stowage(*upstreams, **config)] * 2
        settings = bucket.settings(**s3 or {})
        servers = [make_stowage(*upstreams, s3=settings, **config) for _ in range(2)]
        for server in servers:
            server.wait_for_log("bucket ready")
        return servers

    return make
