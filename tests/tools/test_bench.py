import json

import pytest
import torch

from minimax_plugin.tools.bench import table
from minimax_plugin.tools.bench.floors import Ceilings
from minimax_plugin.tools.bench.problems import FP8, Indexing, Routing, Selection
from minimax_plugin.tools.cli import main


def test_floors():
    ceilings = Ceilings(3.0, 800, 1500)
    decode, prefill = ([(new, 2**17)] for new in (1, 8192))
    assert ceilings.floor(Indexing("", torch.bfloat16, 1, decode).work) == pytest.approx(11.2, abs=0.1)
    assert ceilings.floor(Indexing("", FP8, 1, prefill).work) == pytest.approx(178, abs=1)
    assert ceilings.floor(Indexing("", FP8, 1, decode * 16, shared=0.9).work) == pytest.approx(14, abs=0.1)


def test_the_table_shows_losses_failures_and_missing_peers():
    row = {"suite": "router", "shape": "M2 1", "floor": 0.5, "microseconds": {"ours": 2.0, "vLLM": 1.0}}
    text = table.render(
        {
            "card": "A card",
            "versions": {},
            "ceilings": vars(Ceilings(3.0, 800, None)),
            "missing": {"FlashInfer": "not installed"},
            "rows": [{**row, "failures": {"SGLang": "wrong output"}}],
        }
    )
    assert "| 0.5   | 2.0  | 1.0 (0.50) | failed |" in text
    assert "FlashInfer was not timed: not installed" in text
    assert "SGLang failed on router M2 1: wrong output" in text


def test_an_unknown_shape_lists_the_right_ones(capsys):
    assert main(["bench", "router", "--only", "M4 1"]) == 2
    assert "M2 1; M2 64" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_wrong_output_is_not_accepted():
    from minimax_plugin.tools.bench.contenders import ours

    for problem in (Routing("M3", 8), Selection(8, 99, 16), Indexing("", FP8, 4, [(1, 9000), (1, 300)])):
        output = ours.calls(problem)[""][0]()
        assert problem.accepts(output)
        (output[1] if isinstance(problem, Routing) else output)[0] = 0
        assert not problem.accepts(output)


@pytest.mark.gpu
def test_json(capsys):
    assert main(["bench", "router", "--only", "M2 64", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert {"ours", "torch"} <= set(row["microseconds"])
