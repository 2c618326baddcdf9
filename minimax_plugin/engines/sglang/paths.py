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
from . import names

SILU = "it computes plain SiLU"
MEGA_MOE_ALPHA = 1.702
"""MegaMoE is told the activation's name and the clamp, and no more."""


@dataclass(frozen=True)
class Fault:
    what: str
    advice: str = "{backend}"
    """`{backend}` stands for the advice to pick another backend."""

    def cure(self, backend: str) -> str:
        return self.advice.format(backend=backend)


def before_loading() -> None:
    names.DEINTERLEAVE.wrap(_deinterleave)


def repair(experts: Any) -> None:
    method = names.method_of(experts)
    if names.method_name(experts) == names.WNA16_MARLIN:
        method.apply_weights = partial(_through_the_runner, method)
    if names.method_name(experts) == names.UNQUANTIZED:
        names.keep_kernel_under_compile(method)


def _deinterleave(original: Callable[..., None], layer: Any) -> None:
    """MXFP4 Marlin takes any layer with an alpha for interleaved, and would shuffle M3's halves."""
    if names.is_interleaved(layer):
        original(layer)


def _through_the_runner(scheme: Any, layer: Any, dispatched: Any) -> Any:
    """The scheme calls Marlin without alpha or the clamp. The runner that it holds passes both."""
    weights = dataclasses.replace(scheme.get_marlin_quant_info(layer), **names.expert_map_of(layer))
    return scheme.runner.run(dispatched, weights)


def fault(experts: Any, params: SwigluParams, under_lora: bool) -> Fault | None:
    """What is known to be wrong with a layer that `repair` has seen."""
    runner, method = names.runner_name(experts), names.method_name(experts)
    if under_lora:
        what = "under LoRA it takes M3's halves for interleaved, or computes plain SiLU"
        return Fault(what, "Pass --lora-target-modules without gate_up_proj and down_proj.")
    if names.all_to_all() == names.MEGA_MOE:
        if names.on_hopper():
            return Fault("on Hopper, MegaMoE computes SiLU with a clamp", "Pass --moe-a2a-backend none.")
        if params.alpha != MEGA_MOE_ALPHA:
            return Fault("MegaMoE is not given alpha", "Pass --moe-a2a-backend none. {backend}")
        return None
    if runner in names.SILU_RUNNERS or method in names.SILU_METHODS:
        return Fault(SILU)
    if runner in names.TRTLLM_RUNNERS and method in names.SILU_ON_TRTLLM:
        return Fault(SILU)
    if runner in names.TRTLLM_RUNNERS and names.is_per_tensor_fp8(experts):
        return Fault(f"for per-tensor FP8 {SILU}")
    if runner == names.CUTEDSL and method in names.SILU_ON_CUTEDSL:
        return Fault(SILU)
    if method in names.DROPS_VALUES:
        return Fault(f"it drops {names.DROPS_VALUES[method]}")
    if runner == names.DEEP_GEMM:
        return _deep_gemm(experts)
    if runner == names.TRITON and not names.has_fused_path(experts):
        what = "outside its fused path it takes M3's halves for interleaved"
        return Fault(what, f"Pass --moe-a2a-backend none, and unset {names.NO_FUSED_PATH}.")
    return None


def _deep_gemm(experts: Any) -> Fault | None:
    """Only its masked layout for quantised weights takes the values, and each batch picks a layout."""
    if names.method_name(experts) == names.UNQUANTIZED:
        return Fault(f"for bf16 weights {SILU}")
    what = f"in its contiguous layout, which large batches take, {SILU}"
    if names.layout_follows_variable() and names.always_masked():
        return None
    if names.all_to_all() == "none":
        masked = f"{names.LAYOUT_VARIABLE}=masked, without {names.COMPACT_VARIABLE}, which takes more memory"
        return Fault(what, f"{{backend}} Or set {masked}.") if names.has_masked_layout() else Fault(what)
    if names.only_low_latency():
        return None
    return Fault(
        what, "Use --moe-a2a-backend deepep with --deepep-mode low_latency, or none. With none: {backend}"
    )
