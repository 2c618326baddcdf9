"""The probe and its refusal, through vLLM's real MoE layer."""

import dataclasses
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe, triton_deep_gemm_moe, triton_moe
from vllm.model_executor.layers.fused_moe.moe_output import route_major_moe_output
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

from minimax_plugin import SwigluParams
from minimax_plugin.engines.core.options import OVERRIDE_VARIABLE
from minimax_plugin.engines.core.patching import PluginError, Target
from minimax_plugin.engines.swiglu_guard import guard, probe
from minimax_plugin.engines.vllm import moe, probing, swiglu

from . import support
from .support import DEVICE, as_if_on_cuda, build, config_for

M3 = SwigluParams(1.702, 1.0, 7.0)


@pytest.fixture
def dropping(monkeypatch):
    """A backend that forwards only the clamp."""
    monkeypatch.setattr(ApplyMoEActivationConfig, "from_configs", lambda *_: ApplyMoEActivationConfig(7.0))


@pytest.fixture(scope="module")
def config(tiny):
    return config_for(tiny["m3"], "--plugin", "minimax:swiglu")


@pytest.fixture
def runner(config):
    """Its `sample` is what the guard worked out while the weights loaded."""
    config.compilation_config.static_forward_context.clear()
    with mock.patch.object(probing, "describe", wraps=probing.describe) as describe:
        build(config)
    _, runner, _, runner.sample, _ = describe.call_args.args
    return runner


def finding(runner, config):
    layer = probing.describe(1, runner, M3, runner.sample, config)
    if isinstance(layer.experts, probe.Finding):
        return layer.experts
    with as_if_on_cuda():
        return guard._probe(layer, layer.experts, logging.getLogger("test"))


def test_a_wrong_backend_stops_the_start(tiny, dropping):
    words = r"layer 1, on TritonExperts, .*: its output shows .*\. Pass --moe-backend flashinfer_cutlass\."
    with pytest.raises(PluginError, match=words):
        build(config_for(tiny["m3"], "--plugin", "minimax"))


@pytest.mark.parametrize("largest", [512, 112])
def test_the_kernel_that_large_batches_take_is_probed(tiny, status, monkeypatch, largest):
    """vLLM's own choice between Triton and DeepGEMM, for M3's shapes, with a DeepGEMM that drops beta."""
    monkeypatch.setattr(deep_gemm_moe, "has_deep_gemm", lambda: True)
    monkeypatch.setattr(deep_gemm_moe, "get_mk_alignment_for_contiguous_layout", lambda: [128, 128])
    monkeypatch.setattr(triton_deep_gemm_moe, "is_deep_gemm_e8m0_used", lambda: False)
    weights = torch.empty(128, 6144, 3072, dtype=torch.float8_e4m3fn, device="meta")
    choose, right = triton_deep_gemm_moe.TritonOrDeepGemmExperts._select_experts_impl, support.torch_experts
    dropping = SimpleNamespace(activation_config=ApplyMoEActivationConfig(7.0))

    def apply(self, hidden_states, **others):
        chosen = choose(
            SimpleNamespace(experts=dropping, fallback_experts=self), hidden_states, weights, weights
        )
        right(chosen, hidden_states=hidden_states, **others)

    monkeypatch.setattr(support, "torch_experts", apply)
    monkeypatch.setattr(triton_moe.TritonExperts, "apply", apply)
    config = config_for(tiny["m3"], "--plugin", "minimax:swiglu")
    config.scheduler_config.max_num_batched_tokens = largest
    if largest < 128:  # Such a server never reaches DeepGEMM.
        build(config)
        assert status()[-1][:2] == ("probe", "confirmed")
    else:
        with pytest.raises(PluginError, match="in a batch of 512 tokens, its output shows"):
            build(config)


def test_the_override_travels_with_the_config(tiny, dropping, status, monkeypatch):
    monkeypatch.setenv(OVERRIDE_VARIABLE, "1")
    assert config_for(tiny["m3"]).additional_config == {}
    config = config_for(tiny["m3"], "--plugin", "minimax")
    monkeypatch.delenv(OVERRIDE_VARIABLE)
    build(config)
    (row,) = (row for row in status() if row[3].startswith("TritonExperts: its output shows"))
    assert row[:3] == ("probe", "wrong", "1-2")


def test_dummy_weights_start(tiny, status):
    build(config_for(tiny["m3"], "--plugin", "minimax", "--load-format", "dummy"))
    assert status()[-1][:3] == ("probe", "confirmed", "1-2")


def test_a_layer_under_data_parallelism_is_probed_below_its_dispatcher(runner, config):
    """The dispatcher is not even constructed, so any call of it would fail."""
    kind, kernel = naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular, moe.quant_method(runner).moe_kernel
    dispatcher = kernel.impl.prepare_finalize = kind.__new__(kind)
    assert finding(runner, config).verdict == "confirmed"
    kernel.fused_experts.activation_config = ApplyMoEActivationConfig(7.0, alpha=1.0, beta=1.0)
    assert finding(runner, config) == probe.Finding("wrong", "its output shows a wrong alpha")
    assert kernel.impl.prepare_finalize is dispatcher


def test_a_kernel_that_may_itself_wait_for_other_ranks_is_not_run(runner, config):
    moe.quant_method(runner).moe_kernel.impl.prepare_finalize = type(
        "PassThroughPrepareAndFinalize", (), {}
    )()
    assert finding(runner, config) == guard.unprobed("the kernel exchanges tokens with other ranks")


@pytest.mark.parametrize("alpha", [1.702, 1.5])
def test_a_known_fault_stops_the_start_even_if_the_hooks_do_not_match(
    tiny, tmp_path, status, monkeypatch, alpha
):
    """The quant config's alpha outranks the model's, but vLLM alone gives its kernels the model's."""
    monkeypatch.setattr(swiglu.Installer, "TARGETS", [Target("vllm:renamed")])
    config = config_for(tiny["m3"], "--plugin", "minimax")
    monkeypatch.setattr(swiglu.known_faults, "quant_config_of", lambda _: {"gemm1_alpha": alpha})
    if alpha == M3.alpha:
        build(config)
        assert status()[1][:2] == ("swiglu", "engine")
    else:
        with pytest.raises(PluginError, match=r"layer 1, on TritonExperts.* vLLM gives it alpha 1\.702"):
            build(config)


def test_a_rank_probes_the_experts_that_it_holds(runner):
    places = torch.full((128,), -1, dtype=torch.int32)
    places[1::2] = torch.arange(64, dtype=torch.int32)
    runner.routed_experts._expert_map = places
    assert probing.local_ids(runner) == list(range(1, 128, 2))


def test_static_scales_leave_the_clamp_unseen_only_without_the_weights(runner, config):
    values = moe.quant_method(runner).moe_quant_config
    values._a2 = dataclasses.replace(values._a2, alpha_or_gscale=torch.ones(128))
    assert finding(runner, config).verdict == "confirmed"
    runner.sample = guard.Sample()
    assert "beta is present, the clamp is hidden" in finding(runner, config).detail


def test_a_kernel_that_fuses_routing_and_leaves_the_sum_is_probed(runner, config):
    method = moe.quant_method(runner)
    modular = method.moe_kernel

    def monolithic(layer, x, router_logits, input_ids):
        weights, ids = router_logits.sigmoid().topk(4)
        with mock.patch.object(method, "moe_kernel", modular):
            rows = method.apply(layer, x, weights, ids.int(), None, None)
        return route_major_moe_output(rows[:, None].repeat(1, 4, 1), weights, ids, None)

    method.apply_monolithic = monolithic
    method.moe_kernel = SimpleNamespace(
        is_monolithic=True, prepare_finalize=modular.prepare_finalize, fused_experts=modular.fused_experts
    )
    assert finding(runner, config).verdict == "confirmed"


def test_the_sum_skips_experts_on_other_ranks():
    rows = torch.tensor([[1.0], [10.0]], device=DEVICE)
    weights, places = torch.tensor([[[2, 3, 5]], [[1, -1, 0]]], device=DEVICE)
    output = SimpleNamespace(gemm2_permuted=rows, expert_weights=weights, expanded_idx_to_permuted_idx=places)
    assert probing._summed(output).tolist() == [[25.0]]
