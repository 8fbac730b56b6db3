"""What gets installed, and that it serves. Tests marked `package` need the Debian mirror."""

import configparser
import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from harness import (
    BINARY, MIB, ROOT, Client, make_image, need, run, run_stowage, wait_until,
)
from harness.launch import await_server

pytestmark = pytest.mark.release

BUILD = BINARY.parents[2]
BUILD_TIME = 1200  # seconds, for a build on a small and busy machine


def install(folder):
    """Returns where the prefix has landed."""
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder)
    return next(folder.rglob("bin/stowage")).parents[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return install(tmp_path_factory.mktemp("installed"))


@pytest.fixture(scope="module")
def flags():
    """{command: its flags}, as --help has them."""
    commands = re.findall(r"^  ([a-z][a-z0-9-]*) ", run_stowage("--help").stdout, re.MULTILINE)
    assert "serve" in commands
    return {command: set(re.findall(r"^  (--[a-z-]+)", run_stowage(command, "--help").stdout,
                                    re.MULTILINE)) for command in commands}


def read_unit(prefix):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(prefix / "lib/systemd/system/stowage.service")
    return unit["Service"]


def serves_a_pull(spawn, origin, folder, *command):
    env = {"STOWAGE_LISTEN": "127.0.0.1:0", "STOWAGE_UPSTREAMS": origin.url,
           "STOWAGE_DEFAULT_UPSTREAM": origin.address, "STATE_DIRECTORY": folder / "state"}
    process = spawn(*command, env=env, cwd=folder)
    server = await_server(process, timeout=BUILD_TIME)
    server.pull(origin.add_image("team/app").at("team/app", "latest"))
    assert process.stop() == 0


def test_installing_again_keeps_the_operators_config(tmp_path):
    install(tmp_path)
    config = next(tmp_path.rglob("etc/stowage/config.yaml"))
    assert config.read_text() == (ROOT / "config.example").read_text()
    config.write_text("max_size: 1GiB\n")
    install(tmp_path)
    assert config.read_text() == "max_size: 1GiB\n"


def test_the_man_page_has_every_command_and_flag(prefix, flags):
    page = prefix / "share/man/man1/stowage.1"
    assert run("groff", "-man", "-ww", "-z", page).stderr == ""
    text = page.read_text().replace("\\-", "-")
    sections = dict(re.findall(r"^\.SS (\S+)(.*?)(?=^\.S[SH])", text, re.MULTILINE | re.DOTALL))
    shared = re.search(r"^\.SH COMMANDS THAT.*?^\.SS", text, re.MULTILINE | re.DOTALL)

    for command, expected in flags.items():
        assert command in sections, f"deploy/stowage.1.in lacks {command}"
        is_client = text.index(f".SS {command}") > shared.start()
        named = re.findall(r"--[a-z-]+", sections[command] + (shared[0] if is_client else ""))
        assert set(named) == expected, f"deploy/stowage.1.in differs from {command} --help"


def complete_in_bash(prefix, *words):
    script = ('source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); '
              '_stowage "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}"')
    return set(run("bash", "-c", script, prefix / "share/bash-completion/completions/stowage",
                   BINARY, *words).stdout.split())


def complete_in_zsh(prefix, *words):
    """Presses Tab in a real zsh, which says what the completion system offers."""
    script = r"""
        zmodload zsh/zpty
        zpty shell zsh -fi
        zpty -w shell "fpath=($0 \$fpath); autoload compinit; compinit -uD
            compadd() {
                local -a m
                (( \${@[(I)-[ODA]]} )) || { builtin compadd -O m \"\$@\"; print -l '' +\$^m }
                builtin compadd \"\$@\"
            }
            finish() { print -l '' END\$?; exit }; comppostfuncs=(finish)"
        zpty -wn shell "$*"$'\t'
        zpty -r shell output '*END[0-9]*'
        print -r $output
    """
    output = run("zsh", "-fc", script, prefix / "share/zsh/site-functions", BINARY, *words).stdout
    return set(re.findall(r"^\+([a-z0-9-]+)", output, re.MULTILINE))


@pytest.mark.parametrize("complete", [complete_in_bash, complete_in_zsh])
def test_completion_offers_every_command_and_flag(prefix, flags, complete):
    own = {"--help", "--version"}
    assert complete(prefix, "") - own == set(flags)
    for command, expected in flags.items():
        assert complete(prefix, command, "--") - own == expected
    assert complete(prefix, "serve", "--listen", "") == set()
    assert {"containerd", "crio", "k3s", "buildkit"} < complete(prefix, "node-config", "")


def test_systemd_accepts_the_unit_and_finds_it_hardened(prefix, tmp_path):
    unit = tmp_path / "stowage.service"
    text = (prefix / "lib/systemd/system/stowage.service").read_text()
    unit.write_text(re.sub(r"=\S*/bin/stowage", f"={prefix}/bin/stowage", text))

    done = run("systemd-analyze", "verify", "--man=no", unit)
    assert "stowage" not in done.stdout + done.stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    drain = re.search(r"drain_timeout: (\d+)s", (ROOT / "config.example").read_text())[1]
    assert int(read_unit(prefix)["TimeoutStopSec"].removesuffix("s")) > int(drain)


def system_calls(group):
    words = re.findall(r"^ +([@\w-]+)$", run("systemd-analyze", "syscall-filter", group).stdout,
                       re.MULTILINE)
    return {call for word in words for call in (system_calls(word) if "@" in word else [word])}


def test_the_units_filters_allow_what_the_server_does(prefix, make_stowage, origin, tmp_path):
    trace = tmp_path / "trace"
    server = make_stowage(origin, prefix=[need("strace"), "-f", "-o", trace])
    server.pull(origin.add_image("team/app", layers=[MIB]), tls=True)
    server.pull(server.push("mine", make_image(), "v1"))
    for command in ("verify",), ("rm", f"{server.address}/mine:v1"):
        server.command(*command, check=True)
    server.get("/metrics").expect(200)
    server.reload()
    server.wait_for_log("config reloaded")
    server.stop()

    calls = trace.read_text()
    used = set(re.findall(r"^\d+ +(\w+)\(", calls, re.MULTILINE))
    assert "sendfile" in used
    assert used - (system_calls("@system-service") - system_calls("@privileged")) == set()
    families = read_unit(prefix)["RestrictAddressFamilies"].split()
    assert set(re.findall(r"socket(?:pair)?\((AF_\w+)", calls)) <= set(families)


def test_the_image_is_given_every_folder_that_meson_reads():
    given = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    read = re.findall(r"subdir\('([^/']+)", (ROOT / "meson.build").read_text())
    assert "registry" in read and set(read) <= set(given)


@pytest.fixture
def clone(tmp_path):
    """What is committed, without changes that are not."""
    (tmp_path / "gitconfig").write_text("[safe]\ndirectory = *\n")  # root clones a user's checkout
    run("git", "clone", "-q", f"file://{ROOT}", tmp_path / "a clone",
        env={"GIT_CONFIG_GLOBAL": tmp_path / "gitconfig"})
    return tmp_path / "a clone"


@pytest.mark.timeout(BUILD_TIME)
def test_a_clone_and_its_package_serve_from_elsewhere(clone, spawn, origin, new_folder):
    """One test, so that both use one compilation."""
    root = new_folder("root")
    serves_a_pull(spawn, origin, new_folder("elsewhere"), clone / "scripts/run")

    package = run(clone / "scripts/deb", "build", timeout=BUILD_TIME).stdout.strip()
    run("dpkg-deb", "--raw-extract", package, root)
    depends = run("dpkg-deb", "--field", package, "Depends").stdout
    shutil.rmtree(clone)

    for name in "libc6", "libcurl", "libssl", "libmicrohttpd", "liblmdb", "ca-certificates":
        assert name in depends
    assert (root / "DEBIAN/conffiles").read_text() == "/etc/stowage/config.yaml\n"
    run("md5sum", "--check", "DEBIAN/md5sums", cwd=root)
    program, *arguments, config = read_unit(root / "usr")["ExecStart"].split()
    serves_a_pull(spawn, origin, new_folder("elsewhere"), f"{root}{program}", *arguments,
                  f"{root}{config}")


@pytest.fixture(scope="module")
def minimal_system(tmp_path_factory):
    """A root folder of this machine's distribution, from the mirror that its apt uses."""
    root = tmp_path_factory.mktemp("minimal") / "root"
    release = re.search(r"^VERSION_CODENAME=(\w+)", Path("/etc/os-release").read_text(),
                        re.MULTILINE)[1]
    targets = run("apt-get", "indextargets", "--format", "$(ORIGIN) $(REPO_URI)",
                  f"Release: {release}", "Component: main").stdout
    origin, mirror = re.search(r"^(Debian|Ubuntu) (\S+)", targets, re.MULTILINE).groups()
    components = "main,universe" if origin == "Ubuntu" else "main"
    run(need("debootstrap"), "--variant=minbase", f"--components={components}", release, root,
        mirror, timeout=BUILD_TIME)
    yield root
    shutil.rmtree(root)


@pytest.mark.package
@pytest.mark.timeout(BUILD_TIME)
def test_apt_installs_upgrades_and_purges_the_package(minimal_system, clone, spawn, origin,
                                                      tmp_path):
    root = tmp_path / "root"
    run("cp", "-a", minimal_system, root)
    shutil.copy(run(clone / "scripts/deb", timeout=BUILD_TIME).stdout.strip(), root / "stowage.deb")

    def inside(*argv):
        return run("chroot", root, *argv, timeout=BUILD_TIME,
                   env={"DEBIAN_FRONTEND": "noninteractive", "TMPDIR": "/tmp"}).stdout

    inside("apt-get", "update")
    inside("apt-get", "install", "-y", "--no-install-recommends", "/stowage.deb")
    config = root / "etc/stowage/config.yaml"
    config.write_text(config.read_text() + "max_size: 1GiB\n")
    inside("dpkg", "-i", "/stowage.deb")
    assert config.read_text().endswith("max_size: 1GiB\n")
    assert inside("stat", "-c", "%U:%G %a", "/etc/stowage/config.yaml") == "root:stowage 640\n"

    # As systemd would start it.
    unit = read_unit(root / "usr")
    inside("install", "-d", "-o", unit["User"], "/var/lib/stowage")
    serves_a_pull(spawn, origin, tmp_path, "chroot", f"--userspec={unit['User']}:{unit['Group']}",
                  root, "env", "STATE_DIRECTORY=/var/lib/stowage", *unit["ExecStart"].split())

    inside("dpkg", "--purge", "stowage")
    assert not config.exists() and not (root / "usr/bin/stowage").exists()
    assert (root / "var/lib/stowage/tls/ca.key").exists()


@pytest.fixture(scope="module")
def image_archive(minimal_system, tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")

    def buildah(*arguments):
        return run(need("buildah"), "--root", folder / "storage", "--runroot", folder / "run",
                   "--storage-driver=vfs", *arguments, timeout=BUILD_TIME).stdout.strip()

    container = buildah("from", "scratch")
    buildah("add", container, minimal_system, "/")
    buildah("commit", "--rm", container, "localhost/base")
    buildah("bud", "--isolation", "chroot", "--pull-never", "--format", "docker",
            "--build-arg", "BASE=localhost/base", "-t", "localhost/stowage", ROOT)
    buildah("push", "localhost/stowage", f"docker-archive:{folder}/image.tar")
    shutil.rmtree(folder / "storage")
    return folder / "image.tar"


@pytest.mark.package
@pytest.mark.timeout(BUILD_TIME)
def test_the_image_is_small_and_holds_one_program(image_archive, capsys):
    with tarfile.open(image_archive) as archive:
        name, = json.load(archive.extractfile("manifest.json"))[0]["Layers"]
        size = archive.getmember(name).size
        with tarfile.open(fileobj=archive.extractfile(name)) as layer:
            files = [entry.name for entry in layer if not entry.isdir()]

    with capsys.disabled():
        print(f"\nThe image is {size / 1e6:.1f} MB unpacked.")
    assert size < 30e6
    assert sorted(name for name in files if not re.search(r"\.so[.\d]*$", name)) == [
        "etc/group", "etc/nsswitch.conf", "etc/passwd", "etc/ssl/certs/ca-certificates.crt",
        "usr/bin/stowage", "usr/lib/ssl/cert.pem", "usr/lib/ssl/certs",
        *(f"usr/share/doc/lib{name}/copyright" for name in "archive bz2 cjose lz4 lzma".split())]


@pytest.mark.package
@pytest.mark.timeout(BUILD_TIME)
def test_a_container_of_the_image_serves_a_pull(image_archive, make_stowage, make_origin, skopeo,
                                                docker, spawn, ca):
    registry = make_stowage()
    reference = f"{registry.address}/stowage:test"
    skopeo.trust(registry.address, registry.ca_file)
    skopeo("copy", f"docker-archive:{image_archive}", f"docker://{reference}")

    # The upstream is found by DNS, and its certificate is checked.
    origin = make_origin(tls=True)
    image = origin.add_image("team/app").at("team/app", "latest")
    spawn(need("dnsmasq"), "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts",
          f"--host-record={origin.name},127.0.0.1").wait_for_log("started")

    def start():
        docker("run", "--detach", "--name=cache", "--network=host", "--dns=127.0.0.1",
               "--read-only", "--cap-drop=ALL", "--health-interval=200ms",
               "--volume=data:/var/lib/registry", f"--volume={ca.cert}:/ca.crt:ro",
               "--env=SSL_CERT_FILE=/ca.crt", "--env=REGISTRY_HTTP_ADDR=0.0.0.0:5001",
               f"--env=REGISTRY_PROXY_REMOTEURL=https://{origin.name}:{origin.port}", reference)
        wait_until(lambda: inspect("State.Health.Status") == "healthy", "a healthy container")

    def inspect(field):
        return docker("inspect", "--format", "{{.%s}}" % field, "cache").stdout.strip()

    for _ in range(2):
        start()
        try:
            assert "Uid:\t65532" in Path(f"/proc/{inspect('State.Pid')}/status").read_text()
            Client("127.0.0.1", 5001).pull(image)
            assert "team/app" in docker("exec", "--env=STOWAGE_SERVER=127.0.0.1:5001", "cache",
                                        "stowage", "ls").stdout
            docker("stop", "cache")
            assert inspect("State.ExitCode") == "0"
        finally:
            print(docker("logs", "cache").stderr)
            docker("rm", "--force", "cache")
    assert all(origin.bytes_sent(blob) == blob.size for blob in image.blobs)

    # What registry:2 leaves behind belongs to root.
    old = docker.root / "old"
    (old / "docker").mkdir(parents=True)
    arguments = ("--network=none", "--env=STOWAGE_UPSTREAMS=none",
                 f"--volume={old}:/var/lib/registry", reference)
    refused = docker("run", "--rm", *arguments, check=False)
    assert refused.returncode == 1 and "may write: /var/lib/registry" in refused.stderr
    shutil.chown(old, 65532)
    docker("run", "--detach", "--name=cache", "--health-interval=200ms", *arguments)
    try:
        wait_until(lambda: inspect("State.Health.Status") == "healthy", "a healthy container")
    finally:
        docker("rm", "--force", "cache")
