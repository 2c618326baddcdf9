"""What a worker writes for others to read."""

import json
import logging
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
import triton
from prometheus_client import CollectorRegistry, generate_latest, multiprocess
from prometheus_client.parser import text_string_to_metric_families

from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.core.status import STATUS_VARIABLE, living_workers

ENGINE = Engine("Pytest", "pytest", ())
GAUGES = {
    **{("target", "router"): 1, ("target", "indexer"): 0, ("target", "attention"): 0},
    **{("draft", "router"): 1, ("draft", "attention"): 0},
    **{("target", "gate"): 0, ("draft", "gate"): 0},
}


def publish():
    report = Report(ENGINE, Choice(), "m3", disabled=["attention"])
    report.installed("router", 1, "sigmoid")
    report.installed("indexer", 1, "top 16")
    report.left("indexer", 2, "too wide")
    Report(ENGINE, Choice(), "m3", target=report).installed("router", 0, "sigmoid")
    report.publish(logging.getLogger("test"))


def gauges(text):
    (family,) = text_string_to_metric_families(text)
    assert (family.name, family.type) == ("minimax_plugin_part", "gauge")
    assert {sample.labels["rank"] for sample in family.samples} == {"0"}
    return {(sample.labels["role"], sample.labels["part"]): sample.value for sample in family.samples}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(STATUS_VARIABLE, str(tmp_path / "status"))
    return tmp_path / "status"


def test_the_status_names_the_stack_and_keeps_the_drafts_rows_apart(folder):
    publish()
    (status,) = living_workers(folder)
    stack = {
        "plugin_version": version("minimax-plugin"),
        "rank": 0,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    assert status.items() >= stack.items()
    assert status["gpu"] == (torch.cuda.get_device_name() if torch.cuda.is_initialized() else None)
    assert (status["parts"][0]["layers"], status["drafts"][0]["parts"][0]["layers"]) == ("1", "0")


def test_gauges_reach_an_engines_metrics_and_a_text_file_until_the_worker_has_ended(folder, tmp_path):
    worker = [sys.executable, "-c", f"from {__name__} import publish; publish()"]
    subprocess.run(worker, env={**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}, check=True)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(tmp_path))
    (theirs,) = folder.glob("*.prom")
    assert gauges(generate_latest(registry).decode()) == gauges(theirs.read_text()) == GAUGES

    (folder / "other.prom").write_text("someone_elses 1\n")
    (folder / "other.json").write_text(json.dumps({"parts": 1}))
    publish()
    (ours,) = set(folder.glob("*.prom")) - {folder / "other.prom"}
    assert (f"-{os.getpid()}-" in ours.name, (folder / "other.prom").exists()) == (True, True)
