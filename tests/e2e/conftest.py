"""Fixtures. Whatever one of them starts is stopped when the test ends."""

import contextlib
import itertools
import os
import shutil

import pytest

pytest.register_assert_rewrite("harness")

from harness import Authority, Namespace, Origin, Process, Registry, Stowage, runtimes  # noqa: E402
from harness.process import LONG  # noqa: E402
from harness.s3 import Bucket, shared_store  # noqa: E402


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


@pytest.fixture
def make_registry(cleanup, new_folder, ca):
    """make_registry(name, tls=..., users={...}, host=...) starts distribution."""
    def make(name="registry.test", tls=None, **options):
        if tls is True:
            tls = ca.issue(name.partition(":")[0], "localhost", options.get("host", "127.0.0.1"))
        registry = Registry(new_folder("registry"), name, tls, **options)
        cleanup.callback(registry.close)
        return registry.serve()

    return make


@pytest.fixture
def registry(make_registry):
    return make_registry()


@pytest.fixture(scope="session", params=["minio", "garage"] if LONG else ["minio"])
def store(request, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    with shared_store(request.param,
                      base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) as store:
        yield store


@pytest.fixture
def bucket(store):
    """A new, empty bucket."""
    return Bucket(store)


@pytest.fixture
def sealed(make_netns):
    """Moves the test, and all that it starts, into a Namespace that has only loopback.

    Every real client asks for this. `sealed.add_address` gives the host more addresses.
    """
    namespace = make_netns()
    with namespace.entered():
        yield namespace


@pytest.fixture(autouse=True)
def _seal_before_other_fixtures(request):
    if "sealed" in request.fixturenames:
        request.getfixturevalue("sealed")


def _daemon_maker(kind, cleanup, new_folder):
    def make(*arguments, start=True):
        daemon = kind(new_folder(kind.program), *arguments)
        cleanup.callback(lambda: _show_log(daemon.process))
        cleanup.callback(daemon.stop)
        return daemon.start() if start else daemon

    return make


@pytest.fixture
def make_containerd(sealed, cleanup, new_folder):
    """Each call starts another node with nothing on it."""
    return _daemon_maker(runtimes.Containerd, cleanup, new_folder)


@pytest.fixture
def containerd(make_containerd):
    return make_containerd()


@pytest.fixture
def make_dockerd(sealed, cleanup, new_folder):
    """make_dockerd({daemon.json settings}, start=True)"""
    return _daemon_maker(runtimes.Docker, cleanup, new_folder)


@pytest.fixture
def docker(make_dockerd):
    return make_dockerd()


@pytest.fixture
def make_podman(sealed, new_folder):
    return lambda: runtimes.Podman(new_folder("podman"))


@pytest.fixture
def podman(make_podman):
    return make_podman()


@pytest.fixture
def skopeo(sealed, new_folder):
    return runtimes.Skopeo(new_folder("skopeo"))


@pytest.fixture
def oras(sealed, new_folder):
    return runtimes.Oras(new_folder("oras"))


@pytest.fixture
def helm(sealed, new_folder):
    return runtimes.Helm(new_folder("helm"))


def _show_log(process):
    """pytest shows this with a failure, and drops it otherwise."""
    if process:
        print(f"--- {process.log_path}", *process.log.splitlines()[-40:], sep="\n")
