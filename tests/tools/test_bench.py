import json

import pytest
import torch

from minimax_plugin.tools.bench import is_complete, table
from minimax_plugin.tools.bench.floors import Ceilings
from minimax_plugin.tools.bench.problems import FP8, Indexing, Routing, Selection
from minimax_plugin.tools.bench.serve.trace import covered
from minimax_plugin.tools.cli import main


def test_floors():
    ceilings = Ceilings(3.0, 800, 1500)
    decode, prefill = ([(new, 2**17)] for new in (1, 8192))
    assert ceilings.floor(Indexing("", torch.bfloat16, 1, decode).work) == pytest.approx(11.2, abs=0.1)
    assert ceilings.floor(Indexing("", FP8, 1, prefill).work) == pytest.approx(178, abs=1)
    assert ceilings.floor(Indexing("", FP8, 1, decode * 16, shared=0.9).work) == pytest.approx(14, abs=0.1)


RESULTS = {
    "card": "A card",
    "versions": {},
    "ceilings": vars(Ceilings(3.0, 800, None)),
    "missing": {"FlashInfer": "not installed", "SGLang M3": "not installed"},
    "rows": [
        {
            "suite": "router",
            "shape": "M2 1",
            "floor": 0.5,
            "microseconds": {"ours": 2.0, "vLLM": 1.0},
            "failures": {"SGLang": "wrong output"},
        }
    ],
    "servers": [{"server": "vLLM M3", "what": "decode", "unit": "GPU ms", "off": 400, "on": 300}],
}


def test_the_table_shows_losses_failures_and_missing_peers():
    text = table.render(RESULTS)
    assert "| 0.50  | 2.00 | 1.00 (0.50) | failed |" in text
    assert "| 400 | 300 | -25.0% |" in text
    assert "FlashInfer was not timed: not installed" in text
    assert "SGLang failed on router M2 1: wrong output" in text


def test_only_our_own_failure_or_a_servers_makes_a_run_incomplete():
    assert is_complete(RESULTS)
    assert not is_complete({**RESULTS, "missing": {"vLLM M3": "the server exited with code 1"}})
    assert not is_complete({**RESULTS, "rows": [{"microseconds": {"vLLM": 1.0}}]})


def test_the_plot_names_each_shape_and_overwrites_nothing(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    from minimax_plugin.tools.bench.plot import plot

    plot(RESULTS, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert "M2 1" in drawn
    assert "vLLM M3, decode" in drawn
    assert main(["bench", "--plot", str(tmp_path / "plot.svg")]) == 2
    assert "exists; name a new file" in capsys.readouterr().err


def test_overlapping_kernels_count_once():
    assert covered([(10, 12), (0, 5), (1, 2), (4, 7)]) == 9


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
