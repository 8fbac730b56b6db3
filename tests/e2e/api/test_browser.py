"""The status page in Chromium, used by keyboard alone."""

import contextlib
import json
import re
import signal

import pytest

from harness import (
    BINARY, KIB, MIB, ROOT, Blob, Client, Namespace, Reply, basic, make_image, make_index, need,
    run, wait_until, write_htpasswd,
)
from harness.browser import Browser, Tab
from harness.fleet import Fleet
from harness.haproxy import start_haproxy
from harness.launch import accepts
from harness.oidc import Issuer

pytestmark = pytest.mark.release

MARKUP = "<marquee>boo</marquee>"
HOST, NODE = "192.0.2.1", "192.0.2.2"
HEALTH, ROLLOUT = "Is it working?", "Why is this rollout slow?"
DISK, SETUP = "What fills the disk?", "How do I point a node at it?"
PASSWORD = "pä$$ 'word"


@pytest.fixture(scope="module")
def network():
    """The browser's and the servers' machine, and a node beside it."""
    with contextlib.closing(Namespace()) as host, contextlib.closing(Namespace()) as node:
        host.link(node, [f"{HOST}/24"], [f"{NODE}/24"])
        yield host, node


@pytest.fixture(scope="module")
def browser(network, tmp_path_factory):
    with network[0].entered():
        browser = Browser(tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def sealed(network):
    with network[0].entered():
        yield network[0]


@pytest.fixture
def node(network):
    return network[1]


@pytest.fixture
def tab(sealed, browser):
    with contextlib.closing(Tab(browser)) as tab:
        yield tab
        print("--- the page", tab.text(), sep="\n")
        assert tab.evaluate("document.querySelector('marquee')") is None
        assert tab.faults() == []


@pytest.fixture
def auth(tmp_path):
    users = write_htpasswd(tmp_path / "users", {"ops": PASSWORD, "dev": PASSWORD})
    return {"htpasswd": users, "rules": [
        {"users": ["ops"], "allow": ["pull", "push", "admin"]},
        {"users": ["dev"], "repositories": ["origin.test/open/*"], "allow": ["pull"]},
    ]}


@pytest.fixture
def proxy(sealed, spawn, new_folder):
    """proxy(lines) starts an HAProxy on port 8080."""
    def start(lines):
        config = new_folder("haproxy") / "haproxy.cfg"
        config.write_text(f"""
            global
                maxconn 100
            listen registry
                mode http
                bind {HOST}:8080
                option forwardfor
                {lines}\n""")
        process = spawn(need("haproxy"), "-db", "-f", config)
        process.wait_for(lambda: accepts(Client(HOST, 8080)), "its port")

    return start


def sign_in(tab, user, password=PASSWORD):
    tab.await_text("User name")
    tab.fill("User name", user)
    tab.fill("Password", password)
    tab.press("Enter")


def copy_command(tab):
    tab.choose("Copy")
    tab.await_text("Copied")
    return tab.clipboard()


def run_on(node, command, root, **options):
    """Runs the page's command as it is, but for sudo and the folder that it writes to."""
    assert command.count("--write / ") == 1
    script = f"""PATH={BINARY.parent}:$PATH
                 sudo() {{ [[ $1 != --preserve-env=* ]] || shift; "$@"; }}
                 {command.replace("--write / ", f"--write {root} ")}"""
    return node.run("bash", "-c", script, **options)


def fits_a_phone(tab):
    tab.resize(340, 700)
    fits = tab.evaluate("""
        [document.documentElement, ...document.querySelectorAll("dialog, .scroll")]
        .every((element) => element.scrollWidth <= element.clientWidth)""")
    tab.resize(1200, 900)
    return fits


def image_names(tab):
    return tab.evaluate("[...document.querySelectorAll('#images tbody a')].map((a) => a.text)")


def await_images(tab, *names):
    wait_until(lambda: image_names(tab)[:len(names)] == list(names), f"the list to start {names}")


# Is it working?


def test_failing_pulls_and_a_lost_server_are_never_green(tab, stowage, origin):
    image = origin.add_image("team/app", layers=[MIB])
    for _ in range(4):
        stowage.pull(image)
    tab.open(stowage.url)
    tab.await_text(f"{HEALTH} Yes", "Bandwidth saved 3.0 MiB", "Hit rate 75%", "0 B/s to clients")

    origin.fail(500, "manifests", body={"errors": [{"message": MARKUP}]})
    stowage.get("/v2/origin.test/bad/manifests/v1").expect(502)
    tab.await_text("origin.test is down", within="#ask-health")
    tab.await_text("origin.test/bad:v1", MARKUP, within="#failures")
    assert fits_a_phone(tab)

    stowage.kill()
    tab.await_text("not live", f"{HEALTH} Unknown")
    assert re.search(r"The figures are from \d\d:\d\d:\d\d, \d+ s ago", tab.text("#stale"))

    origin.clear_faults()
    origin.hook(lambda _: Reply(200, b"<html>Blocked</html>", {"Content-Type": "text/html"}))
    stowage.serve()
    stowage.get("/v2/origin.test/other/manifests/v1").expect(502)
    tab.await_text("origin.test/other:v1", "Fix: look for a proxy", within="#failures")
    assert "Yes" not in tab.text("#ask-health") and tab.text("#link") == "live"


@pytest.mark.long
def test_throughput_counts_a_reply_that_has_not_ended(tab, stowage, origin):
    blob = origin.add_blob("team/model", 16 * MIB)
    origin.pause_at(blob, 8 * MIB)
    tab.open(f"{stowage.url}/#view=health")
    tab.await_text("0 B/s to clients")

    stowage.start_pull(blob).await_bytes(8 * MIB)
    tab.await_text("iB/s to clients", "Clients got 8.0 MiB", "8.0 MiB was fetched")


@pytest.mark.long
def test_a_server_that_hangs_is_not_live(tab, stowage):
    tab.open(stowage.url)
    wait_until(lambda: tab.text("#link") == "live")
    stowage.signal(signal.SIGSTOP)
    try:
        tab.await_text("The figures are from")
    finally:
        stowage.signal(signal.SIGCONT)
    wait_until(lambda: tab.text("#link") == "live")


# How do I point a node at it?


def test_the_command_of_an_empty_server_sets_up_a_node(tab, make_stowage, origin, node, new_folder):
    server = make_stowage(origin, listen="0.0.0.0:0", upstreams={"docker.io": origin.upstream()})
    tab.open(server.url)
    tab.await_text("Set up a node", f"--server https://{HOST}:{server.port}")
    assert fits_a_phone(tab)

    root, command = new_folder("node"), copy_command(tab)
    printed = run_on(node, command, root).stdout
    assert re.search(r"--fingerprint (\S+)", command)[1] in printed
    assert f"https://{HOST}:{server.port}" \
        in (root / "etc/containerd/certs.d/origin.test/hosts.toml").read_text()

    tab.tab_to("Container runtime")
    tab.press("ArrowDown")
    tab.await_text("First set default_upstream: docker.io")
    server.reload(default_upstream="docker.io")
    wait_until(lambda: "default_upstream" not in tab.text(), "the note to go")
    for runtime in ["docker", "k3s", "rke2", "crio", "podman", "buildkit"]:
        tab.await_text(f"node-config {runtime} ")
        run_on(node, tab.evaluate("command.textContent"), new_folder("node"))
        tab.press("ArrowDown")


@pytest.mark.long
def test_it_asks_for_an_address_that_it_cannot_know(tab, make_stowage, origin, node, auth,
                                                    new_folder):
    server = make_stowage(origin, listen=":0", auth=auth, env={"KUBERNETES_SERVICE_HOST": NODE})
    tab.open(server.url)
    sign_in(tab, "dev")
    tab.await_text("Enter an address that nodes reach")
    assert "node-config" not in tab.text()

    for typed, note in [("x;reboot", "Write HOST:PORT"), ("cache.test:5000", "does not cover"),
                        ("cache.test/path", "Write HOST:PORT"), ("localhost:1", "own machine")]:
        tab.fill("Address", typed)
        tab.await_text(note)
    for address in [f"http://{HOST}:{server.port}", f"https://{HOST}:{server.port}"]:
        tab.fill("Address", f" {address.removeprefix('https://')} ")
        tab.reload()
        tab.await_text(f"--server {address}", "auth.anonymous: pull")
        assert f"pulls through {address}" \
            in run_on(node, copy_command(tab), new_folder("node"), input=f"{PASSWORD}\n").stdout


# What fills the disk?


def test_the_list_is_sorted_searched_and_paged(tab, make_stowage, origin):
    server = make_stowage(upstreams={"docker.io": origin.upstream()},
                          retention=[{"repositories": ["ci/*"], "keep_last": 1}])
    server.pull(origin.add_image("library/ubuntu", "24.04", layers=[MIB]).at(
        "docker.io/library/ubuntu", "24.04"))
    small = server.push("many", make_image(), "t00")
    for number in range(1, 30):
        server.put_manifest("many", small, f"t{number:02}").expect(201)
    tab.open(server.url)
    tab.choose(DISK)
    tab.await_text("1 to 25 of 31 images", "2 repositories")
    await_images(tab, "docker.io/library/ubuntu:24.04")

    server.push("ci/build", make_image([2 * MIB]), "old")
    server.push("ci/build", make_image([64 * KIB]), "new")
    await_images(tab, "ci/build:old", "docker.io/library/ubuntu:24.04", "ci/build:new")
    assert fits_a_phone(tab)

    tab.fill("Search images", "many")
    tab.await_text("of 30 images")
    tab.choose("Image")
    await_images(tab, "many:t00")
    tab.tab_to("Next")
    tab.press("Enter")
    await_images(tab, "many:t25")
    tab.reload()
    tab.await_text("26 to 30 of 30 images", "Retention would free 2.0 MiB")
    await_images(tab, "many:t25")

    for pasted, name in [("docker pull ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
                         (f"{server.address}/ci/build:new", "ci/build:new")]:
        tab.fill("Search images", pasted)
        wait_until(lambda: image_names(tab) == [name], f"{pasted} to be found")


@pytest.mark.long
def test_search_finds_the_pages_own_pull_command(tab, make_stowage, make_origin):
    origin = make_origin("ported.test:5000")
    server = make_stowage(origin)
    origin.add_image("team/app")
    server.get("/v2/ported.test_5000/team/app/manifests/latest").expect(200)
    server.push("other", make_image(), "v1")
    tab.open(f"{server.url}/#view=setup")
    tab.await_text("Enter the address")
    tab.fill("Address", "balancer.test:8443")
    tab.choose(DISK)
    tab.choose("ported.test:5000/team/app:latest")
    command = copy_command(tab)
    assert command == "docker pull balancer.test:8443/ported.test_5000/team/app:latest"

    tab.press("Escape")
    tab.fill("Search images", command)
    tab.await_text("1 to 1 of 1 image", "ported.test:5000/team/app:latest")


@pytest.mark.long
def test_an_address_with_wrong_settings_still_shows_the_list(tab, stowage):
    stowage.push("app", make_image(), "v1")
    tab.open(f"{stowage.url}/#view=disk&sort=x&order=x&page=99&repositories=-1&image={MARKUP}")
    wait_until(lambda: tab.text("dialog .bad"), "an error")
    assert MARKUP in tab.text("dialog") and '"errors"' not in tab.text()
    tab.press("Escape")
    tab.await_text("1 to 1 of 1 image", "1 repository")


def test_an_image_opens_to_its_parts_and_a_command_that_pulls_it(tab, make_stowage, podman):
    server = make_stowage(listen="0.0.0.0:0")
    index = server.push("team/app", make_index(), "v1")
    native, = (child for child in index.children if child.platform == make_image().platform)
    server.push("team/app", make_image(
        [Blob(b"{}")], subject=index.descriptor(), artifactType="application/spdx+json"))
    server.push("team/odd", make_index([make_image(platform="<marquee>/boo")]), "v1")
    address = f"{HOST}:{server.port}"
    tab.open(f"http://{address}/#view=disk")

    tab.choose("team/app:v1")
    tab.await_text(index.digest, "linux/amd64", "linux/arm64", "SBOM", "zstd variant none",
                   index.children[0].layers[1].digest[:19], within="dialog")
    assert fits_a_phone(tab)
    tab.press("Escape")
    assert tab.focused() == "team/app:v1" and not tab.text("dialog")

    wait_until(lambda: "image=" not in tab.evaluate("location.hash"))
    tab.press("Enter")
    tab.reload()
    assert not tab.evaluate("isSecureContext")
    _, verb, reference = copy_command(tab).split()
    podman.trust(address, server.ca_file)
    podman(verb, reference)
    assert podman.image_id(reference) == native.config.digest


@pytest.mark.long
def test_an_image_names_its_zstd_variant(tab, make_stowage):
    server = make_stowage(zstd_pushed=True)
    server.push("app", make_index([make_image([2 * MIB])]), "v1")
    server.wait_for_log("zstd variant ready")
    tab.open(f"{server.url}/#view=disk&image=app:v1")
    tab.await_text("zstd variant sha256:", within="dialog")


# Why is this rollout slow?


def test_a_rollout_shows_every_download_and_who_sets_its_pace(tab, make_stowage, origin, node):
    server = make_stowage(origin, listen="0.0.0.0:0")
    image = origin.add_image("team/app", layers=[MIB] * 5)
    gates = [origin.pause_at(layer, 512 * KIB) for layer in image.layers]
    pulls = []
    for client in [server, server.client(host=HOST, netns=node)]:
        client.get(image.tag_path).expect(200)
        pulls += [client.start_pull(layer) for layer in image.layers]
    for pull in pulls:
        pull.await_bytes(512 * KIB)

    tab.open(server.url)
    tab.choose(ROLLOUT)
    tab.await_text("5 downloads", "10 clients waiting", "The upstream sets the pace",
                   "0 of 2 nodes done", *(layer.digest[:19] for layer in image.layers))
    tab.await_text("The upstream sets the pace of 2 of 2 pulls", within="#ask-rollout")
    tab.fill("Filter pulls", NODE)
    tab.await_text("1 of 2 pulls")
    tab.await_text("origin.test/team/app:latest", f"{NODE} running", "100% upstream",
                   within="#pulls")
    assert fits_a_phone(tab)

    for gate in gates:
        gate.open()
    for pull in pulls:
        pull.finish()
    tab.await_text("Nothing is being fetched", "2 of 2 nodes done")


@pytest.mark.long
def test_a_node_that_bypasses_the_cache_is_named(tab, stowage):
    for name, uses_cache in [("good", True), ("gpu-7", False)]:
        report = {"name": name, "runtime": "containerd", "uses_cache": uses_cache,
                  "reason": "ready" if uses_cache else "restart_needed", "detail": MARKUP}
        stowage.post("/api/v1/nodes", body=json.dumps(report).encode()).expect(200)
    tab.open(stowage.url)
    tab.await_text("1 node bypasses the cache", f"{SETUP} 1 of 2 nodes")
    tab.choose("Show")
    tab.await_text("gpu-7", "needs a restart", MARKUP, within="#nodes")
    assert "good" not in tab.text("#nodes")


@pytest.mark.long
def test_a_fleet_shows_its_members_and_their_rollout(tab, make_stowage, origin, tmp_path, cleanup):
    fleet = cleanup.enter_context(contextlib.closing(Fleet(make_stowage, tmp_path, 2, origin)))
    image = origin.add_image("team/app", layers=[MIB])
    for number, member in enumerate(fleet, 2):
        member.pull(image, source=f"127.0.0.{number}")
    tab.open(f"{fleet[0].url}/#view=rollout")
    tab.await_text("2 of 2 nodes done", "from peers", within="#rollouts")
    tab.await_text(f"{fleet.addresses[0]} this server", f"{fleet.addresses[1]} up")

    fleet[1].kill()
    tab.await_text(f"{fleet.addresses[1]} down", "1 member is down")


# Logins


def test_users_see_only_what_they_may_pull(tab, make_stowage, origin, auth):
    server = make_stowage(origin, auth=auth)
    for name in ["open/app", "secret/app"]:
        server.client(basic("ops", PASSWORD)).pull(origin.add_image(name))
    tab.open(f"{server.url}/#view=disk")
    sign_in(tab, "ops", "wrong")
    tab.await_text("Wrong user name or password")
    sign_in(tab, "ops")
    tab.await_text("ops (admin)", "secret/app:latest")

    tab.choose("Sign out")
    sign_in(tab, "dev")
    tab.await_text("open/app:latest", "1 repository")
    for question in [HEALTH, ROLLOUT, SETUP]:
        tab.choose(question)
        tab.await_text(question, within="[aria-current]")
    assert "secret/" not in tab.evaluate("document.body.textContent")


def test_a_changed_password_ends_the_session_and_locks_nobody_out(tab, make_stowage, origin, auth):
    server = make_stowage(auth=auth | {"anonymous": "pull", "token_ttl": "6s"},
                          upstreams={origin.name: origin.upstream(passthrough=True)})
    server.pull(origin.add_image("private"))
    tab.open(f"{server.url}/#view=disk")
    tab.await_text("No image yet")
    tab.choose("Sign in")
    sign_in(tab, "ops")
    tab.await_text("origin.test/private:latest")
    server.wait_for_log("method=GET path=/token status=200")  # the token was renewed

    write_htpasswd(auth["htpasswd"], {"ops": "another"})
    tab.await_text("You were signed out")
    assert "private" not in tab.evaluate("document.body.textContent")
    assert "wrong user name" not in server.log
    sign_in(tab, "ops", "another")
    tab.await_text("origin.test/private:latest")


@pytest.mark.long
def test_a_password_that_the_browser_keeps_is_not_repeated(tab, make_stowage, auth):
    write_htpasswd(auth["htpasswd"], {"ops": "old"})
    server = make_stowage(auth=auth)
    tab.open(f"http://ops:old@{server.address}/metrics")
    tab.await_text("stowage_")
    tab.open(f"{server.url}/#view=health")
    tab.await_text("ops (admin)")

    write_htpasswd(auth["htpasswd"], {"ops": PASSWORD})
    tab.await_text("You were signed out")
    assert server.log.count("wrong user name") == 1
    sign_in(tab, "ops")
    tab.await_text("ops (admin)")


@pytest.mark.long
def test_an_oidc_token_signs_in_and_sets_up_a_node(tab, make_stowage, ca, cleanup, node, tmp_path):
    issuer = cleanup.enter_context(contextlib.closing(Issuer(ca.issue())))
    server = make_stowage(listen=":0", auth={"oidc": [issuer.settings()], "rules": [
        {"issuer": "ci", "claims": {"sub": "job"}, "allow": ["pull"]}]})
    tab.open(server.url)
    sign_in(tab, "any", issuer.token())
    tab.await_text("ci:job")
    assert "pulls through" \
        in run_on(node, copy_command(tab), tmp_path, input=f"{issuer.token()}\n").stdout


@pytest.mark.long
def test_a_certificate_is_a_login_that_a_password_can_replace(tab, make_stowage, ca, auth, proxy,
                                                              node, new_folder):
    server = make_stowage(listen=":0", auth=auth, tls={"client_cas": [ca.cert]})
    folder, own = new_folder("client"), ca.issue("laptop.lan")
    for name in ["client.crt", "client.key"]:
        (folder / name).write_text(own.cert.read_text() + own.key.read_text())
    proxy(f"server stowage 127.0.0.1:{server.port} ssl verify none crt {folder}/client.crt")
    tab.open(f"http://{HOST}:8080/")
    tab.await_text("certificate:laptop.lan", "Sign in")
    assert "Sign out" not in tab.text()

    tab.fill("Address", f"{HOST}:{server.port}")
    assert "pulls through" in run_on(node, copy_command(tab), new_folder("node"), cwd=folder).stdout
    tab.choose("Sign in")
    sign_in(tab, "ops")
    tab.await_text("ops (admin)")
    tab.choose("Sign out")
    tab.await_text("certificate:laptop.lan")


# Proxies


def test_behind_haproxy(tab, make_stowage, origin, auth, spawn, cleanup, new_folder, node):
    keys = new_folder("keys")
    run(ROOT / "deploy/make-keys", keys, HOST)
    replicas = [make_stowage(origin, auth=auth | {"token_key_file": keys / "token.key"},
                             tls={"ca_cert": keys / "ca.crt", "ca_key": keys / "ca.key"})
                for _ in range(2)]
    start_haproxy(spawn, cleanup, new_folder("haproxy"), keys, replicas,
                  (r"(bind :5443( ssl .*))", rf"\1\n    bind {HOST}:8443\2"))
    tab.open(f"https://{HOST}:8443/")
    sign_in(tab, "ops")
    printed = run_on(node, copy_command(tab), new_folder("node"), input=f"{PASSWORD}\n").stdout
    assert f"pulls through https://{HOST}:8443" in printed

    for replica in replicas:
        replica.kill()
    tab.await_text("or a proxy before it, answers 503", "The figures are from")


@pytest.mark.parametrize("is_stripped", [False, pytest.param(True, marks=pytest.mark.long)],
                         ids=["passed on", "stripped"])
def test_under_a_path_prefix(tab, make_stowage, auth, proxy, is_stripped):
    server = make_stowage(auth=auth, path_prefix=None if is_stripped else "/my/registry")
    server.client(basic("ops", PASSWORD)).push("team/app", make_image(), "v1")
    stripping = r"""http-request replace-path /my/registry(.*) \1
                    http-request set-header X-Forwarded-Prefix /my/registry"""
    proxy(f"""http-request deny unless {{ path_beg /my/registry/ }}
              {stripping if is_stripped else ""}
              server stowage {server.address}""")

    tab.open(f"http://{HOST}:8080/my/registry/nothing/here")
    tab.await_text("Not Found No such route")
    tab.choose("Open the status page")
    sign_in(tab, "ops")
    tab.choose(DISK)
    tab.choose("team/app:v1")
    tab.await_text("Platforms and layers")
    tab.press("Escape")
    tab.choose(SETUP)
    tab.await_text("Enter the address")
