"""Weights that are stored otherwise than an engine builds them.

An engine fuses some weights into one tensor with one quant method, which it picks by the config. What was
stored another way may load without an error, as noise.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...engines.core.report import ranges
from .checkpoint import Checkpoint
from .schemes import MAX_LAYERS, PLAIN, QUANTISED, spellings, unprefixed

BY_CONFIG_ALONE = ("compressed-tensors", "fp8", "mxfp8", "modelopt")
"""The methods whose loaders do not look at the weights to see which are quantised."""
QKV, INDEX, MLP = ("q_proj", "k_proj", "v_proj"), ("index_q_proj", "index_k_proj"), ("gate_proj", "up_proj")


class Mismatch(NamedTuple):
    problem: str
    cure: str


def mismatches(checkpoint: Checkpoint, engine: str) -> Iterator[Mismatch]:
    if reason := checkpoint.schemes.unreadable:
        problem = f"which weights are quantised was not checked, because {reason}"
        yield Mismatch(problem, "Compare the server's answers to long prompts with the original's.")
        return
    stored, layers = _stored(checkpoint.header.names), defaultdict(list)
    for layer in range(min(checkpoint.settings.layers, MAX_LAYERS)):
        for parent, members in _fused(checkpoint, engine, layer):
            modules = {member: f"layers.{layer}.{parent}.{member}" for member in members}
            said = {member: checkpoint.schemes.of(layer, f"{parent}.{member}").label for member in members}
            held = {member: kind for member, module in modules.items() if (kind := _held(stored, module))}
            if fault := _fault(parent, said, held, checkpoint.method in BY_CONFIG_ALONE):
                layers[fault].append(layer)
        if _held(stored, f"layers.{layer}.block_sparse_moe.gate") == QUANTISED:
            gate = "the router's gate is stored quantised, and the engine builds it unquantised"
            layers[Mismatch(gate, "Copy the gate from the original checkpoint.")].append(layer)
    for fault, found in layers.items():
        yield fault._replace(problem=f"in layers {ranges(found)}, {fault.problem}")


def _fault(parent: str, said: dict[str, str], held: dict[str, str], by_config: bool) -> Mismatch | None:
    garbled = "It may fail to load, or garble long prompts" if INDEX[0] in said else "It may load as noise"
    for kinds in (said, held):
        if len(set(kinds.values())) > 1:
            each = ", ".join(f"{member} {kind}" for member, kind in kinds.items())
            problem = (
                f"the engine fuses weights of {parent} under one method, but they differ: {each}. {garbled}"
            )
            return Mismatch(problem, "Quantise all of them alike, or none.")
    if by_config and (odd := [name for name in held if (held[name] == PLAIN) != (said[name] == PLAIN)]):
        problem = f"{parent} stores {', '.join(odd)} {held[odd[0]]}, but the config says otherwise. {garbled}"
        return Mismatch(problem, "Correct the list of ignored modules in quantization_config.")
    return None


def _fused(checkpoint: Checkpoint, engine: str, layer: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A layer's modules, in the groups that share a method. Its first and last experts stand for all."""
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


def _stored(names: list[str]) -> dict[str, str]:
    """A quantised module has a `weight_scale`, a `qweight` or the like."""
    stored: dict[str, str] = {}
    for module, _, tensor in (name.rpartition(".") for name in names):
        if "weight" in tensor and stored.get(module := unprefixed(module)) != QUANTISED:
            stored[module] = PLAIN if tensor == "weight" else QUANTISED
    return stored


def _held(stored: dict[str, str], module: str) -> str | None:
    return next(filter(None, map(stored.get, spellings(module))), None)
