"""Servers that share a bucket."""

import contextlib

import pytest

from harness.s3 import Collector, StoreProxy


@pytest.fixture
def make_proxy(bucket, cleanup):
    return lambda **options: cleanup.enter_context(
        contextlib.closing(StoreProxy(bucket, **options)))


@pytest.fixture
def proxy(make_proxy):
    return make_proxy()


@pytest.fixture
def make_replica(bucket, make_stowage):
    """make_replica(*upstreams, via=proxy, s3={...}, **config) starts a server on the bucket."""
    def make(*upstreams, via=bucket, s3=None, **config):
        server = make_stowage(*upstreams, s3=via.settings(**s3 or {}), **config)
        server.wait_for_log("bucket ready")
        return server

    return make


@pytest.fixture
def replica(make_replica):
    return make_replica()


@pytest.fixture
def collector(make_replica, make_proxy):
    return Collector(make_replica, make_proxy())
