"""The versions of SGLang that were tested, and what differs between them."""

import contextlib
from typing import Any

from ..core.patching import Engine, Target
from . import targets

SGLANG = Engine("SGLang", "sglang", tested=("0.5.23", "1.0.1"))
HOOKED_BACKENDS = ("MiniMaxBF16SparseAttnBackend", "MiniMaxSparseAttnBackend")
"""The sparse backends that call `PREFILL` and `DECODE`, in 1.0.1 and in 0.5.23."""


def uses_monokernel() -> bool:
    """Whether one fused kernel, with its own router, indexer and activation, takes over decode steps."""
    selected = Target("sglang.srt.kernel_plugins.amd.binding:_backend")
    return selected.problem() is None and selected.get()() is not None


def model_scope(runner: Any) -> contextlib.AbstractContextManager[object]:
    """From 1.0.1, a draft and its target each have their own MoE backends, which hold within this."""
    scope: contextlib.AbstractContextManager[object] = getattr(
        runner, "model_context", contextlib.nullcontext
    )()
    return scope


def scores_in_bf16() -> bool:
    asked = Target(f"{targets.DSA}.utils:use_bf16_indexer_logits")  # From 1.0.1.
    return asked.problem() is None and bool(asked.get()())
