"""The gate in SGLang's real MoE blocks, whose experts are left out."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe import topk as stock
from sglang.srt.models import minimax_m2, minimax_m3

from minimax_plugin import reference
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import compat, gate, moe, router, targets

from ... import sabotage
from ...inputs import seeded

pytestmark = pytest.mark.window
BLOCKS = {"m2": minimax_m2.MiniMaxM2MoE, "m3": minimax_m3.MiniMaxM3MoE}


@pytest.fixture(autouse=True)
def as_on_one_gpu(monkeypatch):
    monkeypatch.setattr(stock, "_is_cuda", True)
    monkeypatch.setattr(stock, "_is_cpu", False)
    monkeypatch.setattr(
        stock, "_post_process_topk_ids", lambda topk_ids, topk_weights, **_: (topk_ids, topk_weights, None)
    )
    with (
        runtime_context.get_context().override_server_args(device="cpu"),
        runtime_context.get_parallel().override(tp_group=SimpleNamespace(world_size=1)),
        targets.ROUTING_KERNEL.wrapped(router.routing_kernel),
    ):
        yield


def install(family, device, lora=False, **change):
    seeded(0)
    block = BLOCKS[family].__new__(BLOCKS[family])
    torch.nn.Module.__init__(block)
    bias = torch.randn(32, device=device) / 10
    setattr(bias, moe.ROUTING_STATE, moe.RoutingState())
    block.gate = torch.nn.Linear(128, 32, bias=False, device=device).requires_grad_(False)
    block.topk = stock.TopK(
        4, layer_id=0, scoring_func="sigmoid", correction_bias=bias, routed_scaling_factor=1.0
    )
    block.topk.forward = block.topk.forward_cuda
    vars(block.topk.topk_config).update(output_format=stock.TopKOutputFormat.STANDARD, **change)
    block.experts = mock.Mock(side_effect=lambda hidden, *_, **__: hidden)
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([block])})
    runner = SimpleNamespace(model=model, model_config=SimpleNamespace(dtype=torch.bfloat16))
    runner.server_args = SimpleNamespace(enable_lora=lora, lora_paths=None)
    report = Report(compat.SGLANG, Choice(), family)
    report.installed("router", 0, "sigmoid")
    gate.Installer(runner, report).after_load()
    return block, next(row for row in report.rows() if row.part == "gate")


def choose(block, hidden):
    if isinstance(block, BLOCKS["m3"]):
        return block.topk(hidden, block._compute_router_logits(hidden))
    block.forward_normal(hidden)
    return block.experts.call_args.args[1]


@pytest.mark.parametrize("family", BLOCKS)
def test_it_routes_by_the_weight_as_it_is_now_and_supplies_the_logits(kernel_device, family, self_tests):
    block, row = install(family, kernel_device)
    assert (row.runs, row.detail) == ("plugin", "float32 weights, fused with the router")
    hidden, logits = (
        torch.randn(3, 128, device=kernel_device).bfloat16(),
        torch.empty(3, 32, device=kernel_device),
    )
    for _ in range(2):
        choice = choose(block, hidden)
        bias = block.topk.topk_config.correction_bias
        expected = reference.gate_route(hidden, block.gate.weight, 4, logits=logits, bias=bias)
        torch.testing.assert_close(tuple(choice), (*expected, logits))
        block.gate.weight.neg_()


def test_the_host_suite_runs_our_gate(kernel_device):
    from minimax_plugin.tools.bench.host import sglang, steps

    step = steps.mixed_step(-299, kernel_device)
    with sglang._gate(kernel_device)(step._replace(hidden=step.hidden[:2]), True) as layer:
        weights, ids = layer(0)
    assert ids[:, -1].tolist() == [steps.EXPERTS] * 2
    torch.testing.assert_close(weights[:, :-1].sum(1).tolist(), [steps.SCALE] * 2, atol=1e-5, rtol=0)


def test_logits_that_were_never_computed_stop_the_step(kernel_device):
    block, _ = install("m3", kernel_device)
    block.topk.topk_config.output_format = stock.TopKOutputFormat.BYPASSED
    with pytest.raises(PluginError, match="the gate never ran"):
        choose(block, torch.zeros(1, 128, device=kernel_device).bfloat16())


@pytest.mark.parametrize(
    ("change", "reason"), [({"lora": True}, "LoRA"), ({"custom_routing_function": print}, "needs the logits")]
)
def test_what_is_not_covered_stays_with_sglang(change, reason):
    block, row = install("m2", "cpu", **change)
    assert (row.runs, reason in row.detail, "forward_normal" in vars(block)) == ("engine", True, False)


def test_a_gate_that_fails_its_self_test_stays_with_sglang(kernel_device, self_tests):
    with sabotage.wrong("gate"):
        block, row = install("m2", kernel_device)
    assert (row.runs, "forward_normal" in vars(block)) == ("engine", False)
    assert row.detail.startswith("its self-test failed")
