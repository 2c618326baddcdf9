"""SwiGLU-OAI in DeepGEMM's contiguous layout, which large batches and DeepEP's normal mode take.

SGLang gives alpha and the clamp to the masked layout only. Between the contiguous layout's two GEMMs it calls
plain SiLU, by a name in its module. That name answers with our kernel while one of M3's layers runs.
"""

import contextlib
from collections.abc import Callable, Iterator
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
PRECOMPILE = Target("sglang.srt.layers.deep_gemm_wrapper.compile_utils:_maybe_compile_deep_gemm_one_type_all")

_running: list[SwigluParams] = []
"""The values of the layer that is in its contiguous GEMMs. `torch.compile` cannot trace a `ContextVar`."""


def repair(core: Any, params: SwigluParams, device: torch.device) -> None:
    """A version that lacks the two names stays as it is, and only its layers on DeepGEMM pay for that."""
    if SILU.problem() or CONTIGUOUS.problem() or SILU.get() is None:  # It is None off CUDA.
        return
    SILU.wrap(_activate)
    core._run_contiguous_gemm = partial(_with_values, params, core)
    # This call compiles the kernel before any graph is captured.
    swiglu_oai(torch.zeros(1, 32, dtype=torch.bfloat16, device=device), params)


def is_repaired(core: Any) -> bool:
    return getattr(getattr(core, "_run_contiguous_gemm", None), "func", None) is _with_values


@contextlib.contextmanager
def probing(large: bool) -> Iterator[None]:
    """Left alone, SGLang picks a layout by free memory, and could give both of the probe's batches the same.

    Its first call would also compile for every batch size, for minutes, on one rank while the others wait.
    That is left to SGLang's own first call.
    """
    with contextlib.ExitStack() as scope:
        if not LAYOUT.problem() and LAYOUT.get().get().lower() == "auto":
            scope.enter_context(LAYOUT.get().override("compact" if large else "masked"))
        if not PRECOMPILE.problem():
            scope.enter_context(PRECOMPILE.wrapped(lambda *_, **__: None))
        yield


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
