"""/metrics, and the alert rules and the dashboard that rest on it."""

import json
import re
import time

import yaml

from harness import (
    BINARY, KIB, MIB, ROOT, Client, basic, make_blob, run, wait_until, write_htpasswd,
)

RULES = ROOT / "deploy/alerts.yaml"
DASHBOARD = ROOT / "deploy/dashboard.json"


def await_values(server, expected):
    """A request is counted after its client has the last byte."""
    def actual():
        metrics = server.metrics()
        return {name: metrics.get(f"stowage_{name}") for name in expected}

    try:
        wait_until(lambda: actual() == expected, timeout=10)
    finally:
        assert actual() == expected


def test_counters_follow_the_traffic(stowage, origin):
    image = origin.add_image("app", layers=[8 * KIB])
    size = sum(part.size for part in image.walk())
    origin.set_headers({"RateLimit-Remaining": "76;w=21600"})
    stowage.pull(image)
    await_values(stowage, {"downloads_in_flight": 0, "fetched_bytes_total": size})
    stowage.pull(image, tls=True)
    stowage.pull(stowage.push("local", make_blob(100)))
    origin.fail(503)
    stowage.head(image.tag_path).expect(200)
    stowage.get("/v2/origin.test/app/manifests/other").expect(502)

    await_values(stowage, {
        'cache_requests_total{kind="blob",result="hit"}': 2,
        'cache_requests_total{kind="blob",result="miss"}': 2,
        'cache_requests_total{kind="manifest",result="hit"}': 1,
        'cache_requests_total{kind="manifest",result="miss"}': 1,
        'cache_requests_total{kind="manifest",result="stale"}': 1,
        'served_bytes_total{origin="upstream"}': 2 * size,
        'served_bytes_total{origin="local"}': 100,
        "pushed_bytes_total": 100,
        "stored_blobs": 4,
        'requests_total{route="manifest",status="5xx"}': 1,
        'request_duration_seconds_count{route="blob"}': 5,
        'request_duration_seconds_bucket{route="upload",le="60"}': 2,
        'upstream_up{upstream="origin.test"}': 0,
        'upstream_rate_limit_remaining{upstream="origin.test"}': 76,
    })
    metrics = stowage.metrics()
    assert sum(value for name, value in metrics.items() if "_tls" in name) == 3
    assert metrics["stowage_retries_total"] > 0
    assert metrics["stowage_certificate_expiry_timestamp_seconds"] > time.time() + 7 * 86400
    run("promtool", "check", "metrics", input=stowage.get("/metrics").text)


def test_downloads_and_evictions_show(make_stowage, origin):
    server = make_stowage(origin, max_size="4MiB")
    first, second = origin.add_blob("app", 2 * MIB), origin.add_blob("app", 2 * MIB)
    gate = origin.pause_at(first, KIB)
    pull = server.start_pull(first)
    await_values(server, {"downloads_in_flight": 1, "disk_limit_bytes": 4 * MIB})
    gate.open()
    pull.verify(first)
    await_values(server, {"downloads_in_flight": 0, 'requests_total{route="blob",status="2xx"}': 1})
    server.pull(second)
    await_values(server, {"evictions_total": 1, "evicted_bytes_total": first.size})


def test_clients_cannot_add_series(make_stowage, origin):
    server = make_stowage(upstreams={"*.corp.test": origin.upstream()})
    before = server.metrics().keys()
    for number in range(10):
        server.get(f"/v2/h{number}.corp.test/app{number}/manifests/v{number}").expect(404)
        server.get(f"/page{number}").expect(404)
    assert server.metrics().keys() == before
    await_values(server, {'upstream_requests_total{upstream="*.corp.test"}': 10})


def test_metrics_need_the_login_that_pulls_need(make_stowage, tmp_path):
    server = make_stowage(auth={"htpasswd": write_htpasswd(tmp_path / "users", {"prom": "pw"})})
    server.get("/metrics").expect(401)
    assert server.metrics(headers=basic("prom", "pw"))["stowage_stored_blobs"] == 0


def test_rules_and_docs_name_what_is_exported(stowage):
    exported = set(re.findall(r"# TYPE (\w+)", stowage.get("/metrics").text))
    # The node agent exports the stowage_node_ metrics.
    assert set(re.findall(r"stowage_(?!node_)\w+", RULES.read_text())) <= exported
    assert set(re.findall(r"`(stowage_\w+)", (ROOT / "docs/reference.md").read_text())) == exported


def dashboard_queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]


def test_the_dashboard_names_only_series_that_exist(stowage, origin, spawn, new_folder):
    origin.set_headers({"RateLimit-Remaining": "76;w=21600"})
    stowage.pull(origin.add_image("app"))
    agent = spawn(BINARY, "node-config", "containerd", "--write", new_folder("node"), "--watch",
                  "--server", stowage.url, "--listen", "127.0.0.1:0")
    port = int(agent.wait_for_log(r"listening port=(\d+)")[1])
    text = stowage.get("/metrics").text + Client("127.0.0.1", port).get("/metrics").text
    exported = re.findall(r"^(stowage_\w+)(\S*) ", text, re.MULTILINE)

    assert set(re.findall(r"stowage_\w+", DASHBOARD.read_text())) <= dict(exported).keys()
    for query in dashboard_queries():
        grouped = [f"{label}=" for label in re.findall(r" by \((\w+)\)", query)]
        for name, selector in re.findall(r"(stowage_\w+)({.*?})?", query):
            wanted = grouped + re.findall(r'\w+="\w+"', selector.replace("!=", "="))
            assert any(name == other and all(label in labels for label in wanted)
                       for other, labels in exported), query


def test_prometheus_accepts_the_dashboards_queries(tmp_path):
    rules = [{"record": f"query{number}", "expr": re.sub(r"\$__\w+", "5m", query)}
             for number, query in enumerate(dashboard_queries())]
    path = tmp_path / "rules.yaml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    output = run("promtool", "check", "rules", path).stdout
    assert rules and f"SUCCESS: {len(rules)} rules" in output


# alert: {series: (values when all is well, values in trouble)}, a sample every five minutes.
SCENES = {
    "StowageDown": {'up{job="stowage"}': ("1x20", "0x20")},
    "StowageUpstreamDown": {
        "stowage_upstream_up": ("0x20", "0x20"),
        "stowage_upstream_failures_total": ("3x20", "3x20"),
        "stowage_upstream_failed_fetches_total": ("3x20", "0+3x20"),
    },
    "StowageRateLimitLow": {
        "stowage_upstream_rate_limit_remaining": ("80x20", "3x20"),
        "stowage_upstream_requests_total": ("0+1x20", "0+1x20"),
    },
    "StowageDiskFull": {
        "stowage_disk_limit_bytes": ("100x20", "100x20"),
        "stowage_disk_used_bytes": ("100x20", "100x20"),
        "stowage_disk_evictable_bytes": ("60x20", "5x20"),
    },
    "StowageNotStoring": {"stowage_unstored_streams_total": ("2x20", "0+1x20")},
    "StowageDamagedBlobs": {"stowage_damaged_blobs_total": ("2x20", "0x12 1x7")},
    "StowageServerErrors": {
        'stowage_requests_total{route="blob",status="2xx"}': ("0+100x20", "0+100x20"),
        'stowage_requests_total{route="blob",status="5xx"}': ("0+1x20", "0+20x20"),
    },
    "StowageCertificateExpiring": {
        "stowage_certificate_expiry_timestamp_seconds": ("9000000x20", "90000x20"),
    },
    "StowageNodeBypassesCache": {'stowage_node_uses_cache{reason="a"}': ("1x20", "0x20")},
    "StowagePeersDown": {"stowage_peer_members_down": ("0x16 1 1 0 0", "0x10 2x10")},
}


def test_each_alert_fires_in_trouble_and_only_then(tmp_path):
    assert re.findall(r"- alert: (\w+)", RULES.read_text()) == list(SCENES)
    tests = [{
        "name": f"{alert}, trouble={trouble}",
        "interval": "5m",
        "input_series": [{"series": name, "values": both[trouble]} for name, both in scene.items()],
        "promql_expr_test": [{
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "90m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * trouble,
        }],
    } for alert, scene in SCENES.items() for trouble in (0, 1)]
    plan = {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": tests}
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "plan.yaml").stdout
