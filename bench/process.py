"""Child processes, and what the kernel knows about them."""

import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

Command = Sequence[str | Path]


class Failure(Exception):
    """Something went wrong that makes a suite's figures worthless."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def run(*command: str | Path, env: Mapping[str, str] | None = None, timeout: float = 900) -> str:
    """Runs a command to its end and returns its output."""
    done = subprocess.run(command, env={**os.environ, **(env or {})}, timeout=timeout, text=True,
                          stdin=subprocess.DEVNULL, capture_output=True)
    require(done.returncode == 0, f"{command[0]} failed: {(done.stderr or done.stdout)[-1000:]}")
    return done.stdout


def eventually(condition: Callable[[], object], timeout: float, step: float = 0.005) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(step)
    return True


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def reaped_cpu_seconds() -> float:
    """The CPU time of the children that have ended, which is how clients are accounted."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Process:
    """A background process with its output in a file."""

    def __init__(self, command: Command, log: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self.child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output,
                                          stderr=output)
        self.proc = Path(f"/proc/{self.child.pid}")

    def wait_until(self, ready: Callable[[], bool]) -> None:
        answered = eventually(lambda: self.child.poll() is not None or ready(), 60, 0.002)
        require(answered and self.child.poll() is None, f"a server did not start: see {self.log}")

    def stop(self) -> int:
        self.child.terminate()
        try:
            return self.child.wait(30)
        except subprocess.TimeoutExpired:
            self.child.kill()
            return self.child.wait()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self.child.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            yield
        finally:
            self.child.send_signal(signal.SIGCONT)

    def cpu_seconds(self) -> float:
        """User and system time of the process and of its workers."""
        workers = (self.proc / f"task/{self.child.pid}/children").read_text().split()
        # The clock that clock_getcpuclockid(3) names. /proc/PID/stat counts in 10 ms steps.
        return sum(time.clock_gettime(~pid << 3 | 2)
                   for pid in [self.child.pid, *map(int, workers)])

    def resident_mib(self) -> float:
        return self._field("status", "VmRSS") / 1024

    def peak_mib(self) -> float:
        return self._field("status", "VmHWM") / 1024

    def threads(self) -> int:
        return self._field("status", "Threads")

    def descriptors(self) -> int:
        return len(os.listdir(self.proc / "fd"))

    def bytes_written(self) -> int:
        """To files and to sockets."""
        return self._field("io", "wchar")

    def disk_bytes_read(self) -> int:
        return self._field("io", "read_bytes")

    def _field(self, file: str, name: str) -> int:
        for line in (self.proc / file).read_text().splitlines():
            if line.startswith(name + ":"):
                return int(line.split()[1])
        raise Failure(f"a server has died: see {self.log}")
