"""`tune` without a GPU. Our references give the results, and the tests or the stored result the timings."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from minimax_plugin import fused_experts, tuning
from minimax_plugin.kernels.common.device import Gpu
from minimax_plugin.tools.bench import experts as bench, stored, timing
from minimax_plugin.tools.bench.experts import ours
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.tiny import configs
from minimax_plugin.tools.tune import experts, main as command, parts, session

GPU = "NVIDIA A100-SXM4-80GB"
ENGINE_MICROSECONDS = 10.0


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
        return function(*args, **kwargs)


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys, reference_device):
    """An A100, with small shapes. `ours(problem)` is our time, and `run` the exit code and the output.

    Nothing runs on it by default, so every choice that the tests read is `tune`'s.
    """
    default = tuning.shipped(GPU, False)
    empty = default.values.model_copy(update={"parts": {}, "min_draft_rows": {}, "experts": {}})
    monkeypatch.setattr(tuning, "shipped", lambda *_: replace(default, values=empty))
    gpu, path = Gpu(has_fp8=False, tiles=dict(Gpu().tiles)), tmp_path / "tuned" / tuning.file_name(GPU)
    machine = SimpleNamespace(ours=lambda problem: 5.0, tiles=gpu.tiles, path=path, kernel="triton")
    time_ours, check_and_time, tune_experts = parts.time_ours, bench.check_and_time, experts.tune

    def build(setup, backend, weights):
        if backend == "ours":
            return ours.Experts(setup, backend, weights)
        return SimpleNamespace(kernel=machine.kernel)

    def time_layer(layer, problem, weights):
        if isinstance(layer, ours.Experts):
            return check_and_time(layer, problem, weights)[0], machine.ours(problem)
        return 0.0, ENGINE_MICROSECONDS

    def run(*flags, config=None):
        (tmp_path / "config.json").write_text(json.dumps(config or configs.m3(1)))
        with OnCpu():
            code = main(["tune", str(tmp_path), "--engine", "sglang", *flags])
        return code, " ".join("".join(capsys.readouterr()).split())

    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(path.parent))
    machine.run = run
    for owner, name, value in (
        (command, "_this_gpu", lambda: (GPU, gpu)),
        (command, "require", lambda *_: None),
        (command, "version", lambda name: "1.2.3"),
        (timing, "microseconds", lambda *_: 1.0),
        (bench, "build", build),
        (bench, "check_and_time", time_layer),
        (experts, "tune", lambda found, setup, _: tune_experts(found, setup, "cpu")),
        (parts, "time_ours", lambda problem: time_ours(problem) * machine.ours(problem)),
        (parts, "time_engine", lambda *_: ENGINE_MICROSECONDS),
        (parts, "K", 8),
        (parts, "PREFILLS", ((20, 2300),)),
    ):
        monkeypatch.setattr(owner, name, value)
    for module in ("gate", "problems", "experts.problem"):
        monkeypatch.setattr(f"minimax_plugin.tools.bench.{module}.MAX_CALLS", 1)
    return machine


def test_it_takes_the_quickest_tiles_and_only_the_sizes_that_win_with_both_choices(machine, capsys):
    up = "gemv_up plain narrow"
    speeds = {(up, (2, 4, 3)): 1.3, ("attention", (64, 4, 2)): 1.3, ("indexer 16_bit", (64, 4, 2)): 1.01}

    def microseconds(problem):
        if getattr(problem, "skewed", False) and problem.tokens == 4:
            return 11.0
        return 5.0 / math.prod(speeds.get(each, 1) for each in machine.tiles.items())

    machine.ours = microseconds
    code, text = machine.run()
    assert (code, "ours for 1 to 2 tokens, beside triton" in text) == (0, True), text
    tuned = tuning.load(GPU, False)
    chosen = [tuned.values.tiles[name] for name in (up, "attention", "indexer 16_bit")]
    assert chosen == [(2, 4, 3), (64, 4, 2), (128, 4, 2)]
    assert tuned.values.measured["sglang m3"].versions["triton"] == "1.2.3"
    for part in ("router", "gate", "indexer", "attention", "experts"):
        assert [tuned.held_back(part, engine, "m3") for engine in ("sglang", "vllm")] == [
            None,
            tuning.UNTIMED,
        ]

    main(["check", str(machine.path.parents[1]), "--engine", "sglang", "--gpu", "A100", "--json"])
    (server,) = json.loads(capsys.readouterr().out)["servers"]
    assert (server["tuning"], server["parts"]["gate"]["runs"]) == (tuned.summary(), "plugin")


def test_a_slow_or_wrong_kernel_is_left_to_the_engine_and_other_entries_stay(machine, monkeypatch):
    machine.path.parent.mkdir()
    machine.path.write_text(json.dumps({"format_version": 1, "gpu": GPU, "parts": {"m3 gate": ["float16"]}}))
    machine.ours = lambda problem: 9.9
    monkeypatch.setattr(ours, "fused_experts", lambda hidden, **_: hidden)
    code, text = machine.run(config=configs.m2())
    assert (code, "since ours failed: ValueError: wrong output" in text) == (1, True), text
    values = tuning.load(GPU, False).values
    assert values.parts == {"m3 gate": ["float16"], "sglang m2 router": [], "sglang m2 gate": []}
    assert [sizes.max_gemv_tokens for sizes in values.experts.values()] == [0]
    reasons = [tuning.load(GPU, False).held_back(part, "sglang", "m2") for part in ("experts", "router")]
    assert (reasons[0], "slower" in reasons[1]) == (tuning.UNUSABLE["failed"], True)

    monkeypatch.setattr(ours, "fused_experts", fused_experts)
    assert machine.run(config=configs.m2())[0] == 0
    assert "slower" in tuning.load(GPU, False).held_back("experts", "sglang", "m2")


def test_nothing_is_written_if_the_engines_kernels_do_not_run(machine, monkeypatch):
    monkeypatch.setattr(bench, "build", lambda *_: 1 / 0)
    monkeypatch.setattr(parts, "time_engine", lambda *_: 1 / 0)
    code, text = machine.run(config=configs.m2())
    assert (code, list(machine.path.parent.iterdir())) == (2, [])
    assert "router not timed, so left as it was: ZeroDivisionError" in text


def test_parts_that_cannot_replace_the_engines_are_not_timed_and_say_so_later(machine, monkeypatch):
    name, (_, gpu) = "NVIDIA RTX PRO 6000 Blackwell Server Edition", command._this_gpu()
    monkeypatch.setattr(command, "_this_gpu", lambda: (name, gpu))
    monkeypatch.setattr(experts, "_layout", lambda *_: None)
    code, text = machine.run("--engine", "vllm")
    assert (code, "we do not read the weights of triton" in text) == (0, True), text
    tuned = tuning.load(name, False)
    reasons = {tuned.held_back(part, "vllm", "m3") for part in ("experts", "indexer", "attention")}
    assert (reasons, tuned.held_back("router", "vllm", "m3")) == ({tuning.UNUSABLE["unsupported"]}, None)


def test_a_cuda_fault_keeps_the_earlier_findings_and_records_no_loss(monkeypatch):
    found = session.Session("vllm", "m2", {})
    found.attempt("router", lambda: found.record("parts", "router", ["float32"]))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch, "manual_seed", lambda _: None)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "synchronize", mock.Mock(side_effect=RuntimeError("illegal address")))
    found.attempt("gate", lambda: found.failed("gate", session.OursFailed("illegal address")))
    assert found.found == {"parts": {"vllm m2 router": ["float32"]}, "unusable": {"vllm m2 router": None}}
    assert (found.complete, "not timed" in found.rows[-1][1]) == (False, True)


def test_memory_is_freed_after_a_part_that_ran_out_of_it(monkeypatch):
    found, events = session.Session("vllm", "m2", {}), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    found.attempt("experts", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    events.clear()
    found.attempt("router", lambda: events.append("timed"))
    assert events == ["freed", "timed"]


def test_vllms_decode_is_timed_as_a_servers_graph_has_it(monkeypatch):
    vllm = SimpleNamespace(calls=lambda _: {"": 19.0, parts.baselines.AT_MAX_CONTEXT: 29.0})
    monkeypatch.setitem(sys.modules, f"{parts.baselines.__name__}.vllm", vllm)
    monkeypatch.setattr(parts, "_time", lambda _, microseconds: microseconds)
    assert parts.time_engine("vllm", None) == 29.0


def test_bad_input_stops_it_before_any_timing(machine):
    machine.ours = pytest.fail
    assert "cannot be divided among 7 ranks" in machine.run("--tp", "7")[1]
    machine.path.parent.mkdir()
    machine.path.write_text("{")
    code, text = machine.run()
    assert (code, "Remove that file" in text, machine.path.read_text()) == (2, True, "{")


def test_no_tile_is_tried_once_the_time_is_up_or_kept_if_it_selects_other_blocks(monkeypatch):
    found = session.Session("vllm", "m3", dict(Gpu().tiles))
    monkeypatch.setattr(parts, "time_ours", lambda _: found.tiles["indexer fp8"][0])
    monkeypatch.setattr(
        parts.ours, "calls", lambda _: {"": [lambda: torch.tensor(found.tiles["indexer fp8"][0])]}
    )
    first = {}
    found.started -= 2 * session.SEARCH_SECONDS  # What the engine took to compile does not count.
    found.search("indexer fp8", lambda: parts._time_with_same_ids([SimpleNamespace(label="")], first))
    assert found.rows == [("indexer fp8", "[128, 4, 3], the best of 2", "")]
    found.searched_seconds += session.SEARCH_SECONDS
    found.search("attention", pytest.fail)
    assert (list(found.found["tiles"]), "no time" in found.rows[-1][1]) == (["indexer fp8"], True)


@pytest.mark.parametrize("engine", ["vLLM", "SGLang"])
def test_the_stored_timings_give_the_shipped_choices(engine, monkeypatch):
    """`tune`'s shapes are among the benchmark's, so its rules can be run on the stored timings."""
    runs = stored.read(Path(__file__).parents[2] / "docs" / "performance.json")
    times = {row["shape"]: row["microseconds"] for run in runs for row in run["rows"]}
    monkeypatch.setattr(parts, "time_ours", lambda problem: times[problem.label]["ours"])
    monkeypatch.setattr(
        parts,
        "time_engine",
        lambda _, problem: min(
            time for name, time in times[problem.label].items() if name.startswith(engine)
        ),
    )
    name, shipped, dtypes = engine.lower(), tuning.shipped(), list(parts.DTYPE_NAMES)
    for family in ("m2", "m3"):
        found = session.Session(name, family, {})
        parts.router(found)
        parts.gate(found)
        if family == "m3":
            parts.indexer(found, 1, dtypes, False)
            parts.attention(found, 16, dtypes, False)
        for key, won in found.found["parts"].items():
            assert won == tuning._find(shipped.values.parts, key.split()[-1], name, family), key
    # The stored decodes have 16 heads. The shipped threshold is that for the 8 of TP8, which is higher.
    drafts = found.found.get("min_draft_rows", {}).get("vllm m3 attention"), shipped.min_draft_rows(name)
    assert drafts == {"vLLM": (64, 256), "SGLang": (None, None)}[engine]
