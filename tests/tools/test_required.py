"""`smoke --require PARTS --workers N`, on status files."""

import json
import re
from pathlib import Path

import pytest

from minimax_plugin import tuning
from minimax_plugin.engines.core.parts import DEFAULT_PARTS, inapplicable
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.smoke.answers import Wrong
from minimax_plugin.tools.smoke.workers import Expected, plugin_ran

from .fake_server import gauges, serving

BOTH = "router=plugin indexer=plugin"


@pytest.fixture
def judge(tmp_path):
    def run(tables, parts, workers=None):
        """`tables` are (process, rows). As in the first release, an even process states no rank."""
        for number, (process, rows) in enumerate(tables):
            status = {
                "parts": [
                    dict(zip(("part", "runs", "detail"), [*row.split("="), "why"], strict=True))
                    for row in rows.split()
                ],
                "process": {"machine": "elsewhere", "pid": process, "started": 0},
                **({"rank": process} if process % 2 else {}),
            }
            (tmp_path / f"{number}.json").write_text(json.dumps(status))
        return plugin_ran(tmp_path, Expected(parts if parts is None else frozenset(parts.split()), workers))

    return run


@pytest.mark.parametrize(
    ("tables", "parts", "workers", "detail"),
    [
        ([(0, BOTH), (1, BOTH)], "router indexer", 2, "router, indexer in 2 workers"),
        ([(0, BOTH), (0, BOTH)], None, 1, "router, indexer"),
        ([(0, "router=nothing"), (1, "router=plugin")], "router", 2, "router in 2 workers"),
        ([(0, "router=engine")], "", 1, "no part (left to the engine: router: why)"),
        ([], "", None, "no part"),
    ],
)
def test_just_that_ran(judge, tables, parts, workers, detail):
    assert judge(tables, parts, workers) == detail


@pytest.mark.parametrize(
    ("tables", "parts", "workers", "words"),
    [
        ([(0, BOTH), (1, BOTH)], None, 3, "--workers is 3, but 2 reported: process 0, rank 1"),
        ([(0, BOTH), (1, BOTH)], None, 1, "--workers is 1, but 2 reported"),
        ([(0, BOTH)], "router", None, "process 0 runs indexer, which --require does not list"),
        ([(0, BOTH)], "", None, "process 0 runs router"),
        ([(0, BOTH), (1, "router=plugin indexer=engine")], "router indexer", 2, "rank 1 left indexer"),
        ([(1, "router=plugin router=engine")], "router", 1, "rank 1 left router to the engine: why"),
        ([(0, BOTH), (1, "router=plugin")], "router indexer", 2, "rank 1 does not report indexer"),
        ([(0, "router=plugin indexer=nothing")], "router indexer", 1, "no worker runs indexer"),
        ([], "router", None, "no worker reported"),
        ([], "", 2, "but 0 reported"),
    ],
)
def test_anything_else_fails(judge, tables, parts, workers, words):
    with pytest.raises(Wrong, match=re.escape(words)):
        judge(tables, parts, workers)


@pytest.mark.parametrize(("typed", "code"), [("Indexer, router", 0), ("minimax:router", 1), ("none", 1)])
def test_the_flag(judge, tmp_path, typed, code):
    judge([(0, BOTH)], None)
    with serving("none") as server:
        server.metrics = gauges(**{"elsewhere-0": 1})
        assert main(["smoke", "--url", server.url, "--status-dir", str(tmp_path), "--require", typed]) == code


@pytest.mark.parametrize(
    ("workers", "metrics", "flags", "verdict", "words"),
    [
        ("a-1", "", "--require=router", "failed", "is not shown to be this server's"),
        ("a-1", "", "--workers=1", "failed", "PROMETHEUS_MULTIPROC_DIR"),
        ("a-1", "", "", "skipped", "is not shown to be this server's"),
        ("a-1", "sglang:cache_hit_rate 0\n", "", "failed", "is another server's"),
        ("a-1", gauges(**{"b-1": 1}), "--require=router", "failed", "it lacks b-1"),
        ("", gauges(**{"b-1": 1}), "--require=none", "failed", "it lacks b-1"),
        ("", "", "--require=none", "passed", "is not shown to be this server's"),
        ("a-1 a-2", gauges(**{"a-1": 1}), "--workers=2", "failed", "--workers is 2, but 1 reported"),
        ("a-1 b-1", gauges(**{"a-1": 1}), "--workers=2", "passed", "1 on other nodes"),
    ],
)
def test_the_folder_must_be_shown_to_be_this_servers(
    tmp_path, capsys, workers, metrics, flags, verdict, words
):
    for name in workers.split():
        host, pid = name.split("-")
        process = {"machine": f"{host} pid:[1]", "pid": int(pid), "started": 0}
        status = {"parts": [{"part": "router", "runs": "plugin", "detail": ""}], "process": process}
        (tmp_path / f"{name}-0.json").write_text(json.dumps(status))
    with serving("none") as server:
        server.metrics = metrics
        main(["smoke", "--url", server.url, "--status-dir", str(tmp_path), "--json", *flags.split()])
    ran = json.loads(capsys.readouterr().out)["checks"][0]
    assert (ran["verdict"], words in ran["detail"]) == (verdict, True), ran


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("family", ["m2", "m3"])
def test_the_manual_has_a_canary_line_for_each_model(family, engine):
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    required = [set(parts.split(",")) for parts in re.findall(r"--require ([\w,]+)", manual)]
    runs = {
        name
        for name in DEFAULT_PARTS
        if not inapplicable(name, family) and not tuning.shipped().held_back(name, engine, family)
    }
    assert runs in required


@pytest.mark.parametrize("typed", ["rooter", "", "none,router"])
def test_an_unknown_part(capsys, typed):
    with pytest.raises(SystemExit, match="2"):
        main(["smoke", "--require", typed])
    assert "must be none, or some of router, swiglu" in capsys.readouterr().err
