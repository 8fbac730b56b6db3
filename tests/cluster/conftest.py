"""All tests share one cluster. Those marked `long` are left out of a default scripts/test."""

import contextlib
import itertools
import shutil

import pytest

pytest.register_assert_rewrite("harness", "rig")

from harness import BINARY, need  # noqa: E402
from rig.cluster import Cluster  # noqa: E402
from rig.images import Registries  # noqa: E402
from rig.release import Release  # noqa: E402

_namespaces = (f"cache{number}" for number in itertools.count(1))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed and "cluster" in item.funcargs:
        report.sections.append(("cluster", item.funcargs["cluster"].describe()))


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    for program in "etcd", "helm", "kube-apiserver", "kubectl", "kubelet":
        need(program)
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder)
        cluster.boot()
        cluster.registries = Registries(stack, folder, cluster.ca)
        cluster.registries.add_stowage("stowage", BINARY)
        cluster.await_ready()
        yield cluster
    if not request.session.testsfailed:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def registries(cluster):
    return cluster.registries


@pytest.fixture(scope="session")
def node1(cluster):
    return cluster.nodes[0]


@pytest.fixture(scope="session")
def node2(cluster):
    return cluster.nodes[1]


@pytest.fixture(autouse=True)
def _clear_faults(registries):
    yield
    registries.upstream.clear_faults()


@pytest.fixture(scope="session")
def new_release(cluster):
    """`with new_release() as release` gives one that is not installed yet. One at a time."""
    return lambda namespace=None: contextlib.closing(
        Release(cluster, namespace or next(_namespaces)))


@pytest.fixture
def release(new_release):
    with new_release() as release:
        yield release
