"""Servers that keep what is imported in the data folder, or in a bucket."""

import pytest


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.long)])
def make_server(request, make_stowage, bucket):
    """As make_stowage, once for each kind of storage."""
    def make(*upstreams, **config):
        if request.param == "disk":
            return make_stowage(*upstreams, **config)
        server = make_stowage(*upstreams, s3=bucket.settings(), **config)
        server.wait_for_log("bucket ready")
        return server

    return make
