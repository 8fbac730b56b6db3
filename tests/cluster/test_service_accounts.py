"""The cluster's service accounts log in with their own tokens, set up as docs/security.md says."""

import re

import yaml

from harness import ROOT, basic
from rig.release import SERVICE


def test_a_service_account_pushes_with_its_token(cluster, registries, release, node2):
    guide = (ROOT / "docs/security.md").read_text().partition("### Kubernetes service accounts")[2]
    values, volumes = map(yaml.safe_load, re.findall(r"```yaml(.*?)```", guide, re.S)[:2])
    values["config"]["auth"]["rules"].append({
        "issuer": "cluster", "claims": {"kubernetes.io": {"pod": {"name": "pod*"}}},
        "repositories": ["pods/*"], "allow": ["push"]})
    release.install(**values)
    cluster.kubectl("create", "namespace", "ci")
    for namespace in "ci", release.namespace:
        cluster.kubectl("-n", namespace, "create", "serviceaccount", "builder")

    def holder(namespace, *flags):
        token = cluster.kubectl("-n", namespace, "create", "token", "builder", *flags).stdout
        return release.client(headers=basic("any", token), tls=True)

    holder("ci", "--audience=stowage").push("ci/app", registries.make_app(), "1")
    assert "user=cluster:system:serviceaccount:ci:builder" in release.log()
    uploads = "/v2/ci/app/blobs/uploads/"
    release.client().post(uploads).expect(401)
    assert "another audience" in holder("ci").post(uploads).expect(401).message
    assert "meet no rule" in \
        holder(release.namespace, "--audience=stowage").post(uploads).expect(401).message

    pod = cluster.run_pod(None, node2, **volumes, containers=[{
        "name": "main", "image": f"{SERVICE}:5000/ci/app:1",
        "volumeMounts": [{"name": "registry-token", "mountPath": "/token"}]}])
    folder = f"/var/lib/kubelet/pods/{cluster.pod(pod)['metadata']['uid']}/volumes"
    projected = node2.run("cat", f"{folder}/kubernetes.io~projected/registry-token/token").stdout
    in_pod = release.client(headers=basic("any", projected))
    in_pod.post("/v2/pods/app/blobs/uploads/").expect(202)
    in_pod.post(uploads).expect(403)
    cluster.delete(f"/api/v1/namespaces/default/pods/{pod}")
