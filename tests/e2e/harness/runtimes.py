"""Real clients: containerd, dockerd, podman, skopeo, oras and helm. They need root.

A test that uses one runs in a network namespace that has only loopback (the `sealed` fixture),
so no fallback to a public registry can leave the machine. Each client also has a `root` folder,
whose etc/, run/ and var/lib/ parts it sees in place of the machine's. Its config files are
therefore at their usual paths under `root`, and its mounts vanish with its processes.

Call a client to run its command: `podman("pull", reference)`. Keywords are those of `run`.

containerd and dockerd also come in the newer versions that scripts/runtimes unpacks.
"""

import json
import shlex
import shutil
import tarfile
import tempfile
from pathlib import Path
from urllib.parse import unquote

from .content import OCI
from .process import ROOT, Process, clean_env, need, run

# The Debian release that each version is unpacked from. None is the machine's own package.
CONTAINERD_VERSIONS = {"1.6": None, "1.7": "trixie", "2": "forky"}
DOCKER_VERSIONS = {"20": None, "28": "forky"}

CURL_STREAM_ERROR = 92


def release_folder(release):
    """The folder that holds the programs of a Debian release."""
    folder = ROOT / ".tools/runtimes" / release / "bin"
    assert folder.is_dir(), f"{folder} is missing; run scripts/test install"
    return folder


def read_tree(folder):
    """{relative path: bytes} of the regular files under a folder."""
    return {str(path.relative_to(folder)): path.read_bytes()
            for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink()}


def files_of(image):
    """What read_tree gives for an unpacked image."""
    return {path: data for layer in image.layers for path, data in layer.files.items()}


def write_archive(path, image, reference):
    """Saves an image as a tar file that docker and podman load, and that ctr imports."""
    folder = Path(tempfile.mkdtemp(dir=Path(path).parent))
    names = ["config.json", *(f"layer{i}.tar" for i in range(len(image.layers)))]
    for name, data in zip(names, [image.config.data, *(layer.tar for layer in image.layers)]):
        (folder / name).write_bytes(data)
    (folder / "manifest.json").write_text(
        json.dumps([{"Config": names[0], "RepoTags": [reference], "Layers": names[1:]}]))
    with tarfile.open(path, "w") as archive:
        for name in [*names, "manifest.json"]:
            archive.add(folder / name, name)
    return path


def write_layout(folder, image):
    """Saves an OCI image or index as an OCI layout, which skopeo reads as oci:FOLDER."""
    folder = Path(folder)
    for part in image.walk():
        path = folder / "blobs" / part.digest.replace(":", "/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(part.data)
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (folder / "index.json").write_text(json.dumps(
        {"schemaVersion": 2, "mediaType": OCI.index, "manifests": [image.descriptor()]}))
    return folder


class Tool:
    """A command with a home folder of its own, and its own view of the folders in `private`."""

    program = None
    options = ()
    private = ()

    def __init__(self, root, release=None):
        self.root = Path(root)
        self.folder = release and release_folder(release)
        self.env = {"HOME": self.root / "home"} | {
            f"XDG_{kind}": self.root / "home" / kind.lower()
            for kind in ("CONFIG_HOME", "CACHE_HOME", "DATA_HOME", "RUNTIME_DIR")}
        for folder in (*self.env.values(), *(self.root / path for path in self.private)):
            folder.mkdir(parents=True, exist_ok=True)
        if release:
            self.env["PATH"] = f"{self.folder}:{clean_env()['PATH']}"
        mounts = [f"mkdir -p /{path} && mount -n --bind {shlex.quote(str(self.root / path))} "
                  f"/{path} && " for path in self.private]
        self.prefix = ["unshare", "--mount", "sh", "-c", "".join(mounts) + 'exec "$@"', "sh"] \
            if mounts else []

    def __call__(self, *arguments, env=None, **options):
        return run(*self.prefix, self.path_of(self.program), *self.options, *arguments,
                   env=self.env | (env or {}), **options)

    def path_of(self, program):
        """The path of a program, in this tool's version."""
        return self.folder / program if self.folder else need(program)

    def write(self, path, text):
        """Writes a file under `root`."""
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def _scratch(self):
        return Path(tempfile.mkdtemp(dir=self.root))

    def _copy_mounted(self, script, *arguments):
        """The files in the folder that a shell script mounts and names in $tree."""
        out = self._scratch()
        run(*self.prefix, "sh", "-ec", f'{script}; cp -a "$tree/." {shlex.quote(str(out))}', "sh",
            *arguments, env=self.env)
        return read_tree(out)


class Daemon(Tool):
    """A command and the daemon that it talks to. Restart it with stop() and start()."""

    daemon = ()
    ready = None
    process = None

    def start(self):
        self.process = Process([*self.prefix, self.path_of(self.daemon[0]), *self.daemon[1:]],
                               self.root / "daemon.log", self.env)
        self.process.wait_for_log(self.ready)
        return self

    def stop(self):
        if self.process:
            self.process.stop()


class Containerd(Daemon):
    """containerd, in a version from CONTAINERD_VERSIONS, and ctr.

    Its CRI plugin is off unless `cri` is true. With it on, containerd reads config.toml, which is
    the test's to write, and `cri_pull` pulls as a kubelet does.
    """

    program = "ctr"
    private = ("etc/containerd", "run", "var/lib")
    daemon = ("containerd", "--config", "/etc/containerd/test.toml")
    ready = "containerd successfully booted"
    HOSTS_DIR = "/etc/containerd/certs.d"

    def __init__(self, root, version="1.6", cri=False):
        if cri:
            self.private = (*self.private, "etc/cni", "etc/docker", "opt/containerd")
            self.daemon = ("containerd",)
        super().__init__(root, CONTAINERD_VERSIONS[version])
        off = ["grpc.v1.cri", "internal.v1.opt", "snapshotter.v1.aufs", "snapshotter.v1.btrfs",
               "snapshotter.v1.devmapper", "snapshotter.v1.zfs"]
        names = json.dumps([f"io.containerd.{name}" for name in off])
        self.write("etc/containerd/test.toml", f"version = 2\ndisabled_plugins = {names}\n")
        # Plain copies work on every filesystem; overlays do not nest.
        self.env["CONTAINERD_SNAPSHOTTER"] = "native"

    def mirror(self, host, url, ca_file=None, fallback=None, push=False):
        """Writes hosts.toml, so that images of `host` come from `url`, and else from `fallback`."""
        trust = f'ca = "{ca_file}"\n' if ca_file else ""
        capabilities = ["pull", "resolve"] + (["push"] if push else [])
        self.write(f"etc/containerd/certs.d/{host}/hosts.toml",
                   f'server = "{fallback or url}"\n{"" if fallback else trust}\n[host."{url}"]\n'
                   f"capabilities = {json.dumps(capabilities)}\n{trust}")

    def pull(self, reference, *flags, **options):
        return self("images", "pull", "--hosts-dir", self.HOSTS_DIR, *flags, reference, **options)

    def cri_pull(self, reference):
        """Pulls through the CRI plugin. Returns None, or the error that a kubelet would get."""
        def first_field(data):
            assert len(data) < 1 << 14
            size = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
            return bytes([0x0a, *size]) + data

        # PullImageRequest{image: ImageSpec{image: reference}} in a gRPC frame.
        message = first_field(first_field(reference.encode()))
        request = self._scratch() / "request"
        request.write_bytes(b"\0" + len(message).to_bytes(4, "big") + message)
        done = run(*self.prefix, need("curl"), "-sS", "--http2-prior-knowledge", "--unix-socket",
                   "/run/containerd/containerd.sock", "-H", "Content-Type: application/grpc",
                   "-H", "TE: trailers", "--data-binary", f"@{request}", "-D", "-", "-o",
                   "/dev/null", "http://localhost/runtime.v1.ImageService/PullImage",
                   check=False)
        # gRPC may reset the stream for a service that it lacks before curl has taken the reply.
        if done.returncode == CURL_STREAM_ERROR:
            return "unknown service runtime.v1.ImageService"
        assert done.returncode == 0, done.stderr
        fields = dict(line.partition(": ")[::2] for line in done.stdout.splitlines())
        return None if fields["grpc-status"] == "0" else unquote(fields["grpc-message"])

    def push(self, reference, *flags, **options):
        return self("images", "push", "--hosts-dir", self.HOSTS_DIR, *flags, reference, **options)

    def load(self, image, reference):
        self("images", "import", write_archive(self._scratch() / "image.tar", image, reference))

    def digest(self, reference):
        return self("images", "list", f"name=={reference}").stdout.splitlines()[1].split()[2]

    def files(self, reference):
        """The unpacked image, as read_tree gives it."""
        return self._copy_mounted('tree=$2; ctr images mount "$1" "$tree"', reference,
                                  self._scratch())


class Docker(Daemon):
    """dockerd and docker, in a version from DOCKER_VERSIONS. `settings` go into daemon.json.

    Version 28 has `docker buildx`, and takes "containerd" for its image `store`.
    """

    program = "docker"
    private = ("etc/containerd", "etc/docker", "run", "var/lib")
    daemon = ("dockerd", "--iptables=false", "--bridge=none", "--storage-driver=vfs")
    ready = "API listen on"

    def __init__(self, root, settings=None, version="20", store="classic"):
        super().__init__(root, DOCKER_VERSIONS[version])
        if self.folder:
            self.write("home/.docker/config.json",
                       json.dumps({"cliPluginsExtraDirs": [str(self.folder)]}))
        if store == "containerd":
            self.daemon = (*self.daemon[:-1], "--storage-driver=native",
                           "--feature=containerd-snapshotter=true")
        if settings:
            self.write("etc/docker/daemon.json", json.dumps(settings))

    def trust(self, address, ca_file):
        self.write(f"etc/docker/certs.d/{address}/ca.crt", Path(ca_file).read_text())

    def load(self, image, reference):
        self("load", "-i", write_archive(self._scratch() / "image.tar", image, reference))

    def image_id(self, reference):
        """The digest of the config. dockerd has checked each unpacked layer against it."""
        return self("image", "inspect", "--format", "{{.Id}}", reference).stdout.strip()


class ContainersTool(Tool):
    """What podman and skopeo share: the files in /etc/containers."""

    private = ("etc/containers", "run", "var/lib", "dev/shm")

    def __init__(self, root):
        super().__init__(root)
        self.write("etc/containers/policy.json", '{"default":[{"type":"insecureAcceptAnything"}]}')
        self.write("etc/containers/registries.conf", "")

    def trust(self, address, ca_file):
        folder = self.root / "etc/containers/certs.d" / address
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(ca_file, folder / "ca.crt")

    def mirror(self, host, location):
        """Images of `host` come from `location`, which is ADDRESS/PREFIX."""
        with open(self.root / "etc/containers/registries.conf", "a") as file:
            file.write(f'[[registry]]\nlocation = "{host}"\n'
                       f'[[registry.mirror]]\nlocation = "{location}"\n')


class Skopeo(ContainersTool):
    program = "skopeo"


class Podman(ContainersTool):
    program = "podman"
    options = ("--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none")

    def load(self, image, reference):
        self("load", "-i", write_archive(self._scratch() / "image.tar", image, reference))

    def image_id(self, reference):
        return "sha256:" + self("image", "inspect", "--format", "{{.Id}}", reference).stdout.strip()

    def files(self, reference):
        """The unpacked image, as read_tree gives it."""
        return self._copy_mounted(f'tree=$(podman {" ".join(self.options)} image mount "$1")',
                                  reference)


class Oras(Tool):
    program = "oras"


class Helm(Tool):
    program = "helm"
