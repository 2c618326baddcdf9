"""Checkpoints' experts in vLLM's real layers: the probe reads them, and NVFP4's scales are repaired."""

import logging
from functools import partial
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

from minimax_plugin import SwigluParams
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.swiglu_guard import guard, loaded_weights, nvfp4_scales
from minimax_plugin.engines.vllm import compat, probing, swiglu, targets, worker

from ..simulated_experts import M3
from ..stored_experts import PREFIX, Stored
from .support import DEVICE, layer_config

FORMATS = ["fp8", "fp8_block", "mxfp8", "nvfp4", "packed nvfp4", "mxfp4", "int4", "awq", "gptq"]
LOGGER = logging.getLogger("test")


@pytest.fixture
def config():
    with layer_config() as config:
        yield config


def stored_experts(*args, **kwargs):
    with set_default_torch_dtype(torch.float32):
        return Stored(*args, hidden=1024, width=512, **kwargs)


def runner_for(stored, **values):
    """With the arguments that M3 gives its experts."""
    method = stored.config["quant_method"].replace("modelopt", "modelopt_fp4")
    with torch.device(DEVICE):
        return FusedMoEFactory(
            num_experts=stored.count,
            top_k=2,
            hidden_size=stored.hidden,
            intermediate_size=stored.width,
            params_dtype=torch.bfloat16,
            quant_config=get_quantization_config(method).from_config(dict(stored.config)),
            scoring_func="sigmoid",
            e_score_correction_bias=torch.zeros(stored.count, dtype=torch.float32),
            prefix=PREFIX,
            activation="swigluoai_uninterleave",
            **values or {"swiglu_alpha": M3.alpha, "swiglu_beta": M3.beta, "swiglu_limit": M3.clamp},
        )


@pytest.mark.parametrize("name", FORMATS)
def test_the_probe_reads_what_the_checkpoint_holds(config, name):
    stored = stored_experts(name)
    runner = runner_for(stored)
    stored.load(runner.routed_experts)
    number, expert = loaded_weights.read_expert(runner.routed_experts, probing.layout(runner))
    torch.testing.assert_close(expert[:3], stored.expert(number)[:3], rtol=0.01, atol=0, check_device=False)
    assert expert[3:] == pytest.approx((8, 256) if "nvfp4" in name else (torch.inf, torch.inf))


def repairing(report):
    return nvfp4_scales.repairing(targets.BUILD_ROUTED_EXPERTS, worker._nvfp4_layer, {}, report, LOGGER)


def processed(stored, report):
    """Up to where vLLM would repack the weights, which needs a GPU."""
    with repairing(report):
        runner = runner_for(stored)
    layer = runner.routed_experts
    stored.load(layer)
    hook = layer.quant_method.process_weights_after_loading
    if isinstance(hook, partial):
        hook.func(*hook.args[:-1], lambda layer: None, layer)
    return runner


@pytest.mark.parametrize("ratio", [0.1, 1.3, 10])
@pytest.mark.parametrize("name", ["nvfp4", "packed nvfp4"])
def test_nvfp4_with_two_global_scales_is_repaired_in_m2_too(config, name, ratio):
    stored, report = stored_experts(name, up_ratio=ratio), Report(compat.VLLM, Choice(), "m2")
    runner = processed(stored, report)
    assert torch.equal(*nvfp4_scales._global_scales(runner.routed_experts).unbind(1))
    number, expert = loaded_weights.read_expert(runner.routed_experts, probing.layout(runner))
    for repaired, original in zip(expert[:3], stored.expert(number), strict=False):
        assert (repaired.cpu() - original).norm() < 0.03 * original.norm()
    assert f"swiglu plugin 3 {nvfp4_scales.REPAIRED}" in " ".join(str(report).split())


def test_humming_keeps_both_scales_and_is_left_alone(config):
    config.kernel_config.moe_backend, report = "humming", Report(compat.VLLM, Choice(), "m2")
    runner = processed(stored_experts("nvfp4", up_ratio=1e5), report)
    assert not torch.equal(*runner.routed_experts.w13_weight_scale_2.unbind(1))
    assert not report.runs("swiglu")


def test_a_ratio_that_the_block_scales_cannot_take_stops_the_start(config):
    with pytest.raises(PluginError, match=r"In layer 3, .* differ by a ratio of \d\.\d+e\+0[45]"):
        processed(stored_experts("nvfp4", up_ratio=1e5), Report(compat.VLLM, Choice(), "m2"))


@pytest.mark.parametrize(("disabled", "repaired"), [("all", True), ("swiglu", False)])
def test_only_naming_swiglu_removes_the_repair(config, monkeypatch, disabled, repaired):
    monkeypatch.setenv("MINIMAX_PLUGIN_DISABLE", disabled)
    runner = processed(stored_experts("nvfp4", up_ratio=10), Report(compat.VLLM, Choice(), "m2"))
    assert torch.equal(*runner.routed_experts.w13_weight_scale_2.unbind(1)) == repaired


def probed(config, stored, params, backend="auto"):
    """The kernel gets `params` as the part delivers them, and the probe expects M3's."""
    config.kernel_config.moe_backend, report = backend, Report(compat.VLLM, Choice(), "m3")
    model = mock.Mock(hf_config={"swiglu_alpha": params.alpha, "swiglu_limit": params.clamp})
    installer = swiglu.Installer(mock.Mock(**{"vllm_config.model_config": model}), report)
    installer.before_load()
    installer._params_of = lambda layer: M3
    with repairing(report):
        runner = installer.build_experts(3, partial(runner_for, stored))
    stored.load(runner.routed_experts)
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    layer = guard.Layer(3, "", M3, "", probing._kernel(runner, installer._samples[3], config))
    finding = guard._probe(layer, layer.experts, LOGGER)
    print(probing.backend_name(runner.routed_experts.quant_method), finding)
    return finding


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_the_default_kernel_is_confirmed(config, name):
    assert probed(config, stored_experts(name), M3).verdict == "confirmed"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8_block", "mxfp8", "nvfp4"])
def test_the_default_kernel_with_a_wrong_alpha_is_found(config, name):
    finding = probed(config, stored_experts(name), SwigluParams(1.0, 1.0, 7.0))
    assert (finding.verdict, finding.detail) == ("wrong", "its output shows a wrong alpha")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "up_ratio", "backend"), [("mxfp4", 1, "marlin"), ("nvfp4", 2, "marlin"), ("nvfp4", 2, "humming")]
)
def test_a_named_kernel_is_confirmed(config, name, up_ratio, backend):
    assert probed(config, stored_experts(name, up_ratio=up_ratio), M3, backend).verdict == "confirmed"
