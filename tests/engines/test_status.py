"""What a worker writes for others to read."""

import contextlib
import json
import logging
import os
import re
import signal
import time
from importlib.metadata import version
from unittest import mock

import psutil
import pytest
import torch
import triton
from prometheus_client import CollectorRegistry, generate_latest, multiprocess
from prometheus_client.parser import text_string_to_metric_families

from minimax_plugin.engines.core import publishing, status, transient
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
    report.fell_back("indexer", [2], "too wide")
    Report(ENGINE, Choice(), "m3", target=report).installed("router", 0, "sigmoid")
    publishing.publish(report, logging.getLogger("test"))
    return report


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
    (written,) = living_workers(folder)
    stack = {
        "plugin_version": version("minimax-plugin"),
        "rank": 0,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    assert written.items() >= stack.items()
    assert written["gpu"] == (torch.cuda.get_device_name() if torch.cuda.is_initialized() else None)
    assert (written["parts"][0]["layers"], written["drafts"][0]["parts"][0]["layers"]) == ("1", "0")


@pytest.fixture
def multiproc(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    return tmp_path


def served(multiproc):
    """What an engine's `/metrics` shows."""
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry, str(multiproc))
    return generate_latest(registry).decode()


@contextlib.contextmanager
def worker(*before):
    """A process that publishes its table, forks a child that outlives it, and waits."""
    (ready, say_ready), (released, release) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.close(release)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for step in (*before, publish):
                step()
            if not os.fork():
                os.setsid()
                os.write(say_ready, str(os.getpid()).encode())
            os.read(released, 1)
        finally:
            os._exit(0)
    os.close(say_ready)
    try:
        yield psutil.Process(pid), int(os.read(ready, 16))
    finally:
        for end in (ready, released, release):
            os.close(end)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def kill_tree(process, forked):
    for each in [*process.children(recursive=True), process]:
        if each.pid != forked:
            each.kill()


@pytest.mark.parametrize(
    "end",
    [
        lambda process, _: process.terminate(),
        lambda process, _: os.killpg(process.pid, signal.SIGKILL),
        kill_tree,
    ],
    ids=["SIGTERM", "SIGKILL to its group", "SIGKILL to its tree"],
)
def test_gauges_reach_an_engines_metrics_and_a_text_file_until_the_worker_has_ended(folder, multiproc, end):
    with worker() as (process, forked):
        (file,) = folder.glob("*.prom")
        assert gauges(served(multiproc)) == gauges(file.read_text()) == GAUGES
        assert f'worker="{os.uname().nodename}-{process.pid}"' in served(multiproc)
        end(process, forked)
        assert eventually(lambda: not file.exists() and served(multiproc) == "")


def test_the_next_worker_removes_the_gauges_of_a_killed_container_and_no_others(folder, multiproc):
    def in_a_container():
        """Its process cannot be seen from outside, and its watchdog dies with it."""
        status._machine = lambda: "elsewhere"
        transient._start_watchdog = lambda file: None

    with worker(in_a_container) as (killed, _):
        killed.kill()
        killed.wait()
    assert f"-{killed.pid}" in served(multiproc)
    (folder / "other.prom").write_text("someone_elses 1\n")
    (folder / "other.json").write_text(json.dumps({"parts": 1}))
    with worker(in_a_container) as (running, _):
        publish()
        expected = {str(running.pid), str(os.getpid())}
        assert set(re.findall(r'-(\d+)"', served(multiproc))) == expected
        assert {file.stem.split("-")[-2] for file in folder.glob("*-*.prom")} == expected
    assert (folder / "other.prom").exists()


def test_gauges_follow_the_latest_table(folder, multiproc):
    report = publish()
    report.fell_back("router", [2], "its self-test failed")
    publishing.publish(report, logging.getLogger("test"))
    (file,) = folder.glob("*.prom")
    assert gauges(served(multiproc)) == gauges(file.read_text()) == {**GAUGES, ("target", "router"): 0}


@pytest.mark.parametrize("verdicts", [["confirmed"], ["confirmed", "inconclusive"], ["wrong"]])
def test_the_probes_verdicts_have_a_gauge(folder, multiproc, verdicts):
    report = Report(ENGINE, Choice(), "m3")
    for layer, verdict in enumerate(verdicts):
        report.probed(layer, verdict, "Triton")
    publishing.publish(report, logging.getLogger("test"))
    expected = {verdict: verdict in verdicts for verdict in ("confirmed", "inconclusive", "wrong")}
    for text in (served(multiproc), next(folder.glob("*.prom")).read_text()):
        (probe,) = (
            each for each in text_string_to_metric_families(text) if each.name == "minimax_plugin_probe"
        )
        assert {sample.labels["verdict"]: sample.value for sample in probe.samples} == expected


def test_a_missing_metrics_folder_costs_only_its_gauges(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "on-another-node"))
    publish()
    assert re.search("cannot write to PROMETHEUS_MULTIPROC_DIR=.*on-another-node.*No such file", caplog.text)
    assert gauges(next(folder.glob("*.prom")).read_text()) == GAUGES


def test_an_unwritable_status_folder_costs_only_its_files(folder, multiproc, caplog):
    folder.write_text("a file")
    publish()
    assert re.search(
        "without its status file: it cannot write to MINIMAX_PLUGIN_STATUS_DIR=.*exists", caplog.text
    )
    assert (gauges(served(multiproc)), folder.read_text()) == (GAUGES, "a file")


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("subprocess.run", OSError("no shell")),
        ("prometheus_client.mmap_dict.MmapedDict", TypeError("its arguments changed")),
        ("pathlib.Path.write_bytes", OSError("No space left on device")),
    ],
)
def test_any_failure_warns_and_leaves_no_gauge_behind(multiproc, caplog, name, error):
    with mock.patch(name, side_effect=error):
        publish()
    assert (str(error) in caplog.text, list(multiproc.iterdir())) == (True, [])
