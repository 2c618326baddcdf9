"""`bench experts` on SGLang's real layers. Without a GPU, the reference stands in for Triton's kernels."""

import pytest
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Unquantized

from minimax_plugin import SwigluParams, reference, tuning
from minimax_plugin.engines.sglang.compat import SGLANG
from minimax_plugin.tools.check.checkpoint import read_checkpoint
from minimax_plugin.tools.tune import experts as tune
from minimax_plugin.tools.tune.session import Session

from ...bench_experts import narrow, rows


def in_torch(hidden_states, w1, w2, topk_output, moe_runner_config, w1_scale=None, w2_scale=None, **_):
    config, swiglu = moe_runner_config, None
    if config.gemm1_alpha and not config.gate_up_interleaved:
        swiglu = SwigluParams(config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit)
    options = {"weight_format": "fp8_block", "w13_scale": w1_scale, "w2_scale": w2_scale, "swiglu": swiglu}
    return reference.fused_experts(hidden_states, w1, w2, *topk_output[:2], **options)


@pytest.mark.window
@pytest.mark.skipif(SGLANG.before("0.5.23"), reason="the benchmark is for the newest releases")
@pytest.mark.parametrize("label", ["M2, fp8_block TP4", "M2, fp8_block EP8", "M3, bf16 TP8"])
def test_the_default_backend_gives_the_references_result(label, kernel_device, monkeypatch):
    if kernel_device == "cpu":
        monkeypatch.setattr(fused_moe, "fused_experts", in_torch)
        monkeypatch.setattr(Unquantized, "apply", Unquantized.forward_cuda)
        monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu")
    for row in rows(narrow(f"SGLang {label}"), ["default"], kernel_device, monkeypatch):
        assert (row["failures"], row["kernels"]) == ({}, {"default": "triton"})
        assert row["microseconds"] == {"default": 1}


@pytest.mark.skipif(SGLANG.before("0.5.23"), reason="the benchmark is for the newest releases")
def test_tune_builds_the_layer_of_a_checkpoints_config(tiny, kernel_device, monkeypatch):
    monkeypatch.setattr(
        tune.bench, "check_and_time", lambda layer, *_: (0.0, 1.0 + (layer.kernel == "triton"))
    )
    session = Session("sglang", "m3", dict(tuning.shipped().values.tiles))
    tune.tune(session, tune.setup_for(read_checkpoint(str(tiny["m3"])), "sglang", 1, 1), kernel_device)
    assert session.found["experts"]["sglang m3 plain gate_up tp"].max_gemv_tokens == 8
