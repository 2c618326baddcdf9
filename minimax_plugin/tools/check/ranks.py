"""Numbers of ranks among which an engine cannot share a model out."""

import math
from collections.abc import Iterator, Mapping

from ...checkpoint.values import as_int, lookup
from ...engines.core.releases import older_than
from ...engines.swiglu_guard.rules import Problem
from .checkpoint import Checkpoint
from .stacks import Stack

FINEST_BLOCK = 32
"""Both engines' Triton kernels can take FP8 scales on a grid down to this."""


def heads(checkpoint: Checkpoint, tp: int) -> Iterator[Problem]:
    """Ranks may hold copies of one key head, but not of a query head."""
    indexer = checkpoint.settings.indexer
    counts = {
        "attention": checkpoint.count("num_attention_heads"),
        "key-value": checkpoint.count("num_key_value_heads"),
        "index": indexer.heads if indexer else None,
    }
    for kind, count in counts.items():
        if count and count % tp and (kind == "attention" or tp % count):
            yield Problem(
                f"{count} {kind} heads cannot be shared out among {tp} ranks", f"Use a divisor of {count}."
            )


def experts(checkpoint: Checkpoint, stack: Stack) -> Iterator[Problem]:
    count, tp, ep = checkpoint.settings.routing.experts, stack.tp, stack.ep
    if stack.engine == "vllm" and ep > 1 and ep % tp:
        what = f"its expert parallelism spans all ranks, so --ep {ep} cannot go with --tp {tp}"
        yield Problem(what, "Use --ep 1, or --tp times the data-parallel size (--enable-expert-parallel).")
    elif stack.engine == "sglang" and tp % ep:
        yield Problem(f"--ep {ep} does not divide --tp {tp}", f"Use a divisor of {tp}.")
    elif ep > count or (stack.engine == "sglang" and count % ep):
        yield Problem(f"{count} experts cannot be shared out among {ep} ranks", f"Use a divisor of {count}.")
    elif width := checkpoint.count("intermediate_size"):
        yield from _width(checkpoint, stack, width, max(1, tp // ep))


def _width(checkpoint: Checkpoint, stack: Stack, width: int, ranks: int) -> Iterator[Problem]:
    """`ranks` share each expert."""
    flag = "--enable-expert-parallel" if stack.engine == "vllm" else f"--ep-size {stack.tp}"
    cure, block = f"Use fewer ranks, or pass {flag}", _block(checkpoint)
    if width % ranks:
        yield Problem(f"an expert {width} wide cannot be shared out among {ranks} ranks", f"{cure}.")
    elif width // ranks % block:
        refinable = checkpoint.method == "fp8" and math.gcd(block, width // ranks) >= FINEST_BLOCK
        if refinable and not (stack.engine == "sglang" and older_than(stack.version, "1.0.1")):
            return
        what = f"an expert {width} wide does not split into whole blocks of {block} on {ranks} ranks"
        yield Problem(
            f"{what}, so it fails to load",
            f"{cure}. SGLang 1.0.1 refines the blocks." if refinable else f"{cure}.",
        )


def _block(checkpoint: Checkpoint) -> int:
    """How much of an expert's width shares a block's scale. 1 where there are no blocks."""
    groups = checkpoint.quant.get("config_groups")
    schemes = groups.values() if isinstance(groups, Mapping) else ()
    shapes = [lookup(lookup(scheme, "weights"), "block_structure") for scheme in schemes]
    for shape in (checkpoint.quant.get("weight_block_size"), *shapes):
        try:
            return max(as_int("block", side, 1) for side in shape or ())
        except (TypeError, ValueError):
            continue
    return 1
