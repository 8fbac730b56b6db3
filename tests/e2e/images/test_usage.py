"""`stowage du`."""

import json
import re

from attached import push_attached, size_of
from harness import KIB, make_blob, make_image

SIZES = ["size", "exclusive", "shared", "pushed", "pinned", "evictable"]


def du(server, *arguments):
    return json.loads(server.command("du", "--json", *arguments, check=True).stdout)


def sizes(rows, key):
    return {row[key]: [row[size] for size in SIZES] for row in rows}


def test_each_blob_counts_once_and_under_one_reason(make_server, origin):
    server = make_server(origin)
    base, common = make_blob(64 * KIB), make_blob(16 * KIB)
    first = server.push("app", make_image([base, common]), "v1")
    server.put_manifest("app", first, "stable").expect(201)
    second = server.push("app", make_image([common, KIB]), "v2")
    index, attachments = push_attached(server, "signed", "v1")
    pinned = origin.add("base", make_image([base, 4 * KIB]), "pinned")
    cached = origin.add_image("base", "cached")
    server.command("pin", "origin.test/base:pinned", check=True)
    server.command("warm", "origin.test/base:cached", check=True)

    usage = du(server)
    app, signed = size_of(first, second), usage["pushed"] - size_of(first, second)
    # A bucket has its own lists of referrers, and its own copy of what the cache has too.
    assert 0 <= signed - size_of(index, *attachments) <= (4 * KIB if server.in_bucket else 0)
    twice = 0 if server.in_bucket else base.size
    own = size_of(pinned) - twice
    assert [usage[kind] for kind in ["pinned", "evictable", "size"]] == [
        own, size_of(cached), app + signed + own + size_of(cached)]
    assert sizes(usage["repositories"], "repository") == {
        "app": [app, app - twice, twice, app, 0, 0],
        "signed": [signed, signed, 0, signed, 0, 0],
        "base": [size_of(pinned, cached), own + size_of(cached), twice, twice, own,
                 size_of(cached)]}
    images = sizes(usage["images"], "digest")
    assert list(images) == sorted(images, key=lambda digest: -images[digest][0])
    assert images[index.digest][:2] == [signed, signed] and usage["total_images"] == 5
    assert images[first.digest][2] == common.size + twice

    one = du(server, f"{server.address}/app:v1")
    assert [image["tags"] for image in one["images"]] == [["stable", "v1"]] and one["size"] == app
    table = server.command("du", check=True).stdout
    assert re.search(r"KiB +- +- +\S+/app \(2 images\)", table)
    assert "app:stable (and 1 other tag)" in table
    assert server.command("du", f"{server.address}/none").returncode == 1
    page = server.get("/api/v1/usage?limit=1&offset=2&images=1").expect(200).json()
    assert [row["repository"] for row in page["repositories"]] == ["signed"] and page["total"] == 3
    assert page["images"] == usage["images"][:1]
    server.get("/api/v1/usage?images=1001").expect(400)
