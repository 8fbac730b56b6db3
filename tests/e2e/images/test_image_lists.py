"""The forms in which warm, pin, unpin and rm take a list of images."""

import json

import pytest
import yaml

from harness import ROOT, Reply, make_image, run_stowage


@pytest.fixture
def read(origin, tmp_path):
    """read(text) runs a command on a list. It gives the names that were sent, or the refusal."""
    origin.hook(lambda _: Reply(200, b'{"state": "done"}\n'))

    def run(text, command="warm", arguments=(), **options):
        (tmp_path / "list").write_bytes(text if isinstance(text, bytes) else text.encode())
        origin.log.clear()
        result = run_stowage(command, "--server", origin.url, *(arguments or ["--file", "list"]),
                             cwd=tmp_path, **options)
        names = [json.loads(request.body)["image"] for request in origin.log]
        assert result.returncode == (0 if names else 2), result
        return names or result.stderr

    return run


MANIFESTS = """\
---
# Source: app/templates/empty.yaml
---
apiVersion: v1
kind: ConfigMap
data:
  image: static/logo:large
  pod.yaml: |
    containers:
    - image: not/this:1
---
apiVersion: apps/v1
kind: Deployment
metadata:
  annotations: {image: not/this:2}
spec:
  template:
    spec:
      initContainers:
      - {name: init, image: busybox}
      containers:
      - name: app
        image: "ghcr.io/team/app:v2"  # the release
        env: [{name: image, value: not/this:3}]
      - name: again
        image: busybox
      volumes:
      - {name: weights, image: {reference: team/model:7b}}
---
apiVersion: batch/v1
kind: CronJob
spec: {jobTemplate: {spec: {template: {spec: {containers: [{image: "team/job:1.10"}]}}}}}
---
apiVersion: monitoring.coreos.com/v1
kind: Prometheus
spec:
  image: quay.io/prometheus/prometheus:v3.0.0
  driver: {repository: nvcr.io/nvidia, image: driver, version: "570"}
"""
IN_MANIFESTS = ["busybox", "ghcr.io/team/app:v2", "team/model:7b", "team/job:1.10",
                "quay.io/prometheus/prometheus:v3.0.0"]


def test_kubernetes_manifests(read):
    for text in [MANIFESTS, MANIFESTS.replace("\n", "\r\n"), MANIFESTS.encode("utf-8-sig"),
                 MANIFESTS.encode("utf-16"), f"Pulled: a.test/chart:1\n{MANIFESTS}"]:
        assert read(text) == IN_MANIFESTS
    objects = list(filter(None, yaml.safe_load_all(MANIFESTS)))
    assert read(json.dumps({"kind": "List", "items": objects}, indent="\t")) == IN_MANIFESTS
    assert read("\n".join(json.dumps(item, separators=",:") for item in objects)) == IN_MANIFESTS


def test_the_output_of_helm_template(read, helm):
    rendered = helm("template", ROOT / "deploy/chart", "--set", "image.repository=a.test/stowage",
                    "--set", "image.tag=v9").stdout
    assert "a.test/stowage:v9" in read(rendered)


def test_pods_as_kubectl_prints_them(read):
    pod = {
        "kind": "Pod",
        "metadata": {"annotations": {"note": "\U0001f680\x7f"},
                     "managedFields": [{"fieldsV1": {"f:containers": {"f:image": {}}}}]},
        "spec": {"initContainers": [{"image": "a:1"}], "containers": [{"image": "b:1"}],
                 "ephemeralContainers": [{"image": "c:1"}], "activeDeadlineSeconds": 2 ** 64},
        "status": {"containerStatuses": [{"image": "docker.io/library/b:other"}]},
    }
    pods = {"apiVersion": "v1", "items": [pod, pod], "kind": "List"}
    assert read(json.dumps(pods, indent=4)) == ["a:1", "b:1", "c:1"]
    assert read(yaml.safe_dump(pods, sort_keys=False)) == ["a:1", "b:1", "c:1"]


COMPOSE = """\
x-worker: &worker
  image: team/worker:1
x-unused: {image: not/this:1}
services:
  worker:
    <<: *worker
  canary:
    image: team/worker:2
    <<: [*worker]
  built:
    build: .
    environment: {image: not/this:2}
    ports: !override ["80:80"]
  data:
    image: ${REGISTRY:-ghcr.io}/db:${TAG:-${OTHER-16}}
"""


def test_a_compose_file(read, tmp_path):
    assert read(COMPOSE) == ["team/worker:1", "team/worker:2", "ghcr.io/db:16"]
    assert read(COMPOSE, env={"REGISTRY": "", "TAG": "17"})[2] == "ghcr.io/db:17"
    assert "TAG is not set" in read("services: {a: {image: a:$TAG}}")
    assert "docker compose config" in read(COMPOSE, "rm")
    (tmp_path / ".env").write_text("TAG=18\n")
    assert "service data" in (message := read(COMPOSE)) and ".env" in message


@pytest.mark.parametrize("command", ["warm", "rm"])
def test_plain_lists(read, command):
    names = ["ubuntu:24.04", "a.test/app", "[::1]:5000/b:v2"]
    a, b, c = names
    for text in [
        f"{a},{b},{c}", f"{a}, {b};\n{c},\n", f"{a}\r{b}\r{c}\r", f"{a} {b} {a}\t{c}\x1a",
        f'"{a}"\n\'{b}\'\n`{c}`', f"- {a}\n* {b}\n- {c}", f"IMAGE\n{a}\n{b}\n{c}",
        f"```text\n{a}\n{b}\n{c}\n```\n", f"{a}\u00a0\n\ufeff{b}\u200b\n{c}",
        f'    image: {a}\n  - image: "{b}"\nimage: {c}', json.dumps(names),
        json.dumps([{"image": name} for name in names]), yaml.safe_dump({"images": names}),
        f"\ufeff{a}\r\n{b}\r\n{c}".encode("utf-16-be"),
        f"# caf\xe9\n{a}\n{b}\n{c}".encode("cp1252"),
    ]:
        assert read(text, command) == names, text
    assert read("", command, [f"{a},{b},", c]) == names


def test_what_kubernetes_recipes_print(read):
    assert read("nginx busybox nginx") == read("[nginx busybox]") == ["nginx", "busybox"]
    assert read("     12 nginx\n      3 busybox\n") == ["nginx", "busybox"]


def test_a_list_that_cannot_be_used_says_why(read, tmp_path):
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
    chain = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))
    for text, cause in [
        ("REPOSITORY  TAG  IMAGE ID\nteam/app  v2  0123456789ab", "list:1: this is a table"),
        ("team/app v2", "two ways"),
        ("kind: Pod\nspec:\n  containers:\n  - image: {{ .Values.image }}", "list:4: this looks"),
        ("kind: Pod\nspec: {containers: [{image: 'a:${TAG}'}]}", "placeholder"),
        ("kind: Pod\nspec: {containers: [{image: Team/app}]}", "uppercase"),
        ("kind: Pod\nspec: {}\nkind: Pod\n", "list:3: \"kind\" comes twice"),
        ("kind: Pod\nspec:\n\tcontainers: []", "list:3: not valid YAML"),
        ('{"kind": "List", "items": [', "not valid JSON"),
        ('{"kind": "Pod"}\n{\n// note\n"kind": "Pod"}', "list:3: not valid JSON"),
        ('// note\n{\n"kind": "Pod"}', "list:1: not valid JSON"),
        ("kind: Pod\nspec: {containers: [{image: a}, {image: }]}", "an image is empty"),
        ("services: {a: {image: a}, b: {image: }}", "service b: it has no image"),
        ("services: {a: {image: a}, b: {extends: {file: b.yaml}}}", "docker compose config"),
        ("include: [b.yaml]\nservices: {a: {image: a}}", "includes other files"),
        ("image:\n  repository: nginx\n  tag: v1", "helm template"),
        ("ubuntu: 24.04", "no space after a colon"),
        ("a\n\uff55buntu", "not ASCII"),
        ("sha256:" + "0" * 64, "NAME@DIGEST"),
        ("# nothing\n", "no image"),
        ("a: " + "[" * 300, "limit of 256 levels"),
        (chain, "limit of 256 levels"),
        (bomb, "limit of 4000000 values"),
    ]:
        assert cause in read(text), text
    (tmp_path / "pods.yaml").write_text(MANIFESTS)
    assert "--file" in read("", arguments=["pods.yaml"])


def test_rm_removes_nothing_if_a_list_can_be_read_two_ways(stowage):
    name = f"{stowage.address}/team/app"
    images = [stowage.push("team/app", make_image(), tag) for tag in ["latest", "v2"]]
    for text in ["team/app v2", f"{name} v2", f"{name}\tstable", f"{name},v2", f"{name}\nv2",
                 f"{name}#v2", f"{name}:v2 linux/arm64", f"{name}:v2\n{name}  v2  0123456789ab",
                 json.dumps([name, "v2"])]:
        result = stowage.command("rm", "-", input=text)
        assert result.returncode == 2 and "two ways" in result.stderr, text
    assert "two ways" in stowage.command("rm", name, "v2").stderr
    for image in images:
        stowage.pull(image)

    stowage.command("rm", "-", input=f"{name} {name}:v2 # both", check=True)
    for image in images:
        stowage.get(image.tag_path).expect(404)
