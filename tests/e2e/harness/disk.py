"""Watching a data folder's size, small filesystems of the test's own, and failing system calls."""

import contextlib
import ctypes
import mmap
import os
import threading
from pathlib import Path

from .process import need, run, wait_until


def open_files(server):
    """{link in /proc: target} for what the server has open in its data folder."""
    found = {}
    with contextlib.suppress(OSError):
        for link in list(os.scandir(f"/proc/{server.process.popen.pid}/fd")):
            with contextlib.suppress(OSError):
                if (target := os.readlink(link)).startswith(f"{server.data_dir}/"):
                    found[link.path] = target
    return found


def await_rest(server):
    """Waits until no blob or partial file is open."""
    busy = (f"{server.data_dir}/tmp/", f"{server.data_dir}/blobs/")
    wait_until(lambda: not any(path.startswith(busy) for path in open_files(server).values()),
               "transfers to end")


def assert_tidy(server):
    """After a start, nothing is left over but downloads that can be resumed."""
    names = {path.name for path in server.files("tmp")}
    marked = {name.removesuffix(".mark") for name in names if name.endswith(".mark")}
    assert names == {name + suffix for name in marked for suffix in (".mark", ".part")}
    assert not server.files("aside")


def provoke_collection(server):
    """A shortage of room collects what was deleted at once, without the usual grace."""
    server.post("/v2/any/blobs/uploads/", headers={"Content-Length": str(1 << 60)}).expect(507)


class CapWatch:
    """A context that samples the folder throughout, and fails if it was ever over `max_size`.

    It counts files, folders and unlinked files that are still open, each at its length or its
    blocks, whichever is more. `peak` is the most that it saw.
    """

    def __init__(self, server, pause=0.002):
        self.peak = 0
        self._server, self._pause = server, pause
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        assert 0 < self.peak <= self._server.config["max_size"]

    def _scan(self):
        paths = [link for link, target in open_files(self._server).items()
                 if target.endswith(" (deleted)")]
        for folder, _, names in os.walk(self._server.data_dir):
            paths += [folder, *(f"{folder}/{name}" for name in names)]
        sizes = {}
        for path in paths:
            with contextlib.suppress(OSError):
                info = os.stat(path)
                sizes[info.st_ino] = path, max(info.st_size, 512 * info.st_blocks)
        return sizes

    def _watch(self):
        # One scan can meet both an evicted file and its successor. What two scans in a row find
        # was all there at the moment between them.
        before, last = self._scan(), False
        while not last:
            last = self._done.wait(self._pause)
            now = self._scan()
            total = sum(min(size, before[inode][1]) for inode, (path, size) in now.items()
                        if inode in before and before[inode][0] == path)
            self.peak, before = max(self.peak, total), now


class Volume:
    """A small ext4 or tmpfs, mounted at `path` until it is closed."""

    def __init__(self, folder, size, kind="ext4"):
        self.path = Path(folder, "mount")
        self.path.mkdir()
        if kind == "tmpfs":
            run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", self.path)
            return
        image = Path(folder, "image")
        run("truncate", "-s", size, image)
        run(need("mkfs.ext4"), "-q", "-m", "0", "-b", "4096", image)
        run("mount", "-o", "loop,errors=remount-ro", image, self.path)

    def close(self):
        run("umount", "--lazy", self.path)

    @property
    def free(self):
        info = os.statvfs(self.path)
        return info.f_bavail * info.f_frsize

    def fill(self):
        """Takes every free block, as another tenant might. Returns the file that holds them."""
        ballast = self.path / "ballast"
        with open(ballast, "ab", buffering=0) as file:
            for size in (1 << 20, 4096):
                with contextlib.suppress(OSError):
                    while file.write(bytes(size)):
                        pass
                os.fsync(file.fileno())
        return ballast

    @contextlib.contextmanager
    def frozen(self):
        """Every write hangs."""
        assert self._device.startswith("loop")
        run(need("fsfreeze"), "--freeze", self.path)
        try:
            yield
        finally:
            run("fsfreeze", "--unfreeze", self.path)

    def turn_read_only(self):
        """As the kernel does after an error, and so although files are open for writing."""
        assert self._device.startswith("loop")
        Path("/sys/fs/ext4", self._device, "trigger_fs_error").write_text("test")

    @property
    def _device(self):
        return Path(run("findmnt", "-no", "SOURCE", "--mountpoint", self.path).stdout.strip()).name


class _Orders(ctypes.Structure):
    _fields_ = [*((name, ctypes.c_int32) for name in
                  ("countdown", "hits", "error", "lasting", "filesystem", "hurry",
                   "sync_ms", "write_ms", "unlink_ms", "read_ms", "delayed")),
                ("call", ctypes.c_char * 20)]


class FaultyDisk:
    """Puts faulty_disk.c under a server that has not started yet."""

    CALLS = ("open", "read", "write", "allocate", "truncate", "fsync", "fdatasync", "mkdir",
             "rename", "unlink")
    KILL = 0

    def __init__(self, server):
        library, path = server.folder / "faulty_disk.so", server.folder / "orders"
        run(need("gcc"), "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library,
            Path(__file__).with_name("faulty_disk.c"))
        path.write_bytes(bytes(_Orders()))
        with open(path, "r+b") as file:
            self.orders = _Orders.from_buffer(mmap.mmap(file.fileno(), 0))
        server.env |= {
            "LD_PRELOAD": library,
            "FAULTY_DISK_ORDERS": path,
            "FAULTY_DISK_FOLDER": server.data_dir,
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }

    def fail(self, call, error, nth=1, lasting=False):
        """The `nth` such call from now fails; if `lasting`, so does all writing after it."""
        self.orders.call, self.orders.error, self.orders.lasting = call.encode(), error, lasting
        self.orders.countdown = nth

    @contextlib.contextmanager
    def slow(self, sync=0, write=0, unlink=0, read=0):
        """Each sync, and each other call that changes the folder, takes this many seconds.
        `unlink` sets a time for that call alone, and `read` one for reads.

        Leaving the context frees the calls that are still waiting.
        """
        self.orders.sync_ms, self.orders.write_ms = int(sync * 1000), int(write * 1000)
        self.orders.unlink_ms, self.orders.read_ms = int(unlink * 1000), int(read * 1000)
        try:
            yield
        finally:
            self.orders.sync_ms = self.orders.write_ms = self.orders.unlink_ms = 0
            self.orders.read_ms = 0

    def await_delay(self):
        """Waits until the server is inside a slowed call."""
        wait_until(lambda: self.orders.delayed > 0, "a slow call")

    def mend(self):
        """Returns how many calls have failed."""
        self.orders.countdown = self.orders.lasting = 0
        hits, self.orders.hits = self.orders.hits, 0
        return hits
