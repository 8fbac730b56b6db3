"""Layers that are written entry by entry, and seeded random stacks of them."""

import gzip
import random
import struct
import tarfile

from harness import KIB, MIB, OCI, Blob, digest_of

# Generated times are earlier than this, so a later one is the time of unpacking.
LATEST_TIME = 1_600_000_000

CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
DEFAULT_ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHI", tag, rights, user) for tag, rights, user in
    [(1, 7, 2**32 - 1), (2, 5, 77), (4, 5, 2**32 - 1), (16, 7, 2**32 - 1), (32, 1, 2**32 - 1)])


def entry(name, kind=tarfile.REGTYPE, data=b"", pax=None, gnu=False, **fields):
    """The bytes of one entry. `fields` are those of TarInfo, and may contradict the data."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode, info.pax_headers = kind, len(data), 0o755, pax or {}
    for field, value in fields.items():
        setattr(info, field, value)
    return (info.tobuf(tarfile.GNU_FORMAT if gnu else tarfile.PAX_FORMAT) + data
            + bytes(-len(data) % 512))


def folder(name, **fields):
    return entry(name, tarfile.DIRTYPE, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target, **fields):
    return entry(name, tarfile.LNKTYPE, linkname=target, **fields)


def sparse(name, data, pax=None, **fields):
    """A file with a hole on each side of `data`, in GNU's format 1.0."""
    size = 2 * 64 * KIB + len(data)
    layout = f"2\n{64 * KIB}\n{len(data)}\n{size}\n0\n".encode().ljust(512, b"\0")
    pax = (pax or {}) | {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.name": name,
                         "GNU.sparse.realsize": str(size)}
    return entry("GNUSparseFile.0/file", data=layout + data, pax=pax, **fields | {"gnu": False})


def layer_of(entries, types=OCI):
    tar = b"".join(entries) + bytes(1024)
    layer = Blob(gzip.compress(tar, 1, mtime=0), types.layer)
    layer.files, layer.tar, layer.diff_id = None, tar, digest_of(tar)
    return layer


def filler(prefix="data", count=9):
    """A folder that is just large enough to be split, in files of 128 KiB."""
    return [folder(prefix),
            *(entry(f"{prefix}/{i}", data=random.randbytes(128 * KIB)) for i in range(count))]


# Entries whose effect could depend on where the layer is cut. Each is a pair of lists, for the
# start and the end of a layer, and comes with the reason that Stowage gives for not cutting it.
HAZARDS = {
    "a path through a symlink": (
        [folder("h"), folder("h/real"), symlink("h/link", "real")], [entry("h/link/file")]),
    "a folder's entry after its contents": (
        [entry("h/early")], [entry("h/late"), folder("h", mode=0o700), entry("h/last")]),
    "entries of different types": (
        [folder("h"), folder("h/a"), entry("h/a/old")], [entry("h/a"), folder("h/a")]),
    "a hard link that is repeated": (
        [folder("h"), entry("h/a", data=b"old"), hard_link("h/b", "h/a")], [entry("h/a")]),
    "a hard link to a file that is repeated": (
        [folder("h"), entry("h/a", data=b"old")], [entry("h/a"), hard_link("h/b", "h/a")]),
    "a repeated folder with setgid": (
        [folder("h", mode=0o2755, gid=5), entry("h/a/early")],
        [folder("h", gid=6), entry("h/a/late")]),
    "an opaque marker after a folder that has no entry": (
        [folder("h"), entry("h/a/file")], [entry("h/.wh..wh..opq")]),
    "metadata of overlayfs": (
        [folder("h", pax={"SCHILY.xattr.trusted.overlay.opaque": "y"}), entry("h/early")],
        [entry("h/late")]),
    "in a folder that has no entry and may be a symlink": (
        [folder("d0/twice", mode=0o700)], [folder("alias/twice", mode=0o711)]),
}


class RandomLayer:
    """One layer. Names come from a small set, so that the layers of a stack affect each other.

    Names that start with d are always folders, f never, and x either. In the lowest layer, `alias`
    is a symlink to d0; the others may write through it, as old packages write to /lib.
    """

    def __init__(self, rng, lowest, repeats):
        self.rng = rng
        self.omits_folders = rng.random() < 0.35
        self.prefix = rng.choice(["", "", "./", "/"])
        self.plans = []  # functions that are given the size of a file's data
        self.files, self.linkable = [], []
        if rng.random() < 0.5:
            self.add(folder, ".")
        self.fill_folder("d0", 1, has_entry=True)
        self.fill_folder("d1", 1)
        if self.omits_folders and not lowest:
            for name in rng.sample(["f0d0", "f1d0", "fz", "dd00/f0dd00"], 2):
                self.add_file(f"alias/{name}")
        if lowest:
            self.add(symlink, "alias", rng.choice(["d0", "d1/../d0", "./d0/"]))
        self.fill_folder("d2", 1)
        self.add_late_entries(repeats)

    def metadata(self, path, is_folder):
        rng, pax = self.rng, {}
        if rng.random() < 0.3:
            pax["mtime"] = f"{rng.randrange(LATEST_TIME)}.{rng.randrange(10**9):09}"
        if rng.random() < 0.3:
            pax[f"SCHILY.xattr.user.{rng.choice('abc')}"] = rng.randbytes(4).hex()
        if rng.random() < 0.1:
            name, value = (("system.posix_acl_default", DEFAULT_ACL) if is_folder
                           else ("security.capability", CAPABILITY))
            pax[f"SCHILY.xattr.{name}"] = value.decode(errors="surrogateescape")
        return {"mode": rng.choice([0o755, 0o700, 0o1777, 0o2775, 0o4711, 0o555]),
                "uid": rng.choice([0, 1000, 3_000_000]), "gid": rng.randrange(3),
                "mtime": rng.randrange(LATEST_TIME), "pax": pax,
                "gnu": not pax and rng.random() < 0.5}

    def add(self, make, path, *arguments, has_xattrs=True, **fields):
        metadata = self.metadata(path, make is folder)
        if not has_xattrs or make in (symlink, hard_link):
            metadata["pax"] = {}
        made = make(self.prefix + path, *arguments, **metadata | fields)
        self.plans.append(lambda _: made)

    def add_file(self, path):
        make, fields = self.rng.choice([entry] * 5 + [sparse]), self.metadata(path, False)
        self.files.append(path)
        self.plans.append(lambda size: make(
            self.prefix + path, data=self.rng.randbytes(size + self.rng.randrange(size)), **fields))

    def fill_folder(self, path, depth, has_entry=False):
        rng, name = self.rng, path.rpartition("/")[2]
        # containerd cannot make a folder without an entry where a lower layer has a file.
        if has_entry or "x" in path or depth > 2 or not self.omits_folders or rng.random() < 0.5:
            self.add(folder, path)
        # A name that occurs in two folders often keeps a layer without folder entries whole.
        names = [f"f{stem}{name}" for stem in [*"01234", "é", "\udcff", "long" * 40]]
        if depth < 3:
            names += [f"d{name}{i}" for i in range(2)] + [f"x{name}{i}" for i in range(2)]
        names = rng.sample(names, rng.randint(3 if depth == 1 else 0, 7))
        if not self.omits_folders and rng.random() < 0.25:
            names.insert(rng.choice([0, rng.randint(0, len(names))]), ".wh..wh..opq")
        for name in names:
            self.add_child(path, name, depth)
        if depth == 1:
            self.add_file(f"{path}/fz")

    def add_child(self, parent, name, depth):
        path, roll = f"{parent}/{name}", self.rng.random()
        if name.startswith(".wh."):
            self.add(entry, path, has_xattrs=False)
        elif roll < 0.15:
            self.add(entry, f"{parent}/.wh.{name}", has_xattrs=False)
        elif name.startswith("d") or (name.startswith("x") and roll < 0.6):
            self.fill_folder(path, depth + 1)
        elif roll < 0.25 and self.linkable:
            self.add(hard_link, path, self.rng.choice(self.linkable))
            self.linkable.append(path)
        elif roll < 0.33:
            self.add(symlink, path, self.rng.choice(["fz", "/d1/f1d1", "missing" * 20, "/d1"]))
        elif roll < 0.4:
            kind = self.rng.choice([tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE])
            self.add(entry, path, kind, has_xattrs=False, devmajor=240, devminor=depth)
        else:
            self.add_file(path)
            if self.rng.random() < (0.1 if self.omits_folders else 0.5):
                self.linkable.append(path)

    def add_late_entries(self, repeats):
        """At the end of the layer, far from the entries that they refer to."""
        rng = self.rng
        for number, target in enumerate(rng.sample(self.linkable, min(2, len(self.linkable)))):
            self.add(hard_link, f"d0/flink{number}", self.prefix + target)
        for path in rng.sample(self.files, 2 if repeats else 0):
            if path not in self.linkable:
                self.add_file(path)
        if repeats and rng.random() < 0.3:
            self.add(folder, "d0", mode=0o750, has_xattrs=False)

    def entries(self):
        return [plan(MIB // len(self.files)) for plan in self.plans]


def random_stack(seed, repeats):
    """Three large layers, of which one may have a hazard, below a small one.

    Copying snapshotters lose some metadata of every layer but the top one, whether or not it is
    split. The small layer stands for a container's own. Without `repeats`, no layer has a path
    twice, which podman refuses.
    """
    rng = random.Random(seed)
    stack = [RandomLayer(rng, number == 0, repeats).entries() for number in range(3)]
    if rng.random() < 0.5:
        start, end = HAZARDS[rng.choice([reason for reason in HAZARDS if repeats or not any(
            word in reason for word in ("repeated", "different types"))])]
        number = rng.choice([1, 2])
        stack[number] = start + stack[number] + end
    return [layer_of(entries) for entries in stack + [[entry("top")]]]


def rare_stack():
    """Cases that random stacks seldom have.

    A write through a lower symlink reaches a folder of another part, and an opaque marker comes
    after a folder that has xattrs in a lower layer.
    """
    return [layer_of(entries) for entries in (
        [folder("d0", mode=0o710), *filler("base"), symlink("alias", "d0"), folder("d1"),
         folder("d1/kept", pax={"SCHILY.xattr.user.a": "b"}), entry("d1/kept/deleted")],
        [folder("d0", mtime=7), *filler(), entry("alias/file")],
        [*filler("d1"), folder("d1/kept"), entry("d1/.wh..wh..opq")],
        [entry("top")])]
