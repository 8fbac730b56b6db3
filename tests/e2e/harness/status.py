"""Reading /api/v1/status, and clients that it tells apart."""

import json

from .process import wait_until


def status(client):
    return client.get("/api/v1/status").expect(200).json()


def await_item(client, key, **fields):
    """Waits for an item of the list `key` that has these fields, and returns it."""
    items = []

    def find():
        items[:] = status(client)[key]
        return next((item for item in items if fields.items() <= item.items()), None)

    try:
        return wait_until(find, f"{fields} among the {key}", timeout=20)
    except BaseException:
        print(json.dumps(items, indent=1))
        raise


def from_node(server, address):
    """A client that a proxy in front of the server would report under that address."""
    return server.client({"X-Forwarded-For": address})


def report_node(client, name, reason="ok", detail="", **options):
    """Sends what a node's agent would. Returns the Response."""
    report = {"name": name, "runtime": "containerd", "uses_cache": reason == "ok",
              "reason": reason, "detail": detail}
    return client.post("/api/v1/nodes", body=json.dumps(report).encode(), **options)


def name_of(image):
    return f"{image.name}:{image.tag}"


def blob_bytes(image):
    return sum(blob.size for blob in image.blobs)
