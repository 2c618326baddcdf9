"""`smoke --require PARTS --workers N`, on status files."""

import json
import re

import pytest

from minimax_plugin.tools.cli import main
from minimax_plugin.tools.smoke.answers import Wrong
from minimax_plugin.tools.smoke.workers import Expected, plugin_ran

from .fake_server import serving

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
        assert main(["smoke", "--url", server.url, "--status-dir", str(tmp_path), "--require", typed]) == code


@pytest.mark.parametrize("typed", ["rooter", "", "none,router"])
def test_an_unknown_part(capsys, typed):
    with pytest.raises(SystemExit, match="2"):
        main(["smoke", "--require", typed])
    assert "must be none, or some of router, swiglu" in capsys.readouterr().err
