"""Repairs for SGLang's MoE paths that ignore SwiGLU-OAI's values, and what stays wrong after them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from ...swiglu import SwigluParams
from ..swiglu_guard import sglang_paths
from ..swiglu_guard.sglang_paths import DEEP_GEMM, UNQUANTIZED, WNA16_MARLIN, Fault
from . import deep_gemm, methods, targets
from .compat import SGLANG


def before_loading() -> None:
    targets.DEINTERLEAVE.wrap(_deinterleave)


def repair(experts: Any, params: SwigluParams) -> None:
    method, name = methods.method_of(experts), methods.method_name(experts)
    if name == WNA16_MARLIN:
        method.apply_weights = partial(_through_the_runner, method)
    if name == UNQUANTIZED:
        # At one token, `torch.compile` would swap the kernel for torch code that knows only plain SiLU.
        method._torch_compile_forward = lambda num_tokens: None
    if methods.runner_name(experts) == DEEP_GEMM and (core := _runner_core(experts)) is not None:
        deep_gemm.repair(core, params, next(experts.parameters()).device)


def _runner_core(experts: Any) -> Any:
    """What runs the GEMMs outside a fused path, if the layer has one."""
    return getattr(methods.runner_of(experts), "runner_core", None)


def _deinterleave(original: Callable[..., None], layer: Any) -> None:
    """MXFP4 Marlin takes any layer with an alpha for interleaved, and would shuffle M3's halves."""
    if SGLANG.read(layer, "moe_runner_config.gate_up_interleaved"):
        original(layer)


def _through_the_runner(scheme: Any, layer: Any, dispatched: Any) -> Any:
    """The scheme calls Marlin without alpha or the clamp. The runner that it holds passes both."""
    weights = scheme.get_marlin_quant_info(layer)
    if (expert_map := getattr(layer.dispatcher, "local_expert_mapping", None)) is not None:
        weights = dataclasses.replace(weights, expert_map=expert_map, global_num_experts=layer.num_experts)
    return scheme.runner.run(dispatched, weights)


def fault(experts: Any, params: SwigluParams, under_lora: bool, repaired: bool = True) -> Fault | None:
    """What is known to be wrong with a layer. `repaired` says whether `repair` has been called for it."""
    if methods.runner_name(experts) == DEEP_GEMM:
        repaired = repaired and deep_gemm.is_repaired(_runner_core(experts))
    return sglang_paths.fault(methods.path_of(experts, SGLANG.version, under_lora, repaired), params.alpha)
