"""Tensor-parallel and expert-parallel sizes that cannot shard a model."""

import math
from collections.abc import Iterator

from ...engines.core.releases import older_than
from ...engines.swiglu_guard.rules import Problem
from .checkpoint import DENSE_MLP, O_PROJ, SHARED_EXPERT, Checkpoint
from .gpus import AMD
from .schemes import EXPERTS, MAX_LAYERS, Scheme
from .stacks import Stack

ROW_PARALLEL = {
    EXPERTS: "an expert",
    SHARED_EXPERT: "the shared expert",
    DENSE_MLP: "the dense MLP",
    O_PROJ: "the attention's o_proj",
}
REFINED = {
    "vllm": ("fp8", "awq", "auto_awq", "gptq", "auto_gptq", "auto-round", "moe_wna16"),
    "sglang": ("fp8", "awq", "auto-round", "moe_wna16"),
}
"""The methods for which an engine repeats an expert's scales over smaller groups, if ranks cut a group."""
FINEST_GROUP = 32
"""The smallest group that either engine refines to."""


def heads(checkpoint: Checkpoint, tp: int) -> Iterator[Problem]:
    """KV heads and index heads can be replicated across ranks. Query heads cannot."""
    indexer = checkpoint.settings.indexer
    counts = {
        "attention": checkpoint.count("num_attention_heads"),
        "key-value": checkpoint.count("num_key_value_heads"),
        "index": indexer.heads if indexer else None,
    }
    for kind, count in counts.items():
        if count and count % tp and (kind == "attention" or tp % count):
            yield _indivisible(count, f"{kind} heads", tp)


def experts(checkpoint: Checkpoint, stack: Stack) -> Iterator[Problem]:
    count, tp, ep = checkpoint.settings.routing.experts, stack.tp, stack.ep
    if stack.engine == "vllm" and ep > 1 and ep % tp:
        what = f"its expert parallelism spans all ranks, so --ep {ep} cannot go with --tp {tp}"
        yield Problem(what, "Use --ep 1, or --tp times the data-parallel size (--enable-expert-parallel).")
    elif stack.engine == "sglang" and tp % ep:
        yield Problem(f"--ep {ep} does not divide --tp {tp}", f"Use a divisor of {tp}.")
    elif ep > count or (stack.engine == "sglang" and count % ep):
        yield _indivisible(count, "experts", ep)
    else:
        yield from _splits(checkpoint, stack)


def _indivisible(count: int, things: str, ranks: int) -> Problem:
    return Problem(f"{count} {things} cannot be divided among {ranks} ranks", f"Use a divisor of {count}.")


def _splits(checkpoint: Checkpoint, stack: Stack) -> Iterator[Problem]:
    """Each matrix that ranks split by its input columns must give every rank whole scale groups."""
    matrices = dict.fromkeys(
        (module, width, checkpoint.schemes.of(layer, module))
        for layer in range(min(checkpoint.settings.layers, MAX_LAYERS))
        for module, width in checkpoint.widths(layer).items()
        if module in ROW_PARALLEL
    )
    problems = (_split(checkpoint, stack, *matrix) for matrix in matrices)
    yield from dict.fromkeys(filter(None, problems))


def _split(checkpoint: Checkpoint, stack: Stack, module: str, width: int, scheme: Scheme) -> Problem | None:
    name, ranks, cure = ROW_PARALLEL[module], stack.tp, "Use fewer ranks"
    # Without expert parallelism, SGLang runs the shared expert as one more routed expert.
    fused = stack.engine == "sglang" and stack.ep == 1 and module == SHARED_EXPERT
    if is_expert := module == EXPERTS:
        ranks = max(1, stack.tp // stack.ep)
        flag = "--enable-expert-parallel" if stack.engine == "vllm" else f"--ep-size {stack.tp}"
        cure += f", or pass {flag}"
    if width % ranks:
        what = f"{name}, {width} wide, cannot be divided among {ranks} ranks"
        return None if module == O_PROJ else Problem(what, f"{cure}.")  # `heads` reports the attention.
    columns = width // ranks
    if ranks == 1 or columns % scheme.group == 0 or stack.gpu == AMD:  # On AMD, AITER may pad them.
        return None
    if (is_expert or fused) and math.gcd(scheme.group, columns) >= FINEST_GROUP:
        if stack.engine == "sglang" and checkpoint.method == "fp8" and older_than(stack.version, "1.0.1"):
            cure += ". SGLang 1.0.1 loads it, with smaller blocks"
        elif checkpoint.method in REFINED[stack.engine]:
            return None
    what = (
        f"{ranks} ranks split {name} into {columns} columns a rank, which are not whole "
        f"{'blocks' if scheme.blocks else 'groups'} of {scheme.group} with one scale, so it does not load"
    )
    return Problem(what, f"{cure}.")
