"""Weights that are stored in another format than the one the engine expects.

An engine fuses some weights into one tensor with one quant method, which it picks from the config. A weight
that was stored in another format may load without an error and give garbage.
"""

from collections import defaultdict
from collections.abc import Iterator

from ...engines.core.table import ranges
from ...engines.swiglu_guard.rules import Problem
from .checkpoint import Checkpoint
from .schemes import MAX_LAYERS, PLAIN, QUANTISED, spellings, unprefixed

BY_CONFIG_ALONE = ("compressed-tensors", "fp8", "mxfp8", "modelopt")
"""The methods whose loaders do not look at the weights to see which are quantised."""
QKV, INDEX, MLP = ("q_proj", "k_proj", "v_proj"), ("index_q_proj", "index_k_proj"), ("gate_proj", "up_proj")


def mismatches(checkpoint: Checkpoint, engine: str) -> Iterator[Problem]:
    if reason := checkpoint.schemes.unreadable:
        problem = f"which weights are quantised was not checked, because {reason}"
        yield Problem(problem, "Compare the server's answers to long prompts with the original's.")
        return
    stored, layers = _stored(checkpoint.header.names), defaultdict(list)
    for layer in range(min(checkpoint.settings.layers, MAX_LAYERS)):
        for parent, members in _fused(checkpoint, engine, layer):
            said = {each: checkpoint.schemes.of(layer, f"{parent}.{each}").label for each in members}
            found = {
                each: kind for each in members if (kind := _stored_as(stored, layer, f"{parent}.{each}"))
            }
            if fault := _fault(parent, said, found, checkpoint.method in BY_CONFIG_ALONE):
                layers[fault].append(layer)
        if _stored_as(stored, layer, "block_sparse_moe.gate") == QUANTISED:
            gate = "the router's gate is stored quantised, and the engine builds it unquantised"
            layers[Problem(gate, "Copy the gate from the original checkpoint.")].append(layer)
    for fault, numbers in layers.items():
        yield Problem(f"in layers {ranges(numbers)}, {fault.what}", fault.cure)


def _fault(parent: str, said: dict[str, str], found: dict[str, str], by_config: bool) -> Problem | None:
    """`said` has each member's format according to the config, and `found` according to the weights."""
    garbled = "It may fail to load, or garble long prompts" if INDEX[0] in said else "It may load as garbage"
    for kinds in (said, found):
        if len(set(kinds.values())) > 1:
            each = ", ".join(f"{member} {kind}" for member, kind in kinds.items())
            problem = f"the engine fuses weights of {parent} under one method, but they differ: {each}"
            return Problem(f"{problem}. {garbled}", "Quantise all of them alike, or none.")
    if by_config and (odd := [name for name in found if (found[name] == PLAIN) != (said[name] == PLAIN)]):
        problem = (
            f"{parent} stores {', '.join(odd)} {found[odd[0]]}, but the config says otherwise. {garbled}"
        )
        return Problem(problem, "Correct the list of ignored modules in quantization_config.")
    return None


def _fused(checkpoint: Checkpoint, engine: str, layer: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A layer's modules, grouped as the engine fuses them. Only its first and last experts are checked."""
    routing, indexer = checkpoint.settings.routing, checkpoint.settings.indexer
    index = INDEX if indexer and layer in indexer.layers else ()
    for group in (QKV + index, ("o_proj",)) if engine == "vllm" else (QKV, index, ("o_proj",)):
        yield "self_attn", group
    if layer in routing.layers:
        experts = tuple(
            f"{at}.{name}" for at in sorted({0, routing.experts - 1}) for name in ("w1", "w3", "w2")
        )
        yield "block_sparse_moe.experts", experts
    if layer not in routing.layers or routing.shared_experts:
        for group in (MLP, ("down_proj",)):
            yield "block_sparse_moe.shared_experts" if layer in routing.layers else "mlp", group


def _stored(names: set[str]) -> dict[str, str]:
    """Whether each module is stored quantised: it then has a `weight_scale`, a `qweight` or the like."""
    stored: dict[str, str] = {}
    for module, _, tensor in (name.rpartition(".") for name in names):
        if "weight" in tensor and stored.get(module := unprefixed(module)) != QUANTISED:
            stored[module] = PLAIN if tensor == "weight" else QUANTISED
    return stored


def _stored_as(stored: dict[str, str], layer: int, module: str) -> str | None:
    return next(filter(None, map(stored.get, spellings(f"layers.{layer}.{module}"))), None)
