"""Checkpoints' experts in SGLang's real layers: the probe reads them, and NVFP4's scales are repaired."""

import logging
from unittest import mock

import pytest
import torch
from sglang.srt import runtime_context

from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import compat, probing, targets, worker
from minimax_plugin.engines.swiglu_guard import loaded_weights, nvfp4_scales

from ..stored_experts import Stored
from .test_experts import backends, layer_for, one_rank  # noqa: F401


@pytest.fixture(autouse=True)
def as_if_on_blackwell(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (10, 0))
    monkeypatch.setattr("sglang.srt.layers.quantization.awq.awq.verify_marlin_supported", mock.Mock())
    with runtime_context.override_platform(is_blackwell=True, is_sm100=True):
        yield


@pytest.mark.window
@pytest.mark.parametrize(
    ("name", "runner"),
    [
        ("bf16", "triton"),
        ("bf16", "flashinfer_cutlass"),
        ("fp8", "triton"),
        ("fp8_block", "triton"),
        ("fp8_block", "flashinfer_trtllm"),
        ("mxfp8", "deep_gemm"),
        ("nvfp4", "marlin"),
        ("nvfp4", "flashinfer_cutlass"),
        ("packed nvfp4", "flashinfer_cutlass"),
        ("mxfp4", "marlin"),
        ("int4", "auto"),
        ("awq", "auto"),
        ("gptq", "auto"),
    ],
)
def test_the_probe_reads_what_the_checkpoint_holds(name, runner):
    stored = Stored(name)
    with backends(runner):
        layer = layer_for(stored)
        stored.load(layer)
        number, expert = loaded_weights.read_expert(layer, probing.layout(layer))
    torch.testing.assert_close(expert[:3], stored.expert(number)[:3], rtol=0.01, atol=0)
    assert expert[3:] == pytest.approx((8, 256) if "nvfp4" in name else (torch.inf, torch.inf))


@pytest.mark.parametrize("runner", ["marlin", "flashinfer_cutlass"])
def test_nvfp4_with_two_global_scales_is_repaired(runner, monkeypatch):
    stored, report = Stored("nvfp4", up_ratio=10), Report(compat.SGLANG, Choice(), "m2")
    method = "sglang.srt.layers.quantization.modelopt_quant.ModelOptNvFp4FusedMoEMethod"
    monkeypatch.setattr(f"{method}.process_weights_after_loading", lambda *_: None)  # It needs a GPU.
    logger = logging.getLogger("test")
    with (
        backends(runner),
        nvfp4_scales.repairing(targets.BUILD_EXPERTS, worker._nvfp4_layer, {}, report, logger),
    ):
        layer = layer_for(stored)
        stored.load(layer)
        layer.quant_method.process_weights_after_loading(layer)
        number, expert = loaded_weights.read_expert(layer, probing.layout(layer))
    assert torch.equal(*layer.w13_weight_scale_2.unbind(1))
    for repaired, original in zip(expert[:3], stored.expert(number), strict=False):
        assert (repaired - original).norm() < 0.03 * original.norm()
    assert ("swiglu", "plugin", "3", nvfp4_scales.REPAIRED) in [
        tuple(vars(row).values()) for row in report.rows()
    ]
