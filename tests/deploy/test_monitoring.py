"""The dashboard, the alerts and the autoscaler's query, against a real Prometheus."""

import json
import math
import re
import urllib.parse

import numpy as np
import pytest
import yaml
from programs import ROOT, Process, Server, eventually, free_port, get, issue, run

import quantd

FILES = ROOT / "deploy/helm/quantd/files"
RULES = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    issue(folder, "server", "ca")
    (folder / "tokens").write_text("secret")
    return folder


@pytest.fixture(scope="module")
def server(secrets):
    """With TLS and tokens, which have metrics of their own."""
    flags = ["--tls_cert=server.crt", "--tls_key=server.key", "--token_file=tokens"]
    with Server(*flags, cwd=secrets) as running:
        yield running


@pytest.fixture(scope="module")
def client(server, secrets):
    address = server.address.replace("127.0.0.1", "localhost")
    tls = quantd.Tls(ca_file=secrets / "ca.crt")
    with quantd.Client(address, tls=tls, token="secret") as connected:
        yield connected


@pytest.fixture(scope="module")
def query(server, client, tmp_path_factory):
    """Gives a query's values, after a little more work for the server."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    target = {
        "targets": [server.http.removeprefix("http://")],
        "labels": {"namespace": "n", "pod": "p"},
    }
    config = {
        "global": {"scrape_interval": "200ms"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "scrape_configs": [{"job_name": "quantd", "static_configs": [target]}],
    }
    (folder / "config").write_text(json.dumps(config))
    ones = np.ones((64, 64), np.float16)

    def ask(expression):
        client.dequantize(client.quantize(ones, "nf4"))
        client.matmul(client.put_weights(ones, "nf4"), ones)
        client.run_block(client.put_block([client.quantize(ones, "nf4")]), ones)
        status, body = get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
        assert status == 200, body
        return [float(series["value"][1]) for series in json.loads(body)["data"]["result"]]

    options = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data"]
    with Process("prometheus", *options, f"--web.listen-address={address}") as prometheus:
        prometheus.wait_for(lambda: get(f"http://{address}/-/ready")[0] == 200)
        eventually(lambda: any(ask("rate(quantd_operations_total[1m])")))
        yield ask


def test_every_dashboard_query_returns_data(query):
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(expressions) >= len(panels) > 0
    for expression in expressions:
        values = query(expression.replace("$instance", ".*").replace("$__rate_interval", "1m"))
        assert any(map(math.isfinite, values)), expression


def test_the_autoscalers_query_gives_one_value_for_a_pod(query):
    (rule,) = yaml.safe_load((ROOT / "deploy/prometheus-adapter.yaml").read_text())["rules"][
        "custom"
    ]
    assert query(rule["seriesQuery"]) == [1]
    expression = rule["metricsQuery"].replace("<<.GroupBy>>", "pod")
    (seconds,) = query(expression.replace("<<.LabelMatchers>>", 'namespace="n"'))
    assert seconds > 0


def test_alerts_read_series_that_exist_and_are_quiet_on_a_healthy_server(query):
    for rule in RULES:
        for selector in re.findall(r"(?:quantd_\w+|\bup)(?:\{[^}]*\})?", rule["expr"]):
            assert query(selector), selector
        assert query(rule["expr"]) == [], rule["alert"]
        assert rule["alert"] in (ROOT / "docs/operations.md").read_text()


def test_promtool_passes_the_metrics_and_the_docs_list_them(server, query):
    page = get(f"{server.http}/metrics")[1]
    run("promtool", "check", "metrics", input=page)
    for name in re.findall(r"# TYPE quantd_(\w+)", page):
        assert f"`{name}`" in (ROOT / "docs/operations.md").read_text()


def test_every_alert_fires_on_its_trouble(tmp_path):
    rising = "0+600x30"
    trouble = {
        'up{job="quantd"}': "0x30",
        "quantd_device_up{}": "1x20 0 1x9",
        'quantd_calls_total{status="INTERNAL"}': rising,
        'quantd_calls_total{status="RESOURCE_EXHAUSTED"}': rising,
        'quantd_calls_total{status="UNAUTHENTICATED"}': rising,
        'quantd_phase_seconds_bucket{phase="queue",le="1"}': "0x30",
        'quantd_phase_seconds_bucket{phase="queue",le="+Inf"}': rising,
        'quantd_weights_lookups_total{result="miss"}': rising,
        "quantd_weights_evictions_total{}": rising,
        'quantd_reload_ok{files="tls"}': "0x30",
        "quantd_certificate_expiry_timestamp_seconds{}": "86400x30",
        "quantd_connections_turned_away_total{}": rising,
    }
    firing = [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in RULES]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in trouble.items()],
        "promql_expr_test": [check | {"exp_samples": firing}],
    }
    (tmp_path / "test").write_text(
        json.dumps({"rule_files": [str(FILES / "alerts.yaml")], "tests": [test]})
    )
    run("promtool", "check", "rules", FILES / "alerts.yaml")
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test")
