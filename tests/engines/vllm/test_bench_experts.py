"""`bench experts` on vLLM's real layers. Without a GPU, the reference stands in for their kernels."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.platforms import current_platform

from minimax_plugin import SwigluParams, reference, tuning
from minimax_plugin.tools.bench.experts import ours, vllm
from minimax_plugin.tools.bench.experts.problem import ExpertsProblem
from minimax_plugin.tools.tune import experts as tune
from minimax_plugin.tools.tune.session import Session

from ...bench_experts import narrow, rows
from .support import DEVICE, MOE

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="with a GPU, the benchmark checks the real kernels")


@pytest.fixture(autouse=True)
def as_if_on_hopper():
    hopper = mock.Mock(
        **{f"is_{other}.return_value": False for other in ("rocm", "xpu", "cpu", "tpu", "out_of_tree")},
        is_device_capability=lambda capability: capability == 90,
        is_device_capability_family=lambda capability: capability == 90,
    )
    with (
        mock.patch.object(type(current_platform), "check_and_update_config"),  # It asks for triton-cpu.
        mock.patch.object(FusedMoEExperts, "is_supported_config", return_value=(True, None)),
        mock.patch(f"{MOE}.oracle.fp8.current_platform", hopper),
        mock.patch(f"{MOE}.oracle.unquantized.current_platform", hopper),
    ):
        yield


@pytest.mark.parametrize(
    ("label", "kernel"),
    [
        ("vLLM M2, fp8_block TP4", "TritonExperts"),
        ("vLLM M2, fp8_block EP8", "FlashInferExperts"),
        ("vLLM M3, bf16 TP8", "FlashInferCuteDSLSm90Experts"),
    ],
)
def test_ours_gets_the_tensors_that_the_default_backend_leaves(label, kernel):
    weights = (setup := narrow(label)).weights(DEVICE)
    theirs, options = vllm.Experts(setup, "default", weights), ours.Experts(setup, "ours", weights).options
    assert theirs.kernel == kernel
    for name in weights:
        left = getattr(theirs.layer, name.replace("_scale", "_weight_scale_inv"), None)
        left = getattr(theirs.layer, f"{name}_weight") if left is None else left
        assert torch.equal(left.float(), options[name].float()), name
    assert (theirs.layer.expert_map is None) == (setup.ep == 1)
    assert setup.ep == 1 or torch.equal(theirs.layer.expert_map, options["expert_map"])


@pytest.mark.parametrize("label", ["vLLM M3, mxfp8 TP8", "vLLM M3, nvfp4 TP4"])
def test_every_quantised_parameter_is_loaded(label):
    setup = narrow(label)
    weights, config = setup.weights(DEVICE), vllm.VllmConfig()
    config.kernel_config.moe_backend = "humming"
    with vllm.set_current_vllm_config(config), vllm.set_default_torch_dtype(torch.bfloat16):
        vllm._start_one_rank(torch.device(DEVICE))
        layer = vllm._runner(setup).routed_experts
    vllm.load(layer, weights)
    loaded = [each for name, each in layer.named_parameters() if "_weight" in name]
    assert len(loaded) == len(weights)
    for tensor in weights.values():
        assert any(
            each.dtype == tensor.dtype and torch.equal(each.float(), tensor.float()) for each in loaded
        )


def test_the_layer_is_called_with_the_models_activation(monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
        values = self.activation_config
        swiglu = SwigluParams(values.alpha, values.beta, values.clamp_limit)
        output.copy_(reference.fused_experts(hidden_states, w1, w2, topk_weights, topk_ids, swiglu=swiglu))

    monkeypatch.setattr(TritonExperts, "apply", apply)
    for row in rows(narrow("vLLM M3, bf16 TP8"), ["triton"], DEVICE, monkeypatch):
        assert (row["failures"], row["kernels"]) == ({}, {"triton": "TritonExperts"})
        assert row["errors"]["triton"] < 0.005


@pytest.mark.parametrize(("label", "key"), [("TP4", "fp8_block gate_up tp"), ("EP8", "fp8_block up_gate ep")])
def test_tune_times_ours_on_the_layout_of_the_default_backend(label, key, monkeypatch):
    def times(layer, problem, weights):
        """Ours lose at 8 tokens, and at 1,024 if the choices are skewed."""
        loses = problem.tokens == 8 or (problem.tokens, problem.skewed) == (1024, True)
        return 0.0, 1.0 if isinstance(layer, vllm.Experts) else 2.0 if loses else 0.5

    monkeypatch.setattr(tune.bench, "check_and_time", times)
    session = Session("vllm", "m2", dict(tuning.shipped().values.tiles))
    tune.tune(session, replace(narrow(f"vLLM M2, fp8_block {label}"), layout=None), DEVICE)
    found = {
        name: (each.max_gemv_tokens, each.min_gemm_tokens) for name, each in session.found["experts"].items()
    }
    assert found == {f"vllm m2 {key}": (4, 2048)}


def test_flashinfer_is_tuned_for_a_servers_size_or_named_as_untuned(monkeypatch):
    from flashinfer import autotuner

    setup, seen = narrow("vLLM M3, bf16 TP8"), []
    layer, problem = (
        vllm.Experts(setup, "default", setup.weights(DEVICE)),
        ExpertsProblem(setup, 300, False, DEVICE),
    )
    monkeypatch.setattr(layer, "_run", lambda *_: seen.append(autotuner.AutoTuner.get().is_tuning_mode))
    with mock.patch("flashinfer.autotuner.autotune", wraps=autotuner.autotune) as autotune:
        layer.tune(problem)
        layer.tune(problem)
    assert seen == [True, True]
    autotune.assert_called_with(tuning_buckets=(512,))
    assert layer.kernel == "FlashInferCuteDSLSm90Experts, untuned"
