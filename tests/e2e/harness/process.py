"""Child processes, ports and waiting."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
LONG = os.environ.get("STOWAGE_LONG") == "1"

# Seconds before a wait counts as a hang. Generous, since sanitized builds share few cores.
PATIENCE = 45

# The distribution's programs come before any that a developer has put on PATH.
_TOOL_PATH = (f"/usr/sbin:/usr/bin:/sbin:/bin:{ROOT}/.tools/bin:{ROOT}/.tools/debian/bin:"
              f"{os.environ.get('PATH', '')}")
_INHERITED_SETTING = re.compile(
    r"(?i:.*_proxy)|(AWS|REGISTRY|STOWAGE|DOCKER|CONTAINERD?|CONTAINERS|HELM|SSL_CERT)_.*"
    r"|KUBERNETES_SERVICE_HOST|NOTIFY_SOCKET|STATE_DIRECTORY"
)


def need(program):
    """The path of a program. A missing one fails the test, unless scripts/test cannot get it."""
    path = shutil.which(program, path=_TOOL_PATH)
    if not path and program in os.environ.get("STOWAGE_UNAVAILABLE", "").split():
        pytest.skip(f"{program} comes from conda-forge, and no conda client is installed")
    assert path, f"{program} is not installed; run scripts/test install"
    return path


def clean_env(extra=None):
    """The environment without proxy, registry or runtime settings, and then with `extra`."""
    env = {k: v for k, v in os.environ.items() if not _INHERITED_SETTING.fullmatch(k)}
    return env | {"PATH": _TOOL_PATH} | {k: str(v) for k, v in (extra or {}).items()}


def run(*argv, env=None, check=True, timeout=2 * PATIENCE, **options):
    """Runs a command to its end and returns its CompletedProcess, with text output."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    argv = [str(word) for word in argv]
    done = subprocess.run(argv, env=clean_env(env), timeout=timeout, capture_output=True,
                          encoding="utf-8", errors="replace", **options)
    assert not check or done.returncode == 0, \
        f"{' '.join(argv)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def in_parallel(function, items):
    """`function(item)` for each item, a thread each. Returns the results in order."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def new_socket(host, netns=None):
    """A TCP socket of the family of `host`, which is an address, in a namespace if given."""
    with netns.entered() if netns else contextlib.nullcontext():
        return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)


def reserve_port(host="127.0.0.1", port=0, netns=None):
    """A bound socket that does not listen.

    While it is open the port refuses connections and the kernel gives it to nobody else, but a
    server that asks for it by number with SO_REUSEADDR gets it.
    """
    holder = new_socket(host, netns)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    return holder


def join_address(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def descendants(pid):
    found = []
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for child in map(int, children.read_text().split()):
                    found += [child, *descendants(child)]
    return found


class Process:
    """A background process whose output goes to a file."""

    def __init__(self, argv, log_path, env=None, **options):
        self.argv = [str(word) for word in argv]
        self.log_path = Path(log_path)
        with open(log_path, "wb") as log:
            self.popen = subprocess.Popen(self.argv, env=clean_env(env), stdin=subprocess.DEVNULL,
                                          stdout=log, stderr=log, **options)

    @property
    def running(self):
        return self.popen.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for(self, condition, what, timeout=PATIENCE):
        """Like wait_until, but gives up as soon as the process has gone."""
        def check():
            was_running = self.running
            value = condition()
            assert value or was_running, \
                f"{self.argv[0]} exited with {self.popen.returncode} before {what}:\n{self.log}"
            return value

        return wait_until(check, what, timeout)

    def wait_for_log(self, pattern, count=1, timeout=PATIENCE):
        """Waits for the `count`th match of a regular expression in whole lines, and returns it."""
        def find():
            lines = self.log.rpartition("\n")[0] + "\n"
            return list(re.finditer(pattern, lines, re.MULTILINE))[count - 1:]

        return self.wait_for(find, f"a log line that matches {pattern!r}", timeout)[0]

    def wait(self, timeout=PATIENCE):
        """Returns the exit status. A process that outstays the timeout is killed."""
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def stop(self):
        self.popen.terminate()
        return self.wait()

    def kill(self):
        """SIGKILL for the process and all that it started."""
        if self.running:
            for pid in [*descendants(self.popen.pid), self.popen.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.popen.wait()
