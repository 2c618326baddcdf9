"""The self-tests can fail, and reach just the variants that a server runs."""

import json
import os
import subprocess
import sys

import pytest
import torch

from minimax_plugin import reference
from minimax_plugin.common.limits import SCORING_FUNCS
from minimax_plugin.common.settings import Routing, Selection
from minimax_plugin.ops import selftest
from minimax_plugin.ops.selftest.route import BIAS_STEP

from .. import sabotage

BF16 = torch.bfloat16


def small(part, device):
    pages = torch.empty(2, 1, 128, 128, dtype=BF16, device=device)
    route = selftest.Route(pages.device, Routing(2, "sigmoid", True, 1.0, 0, 1.0, torch.int32), 32)
    return {
        "router": route,
        "gate": selftest.GateRoute(pages.device, route, 128, BF16, torch.float32, logits=True),
        "swiglu": selftest.SwigluOai(pages.device, torch.float32, False),
        "indexer": selftest.SelectBlocks(pages.device, Selection(2, 0, 1), 1, 128, BF16, BF16, 8192),
        "attention": selftest.SparseAttention.like(pages, pages, 2, 2, BF16),
        "experts": selftest.FusedExperts(pages.device, "plain", "gate_up", BF16),
        "topk": selftest.TopK(pages.device, 16, BF16),
    }[part]


@pytest.mark.parametrize("part", sabotage.KERNELS)
def test_a_wrong_kernel_and_one_that_does_not_compile_are_told_apart(kernel_device, part):
    with sabotage.wrong(part):
        wrong = small(part, kernel_device).run()
    with sabotage.uncompilable(part):
        broken = small(part, kernel_device).run()
    assert ("differ from the reference in 1 of" in wrong.failure, wrong.traceback) == (True, "")
    assert broken.failure.startswith("it did not compile or run")
    assert "power of 2" in broken.failure
    assert "\n" not in broken.failure


@pytest.mark.parametrize("part", sabotage.KERNELS)
def test_an_engines_defaults_change_nothing(kernel_device, part, monkeypatch):
    """With a GPU's inputs. Without a GPU, the operations run their references."""
    monkeypatch.setattr(selftest.SelfTest, "on_gpu", True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    test, before = small(part, kernel_device), torch.get_default_dtype()
    torch.set_default_dtype(BF16)
    try:
        with torch.device("meta"), torch.inference_mode():
            outcome = test.run()
    finally:
        torch.set_default_dtype(before)
    assert outcome.failure == ""


@pytest.mark.parametrize("scoring_func", sorted(set(SCORING_FUNCS) - {"softmax"}))
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_routers_scores_tie_or_lie_far_apart(scoring_func, dtype):
    logits = torch.tensor([[*torch.arange(-6, 7) / 2, -torch.inf, torch.inf]])
    scores = reference.expert_scores(logits, scoring_func).T + (torch.arange(-1, 2) * BIAS_STEP).to(dtype)
    assert scores[scores.isfinite()].sort().values.diff().min() > 1e-4


@pytest.mark.parametrize("strides", [(2**30, 2**15, 256, 1), (2**15, 2**30, 256, 1), (2**30, 256, 1024, 1)])
def test_a_cache_with_wide_gaps_gets_small_pages_that_do_not_overlap(strides):
    pages = torch.empty_strided((9, 4, 128, 128), strides, dtype=BF16, device="meta")
    closed = selftest.SparseAttention.like(pages, pages, 8, 16, BF16).key_strides
    assert closed[2:] == strides[2:]
    assert torch.arange(2**21).as_strided(pages.shape, closed).unique().numel() == pages.numel()


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_they_reach_the_variants_that_a_servers_tensors_do_and_no_others(capability):
    command = [sys.executable, "-m", "tests.ops.variants", str(capability)]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    found = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    for case, (warmed, tested) in found.items():
        assert warmed, case
        assert tested == warmed, case
