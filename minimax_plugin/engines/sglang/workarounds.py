"""SGLang's MoE paths that ignore SwiGLU-OAI's values: repaired where its kernels allow it, else refused.

The probe cannot stand in for this list. It does not see halves that are taken for interleaved, a kernel
that only some batch sizes reach, or one that needs other ranks.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...swiglu import SwigluParams
from . import moe, targets

SILU = "it computes plain SiLU"
MEGA_MOE_ALPHA = 1.702
"""MegaMoE is told the activation's name and the clamp, and no more."""
UNQUANTIZED, WNA16_MARLIN = "UnquantizedFusedMoEMethod", "CompressedTensorsWNA16MoE"
SILU_METHODS = (
    "W4AFp8MoEMethod",
    "CompressedTensorsW4AFP8MoE",
    "HummingMoEMethod",
    "Mxfp4FlashinferTrtllmMoEMethod",
)
SILU_ON_TRTLLM = (
    UNQUANTIZED,
    "CompressedTensorsW4A4Nvfp4MoE",
    "CompressedTensorsW8A8Fp8MoE",
    "ModelOptFp8MoEMethod",
)
SILU_ON_CUTEDSL = ("ModelOptNvFp4FusedMoEMethod", "ModelOptNvFp4OnlineFusedMoEMethod")
DROPS_VALUES = {"Mxfp4FlashinferCutlassMoEMethod": "alpha and beta", "CompressedTensorsMxInt4MoE": "beta"}
TRITON, DEEP_GEMM, MEGA_MOE, CUTEDSL = "triton", "deep_gemm", "megamoe", "flashinfer_cutedsl"
SILU_RUNNERS = ("cutlass", "humming", "flashinfer_megamoe")
TRTLLM_RUNNERS = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "experimental_sgl_trtllm")
NO_FUSED_PATH = "SGLANG_CI_DISABLE_MOE_FUSED_FUNC"


@dataclass(frozen=True)
class Fault:
    what: str
    advice: str = "{backend}"
    """`{backend}` stands for the advice to pick another backend."""

    def advise(self, backend: str) -> str:
        return self.advice.format(backend=backend)


def before_loading() -> None:
    targets.DEINTERLEAVE.wrap(_deinterleave)


def repair(experts: Any) -> None:
    method = moe.method_of(experts)
    if moe.method_name(experts) == WNA16_MARLIN:
        method.apply_weights = partial(_through_the_runner, method)
    if moe.method_name(experts) == UNQUANTIZED:
        moe.keep_kernel_under_compile(method)


def _deinterleave(original: Callable[..., None], layer: Any) -> None:
    """MXFP4 Marlin takes any layer with an alpha for interleaved, and would shuffle M3's halves."""
    if moe.is_interleaved(layer):
        original(layer)


def _through_the_runner(scheme: Any, layer: Any, dispatched: Any) -> Any:
    """The scheme calls Marlin without alpha or the clamp. The runner that it holds passes both."""
    weights = dataclasses.replace(scheme.get_marlin_quant_info(layer), **moe.expert_map_of(layer))
    return scheme.runner.run(dispatched, weights)


def fault(experts: Any, params: SwigluParams, under_lora: bool) -> Fault | None:
    """What is known to be wrong with a layer that `repair` has seen."""
    runner, method = moe.runner_name(experts), moe.method_name(experts)
    if under_lora:
        what = "under LoRA it takes M3's halves for interleaved, or computes plain SiLU"
        return Fault(what, "Pass --lora-target-modules without gate_up_proj and down_proj.")
    if moe.all_to_all() == MEGA_MOE:
        if moe.on_hopper():
            return Fault("on Hopper, MegaMoE computes SiLU with a clamp", "Pass --moe-a2a-backend none.")
        if params.alpha != MEGA_MOE_ALPHA:
            return Fault("MegaMoE is not given alpha", "Pass --moe-a2a-backend none. {backend}")
        return None
    if runner in SILU_RUNNERS or method in SILU_METHODS:
        return Fault(SILU)
    if runner in TRTLLM_RUNNERS and method in SILU_ON_TRTLLM:
        return Fault(SILU)
    if runner in TRTLLM_RUNNERS and moe.is_per_tensor_fp8(experts):
        return Fault(f"for per-tensor FP8 {SILU}")
    if runner == CUTEDSL and method in SILU_ON_CUTEDSL:
        return Fault(SILU)
    if method in DROPS_VALUES:
        return Fault(f"it drops {DROPS_VALUES[method]}")
    if runner == DEEP_GEMM:
        return _deep_gemm(experts)
    if runner == TRITON and not moe.has_fused_path(experts):
        what = "outside its fused path it takes M3's halves for interleaved"
        return Fault(what, f"Pass --moe-a2a-backend none, and unset {NO_FUSED_PATH}.")
    return None


def _deep_gemm(experts: Any) -> Fault | None:
    """Only its masked layout for quantised weights takes the values, and each batch picks a layout."""
    if moe.method_name(experts) == UNQUANTIZED:
        return Fault(f"for bf16 weights {SILU}")
    what = f"in its contiguous layout, which large batches take, {SILU}"
    if moe.layout_follows_variable() and moe.always_masked():
        return None
    if moe.all_to_all() == "none":
        masked = (
            f"{targets.LAYOUT_VARIABLE}=masked, without {targets.COMPACT_VARIABLE}, which takes more memory"
        )
        return Fault(what, f"{{backend}} Or set {masked}.") if moe.has_masked_layout() else Fault(what)
    if moe.only_low_latency():
        return None
    return Fault(
        what, "Use --moe-a2a-backend deepep with --deepep-mode low_latency, or none. With none: {backend}"
    )
