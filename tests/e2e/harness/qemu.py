"""A small virtual machine with Debian's kernel, for kernel features that the host may lack.

It has no disk and no network but its own loopback: everything that it runs is in its initramfs.
"""

import platform
import re
import shutil
import tempfile
from pathlib import Path

from .process import ROOT, need, run

_KERNEL = ROOT / ".tools/kernel"
_FINISHED = "the guest's script has finished"

# By host: the emulator, the console, and the packages that name a kernel on Debian and on Ubuntu.
_MACHINES = {
    "x86_64": (["qemu-system-x86_64"], "ttyS0",
               ["linux-image-cloud-amd64", "linux-image-virtual"]),
    "aarch64": (["qemu-system-aarch64", "-machine", "virt", "-cpu", "cortex-a72"], "ttyAMA0",
                ["linux-image-cloud-arm64", "linux-image-virtual"]),
}


def _dependencies(package, pattern):
    listing = run("apt-cache", "depends", package, check=False, env={"LC_ALL": "C"}).stdout
    return re.findall(rf"Depends: ({pattern}\S+)", listing)


def _kernel_packages(candidates):
    for candidate in candidates:
        if images := _dependencies(candidate, r"linux-image-\d"):
            return images[:1] + _dependencies(images[0], r"linux-(?:modules|binary)-\d")
    raise AssertionError(f"apt knows none of {candidates}; run apt-get update")


def _unpack_kernel(candidates):
    """Downloads the kernel once. It is only unpacked, never installed."""
    if _KERNEL.exists():
        return
    _KERNEL.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_KERNEL.parent) as scratch:
        tree = Path(scratch, "tree")
        run("apt-get", "download", *_kernel_packages(candidates), cwd=scratch)
        for package in Path(scratch).glob("*.deb"):
            run("dpkg-deb", "--extract", package, tree)
        if not (tree / "lib").exists():
            (tree / "lib").symlink_to("usr/lib")
        run(need("depmod"), "--basedir", tree, _release(tree))
        tree.rename(_KERNEL)


def _release(tree):
    return next(tree.glob("lib/modules/*")).name


class Guest:
    """Fill it with `add_*`, then `run` a script in it."""

    def __init__(self, folder):
        self._emulator, self._console, packages = _MACHINES[platform.machine()]
        _unpack_kernel(packages)
        self._folder = Path(folder)
        self._root = self._folder / "root"
        self._modules = []
        self.add_program(need("busybox"))

    def add_file(self, path, content):
        """`content` is bytes, or the Path of a file to copy."""
        target = self._root / str(path).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copy(content, target)
        else:
            target.write_bytes(content)
        return target

    def add_program(self, path):
        """Puts it in /bin, with its shared libraries."""
        self.add_file(f"/bin/{Path(path).name}", Path(path))
        for library in re.findall(r"(/\S+) \(0x", run("ldd", path, check=False).stdout):
            self.add_file(library, Path(library))

    def add_modules(self, *names):
        """Loads these before the script, but for any that this kernel has built in or lacks."""
        plan = run(need("modprobe"), "--dirname", _KERNEL, "--set-version", _release(_KERNEL),
                   "--config", "/dev/null", "--show-depends", "--all", *names, check=False).stdout
        for path in map(Path, dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.MULTILINE))):
            copy = self.add_file(f"/modules/{path.name}", path)
            if unpacker := {".xz": "xz", ".zst": "zstd"}.get(path.suffix):
                run(need(unpacker), "--decompress", copy)
            self._modules.append(f"/modules/{path.name.partition('.')[0]}.ko")

    def run(self, script):
        """Boots, runs a shell script that stops at its first failure, and returns its output."""
        self.add_file("/script", f"set -e\n{script}\necho \"{_FINISHED}\"\n".encode())
        self.add_file("/init", "\n".join([
            "#!/bin/busybox sh",
            "/bin/busybox --install -s /bin",
            "mkdir -p /proc /dev /tmp",
            "mount -t proc proc /proc",
            "mount -t devtmpfs dev /dev",
            "ip link set lo up",
            *(f"insmod {module}" for module in self._modules),
            "sh /script",
            "poweroff -f",
        ]).encode()).chmod(0o755)

        initramfs = self._folder / "initramfs"
        names = "\n".join(str(path.relative_to(self._root))
                          for path in sorted(self._root.rglob("*")))
        run(need("cpio"), "--create", "--format=newc", "--file", initramfs, input=names,
            cwd=self._root)
        output = run(need(self._emulator[0]), *self._emulator[1:], "-accel", "tcg", "-m", 512,
                     "-nic", "none", "-nodefaults", "-display", "none", "-serial", "stdio",
                     "-no-reboot", "-kernel", next(_KERNEL.glob("boot/vmlinuz-*")),
                     "-initrd", initramfs, "-append",
                     f"console={self._console} quiet panic=-1 mitigations=off cryptomgr.notests",
                     timeout=240).stdout
        assert _FINISHED in output, output
        return output
