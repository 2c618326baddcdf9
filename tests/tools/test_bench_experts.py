import fcntl
import itertools
import json
import re
import shutil

import pytest
import torch

from docs import publish
from minimax_plugin.tools import bench
from minimax_plugin.tools.bench import experts, is_complete, labels, stored, table
from minimax_plugin.tools.bench.experts import ours
from minimax_plugin.tools.bench.experts.problem import ExpertsProblem
from minimax_plugin.tools.cli import main

from ..bench_experts import CEILINGS, SETUPS, narrow, rows

M2, M2_EP, MXFP8 = "vLLM M2, fp8_block TP4", "vLLM M2, fp8_block EP8", "vLLM M3, mxfp8 TP8"


@pytest.mark.parametrize("label", [label for label, setup in SETUPS.items() if setup.layout])
def test_ours_on_the_engines_layout_gives_the_checkpoints_result(label, reference_device, monkeypatch):
    for row in rows(narrow(label), ["ours"], reference_device, monkeypatch):
        assert row["failures"] == {}
        assert row["kernels"] == {"ours": f"fused_experts on {SETUPS[label].layout}"}
        assert 0 < row["errors"]["ours"] < 0.005


@pytest.mark.parametrize("label", [M2, M2_EP, "vLLM M3, bf16 TP8", MXFP8, "vLLM M3, nvfp4 TP4"])
def test_weights_in_another_layout_are_found_out(label, reference_device, monkeypatch):
    def halves_swapped(setup, name, tensor, right=ours._laid_out):
        swap = name == "w13"
        return right(setup, name, tensor.roll(tensor.shape[1] // 2, 1) if swap else tensor)

    monkeypatch.setattr(ours, "_laid_out", halves_swapped)
    found = rows(narrow(label), ["ours"], reference_device, monkeypatch)
    assert all("wrong output" in row["failures"]["ours"] and not row["microseconds"] for row in found)
    assert not is_complete({"missing": {}, "rows": found})


def test_ours_is_not_timed_where_it_has_no_kernel(reference_device, monkeypatch):
    found = rows(narrow(MXFP8), ["ours"], reference_device, monkeypatch, (64, 300))
    found += rows(narrow("SGLang M3, nvfp4 TP4"), ["ours"], reference_device, monkeypatch, (1,))
    assert [list(row["microseconds"]) for row in found] == [["ours"], [], []]
    assert is_complete({"missing": {}, "rows": found})


def test_a_backend_that_cannot_run_is_named_once_and_the_others_go_on(reference_device, monkeypatch):
    def build(setup, backend, weights):
        if backend == "default":
            raise RuntimeError("no such kernel\nand more")
        return ours.Experts(setup, backend, weights)

    monkeypatch.setattr(experts, "build", build)
    found = rows(narrow(M2), experts.BACKENDS, reference_device, monkeypatch)
    found[0]["microseconds"] |= {"humming": 3.0, "marlin": 2.0}
    results = {"card": "", "versions": {}, "ceilings": vars(CEILINGS), "missing": {}, "rows": found}
    text = re.sub(" +", " ", table.render(results))
    assert re.search(r"\| 1, skewed \| [\d.]+ \| 1.00 \| failed \| 2.00 \(2.00\), marlin \|", text)
    assert text.count(f"default failed on experts {M2}: RuntimeError: no such kernel") == 1
    assert "Attention" not in text
    assert is_complete(results)


@pytest.mark.parametrize("label", [M2, MXFP8])
def test_skewed_choices_have_popular_experts_and_similar_neighbours(label):
    setup, generator = SETUPS[label], torch.Generator().manual_seed(0)

    def measures(skewed):
        ids = ExpertsProblem(setup, 4096, skewed).draw(generator)
        shared = (ids[::2, :, None] == ids[1::2, None]).any(2).float().mean()
        return torch.tensor([ids.flatten().bincount().max() * setup.experts / ids.numel(), shared])

    (even, apart), (busiest, shared) = (
        sum(measures(skewed) for _ in range(4)) / 4 for skewed in (False, True)
    )
    assert even < 1.5
    assert apart < 0.05
    assert 5 < busiest < 7
    assert 0.55 < shared < 0.65


@pytest.mark.parametrize("label", [M2, M2_EP, "SGLang M3, bf16 TP8"])
@pytest.mark.parametrize("tokens", [1, 4, 16])
def test_no_expert_is_read_again_while_it_may_be_in_l2(label, tokens):
    setup = SETUPS[label]
    choices = ExpertsProblem(setup, tokens, True).choices
    used = [set(ids[ids < setup.local_experts].tolist()) for ids in choices]
    assert used[0]
    assert all(len(set(row)) == setup.slots for ids in choices for row in ids.tolist())
    for (start, first), (end, second) in itertools.combinations(enumerate(used), 2):
        if first & second:
            assert len(set().union(*used[start : end + 1])) == setup.local_experts


@pytest.mark.parametrize(
    ("label", "tokens", "floor"),
    [(M2, 1, 9.4), (M2, 8192, 336), (M2_EP, 8192, 185), (MXFP8, 1, 9.7), ("vLLM M3, nvfp4 TP4", 8192, 1160)],
)
def test_floors(label, tokens, floor):
    assert CEILINGS.floor(ExpertsProblem(SETUPS[label], tokens, False).work) == pytest.approx(floor, rel=0.01)


def test_a_label_may_be_cut_at_a_comma(capsys):
    def chosen(*only):
        return sum(labels.is_chosen(each.label, only) for each in experts.problems())

    assert [chosen("vLLM M2"), chosen(M2), chosen(f"{M2}, 1"), chosen(f"{M2}, 8K, skewed")] == [36, 18, 2, 1]
    assert main(["bench", "experts", "--only", "vLLM M2, int4"]) == 2
    assert capsys.readouterr().err.strip().endswith(f"are: {M2}; {M2_EP}")
    assert main(["bench", "experts", "--backend", "fastest"]) == 2
    assert "no backend is named 'fastest'. They are: ours, default" in capsys.readouterr().err


def test_processes_warm_up_together_and_are_timed_alone(tmp_path, monkeypatch):
    def can_lock(kind):
        with (tmp_path / "turns").open() as other:
            try:
                fcntl.flock(other, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def note(*_):
        seen.append((can_lock(fcntl.LOCK_SH), can_lock(fcntl.LOCK_EX)))

    seen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(experts, "warm", note)
    monkeypatch.setattr(bench, "_measure", note)
    bench.bench(["experts"], bench.Options([M2]), {}, tmp_path / "turns")
    note()
    assert seen == [(True, False), (False, False), (True, True)]


def test_the_results_of_several_processes_join_the_stored_one(reference_device, monkeypatch, tmp_path):
    monkeypatch.setattr(experts, "build", ours.Experts)
    shutil.copy(publish.DOCS / "performance.json", tmp_path)
    files = []
    for backend in ("ours", "default"):
        run = {"card": "A card", "versions": {}, "ceilings": vars(CEILINGS), "missing": {}}
        files.append(file := tmp_path / f"{backend}.json")
        file.write_text(
            json.dumps(run | {"rows": rows(narrow(M2), [backend], reference_device, monkeypatch)})
        )
    result = tmp_path / "performance.json"
    before = publish.figures(stored.read(result))
    for _ in range(2):
        publish.add(files, result)
    runs = stored.read(result)
    found = [row for row in publish.gather(runs, "rows") if row["shape"] == f"{M2}, 1, skewed"]
    assert [row["microseconds"] for row in found] == [{"ours": 1, "default": 1}]
    after = publish.figures(runs)
    assert "1.00 (1.00)" in after.pop("experts")[1]
    assert after.items() <= before.items()


def test_a_merged_column_comes_whole_from_the_first_run_that_timed_it():
    def run(times, kernels, failures):
        row = {
            "suite": "experts",
            "shape": M2,
            "microseconds": times,
            "kernels": kernels,
            "failures": failures,
        }
        return {"card": "A card", "versions": {}, "rows": [row]}

    first = run({"ours": 1}, {"ours": "a", "default": "a"}, {"default": "no"})
    second = run({"default": 2}, {"ours": "b", "default": "b"}, {"ours": "no", "marlin": "no"})
    (merged,) = stored.merge([first, second])
    assert (
        merged["rows"]
        == run({"ours": 1, "default": 2}, {"ours": "a", "default": "b"}, {"marlin": "no"})["rows"]
    )


def test_a_server_row_that_two_runs_have_comes_from_the_first():
    def run(*whats, on):
        rows = [{"server": "vLLM M2", "what": what, "on": on} for what in whats]
        return {"card": "A card", "versions": {}, "servers": rows}

    (merged,) = stored.merge([run("TPOT", on=1), run("TPOT", "TTFT", on=2)])
    assert [(row["what"], row["on"]) for row in merged["servers"]] == [("TPOT", 1), ("TTFT", 2)]


@pytest.mark.gpu
def test_json(capfd):
    assert main(["bench", "experts", "--only", f"{M2_EP}, 1, uniform", "--backend", "ours", "--json"]) == 0
    (row,) = json.loads(capfd.readouterr().out)["rows"]
    assert row["microseconds"]["ours"] > row["floor"]
