"""The scrape config, the alerts and the dashboard, in a real Prometheus."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import grpc
import pytest
import torch
import yaml

from tests.support.daemon import Daemon, until
from tests.support.files import write
from tests.support.load import under_load
from tests.support.modules import Mlp, save_model
from tests.support.paths import ROOT
from tests.support.programs import need
from tests.support.prometheus import MONITORING, Prometheus
from tests.support.servers import free_port

RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())


def promtool(*arguments, **options):
    command = need("promtool"), *arguments
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_config_and_each_alert_fires_only_when_it_should():
    # Debian's promtool knows no Kubernetes. test_kubernetes.py runs the config for that.
    promtool("check", "config", MONITORING / "prometheus.yml")
    cases = Path(__file__).with_name("alert_cases.yml")
    promtool("test", "rules", cases)
    manual = (ROOT / "docs/reference/operations.md").read_text()
    alerts = {rule["alert"] for rule in RULES}
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == alerts
    assert set(re.findall(r"^\| `(Torchd\w+)`", manual, re.M)) == alerts


def test_every_rule_and_query_finds_its_data_in_a_loaded_daemon(serve, models, tmp_path):
    folder = save_model(models / "mlp", Mlp(), "batching:")
    stale = write(save_model(models / "old", Mlp()) / "model.safetensors", Mlp().state_dict())
    os.utime(stale, (0, time.time() - 8 * 86400))
    first, second = serve(), Daemon(folder, "--read-only")
    targets = [first.metrics_address, second.metrics_address, f"127.0.0.1:{free_port()}"]
    with contextlib.ExitStack() as stack:
        stack.callback(second.stop)
        prometheus = Prometheus(
            tmp_path / "prometheus",
            "prometheus.yml",
            lambda job: job.update(
                static_configs=[{"targets": targets, "labels": {"namespace": "ml"}}]
            ),
            daemons=2,
        )
        stack.enter_context(prometheus)
        stack.enter_context(under_load(first, "mlp", {1: Mlp(), 2: Mlp(1)}, clients=1))
        first.push("mlp", Mlp(1).state_dict())
        with pytest.raises(grpc.RpcError):
            first.push("mlp", {"stray": torch.ones(1)})

        def active_alerts():
            with pytest.raises(grpc.RpcError):
                first.predict("old", x=torch.ones(2, 5))
            alerts = prometheus.get("alerts")["alerts"]
            return {(each["labels"]["alertname"], each["labels"].get("model")) for each in alerts}

        expected = {
            ("TorchdDown", None),
            ("TorchdErrors", "old"),
            ("TorchdSwapFailed", "mlp"),
            ("TorchdCheckpointStale", "old"),
            ("TorchdVersionsDiffer", "mlp"),
        }
        until(lambda: active_alerts() == expected)
        rules = prometheus.get("rules")["groups"][0]["rules"]
        assert [(rule["name"], rule["health"]) for rule in rules] == [
            (rule["alert"], "ok") for rule in RULES
        ]
        for rule in RULES:
            for name in re.findall(r"torchd_\w+", rule["expr"]):
                assert prometheus.values(name), name

        queries = [each["expr"] for panel in DASHBOARD["panels"] for each in panel["targets"]]
        assert len(queries) > 10
        for query in queries:
            query = re.sub(
                r"\$(model|namespace|instance)", ".*", query.replace("$__rate_interval", "5m")
            )
            assert prometheus.values(query), query
        for variable in DASHBOARD["templating"]["list"][1:]:
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            values = prometheus.get(f"label/{label}/values", **{"match[]": metric})
            assert len(values) == {"model": 2, "namespace": 1, "instance": 2}[label]
        promtool("check", "metrics", input=first.get("/metrics", first.metrics_address)[1])
