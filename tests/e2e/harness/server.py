"""The real binary: `stowage serve` as an object, and the other commands."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import yaml

from .client import Client
from .process import PATIENCE, ROOT, Process, descendants, join_address, reserve_port, run

BINARY = Path(os.environ.get("STOWAGE_BIN") or ROOT / "build/registry/cli/stowage").resolve()

_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL|SUMMARY): \w+Sanitizer|: runtime error: ")
_LISTENING = r'listening.*?address(?:=|": ?)"?\[?([^\s"]*?)\]?:(\d+)[\s"]'


def _assert_no_sanitizer_report(output):
    report = _SANITIZER_REPORT.search(output)
    assert not report, output[max(0, report.start() - 200):]


def run_stowage(*arguments, prefix=(), check=False, **options):
    """Runs one command. Returns its CompletedProcess, whatever the exit status."""
    done = run(*prefix, BINARY, *arguments, check=check, **options)
    _assert_no_sanitizer_report(done.stderr)
    return done


class Stowage(Client):
    """A server, and a client of it.

    `config` is the config file as a dict. It gets a loopback `listen`, a `data_dir` and an empty
    `upstreams` unless it has its own, so that no built-in public upstream is ever in force.
    `prefix` is a command to run the server under; `args` are added to `serve`.
    """

    def __init__(self, folder, config=None, env=None, prefix=(), args=(), netns=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config_path = self.folder / "stowage.yaml"
        self.config = {"listen": "127.0.0.1:0", "data_dir": self.folder / "data", "upstreams": {}}
        self.config |= config or {}
        self.env, self.prefix, self.args = dict(env or {}), list(prefix), list(args)
        self.process = None
        self._runs = 0
        self._ended = True
        self._port_holder = None
        super().__init__(None, None, self.data_dir / "tls/ca.crt", netns=netns)

    @property
    def data_dir(self):
        return self.folder / self.config["data_dir"]

    def write_config(self, **changes):
        """Replaces top-level keys and writes the file. None removes a key."""
        self.config = {k: v for k, v in (self.config | changes).items() if v is not None}
        assert "upstreams" in self.config, "tests never use the built-in upstreams"
        plain = json.loads(json.dumps(self.config, default=str))
        self.config_path.write_text(yaml.safe_dump(plain, sort_keys=False))

    def launch(self, **changes):
        """Starts the process without waiting for it, for a start that should fail."""
        assert self._ended, "the server is running"
        self.write_config(**changes)
        self._runs += 1
        self.process = Process(
            [*self._netns_prefix, *self.prefix, BINARY, "serve", "--config", self.config_path,
             *self.args],
            self.folder / f"stowage-{self._runs}.log", self.env)
        self._ended = False
        return self

    def serve(self, **changes):
        """Starts and waits until the port accepts. Later starts use the same port."""
        self.launch(**changes)
        host, port = self.wait_for_log(_LISTENING).groups()
        self.host = "127.0.0.1" if host in ("", "*", "::", "0.0.0.0") else host
        self.port = int(port)
        self.config["listen"] = re.sub(r":0$", f":{port}", self.config["listen"])
        return self

    def restart(self, **changes):
        self.stop()
        return self.serve(**changes)

    def reload(self, **changes):
        """Rewrites the config and sends SIGHUP. Wait for the log line that you expect."""
        self.write_config(**changes)
        self.signal(signal.SIGHUP)

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=PATIENCE):
        """Waits for the exit, checks that no sanitizer spoke, and returns the status."""
        self._ended = True
        status = self.process.wait(timeout)
        self._hold_port()
        _assert_no_sanitizer_report(self.log)
        return status

    def stop(self):
        """Hangs up this client's connections, sends SIGTERM, and expects a clean exit."""
        self.disconnect_all()
        if self._ended:
            return
        if self.process.running:
            self.signal(signal.SIGTERM)
        status = self.wait()
        assert status == 0, f"stowage exited with {status}:\n{self.log[-4000:]}"

    def kill(self):
        self.process.kill()
        self.wait()

    def close(self):
        try:
            self.stop()
        finally:
            if self._port_holder:
                self._port_holder.close()

    def command(self, *arguments, env=None, **options):
        """Runs `stowage ARGUMENTS` against this server. Returns its CompletedProcess."""
        return run_stowage(*arguments, prefix=self._netns_prefix,
                           env={"STOWAGE_SERVER": self.url} | (env or {}), **options)

    def upstream(self, **settings):
        """This server as an entry in another's `upstreams`."""
        return {"url": f"http://{join_address(self.host, self.port)}"} | settings

    @property
    def pid(self):
        """The server's own, even under a prefix that forks."""
        first = self.process.popen.pid
        for pid in [first, *descendants(first)]:
            with contextlib.suppress(OSError):
                if os.path.samefile(f"/proc/{pid}/exe", BINARY):
                    return pid
        return first

    @property
    def log(self):
        """What has been logged since the last start."""
        return self.process.log

    def wait_for_log(self, pattern, count=1, timeout=PATIENCE):
        return self.process.wait_for_log(pattern, count, timeout)

    def proc_status(self, field):
        """A number from /proc/PID/status, such as Threads or VmHWM. Sizes are in bytes."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        number, unit = re.search(rf"^{field}:\s*(\d+)( kB)?", status, re.MULTILINE).groups()
        return int(number) * (1024 if unit else 1)

    def metrics(self, **options):
        """{'name{labels}': value}, spelled as /metrics spells them."""
        lines = self.get("/metrics", **options).expect(200).text.splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def blob_file(self, blob):
        algorithm, digits = blob.digest.split(":")
        return self.data_dir / "blobs" / algorithm / digits[:2] / digits

    def wait_until_stored(self, blob):
        """A client has its last byte before the file is published; this waits for the file."""
        self.process.wait_for(self.blob_file(blob).exists, f"{blob} to be stored")

    def files(self, under=""):
        """The files in the data folder, or in a folder of it such as blobs or tmp."""
        return [Path(folder, name) for folder, _, names in os.walk(self.data_dir / under)
                for name in names]

    def disk_usage(self, under=""):
        """Bytes of disk that those files take, each counted once though it is being renamed."""
        blocks = {}
        for path in self.files(under):
            with contextlib.suppress(FileNotFoundError):
                info = path.stat()
                blocks[info.st_ino] = info.st_blocks
        return 512 * sum(blocks.values())

    @property
    def _netns_prefix(self):
        return self.netns.prefix if self.netns else []

    def _hold_port(self):
        if self.port and not self._port_holder:
            with contextlib.suppress(OSError):
                self._port_holder = reserve_port(self.host, self.port, self.netns)
