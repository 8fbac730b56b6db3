"""Fixtures. Whatever one of them starts is stopped when the test ends."""

import contextlib
import itertools
import shutil

import pytest

pytest.register_assert_rewrite("harness")

from harness import Authority, Namespace, Origin, Process, Stowage  # noqa: E402


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    if (yield).get_result().failed:
        item.has_failed = True


@pytest.fixture
def cleanup(request, tmp_path):
    """An ExitStack that unwinds after the test. Only a failed test leaves its files behind."""
    with contextlib.ExitStack() as stack:
        yield stack
    if not hasattr(request.node, "has_failed"):
        shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def new_folder(tmp_path):
    """new_folder(label) makes a folder of the test's own."""
    serial = itertools.count(1)

    def make(label):
        folder = tmp_path / f"{label}{next(serial)}"
        folder.mkdir()
        return folder

    return make


@pytest.fixture(scope="session")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ca"))


@pytest.fixture
def make_netns(cleanup):
    return lambda: cleanup.enter_context(contextlib.closing(Namespace()))


@pytest.fixture
def spawn(cleanup, new_folder):
    """spawn(*argv, env=...) starts a background Process."""
    def start(*argv, **options):
        process = Process(argv, new_folder("process") / "log", **options)
        cleanup.callback(_show_log, process)
        cleanup.callback(process.kill)
        return process

    return start


@pytest.fixture
def origins():
    return []


@pytest.fixture
def make_origin(cleanup, origins, ca):
    """make_origin(name, tls=..., host=..., netns=...); tls=True takes a certificate from `ca`."""
    def make(name="origin.test", tls=None, **options):
        if tls is True:
            tls = ca.issue(name.partition(":")[0], "localhost", options.get("host", "127.0.0.1"))
        origin = Origin(name, tls=tls, **options)
        origins.append(origin)
        cleanup.callback(origin.close)
        cleanup.callback(origin.clear_faults)
        return origin

    return make


@pytest.fixture
def origin(make_origin):
    return make_origin()


@pytest.fixture
def make_stowage(cleanup, new_folder, origins):
    """make_stowage(*upstreams, **config) starts a server.

    Each positional argument, an origin or a registry, becomes an entry of `upstreams`. Keywords
    are top-level config keys, but for Stowage's env, prefix, args and netns, and start=False.
    """
    def finish(server):
        # A download held at a gate would keep the server draining.
        for origin in origins:
            origin.clear_faults()
        try:
            server.close()
        finally:
            _show_log(server.process)

    def make(*upstreams, start=True, env=None, prefix=(), args=(), netns=None, **config):
        config["upstreams"] = {u.name: u.upstream() for u in upstreams} \
            | config.get("upstreams", {})
        server = Stowage(new_folder("stowage"), config, env, prefix, args, netns)
        cleanup.callback(finish, server)
        return server.serve() if start else server

    return make


@pytest.fixture
def stowage(make_stowage, origin):
    """A server with default settings and `origin` as its only upstream."""
    return make_stowage(origin)


def _show_log(process):
    """pytest shows this with a failure, and drops it otherwise."""
    if process:
        print(f"--- {process.log_path}", *process.log.splitlines()[-40:], sep="\n")
