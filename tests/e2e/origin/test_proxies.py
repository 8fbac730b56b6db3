"""Upstreams behind real proxies. Every test runs in a network namespace of its own."""

import itertools

import pytest

from harness import MIB
from harness.proxies import PASSWORD, Proxy

NAMES = ["origin.test", "auth.test", "cdn.store.test", "other.test", "forbidden.test"]
KINDS = ["http", "https", "socks5"]


@pytest.fixture
def make_proxy(sealed, spawn, new_folder, ca):
    sealed.write_etc("hosts", f"127.0.0.1 localhost {' '.join(NAMES)}\n")
    ports = itertools.count(3128)
    return lambda kind="http": Proxy(spawn, sealed, new_folder("proxy"), kind, next(ports),
                                     ca.issue())


@pytest.fixture
def named(sealed, make_origin):
    """An origin whose URL has its name: the environment's proxy is never used for loopback."""
    def make(name="origin.test", tls=True):
        origin = make_origin(name, tls=tls)
        origin.url = origin.url.replace("127.0.0.1", name)
        return origin

    return make


@pytest.fixture
def three_hosts(named):
    """A registry, its token service and its blob storage."""
    origin, auth, cdn = named(), named("auth.test"), named("cdn.store.test")
    origin.require_token(issuer=auth)
    origin.redirect_to(cdn)
    return origin, auth, cdn


@pytest.mark.parametrize("tls", [True, None], ids=["tls", "plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_one_upstream_takes_its_proxy_and_another_goes_direct(make_proxy, named, make_stowage, ca,
                                                              sealed, kind, tls):
    proxy, far, near = make_proxy(kind), named(tls=tls), named("other.test", tls)
    stowage = make_stowage(upstreams={
        far.name: far.upstream(proxy=proxy.url(), ca_file=ca.cert),
        near.name: near.upstream(proxy="none"),
    }, env={"HTTP_PROXY": proxy.url(), "HTTPS_PROXY": proxy.url()}, netns=sealed)

    stowage.pull(far.add_image("app", layers=[2 * MIB]))
    stowage.pull(near.add_image("app"))

    assert proxy.carried(far) and not proxy.carried(near)
    assert not far.requests(lambda request: "Proxy-Authorization" in request.headers)


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
def test_the_environments_proxy_serves_registry_token_and_redirect(make_proxy, three_hosts,
                                                                   make_stowage, variable):
    """The third incident: this Stowage can resolve none of the names, and does not need to."""
    proxy = make_proxy()
    stowage = make_stowage(three_hosts[0], env={variable: proxy.url()})

    stowage.pull(three_hosts[0].add_image("pause"))

    assert [proxy.carried(host) for host in three_hosts] == [True, True, True]


@pytest.mark.parametrize("no_proxy, carried", [
    ("auth.test", [True, False, True]),
    ("10.0.0.0/8, *.store.test", [True, True, False]),
    ("ORIGIN.test:{port},auth.test:{port}", [False, True, True]),
    ("*", [False, False, False]),
])
def test_no_proxy_is_decided_for_each_hop(make_proxy, three_hosts, make_stowage, sealed, no_proxy,
                                          carried):
    proxy, origin = make_proxy(), three_hosts[0]
    stowage = make_stowage(origin, netns=sealed, env={
        "HTTPS_PROXY": proxy.url(), "no_proxy": no_proxy.format(port=origin.port)})

    stowage.pull(origin.add_image("app"))

    assert [proxy.carried(host) for host in three_hosts] == carried


def test_variables_are_read_as_go_reads_them(make_proxy, named, make_stowage, sealed):
    proxy, plain, secure = make_proxy(), named(tls=None), named("other.test")
    stowage = make_stowage(plain, secure, netns=sealed, env={
        "HTTP_PROXY": proxy.url().removeprefix("http://"),
        "http_proxy": proxy.url("wrong"),
        "ALL_PROXY": proxy.url(),
    })

    stowage.pull(plain.add_image("app"))
    stowage.pull(secure.add_image("app"))

    assert proxy.carried(plain) and not proxy.carried(secure)


def test_loopback_takes_only_a_proxy_that_is_configured(make_proxy, make_origin, make_stowage):
    proxy, exempt, told = make_proxy(), make_origin(), make_origin("other.test")
    stowage = make_stowage(exempt, upstreams={told.name: told.upstream(proxy=proxy.url())},
                           env={"HTTP_PROXY": proxy.url()})

    stowage.pull(exempt.add_blob("app"))
    stowage.pull(told.add_blob("app"))

    assert proxy.carried(told) and not proxy.carried(exempt)


def test_the_proxy_is_asked_for_the_resolve_address(make_proxy, named, make_stowage):
    proxy, origin = make_proxy(), named("in-no-dns.test")
    stowage = make_stowage(upstreams={
        origin.name: origin.upstream(proxy=proxy.url(), resolve=["127.0.0.1"])})

    stowage.pull(origin.add_blob("app"))

    assert proxy.carried(origin)


@pytest.mark.parametrize("password", ["wrong-secret", None])
@pytest.mark.parametrize("kind, tls", [("http", True), ("socks5", True), ("http", None)])
def test_a_proxy_that_refuses_the_login_is_named(make_proxy, named, make_stowage, kind, tls,
                                                 password):
    proxy, origin = make_proxy(kind), named(tls=tls)
    stowage = make_stowage(upstreams={origin.name: origin.upstream(proxy=proxy.url(password))})

    message = stowage.get(origin.add_image("app").tag_path).expect(502).message

    assert f"the proxy 127.0.0.1:{proxy.port}" in message and "login" in message
    assert "set `proxy: " in message
    assert "wrong-secret" not in message + stowage.log
    assert not origin.log


@pytest.mark.parametrize("kind, host, cause", [
    ("http", "forbidden.test", "forbids this destination"),
    ("https", "origin.test", "has a certificate that no `ca_file` vouches for"),
])
def test_other_objections_of_a_proxy_are_named(make_proxy, named, make_stowage, kind, host, cause):
    proxy, origin = make_proxy(kind), named(host)
    stowage = make_stowage(upstreams={
        host: {"url": origin.url, "skip_verify": True, "proxy": proxy.url()}})

    message = stowage.get(origin.add_image("app").tag_path).expect(502).message

    assert cause in message
    assert PASSWORD not in message + stowage.log


def test_a_pattern_host_that_looks_private_is_not_sent_to_the_proxy(make_proxy, named, make_stowage,
                                                                    sealed, ca):
    proxy, origin = make_proxy(), named()
    stowage = make_stowage(netns=sealed,
                           upstreams={"*": {"proxy": proxy.url(), "ca_file": ca.cert}})

    reply = stowage.get(f"/v2/app/manifests/latest?ns=origin.test:{origin.port}")
    assert "not at a public address" in reply.expect(502).message
    for host in ("localhost", "127.0.0.1"):  # these mean Stowage itself
        stowage.get(f"/v2/app/manifests/latest?ns={host}:{origin.port}").expect(404)
    assert origin.connections == 0


def test_a_pattern_host_that_only_the_proxy_can_resolve_is_served(make_proxy, named, make_stowage,
                                                                  ca):
    proxy, origin = make_proxy(), named()
    stowage = make_stowage(upstreams={"*": {"proxy": proxy.url(), "ca_file": ca.cert}})

    stowage.pull(origin.add_image("app").at(f"origin.test_{origin.port}/app", "latest"))

    assert proxy.carried(origin)
