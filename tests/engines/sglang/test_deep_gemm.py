"""FP8 experts through SGLang's real DeepGEMM runner, against float32 on the dequantised weights.

On a GPU with DeepGEMM nothing is stood in for. On the CPU torch stands in for the CUDA kernels (the GEMMs,
the quantiser and SiLU), and the runner's Triton kernels are interpreted.
"""

import contextlib
import dataclasses
import math

import pytest
import torch
import triton.language as tl
from sglang.kernels.ops.moe import ep_moe_kernels
from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt import runtime_context
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import utils as moe_utils
from sglang.srt.layers.moe.moe_runner import deep_gemm as stock

from minimax_plugin import SwigluParams, reference
from minimax_plugin.engines.core.patching import PluginError, Target
from minimax_plugin.engines.sglang import deep_gemm, methods, probing, swiglu, targets, workarounds
from minimax_plugin.tools.smoke.recipe import load_recipe

from .test_experts import M3, as_version, backends, layer_in, model, one_rank, verdict  # noqa: F401

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TOKENS, SIZES = (1024, {"hidden": 512, "width": 512}) if ON_GPU else (17, {"count": 2})
BLOCK, FP8, LARGEST = 128, torch.float8_e4m3fn, 448
PLAIN_SILU = SwigluParams(1.0, 0.0, math.inf)
OTHERS = [PLAIN_SILU, *(dataclasses.replace(M3, **one) for one in ({"alpha": 1}, {"beta": 0}, {"clamp": 9}))]

pytestmark = pytest.mark.skipif(
    ON_GPU and not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM, reason="needs DeepGEMM, or no GPU"
)


def widened(values, scales):
    for axis in (-2, -1):
        scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


def quantised(x, group, **_):
    scales = x.float().unflatten(-1, (-1, group)).abs().amax(-1).clamp(min=1e-10) / LARGEST
    return (x / scales.repeat_interleave(group, -1)).to(FP8), scales


def contiguous_gemm(inputs, weights, out, owners, **_):
    for expert, weight in enumerate(widened(*weights)):
        out[owners == expert] = (widened(*inputs)[owners == expert] @ weight.T).to(out.dtype)


def masked_gemm(inputs, weights, out, *_, **__):
    out.copy_(widened(*inputs) @ widened(*weights).mT)


def masked_activation(gate_up, out, scales, group, *_, gemm1_alpha, gemm1_clamp_limit, **__):
    inner = reference.swiglu_oai(gate_up, SwigluParams(gemm1_alpha, 1.0, gemm1_clamp_limit))
    for target, value in zip((out, scales), quantised(inner, group), strict=True):
        target.copy_(value)


def silu(gate_up, out):
    out.copy_(reference.swiglu_oai(gate_up, PLAIN_SILU))


class Language:
    """The interpreter counts a loop in Python's integers, and these kernels want a tensor's methods."""

    def __getattr__(self, name):
        return getattr(tl, name)

    def range(self, *bounds, **_):
        return (tl.full((), at, tl.int32) for at in tl.range(*bounds))


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setattr(stock, "_legacy_silu_and_mul", stock._legacy_silu_and_mul if ON_GPU else silu)
    monkeypatch.setattr(deep_gemm_wrapper.compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False)  # Minutes.
    if ON_GPU:
        return
    for name, stand_in in {
        "grouped_gemm_nt_f8f8bf16_contig": contiguous_gemm,
        "grouped_gemm_nt_f8f8bf16_masked": masked_gemm,
        "get_contiguous_layout_alignment": lambda *_: 4,
        "contiguous_layout_alignment_scope": contextlib.nullcontext,
        "DEEPGEMM_NEED_TMA_ALIGNED_SCALES": False,
    }.items():
        monkeypatch.setattr(deep_gemm_wrapper, name, stand_in)
    monkeypatch.setattr(fp8_kernel, "sglang_per_token_group_quant_fp8", quantised)
    monkeypatch.setattr(ep_moe_kernels, "per_token_group_quant_fp8", quantised, raising=False)
    monkeypatch.setattr(ep_moe_kernels, "silu_and_mul_masked_post_quant_fwd", masked_activation)
    monkeypatch.setattr(ep_moe_kernels, "_get_launch_config_2d", lambda *_: ((1, 1), 128))
    monkeypatch.setattr(ep_moe_kernels, "tl", Language())
    monkeypatch.setattr(ep_moe_kernels, "range", Language().range, raising=False)
    monkeypatch.setattr(ep_moe_kernels, "language", tl, raising=False)  # The interpreter looks for it.
    monkeypatch.setattr(probing, "max_tokens", lambda: TOKENS)  # The interpreter takes a program a token.


@pytest.fixture
def on_deep_gemm():
    with backends("deep_gemm"):
        yield


def loaded():
    """Gates and ups reach about twice the clamp."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        root = model("fp8_block", **SIZES)
    layer = layer_in(root)
    for name, gain in (("w13_weight", 5), ("w2_weight", 1)):
        weight, scales = getattr(layer, name), getattr(layer, f"{name}_scale_inv")
        weight.data.copy_(torch.randn(weight.shape, device=DEVICE))
        scales.data.copy_(2 ** round(math.log2(gain / weight.shape[2] ** 0.5)))
    layer.plain = (
        widened(layer.w13_weight, layer.w13_weight_scale_inv),
        widened(layer.w2_weight, layer.w2_weight_scale_inv),
    )
    del layer.quant_method.process_weights_after_loading  # This time with SGLang's own.
    root.samples[layer] = swiglu.watch(layer, M3)
    layer.quant_method.process_weights_after_loading(layer)
    return root


def errors(root, layout):
    """How far the layer is from SwiGLU-OAI, and from each of `OTHERS`."""
    layer, generator = layer_in(root), torch.Generator().manual_seed(1)
    first, second = layer.plain
    tokens = torch.randn(TOKENS, first.shape[2], generator=generator).to(DEVICE, torch.bfloat16)
    tokens *= torch.logspace(-1, 0, TOKENS, device=DEVICE)[:, None]  # Alpha shows in small gates.
    logits = torch.randn(TOKENS, len(first), generator=generator).to(DEVICE)
    weights, ids = logits.softmax(1).topk(2)
    with deep_gemm.LAYOUT.get().override(layout):
        choice = targets.STANDARD_ROUTING.get()(weights, ids.int(), logits)
        got = layer.run_moe_core(layer.dispatcher.dispatch(tokens.clone(), choice)).hidden_states.float()
    shares = torch.zeros_like(logits).scatter(1, ids, weights)

    def error(params):
        inner = reference.swiglu_oai(tokens.float() @ first.mT, params)
        wanted = (inner @ second.mT * shares.T[..., None]).sum(0)
        return ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).mean().item()

    found = error(M3), *map(error, OTHERS)
    print(f"\n{layout}: from SwiGLU-OAI, SiLU, alpha 1, beta 0, clamp 9:", *(f"{e:.3f}" for e in found))
    return found


@pytest.mark.usefixtures("on_deep_gemm")
def test_the_contiguous_layout_is_as_right_as_the_masked_one_once_repaired():
    root, other_model = loaded(), loaded()
    masked = errors(root, "masked")[0]
    before = errors(root, "compact")
    assert before[1] < 0.08 < 0.3 < before[0]
    workarounds.repair(layer_in(root), M3)
    right, *others = errors(root, "compact")
    assert right < min(1.1 * masked, 0.08, min(others) / 1.25)
    assert errors(other_model, "compact") == pytest.approx(before, rel=0.01)


@pytest.mark.usefixtures("on_deep_gemm")
def test_the_probe_confirms_the_repair_and_sees_it_fail(monkeypatch):
    root = loaded()
    assert verdict(root).runs == "confirmed"
    assert deep_gemm.LAYOUT.get().get() == "auto"
    monkeypatch.setattr(stock, "_legacy_silu_and_mul", silu)
    with pytest.raises(PluginError, match=r"in a batch of [\d,]+ tokens, its output shows plain SiLU"):
        verdict(root, repair=False)


@pytest.mark.usefixtures("on_deep_gemm")
def test_a_layer_that_raises_leaves_plain_silu_to_the_next_model():
    core = methods.runner_of(layer_in(loaded())).runner_core
    deep_gemm.repair(core, M3, torch.device(DEVICE))
    with pytest.raises(AttributeError):
        core._run_contiguous_gemm(None, None, {})
    gate_up = torch.full((1, 256), 10.0, dtype=torch.bfloat16, device=DEVICE)
    out = gate_up.new_empty(1, 128)
    stock._legacy_silu_and_mul(gate_up, out)
    assert out.unique().tolist() == [100]


@pytest.mark.usefixtures("on_deep_gemm")
def test_a_version_that_cannot_be_repaired_is_refused(monkeypatch):
    monkeypatch.setattr(deep_gemm, "SILU", Target(f"{deep_gemm.SILU.path}_renamed"))
    as_version(monkeypatch, "1.0.1")
    with pytest.raises(PluginError, match=r"contiguous layout.* Pass --moe-runner-backend triton"):
        verdict(loaded())


@pytest.mark.parametrize("mode", ["auto", "normal", "low_latency"])
def test_no_dispatcher_or_deepep_mode_is_refused(mode):
    """So none has to be known by name, and a decode server need not be told from a prefill server."""
    with backends("deep_gemm"):
        layer = layer_in(loaded())
        workarounds.repair(layer, M3)
    for dispatcher in set(moe_utils.MoeA2ABackend) - {moe_utils.MoeA2ABackend.MEGAMOE}:
        with backends("deep_gemm", dispatcher.value, mode):
            assert workarounds.fault(layer, M3, under_lora=False) is None


def test_the_probe_leaves_the_precompilation_to_sglang(monkeypatch):
    compiler, compiled = deep_gemm_wrapper.compile_utils, []
    monkeypatch.setattr(
        compiler, "_maybe_compile_deep_gemm_one_type_all", lambda *shape: compiled.append(shape)
    )
    with deep_gemm.probing(True), compiler.deep_gemm_execution_hook(128, 1, 1, 1, "probe"):
        pass
    with compiler.deep_gemm_execution_hook(128, 1, 1, 1, "warm-up"):
        assert compiled == [("warm-up", 1, 1, 1)]


def test_the_mxfp8_recipe_keeps_sglangs_own_runner():
    assert (
        load_recipe("m3-mxfp8-sglang").flags["moe-runner-backend"]
        == moe_utils.MoeRunnerBackend.DEEP_GEMM.value
    )


@pytest.mark.parametrize(
    ("chunk", "prefill", "limit"), [(8192, 16384, 8192), (-1, 512, 512), (256, 16384, 256)]
)
def test_the_largest_batch_follows_the_servers_flags(chunk, prefill, limit, monkeypatch):
    monkeypatch.undo()
    with runtime_context.get_context().override_server_args(
        device="cpu", chunked_prefill_size=chunk, max_prefill_tokens=prefill
    ):
        assert probing.max_tokens() == limit
