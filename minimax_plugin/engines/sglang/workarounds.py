"""Repairs for SGLang's MoE paths that ignore SwiGLU-OAI's values, and what stays wrong after them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from ...swiglu import DEFAULT_BETA, SwigluParams
from ..swiglu_guard import sglang_paths
from ..swiglu_guard.sglang_paths import DEEP_GEMM, UNQUANTIZED, Fault
from . import deep_gemm, moe, targets
from .compat import SGLANG

WNA16_MARLIN = "CompressedTensorsWNA16MoE"


def before_loading() -> None:
    targets.DEINTERLEAVE.wrap(_deinterleave)


def repair(experts: Any) -> None:
    method = moe.method_of(experts)
    if moe.method_name(experts) == WNA16_MARLIN:
        method.apply_weights = partial(_through_the_runner, method)
    if moe.method_name(experts) == UNQUANTIZED:
        moe.keep_kernel_under_compile(method)
    if moe.runner_name(experts) == DEEP_GEMM and (core := moe.runner_core(experts)) is not None:
        alpha, clamp = moe.expert_values(experts)
        deep_gemm.repair(core, SwigluParams(alpha, DEFAULT_BETA, clamp), next(experts.parameters()).device)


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
    path = sglang_paths.Path(
        SGLANG.version,
        moe.runner_name(experts),
        moe.method_name(experts),
        moe.all_to_all(),
        on_hopper=moe.on_hopper(),
        per_tensor_fp8=moe.is_per_tensor_fp8(experts),
        fused=moe.has_fused_path(experts),
        under_lora=under_lora,
        deep_gemm_repaired=deep_gemm.is_repaired(moe.runner_core(experts)),
    )
    return sglang_paths.fault(path, params.alpha)
