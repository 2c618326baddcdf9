"""The versions of SGLang that were tested, and what differs between them."""

import contextlib
from typing import Any

from ..core.patching import Engine, Target
from . import targets

SGLANG = Engine("SGLang", "sglang", tested=("0.5.22", "0.5.23", "1.0.1"))
HOOKED_BACKENDS = ("MiniMaxBF16SparseAttnBackend", "MiniMaxSparseAttnBackend")
"""The sparse backends that call `PREFILL` and `DECODE`, in 1.0.1 and before."""

MEGAKERNEL = Target(
    "sglang.srt.kernel_plugins.nvidia.binding:megakernel_enabled", absent=SGLANG.before("0.5.23")
)
MONOKERNEL = Target("sglang.srt.kernel_plugins.amd.binding:_backend", absent=MEGAKERNEL.absent)
BF16_SCORES = Target(f"{targets.DSA}.utils:use_bf16_indexer_logits", absent=SGLANG.before("1.0"))
SHARED_SLOTS = "num_fused_shared_experts" if SGLANG.before("0.5.23") else "num_shared_topk_slots"
"""The field of a `TopKConfig` that counts the shared experts' columns."""
RESOLVED_ARGS = Target(
    "sglang.srt.arg_groups.model_override_base:resolving_view", "server_args", absent=SGLANG.before("0.5.22")
)


def server_arg(runner: Any, name: str) -> Any:
    """A setting as SGLang resolved it. `runner.server_args` itself holds only what the operator typed."""
    SGLANG.check([RESOLVED_ARGS])
    typed = SGLANG.read(runner, "server_args")
    return SGLANG.read(typed if RESOLVED_ARGS.absent else RESOLVED_ARGS.get()(typed), name)


def fused_model() -> str | None:
    """The fused kernel that takes over whole steps, with its own router, indexer and activation, if any."""
    SGLANG.check([MEGAKERNEL, MONOKERNEL])
    if not MEGAKERNEL.absent and MEGAKERNEL.get()():
        return "megakernel"
    return "monokernel" if not MONOKERNEL.absent and MONOKERNEL.get()() is not None else None


def model_scope(runner: Any) -> Any:
    """From 1.0.1, a draft and its target each have their own MoE backends. This context selects them."""
    return SGLANG.read_since("1.0", runner, "model_context", contextlib.nullcontext)()
