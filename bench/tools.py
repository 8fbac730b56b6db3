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
            "unpigz": "pigz"}
VERSION_FLAGS = {"docker-registry": "--version", "nginx": "-v", "haproxy": "-v",
                 "containerd": "--version", "curl": "--version", "skopeo": "--version"}


def shell(script: str, *arguments: str) -> bool:
    """Runs a line with the functions of scripts/common.sh, which install without starting."""
    return subprocess.call(["bash", "-ec", f'. "$0"; {script}', ROOT / "scripts/common.sh",
                            *arguments], stdout=sys.stderr) == 0


def provide(programs: Collection[str]) -> None:
    require("minio" not in programs or shutil.which("minio"),
            "minio comes from conda-forge: run scripts/test install")
    missing = sorted({PACKAGES.get(name, name) for name in programs if not shutil.which(name)})
    require(not missing or shell('has_apt && install_packages "$@"', *missing),
            f"install these packages, as Debian names them: {' '.join(missing)}")


def build(folder: Path) -> None:
    require(shell('! has_apt || install_packages "${build_packages[@]}"'),
            "the build's packages could not be installed")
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


def openssl_speed(algorithm: str) -> float:
    """The GB/s of one core on blocks of a TLS record's size, with no I/O."""
    output = run("openssl", "speed", "-mr", "-seconds", "1", "-bytes", "16384", "-evp", algorithm)
    return float(output.rpartition(":")[2]) / 1e9


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}, "
            f"{memory:.0f} GiB, Linux {os.uname().release}")
