"""Arguments reach a kernel by name, and a direct launch asks the driver for what Triton's own would."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from minimax_plugin.ops.selftest.base import Case, Expected, SelfTest
from minimax_plugin.runtime import launch as launching
from minimax_plugin.runtime.launch import Launch


@triton.jit
def _scale(x_ptr, out_ptr, factor, size, shift, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(x_ptr + index) * factor + shift, mask=index < size)


FIXED = {"BLOCK": 4, "shift": 10, "size": 3}


def test_names_may_come_in_any_order(kernel_device):
    x = torch.arange(4.0, device=kernel_device)
    launch = Launch(_scale, (1,), x.device, ("factor", "out", "x"), enable_fp_fusion=False, **FIXED)
    for factor in (2.0, 3.0):
        launch({"out": (out := torch.zeros_like(x)), "x": x, "factor": factor, "another kernel's": None})
        assert out.tolist() == [10, 10 + factor, 10 + 2 * factor, 0]


@pytest.mark.parametrize(
    ("per_call", "fixed", "words"),
    [
        (("x", "out", "factor"), {**FIXED, "stride": 1}, "unknown: stride"),
        (("x", "result", "factor"), FIXED, "unknown: result; missing: out_ptr"),
        (("x", "out", "factor"), {"BLOCK": 4, "size": 3}, "missing: shift"),
        (("x", "out", "factor"), {**FIXED, "factor": 1.0}, "given twice: factor"),
        (("x", "x_ptr", "out"), {**FIXED, "factor": 1.0}, "given twice: x_ptr"),
        (
            ("x", "out", "size"),
            {"BLOCK": 4, "shift": 0, "factor": 1.0},
            "not among the first parameters: size",
        ),
    ],
)
def test_a_wrong_name_is_an_error(per_call, fixed, words):
    with pytest.raises(TypeError, match=f"kernel _scale .*{words}"):
        Launch(_scale, (1,), torch.device("cpu"), per_call, enable_fp_fusion=False, **fixed)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded in place of the stub")
def test_against_tritons_real_launcher(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment.pop("TRITON_STORE_BINARY_ONLY", None)
    command = [sys.executable, "-m", "tests.runtime.on_stub_gpu", tmp_path]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@dataclass(frozen=True)
class Scripted(SelfTest):
    """Two cases, whose result is right through Triton's launcher for that many runs, and wrong directly."""

    right_runs: int

    def cases(self, draw):
        runs = []

        def run():
            runs.append(not launching._state.direct)
            return [torch.tensor([[runs[-1] and sum(runs) <= self.right_runs]])]

        yield from [Case(run, lambda: [Expected("the flags", torch.tensor([[True]]))])] * 2


@pytest.mark.parametrize(("right_runs", "passes"), [(99, True), (1, False), (0, False)])
def test_a_self_test_that_is_wrong_only_directly_passes_and_falls_back(
    monkeypatch, caplog, right_runs, passes
):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(launching, "_state", launching._State())
    assert (Scripted(torch.device("cpu"), right_runs).run().failure == "") == passes
    assert launching._state.direct != passes
    assert caplog.text.count("launching kernels directly failed (the flags differ") == passes
