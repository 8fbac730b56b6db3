"""A fault at each storage call in turn, and the order of the calls behind an acknowledgement."""

import contextlib
import errno
import itertools
import re

import pytest

from harness import KIB, LONG, MIB, Truncated, make_blob, make_image, need
from harness.disk import FaultyDisk, assert_tidy, await_rest, provoke_collection


class Change:
    """`act` returns whether the server said yes; `check` is told that, once the disk is sound."""

    def __init__(self, server, origin):
        self.server, self.origin = server, origin

    def in_new_shard(self, make):
        """Content whose folder must be made too, so that every round takes the longest way."""
        return next(content for content in iter(make, None)
                    if not self.server.blob_file(content).parent.exists())

    @staticmethod
    def agreed(reply, status):
        assert reply.status in (status, 500, 507), reply
        return reply.status == status


class PushBlob(Change):
    def prepare(self):
        self.blob = self.in_new_shard(make_blob).at("app")

    def act(self):
        target = f"/v2/app/blobs/uploads/?digest={self.blob.digest}"
        return self.agreed(self.server.post(target, body=self.blob.data), 201)

    def check(self, acknowledged):
        if acknowledged or self.server.head(self.blob).status != 404:
            self.server.pull(self.blob)
            self.server.delete(self.blob).expect(202)


class PushBlobAgain(PushBlob):
    def prepare(self):
        self.blob = self.server.push("app", make_blob())

    def check(self, acknowledged):
        super().check(True)


class MoveTag(Change):
    old = None

    def prepare(self):
        self.old = self.old or self.server.push("app", make_image([]), "v1")
        self.new = self.in_new_shard(lambda: make_image([])).at("app", "v1")
        self.server.push("app", self.new.config)

    def act(self):
        return self.agreed(self.server.put_manifest("app", self.new, "v1"), 201)

    def check(self, acknowledged):
        if acknowledged or self.server.get(self.old.tag_path).body != self.old.data:
            self.old, self.new = self.new, self.old
        self.server.pull(self.old)
        self.server.delete(self.new)
        self.server.delete(self.new.config).expect(202)


class Delete(Change):
    def prepare(self):
        self.image = self.server.push("app", make_image([]), "v1")

    def act(self):
        return self.agreed(self.server.delete(self.image), 202)

    def check(self, acknowledged):
        if not acknowledged and self.server.head(self.image.tag_path).status != 404:
            self.server.pull(self.image)
            self.server.delete(self.image).expect(202)
        self.server.get(self.image.tag_path).expect(404)
        self.server.delete(self.image.config).expect(202)


class PullAndEvict(Change):
    """Whatever the disk does, the client must get its blob."""

    def prepare(self):
        self.blob = self.origin.add("app", self.in_new_shard(lambda: make_blob(1100 * KIB)))

    def act(self):
        self.server.pull(self.blob)
        await_rest(self.server)
        return True

    def check(self, acknowledged):
        self.act()


class PullManifest(PullAndEvict):
    def prepare(self):
        self.blob = self.origin.add("app", self.in_new_shard(lambda: make_image([])))
        self.blob.blobs = []


FAULTS = [
    pytest.param(errno.ENOSPC, False, id="ENOSPC"),
    pytest.param(errno.EIO, False, id="EIO"),
    pytest.param(errno.EIO, True, id="EIO from then on", marks=pytest.mark.release),
    pytest.param(FaultyDisk.KILL, False, id="SIGKILL", marks=pytest.mark.release),
]
if LONG:
    FAULTS.append(pytest.param(errno.ENOSPC, True, id="ENOSPC from then on"))


@pytest.mark.parametrize("error, lasting", FAULTS)
@pytest.mark.parametrize(
    "kind", [PushBlob, PushBlobAgain, MoveTag, Delete, PullAndEvict, PullManifest])
def test_a_fault_at_each_storage_call(make_stowage, origin, kind, error, lasting):
    server = make_stowage(origin, max_size=4 * MIB, start=False)
    disk = FaultyDisk(server)
    bystander = server.serve().push("bystander", make_image(), "v1")
    change = kind(server, origin)
    for _ in range(2):
        server.pull(origin.add_blob("app", 1100 * KIB))
    struck = set()

    for call in disk.CALLS:
        for nth in range(1, 4) if call == "read" else itertools.count(1):
            change.prepare()
            await_rest(server)
            disk.fail(call, error, nth, lasting)
            acknowledged = False
            with contextlib.suppress(*(Truncated, ConnectionError) if error == disk.KILL else ()):
                acknowledged = change.act()
            hit = disk.mend()
            print(f"{call} {nth}: {hit=} {acknowledged=}")
            if hit and error == disk.KILL:
                server.wait()
                assert_tidy(server.serve())
            change.check(acknowledged)
            if not hit:
                assert acknowledged
                break
            struck.add(call)
            assert not (acknowledged and "sync" in call and not isinstance(change, PullAndEvict))

    assert struck >= {"open", "write", "fdatasync", "unlink"}
    assert struck >= {"fsync", "rename", "allocate", "truncate"} or kind is Delete
    assert_tidy(server.restart())
    provoke_collection(server)
    server.pull(bystander)


@pytest.mark.release
def test_an_acknowledgement_follows_the_syncs_that_it_depends_on(make_stowage, new_folder):
    traces = new_folder("traces")
    calls = "/^(open|openat|p?writev?(64)?|send.*|f(data)?sync|renameat2?|mkdirat)$"
    server = make_stowage(prefix=[need("strace"), "-ff", "-ttt", "-y", "-s", "200",
                                  "-e", f"trace={calls}", "-o", traces / "thread"])
    image = server.push("app", make_image([make_blob(MIB)]), "v1")
    server.post(f"/v2/other/blobs/uploads/?mount={image.config.digest}&from=app").expect(201)
    server.stop()

    threads = [path.read_text() for path in traces.iterdir()]
    [root_fd] = re.findall(r'data\.mdb", \S*O_DSYNC.*= (\d+)<', "".join(threads))
    commit = [r"fdatasync\(\d+<.*/data\.mdb>\) += 0", rf"pwrite64\({root_fd}<.* = \d+"]
    # One request runs at a time, but on any thread of the pool. Each line starts with its time.
    serving = [text for text in threads if "HTTP/1.1 20" in text or ".part>" in text]
    in_order = "\n".join(sorted("".join(serving).splitlines()))
    acknowledged = in_order.split("HTTP/1.1 201")[:-1]
    assert len(acknowledged) == 4

    def assert_in_order(trace, *steps):
        for step in steps:
            found = re.search(step, trace)
            assert found, f"no {step} in what remains:\n{trace}"
            trace = trace[found.end():]
        assert not re.search(r"write\w*\(\d+<.*/data/", trace)

    for trace in acknowledged:
        assert_in_order(trace, *commit)
    shards = set()
    for part in image.walk():
        digits = part.digest.partition(":")[2]
        [trace] = (text for text in acknowledged if re.search(rf"rename.*/{digits}", text))
        [draft] = re.findall(r'rename.*"tmp/(\w+\.part)"', trace)
        last_write = list(re.finditer(rf"pwrite64\(\d+<\S*{draft}>", trace))[-1]
        new_shard = [r"mkdirat.* = 0", r"fsync\(\d+<.*/blobs/sha256>\) += 0"]
        assert_in_order(trace[last_write.end():], rf"fsync\(\d+<.*{draft}>\) += 0",
                        *([] if digits[:2] in shards else new_shard), r"rename.* = 0",
                        rf"fsync\(\d+<.*/blobs/sha256/{digits[:2]}>\) += 0", *commit)
        shards.add(digits[:2])
