"""The size of the language model's weights, estimated from the config, and whether they fit on the GPUs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...engines.swiglu_guard.rules import Problem
from . import ranks
from .checkpoint import Checkpoint
from .schemes import EXPERTS
from .stacks import Stack

GIB = 2**30
USABLE = 0.9
"""The share of a GPU that weights can take and leave some room for the KV cache and the activations."""
NODE = 8
"""The most tensor-parallel ranks that the advice names. More GPUs are added as pipeline stages."""


class Weights(NamedTuple):
    """Sizes in bytes, by how the weights are sharded."""

    experts: float
    """The routed experts, sharded over the tensor-parallel or the expert-parallel ranks."""
    sharded: float
    """Sharded over the tensor-parallel ranks."""
    replicated: float

    def per_gpu(self, stack: Stack) -> int:
        stage = self.experts / max(stack.tp, stack.ep) + self.sharded / stack.tp + self.replicated
        return round(stage / stack.pp)


def estimate(checkpoint: Checkpoint) -> Weights | None:
    """`None` if the config lacks a size or has an unknown format. Norms and the vision tower are left out."""
    count, settings = checkpoint.count, checkpoint.settings
    hidden, width, routing = count("hidden_size"), count("intermediate_size"), settings.routing
    if not hidden or not width:
        return None
    experts, sharded = 0.0, 2.0 * 2 * hidden * (count("vocab_size") or 0)  # The embedding and the LM head.
    for layer in range(settings.layers):
        for module, columns in checkpoint.widths(layer).items():
            bits = checkpoint.schemes.of(layer, module).bits
            if bits is None:
                return None
            size = hidden * columns * bits / 8
            if module == EXPERTS:
                experts += 3 * size * routing.experts
            else:
                sharded += size if module.startswith("self_attn") else 3 * size  # An MLP has three matrices.
    return Weights(experts, sharded, replicated=4 * hidden * routing.experts * len(routing.layers))


def shortage(checkpoint: Checkpoint, stack: Stack) -> Iterator[tuple[Problem, bool]]:
    """The problem if the weights take more than `USABLE` of a GPU, and whether they take more than all."""
    weights = estimate(checkpoint)
    if weights is None or stack.memory_gib is None:
        return
    needed = weights.per_gpu(stack) / GIB
    if needed > USABLE * stack.memory_gib:
        fatal = needed > stack.memory_gib
        verdict = "do not fit" if fatal else "leave little room for the KV cache"
        what = f"the weights {verdict}: each GPU needs {needed:,.0f} GiB and has {stack.memory_gib:g}"
        yield Problem(what, _advice(checkpoint, stack, weights, USABLE * stack.memory_gib * GIB)), fatal


def _advice(checkpoint: Checkpoint, stack: Stack, weights: Weights, room: float) -> str:
    """The fewest GPUs of one node that hold the weights, or else the fewest whole nodes."""
    sizes = [tp for tp in range(1, NODE + 1) if NODE % tp == 0 and not any(ranks.heads(checkpoint, tp))]
    stages = {tp: math.ceil(weights.per_gpu(stack._replace(tp=tp, ep=1, pp=1)) / room) for tp in sizes}
    tp = next((tp for tp in sizes if stages[tp] == 1), sizes[-1])
    flags = f"--tp {tp}" + (f" --pp {stages[tp]}" if stages[tp] > 1 else "")
    return f"Use {tp * stages[tp]} such GPUs ({flags}), or a smaller format."
