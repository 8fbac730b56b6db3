"""Real clients that depart from the distribution spec: ollama, BuildKit's cache, partial pulls."""

import json
import os
import re
import struct

import pytest

from harness import (
    DOCKER, KIB, MIB, Blob, Manifest, files_of, make_image, need, read_tree, run,
    write_htpasswd,
)


@pytest.fixture
def make_ollama(sealed, spawn, new_folder):
    """make_ollama(ca_file) starts a daemon with no models, and returns its command."""
    ports = iter(range(11434, 11444))

    def make(ca_file):
        home = new_folder("ollama")
        env = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{next(ports)}", "SSL_CERT_FILE": ca_file,
               "OLLAMA_NO_CLOUD": "1"}
        spawn(need("ollama"), "serve", env=env).wait_for_log("Listening on")

        def command(*arguments):
            return run(need("ollama"), *arguments, env=env)

        command.models = home / ".ollama/models"
        return command

    return make


def make_model(size, kind="model"):
    """ollama reads the weights' header, which here is GGUF 3 with no tensors and no keys."""
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, 0)
    weights = Blob(header + os.urandom(size), f"application/vnd.ollama.image.{kind}")
    config = Blob(b'{"model_format": "gguf"}', DOCKER.config)
    return Manifest({"schemaVersion": 2, "mediaType": DOCKER.manifest,
                     "config": config.descriptor(), "layers": [weights.descriptor()]},
                    [config, weights])


def blob_path(ollama, blob):
    return ollama.models / "blobs" / blob.digest.replace(":", "-")


def assert_has(ollama, model):
    """ollama has checked each blob against its digest."""
    assert [blob_path(ollama, blob).stat().st_size for blob in model.blobs] == [
        blob.size for blob in model.blobs]


# ollama moves a GGUF file in parts of 100 MB, and tensors with another client.
@pytest.mark.parametrize("kind, size, ranges", [("model", 97 * MIB, 2), ("tensor", MIB, 0)])
def test_ollama_pushes_and_pulls(make_ollama, stowage, kind, size, ranges):
    model = make_model(size, kind)
    ollama, name = make_ollama(stowage.ca_file), f"{stowage.address}/team/model:v1"
    manifest = ollama.models / "manifests" / stowage.address / "team/model/v1"
    manifest.parent.mkdir(parents=True)
    manifest.write_bytes(model.data)
    for blob in model.blobs:
        blob_path(ollama, blob).write_bytes(blob.data)

    ollama("push", name)
    ollama("rm", name)
    assert not blob_path(ollama, model.layers[0]).exists()
    ollama("pull", name)

    assert_has(ollama, model)
    assert len(re.findall(f"{model.layers[0].digest} status=206", stowage.log)) == ranges


def test_ollama_pulls_through_the_cache(make_ollama, registry, make_stowage):
    model = registry.add("library/model", make_model(3 * MIB), "latest")
    stowage = make_stowage(registry, default_upstream=registry.name)
    ollama = make_ollama(stowage.ca_file)

    ollama("pull", "--insecure", f"http://{stowage.address}/library/model")

    assert_has(ollama, model)


@pytest.mark.parametrize("as_image", ["false", "true"], ids=["index", "manifest"])
def test_buildkit_exports_and_imports_its_cache(make_dockerd, make_stowage, tmp_path, as_image):
    stowage = make_stowage(auth={"htpasswd": write_htpasswd(tmp_path / "users", {"ci": "secret"})})
    docker, context = make_dockerd(None, "28", "containerd"), tmp_path / "context"
    context.mkdir()
    (context / "Dockerfile").write_text("FROM scratch\nCOPY data /data\n")
    (context / "data").write_bytes(os.urandom(MIB))
    cache = f"type=registry,ref={stowage.address}/team/app:cache"
    build = "buildx", "build", "--progress=plain", context, "--output"
    docker.trust(stowage.address, stowage.ca_file)
    # buildx fetches tokens itself, and does not read dockerd's certs.d.
    docker.env["SSL_CERT_FILE"] = stowage.ca_file
    docker("login", "--username", "ci", "--password-stdin", stowage.address, input="secret")

    docker(*build, "type=cacheonly", "--cache-to", f"{cache},mode=max,image-manifest={as_image}")
    docker("buildx", "prune", "--all", "--force")
    again = docker(*build, f"type=local,dest={tmp_path}/out", "--cache-from", cache).stderr

    assert "importing cache manifest" in again and "ERROR" not in again
    assert read_tree(tmp_path / "out") == {"data": (context / "data").read_bytes()}
    # Only a step that came from the cache has a layer to fetch.
    stowage.wait_for_log(r"method=GET path=/v2/team/app/blobs/\S+ status=200 bytes=\d{7}")


def test_podman_fetches_only_the_changed_files_of_a_layer(make_podman, stowage):
    shared = {f"file{number}": os.urandom(512 * KIB) for number in range(8)}
    images = {"v1": make_image([shared]),
              "v2": make_image([shared | {"file1": os.urandom(KIB), "file6": os.urandom(KIB)}])}
    builder, node = make_podman(), make_podman()
    node.options = ("--storage-driver=overlay", *node.options[1:])
    node.write("etc/containers/storage.conf", """
        [storage]
        driver = "overlay"
        runroot = "/run/containers/storage"
        graphroot = "/var/lib/containers/storage"
        [storage.options]
        pull_options = {enable_partial_images = "true"}""")
    for client in builder, node:
        client.trust(stowage.address, stowage.ca_file)

    for tag, image in images.items():
        reference = f"{stowage.address}/app:{tag}"
        builder.load(image, reference)
        builder("push", "--format=oci", "--compression-format=zstd:chunked", reference)
        node("pull", reference)

    layer = json.loads(stowage.get("/v2/app/manifests/v2").body)["layers"][0]
    sent = re.findall(rf"method=GET \S+{layer['digest']} status=\d+ bytes=(\d+)", stowage.log)
    assert node.files(reference) == files_of(image)
    assert sent and sum(map(int, sent)) < layer["size"] / 10
