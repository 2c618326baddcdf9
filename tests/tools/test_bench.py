import json
import math
import random
import re

import pytest
import torch

from minimax_plugin.tools.bench import is_complete, stored, table
from minimax_plugin.tools.bench.floors import Ceilings
from minimax_plugin.tools.bench.problems import FP8, IndexerProblem, RouterProblem, TopkProblem
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.intervals import paired_change


def test_floors():
    ceilings = Ceilings(3.0, 800, 1500)
    decode, prefill = ([(new, 2**17)] for new in (1, 8192))
    assert ceilings.floor(IndexerProblem("", torch.bfloat16, 1, decode).work) == pytest.approx(11.2, abs=0.1)
    assert ceilings.floor(IndexerProblem("", FP8, 1, prefill).work) == pytest.approx(178, abs=1)
    assert ceilings.floor(IndexerProblem("", FP8, 1, decode * 16, shared=0.9).work) == pytest.approx(
        14, abs=0.1
    )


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
    "servers": [
        {
            "server": "vLLM M3",
            "what": "decode",
            "unit": "GPU ms",
            "off": 400,
            "on": 300,
            "change": -0.25,
            "low": -0.3,
            "high": -0.2,
        }
    ],
}


def test_the_table_shows_losses_failures_and_missing_peers():
    text = re.sub(" +", " ", table.render(RESULTS))
    assert "| 0.50 | 2.00 | 1.00 (0.50) | failed |" in text
    assert "| 400 | 300 | -25.0% | -30.0% to -20.0% |" in text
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


def test_an_unknown_shape_lists_the_right_ones(capsys):
    assert main(["bench", "router", "--only", "M4 1"]) == 2
    assert "M2 1; M2 64" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_wrong_output_is_not_accepted():
    from minimax_plugin.tools.bench.baselines import ours

    for problem in (
        RouterProblem("M3", 8),
        TopkProblem(8, 99, 16),
        IndexerProblem("", FP8, 4, [(1, 9000), (1, 300)]),
    ):
        output = ours.calls(problem)[""][0]()
        assert problem.accepts(output)
        (output[1] if isinstance(problem, RouterProblem) else output)[0] = 0
        assert not problem.accepts(output)


@pytest.mark.gpu
def test_json(capsys):
    assert main(["bench", "router", "--only", "M2 64", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert {"ours", "torch"} <= set(row["microseconds"])


def test_the_interval_is_students_and_one_stall_does_not_decide():
    change = paired_change([100, 100, 100], [100 * math.exp(step) for step in (0.01, 0.02, 0.03)])
    assert [math.log1p(each) for each in change] == pytest.approx([0.02, -0.00483, 0.04483], abs=1e-4)
    assert paired_change([100] * 10, [90] * 9 + [900]) == pytest.approx((-0.1, -0.1, -0.1))


def test_the_interval_holds_the_truth_nineteen_times_in_twenty():
    rng = random.Random(0)
    for rounds in (3, 8, 20):
        runs = [
            paired_change([1] * rounds, [rng.lognormvariate(0, 0.1) for _ in range(rounds)])
            for _ in range(1000)
        ]
        assert 0.92 < sum(run.low < 0 < run.high for run in runs) / 1000 < 0.98


def test_a_run_is_compared_with_a_stored_one(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(RESULTS), encoding="utf-8-sig")
    now = {**RESULTS, "host": [{"engine": "vLLM", "part": "router", "on": 5}], "servers": []}
    now["rows"] = [{**RESULTS["rows"][0], "microseconds": {"ours": 2.5}}]
    text = table.render({**RESULTS, "compared": stored.compare(now, stored.read(tmp_path / "old.json"))})
    assert re.search(r"router M2 1 +\| 2.00 +\| 2.50 +\| \+25.0%", text)
    assert re.search(r"host vLLM router +\| none +\| 5.00", text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{}", "rows is missing"),
        ('{"runs": 1}', "valid list"),
        ("| a table |", "not valid JSON"),
        (json.dumps(RESULTS).replace("2.0", "0"), "greater than 0"),
    ],
)
def test_a_file_that_is_no_result_is_refused_before_any_timing(text, words, tmp_path, capsys):
    (tmp_path / "old.json").write_text(text)
    assert main(["bench", "--compare", str(tmp_path / "old.json")]) == 2
    assert words in capsys.readouterr().err
