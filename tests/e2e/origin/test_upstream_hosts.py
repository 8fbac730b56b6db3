"""Reaching an upstream, and which hosts may be reached.

A test that needs names or addresses runs in a network namespace that has no way out.
"""

import select
import socket

import pytest

from harness import Authority, run, wait_until

# Public by its number. Here it is only ever an address of a sealed namespace's loopback device.
PUBLIC = "11.0.0.1"


def refusal(stowage, origin):
    """The message for a tag that the upstream's settings keep out of reach."""
    return stowage.get(origin.add_image("app").tag_path).expect(502).message


def test_an_untrusted_certificate_is_refused_with_the_setting_that_mends_it(make_origin,
                                                                            make_stowage):
    origin = make_origin(tls=True)
    stowage = make_stowage(upstreams={origin.name: {"url": origin.url}})

    assert "set `ca_file: " in refusal(stowage, origin)
    assert not origin.log


def test_a_certificate_for_another_name_is_refused(make_origin, make_stowage, ca):
    origin = make_origin(tls=ca.issue("another.test"))

    assert "is not trusted" in refusal(make_stowage(origin), origin)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_ca_file_adds_to_the_system_roots(make_origin, make_stowage, new_folder, variable):
    system = Authority(new_folder("roots"), "System CA")
    run("openssl", "rehash", system.folder)
    origin, storage = make_origin(tls=True), make_origin(tls=system.issue())
    origin.redirect_to(storage)
    roots = system.cert if variable == "SSL_CERT_FILE" else system.folder

    make_stowage(origin, env={variable: roots}).pull(origin.add_blob("app"))

    assert storage.log


def test_a_root_that_is_only_in_the_system_bundle_is_trusted(make_origin, make_stowage, ca):
    origin = make_origin(tls=True)
    mount = f'mount --bind {ca.cert} /etc/ssl/certs/ca-certificates.crt && exec "$@"'
    stowage = make_stowage(upstreams={origin.name: {"url": origin.url}},
                           prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])

    stowage.pull(origin.add_image("app"))


def test_skip_verify_warns_and_covers_only_the_registry(make_origin, make_stowage):
    origin, storage = make_origin(tls=True), make_origin(tls=True, host="127.0.0.2")
    stowage = make_stowage(upstreams={origin.name: {"url": origin.url, "skip_verify": True}})
    stowage.wait_for_log("warn.*skip_verify")

    stowage.pull(origin.add_image("app"))
    origin.redirect_to(storage)

    assert "is not trusted" in stowage.get(origin.add_blob("app")).expect(502).message
    assert not storage.log


@pytest.mark.parametrize("has_one", [False, True])
def test_a_missing_or_foreign_client_certificate_is_named(make_origin, make_stowage, ca, new_folder,
                                                          has_one):
    origin = make_origin(tls=True, client_ca=Authority(new_folder("other"), "Other CA").cert)
    identity = ca.issue("stowage")
    settings = {"client_cert": identity.cert, "client_key": identity.key} if has_one else {}

    stowage = make_stowage(upstreams={origin.name: origin.upstream(**settings)})

    # The reset that follows the server's alert may overtake it.
    wait_until(lambda: "set `client_cert: " in refusal(stowage, origin), timeout=10)


def test_a_client_certificate_is_shown_only_to_the_registry(make_origin, make_stowage, ca):
    origin = make_origin(tls=True, client_ca=ca.cert)
    storage = make_origin(tls=True, client_ca=ca.cert, host="127.0.0.2")
    identity = ca.issue("stowage")
    stowage = make_stowage(upstreams={
        origin.name: origin.upstream(client_cert=identity.cert, client_key=identity.key)})

    stowage.pull(origin.add_image("app"))
    origin.redirect_to(storage, "manifests")
    stowage.get(origin.add_image("other").tag_path).expect(502)

    assert origin.log[0].peer_cert["subjectAltName"] == (("DNS", "stowage"),)
    assert storage.connections and not storage.log


@pytest.mark.parametrize("server", ["scripted", "distribution"])
@pytest.mark.parametrize("tls, wrong", [(None, "https"), (True, "http")])
def test_the_wrong_scheme_is_named_with_the_line_that_mends_it(make_origin, make_registry,
                                                               make_stowage, server, tls, wrong):
    upstream = (make_origin if server == "scripted" else make_registry)(tls=tls)
    stowage = make_stowage(upstreams={upstream.name: {"url": f"{wrong}://{upstream.address}"}})

    message = stowage.get(f"/v2/{upstream.name}/app/manifests/latest").expect(502).message

    assert f"set `url: {upstream.url}`" in message
    stowage.wait_for_log(f"upstream failed.*url: {upstream.url}")


def test_resolve_stands_in_for_dns(sealed, make_origin, make_stowage):
    origin = make_origin(tls=True)
    stowage = make_stowage(upstreams={origin.name: origin.upstream(
        url=f"https://origin.test:{origin.port}", resolve=["::1", "127.0.0.1"])})

    stowage.pull(origin.add_image("app"))

    assert origin.log[0].headers["Host"] == f"origin.test:{origin.port}"
    assert origin.connections == 1


def test_an_ipv6_address_can_be_the_host(sealed, make_origin, make_stowage):
    origin = make_origin(tls=True, host="::1")

    make_stowage(origin).pull(origin.add_image("app"))


@pytest.mark.parametrize("dead, live", [("ipv6", "127.0.0.1"), ("ipv4", "::1")])
@pytest.mark.parametrize("source", ["dns", "resolve"])
def test_a_dead_address_family_is_passed_over(sealed, make_origin, make_stowage, dead, live,
                                              source):
    origin = make_origin(host=live)
    sealed.write_etc("hosts", "::1 origin.test\n127.0.0.1 origin.test\n")
    sealed.write_etc("gai.conf", "precedence ::ffff:0:0/96 100\n" if dead == "ipv4" else "")
    sealed.run("nft", "-f", "-", input=f"""table inet test {{
        chain in {{
            type filter hook input priority 0;
            meta nfproto {dead} tcp dport {origin.port} counter drop
        }}
    }}""")
    settings = {"url": f"http://origin.test:{origin.port}"}
    if source == "resolve":
        settings["resolve"] = sorted(["127.0.0.1", "::1"], key=lambda address: address == live)
    stowage = make_stowage(upstreams={origin.name: settings}, netns=sealed)

    stowage.pull(origin.add_blob("app"))

    # The kernel repeats a SYN after one second, so a single one shows that it cost less.
    assert "counter packets 1 " in sealed.run("nft", "list", "ruleset").stdout


def test_a_dead_address_is_passed_over(sealed, make_origin, make_stowage):
    origin = make_origin(host="127.0.0.3")
    sealed.run("nft", "-f", "-", input="""table inet test {
        chain in {
            type filter hook input priority 0;
            ip daddr 127.0.0.2 counter drop
        }
    }""")
    stowage = make_stowage(netns=sealed, upstreams={origin.name: {
        "url": f"http://origin.test:{origin.port}", "resolve": ["127.0.0.2", "127.0.0.3"]}})

    stowage.pull(origin.add_blob("app"))

    assert "counter packets 1 " in sealed.run("nft", "list", "ruleset").stdout


@pytest.fixture
def dns_host(sealed, make_origin, make_stowage):
    """An origin that /etc/hosts names, and a Stowage whose name server is at 127.0.0.1."""
    origin = make_origin()
    sealed.write_etc("hosts", "127.0.0.1 origin.test\n")
    sealed.write_etc("nsswitch.conf", "hosts: files dns\n")
    sealed.write_etc("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    origin.url = f"http://origin.test:{origin.port}"
    return origin, make_stowage(origin, netns=sealed, limits={"upstream_timeout": "2s"})


@pytest.fixture
def silent_dns(sealed):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        yield server


def pull_until(stowage, origin, condition):
    """Pulls over new connections until `condition()` holds, and then once more."""
    def pull():
        held = condition()
        origin.stop()
        origin.start()
        stowage.pull(origin.add_blob("app"))
        return held

    wait_until(pull, "a lookup")


def test_the_last_address_is_used_when_dns_fails(dns_host, sealed):
    origin, stowage = dns_host
    stowage.pull(origin.add_blob("app"))

    sealed.write_etc("hosts", "")

    pull_until(stowage, origin, lambda: "using the last known addresses" in stowage.log)


def test_the_last_address_is_used_when_dns_hangs(dns_host, sealed, silent_dns):
    origin, stowage = dns_host
    stowage.pull(origin.add_blob("app"))

    sealed.write_etc("hosts", "")

    pull_until(stowage, origin, lambda: select.select([silent_dns], [], [], 0)[0])


@pytest.mark.parametrize("damage", [b"", b"\nbad line\n\xff\n\norigin.test 127.0.0"])
def test_the_last_address_outlives_a_restart(dns_host, sealed, silent_dns, damage):
    origin, stowage = dns_host
    file = stowage.data_dir / "dns-cache"
    stowage.pull(origin.add_blob("app"))
    wait_until(file.exists)
    stowage.stop()

    file.write_bytes(file.read_bytes() + damage)
    sealed.write_etc("hosts", "")

    stowage.serve().pull(origin.add_blob("app"))


def test_a_hung_lookup_holds_up_neither_the_reply_nor_the_exit(dns_host, sealed, silent_dns):
    origin, stowage = dns_host
    sealed.write_etc("hosts", "")

    reply = stowage.get(origin.add_image("app").tag_path)

    assert "DNS to resolve origin.test" in reply.expect(504).message
    stowage.stop()


def test_a_host_that_moves_is_followed(dns_host, sealed, make_origin):
    origin, stowage = dns_host
    stowage.pull(origin.add_blob("app"))
    moved = make_origin(host="127.0.0.2", port=origin.port)

    sealed.write_etc("hosts", "127.0.0.2 origin.test\n")

    image = moved.add_image("app")
    wait_until(lambda: origin.drop_connections() or stowage.head(image.tag_path).status == 200)


def test_repositories_is_an_allow_list(origin, make_stowage):
    stowage = make_stowage(upstreams={origin.name: origin.upstream(repositories=["team/*"])})

    reply = stowage.get(origin.add_image("teammate/app").tag_path)

    assert "`repositories`" in reply.expect(404).message and not origin.log
    stowage.pull(origin.add_image("team/deep/app"))


def test_ns_is_sent_only_to_a_mirror(origin, make_stowage):
    stowage = make_stowage(upstreams={"*.test": origin.upstream(),
                                      origin.address: origin.upstream()})
    blob = origin.add_blob("app")

    for host in ("a.test", "b.test", origin.address):
        stowage.get(f"/v2/app/blobs/{blob.digest}?ns={host}").expect(200)

    assert {request.query.get("ns") for request in origin.log} == {"a.test", "b.test", None}


@pytest.fixture
def patterned(sealed, make_origin, make_stowage, ca):
    """A Stowage that admits *.pkg.test, and such a host at a public address."""
    sealed.add_address(PUBLIC)
    sealed.write_etc("hosts", f"{PUBLIC} us.pkg.test\n127.0.0.1 inside.pkg.test\n"
                              f"127.0.0.1 both.pkg.test\n{PUBLIC} both.pkg.test\n")
    sealed.write_etc("host.conf", "multi on\n")
    origin = make_origin("us.pkg.test", host=PUBLIC, port=443,
                         tls=ca.issue("us.pkg.test", "both.pkg.test", PUBLIC))
    return origin, make_stowage(netns=sealed, upstreams={"*.pkg.test": {"ca_file": ca.cert}})


def test_a_pattern_admits_a_public_host(patterned):
    origin, stowage = patterned
    origin.require_token(issuer=origin).realm = "https://us.pkg.test/token"

    stowage.pull(origin.add_image("app"))

    assert "ns" not in origin.log[0].query
    stowage.get("/v2/app/manifests/latest?ns=us.other.test").expect(404)


def test_a_pattern_never_dials_a_private_address(patterned, make_origin):
    origin, stowage = patterned
    inside = make_origin("inside.pkg.test", tls=True, port=443)

    message = refusal(stowage, inside)
    stowage.pull(origin.add_blob("app").at("both.pkg.test/app"))

    assert "not at a public address" in message and '`"inside.pkg.test": {}`' in message
    assert inside.connections == 0


@pytest.mark.parametrize("step", ["redirect", "token"])
@pytest.mark.parametrize("host, tls, spelling", [
    ("127.0.0.1", True, "inside.pkg.test"),
    ("127.0.0.1", True, "[::ffff:127.0.0.1]"),
    (PUBLIC, None, PUBLIC),
])
def test_a_pattern_host_cannot_lead_inside_or_to_plain_http(patterned, make_origin, step, host, tls,
                                                            spelling):
    origin, stowage = patterned
    target = make_origin("inside.pkg.test", tls=tls, host=host)
    target.url = target.url.replace(host, spelling)
    if step == "redirect":
        origin.redirect_to(target)
    else:
        origin.require_token(issuer=target)

    assert "a pattern requires" in stowage.get(origin.add_blob("app")).expect(502).message
    assert target.connections == 0


def test_a_pattern_keeps_the_256_hosts_last_used(origin, make_stowage):
    origin.require_basic("robot", "s3cret")
    stowage = make_stowage(upstreams={
        "*.test": origin.upstream(username="robot", password="s3cret")})

    def is_remembered(number):
        """A host that is remembered sends its login without waiting to be challenged."""
        start = len(origin.log)
        stowage.get(f"/v2/app/manifests/latest?ns=h{number}.test").expect(404)
        return origin.log[start].status != 401

    assert not any(is_remembered(number) for number in range(300))
    assert is_remembered(299) and is_remembered(100) and not is_remembered(0)
