"""The probe and its refusal, through vLLM's real MoE layer."""

import dataclasses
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
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.swiglu_guard import guard, probe
from minimax_plugin.engines.vllm import experts, moe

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
    config.compilation_config.static_forward_context.clear()
    return build(config).model.layers[1].block_sparse_moe.experts


def finding(runner, config):
    found = experts.describe(1, runner, M3, config).experts
    if isinstance(found, probe.Finding):
        return found
    with as_if_on_cuda():
        response = probe.measure(found.run, found.hidden, found.dtype, found.device)
    return probe.judge(response, M3, found.static_scales)


def test_a_wrong_backend_stops_the_start(tiny, dropping):
    words = r"layer 1, on TritonExperts, .*: beta is dropped\. Pass --moe-backend flashinfer_cutlass\."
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
        with pytest.raises(PluginError, match="in a batch of 512 tokens, beta is dropped"):
            build(config)


def test_the_override_travels_with_the_config(tiny, dropping, status, monkeypatch):
    monkeypatch.setenv(OVERRIDE_VARIABLE, "1")
    assert config_for(tiny["m3"]).additional_config == {}
    config = config_for(tiny["m3"], "--plugin", "minimax")
    monkeypatch.delenv(OVERRIDE_VARIABLE)
    build(config)
    assert status()[-1] == ("probe", "wrong", "1-2", "TritonExperts: beta is dropped")


def test_dummy_weights_start(tiny, status):
    build(config_for(tiny["m3"], "--plugin", "minimax", "--load-format", "dummy"))
    assert status()[-1][:3] == ("probe", "confirmed", "1-2")


def test_nothing_that_involves_other_ranks_is_run(runner, config):
    kind = naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular
    moe.quant_method(runner).moe_kernel.impl.prepare_finalize = kind.__new__(kind)
    assert finding(runner, config) == guard.unprobed("the kernel exchanges tokens with other ranks")


def test_a_rank_probes_the_experts_that_it_holds(runner):
    places = torch.full((128,), -1, dtype=torch.int32)
    places[1::2] = torch.arange(64, dtype=torch.int32)
    runner.routed_experts._expert_map = places
    assert moe.expert_shape(runner)["held"] == list(range(1, 128, 2))


def test_static_scales_leave_the_clamp_unconfirmed(runner, config):
    values = moe.quant_method(runner).moe_quant_config
    values._a2 = dataclasses.replace(values._a2, alpha_or_gscale=torch.ones(128))
    assert finding(runner, config).detail.startswith("beta is present, the clamp is hidden")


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
    assert experts._summed(output).tolist() == [[25.0]]
