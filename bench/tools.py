"""Installs what is missing, builds Stowage, and describes the machine."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from .process import require, run

ROOT = Path(__file__).parent.parent
# Debian's and Ubuntu's names, where they are not the program's own.
PACKAGES = {"nginx": "nginx-light", "ip": "iproute2", "tc": "iproute2", "ctr": "containerd",
            "unpigz": "pigz", "cc": "build-essential", "ninja": "ninja-build"}
BUILD_TOOLS = ["cc", "meson", "ninja", "pkg-config"]
LIBRARIES = {"libmicrohttpd": "libmicrohttpd-dev", "libcurl": "libcurl4-openssl-dev",
             "openssl": "libssl-dev", "lmdb": "liblmdb-dev", "libzstd": "libzstd-dev",
             "jansson": "libjansson-dev", "yaml-0.1": "libyaml-dev", "zlib": "zlib1g-dev",
             "libcrypt": "libcrypt-dev"}
VERSION_FLAGS = {"docker-registry": "--version", "nginx": "-v", "haproxy": "-v",
                 "containerd": "--version", "curl": "--version"}


def install(packages: Collection[str]) -> None:
    if not packages:
        return
    names = sorted(set(packages))
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    advice = f"install these packages, as Debian names them: {' '.join(names)}"
    require(all(map(shutil.which, [*sudo, "apt-get"])), advice)
    print("Installing", *names, file=sys.stderr)
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    for step in ["update"], ["install", "-y", "--no-install-recommends", *names]:
        require(subprocess.call([*apt, *step], stdout=sys.stderr) == 0, advice)


def provide(programs: Collection[str]) -> None:
    install([PACKAGES.get(program, program) for program in programs if not shutil.which(program)])


def build(folder: Path) -> None:
    provide(BUILD_TOOLS)
    install([package for library, package in LIBRARIES.items()
             if subprocess.call(["pkg-config", "--exists", library])])
    print("Building a release binary in", folder, file=sys.stderr)
    if not (folder / "build.ninja").exists():
        run("meson", "setup", "--buildtype=release", folder, ROOT)
    run("ninja", "-C", folder, "registry/cli/stowage")


def version(program: str | Path, flag: str) -> str:
    output = subprocess.run([program, flag], text=True, stdout=subprocess.PIPE,
                            stderr=subprocess.STDOUT).stdout
    found = re.search(r"\d+\.\d+\.\d+(-(beta|rc)[.\d]*)?", output)
    return found[0] if found else "unknown"


def versions(programs: Collection[str]) -> dict[str, str]:
    return {program: version(program, flag) for program, flag in VERSION_FLAGS.items()
            if program in programs}


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}, "
            f"{memory:.0f} GiB, Linux {os.uname().release}")
