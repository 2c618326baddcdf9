"""SwiGLU-OAI in DeepGEMM's contiguous layout, which large batches and DeepEP's normal mode take.

SGLang gives alpha and the clamp to the masked layout only. Between the contiguous layout's two GEMMs it calls
plain SiLU, by a name in its module. That name answers with our kernel while one of M3's layers runs.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ops.swiglu_oai import swiglu_oai
from ...swiglu import SwigluParams
from ..core.patching import Target

_MODULE = "sglang.srt.layers.moe.moe_runner.deep_gemm"
SILU = Target(f"{_MODULE}:_legacy_silu_and_mul")
CONTIGUOUS = Target(f"{_MODULE}:DeepGemmRunnerCore._run_contiguous_gemm", "runner_input quant_info")
LAYOUT = Target("sglang.srt.environ:envs.SGLANG_DEEPGEMM_STANDARD_LAYOUT")

_running: list[SwigluParams] = []
"""The values of the layer that is in its contiguous GEMMs. `torch.compile` cannot trace a `ContextVar`."""


def repair(core: Any, params: SwigluParams, device: torch.device) -> None:
    """A version that lacks the two names stays as it is, and only its layers on DeepGEMM pay for that."""
    if SILU.problem() or CONTIGUOUS.problem() or SILU.get() is None:  # It is None off CUDA.
        return
    SILU.wrap(_activate)
    core._run_contiguous_gemm = partial(_with_values, params, core)
    swiglu_oai(
        torch.zeros(1, 32, dtype=torch.bfloat16, device=device), params
    )  # Compile it before any graph.


def is_repaired(core: Any) -> bool:
    return getattr(getattr(core, "_run_contiguous_gemm", None), "func", None) is _with_values


def layout(large: bool) -> contextlib.AbstractContextManager[object]:
    """For the probe. Left alone, SGLang goes by free memory, and may give both batches one layout."""
    if LAYOUT.problem() or LAYOUT.get().get().lower() != "auto":
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[object] = LAYOUT.get().override("compact" if large else "masked")
    return scope


def _with_values(params: SwigluParams, core: Any, *args: Any, **kwargs: Any) -> Any:
    _running.append(params)
    try:
        return type(core)._run_contiguous_gemm(core, *args, **kwargs)
    finally:
        _running.pop()


def _activate(original: Callable[..., Any], gate_up: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _running:
        return original(gate_up, *args, **kwargs)
    (out,) = (*args, *kwargs.values())
    return out.copy_(swiglu_oai(gate_up, _running[-1]))
