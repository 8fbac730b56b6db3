"""Servers with zstd switched on."""

import pytest


@pytest.fixture
def make_cache(make_stowage):
    def make(upstream, settings=None, **config):
        entry = upstream.upstream(zstd=True, **(settings or {}))
        return make_stowage(upstreams={upstream.name: entry}, **config)

    return make


@pytest.fixture
def cache(make_cache, origin):
    return make_cache(origin)


@pytest.fixture
def local(make_stowage):
    return make_stowage(zstd_pushed=True)
