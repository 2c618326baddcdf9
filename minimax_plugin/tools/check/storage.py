"""Weights that are stored otherwise than an engine builds them.

An engine fuses some weights into one tensor with one quant method, which it picks by the config. What was
stored another way may load without an error, as noise.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema

from ...checkpoint.config import Config
from ...checkpoint.quantization import scheme_format
from ...checkpoint.values import lookup
from ...engines.core.report import ranges
from .checkpoint import Checkpoint

PLAIN, QUANTISED = "unquantised", "quantised"
MAX_LAYERS, MAX_PATTERNS, MAX_FORMATS = 256, 4096, 64
IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
BY_CONFIG_ALONE = ("compressed-tensors", "fp8", "mxfp8", "modelopt")
"""The methods whose loaders do not look at the weights to see which are quantised."""
PREFIXES = ("model.", "language_model.model.", "model.language_model.")
RENAMED = {
    "block_sparse_moe": "mlp",
    "index_q_proj": "indexer.q_proj",
    "index_k_proj": "indexer.k_proj",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
"""From the published names to transformers', in which a quantiser may have written its lists."""
QKV, INDEX, MLP = ("q_proj", "k_proj", "v_proj"), ("index_q_proj", "index_k_proj"), ("gate_proj", "up_proj")


class Unreadable(Exception):
    """The config's lists of modules cannot be judged."""


class Names:
    """A config's list of modules: names, parts of names, globs, and patterns after `re:`."""

    def __init__(self, entries: Iterable[object]) -> None:
        texts = {str(entry).strip() for entry in entries}
        globs = {text for text in texts if "*" in text and not text.startswith("re:")}
        patterns = [text[3:] for text in texts if text.startswith("re:")]
        patterns += [".*".join(map(re.escape, glob.split("*"))) + "$" for glob in globs]
        if len(patterns) > MAX_PATTERNS:
            raise Unreadable(f"a list has more than {MAX_PATTERNS:,} patterns")
        self._names = set(map(_unprefixed, texts))
        try:  # Rust's engine takes linear time, where `re` could take for ever.
            schema = core_schema.str_schema(pattern=f"^(?:{'|'.join(patterns)})")
            self._pattern = SchemaValidator(schema) if patterns else None
        except (SchemaError, UnicodeError):
            raise Unreadable("a pattern is malformed, too large, or looks ahead or behind") from None

    def __contains__(self, module: str) -> bool:
        for name in _spellings(module):
            parts = name.split(".")
            ends = range(len(parts) + 1)
            if any(".".join(parts[start:end]) in self._names for end in ends for start in range(end)):
                return True
            if self._pattern and any(self._pattern.isinstance_python(each + name) for each in PREFIXES):
                return True
        return False


class Mismatch(NamedTuple):
    problem: str
    cure: str


def mismatches(checkpoint: Checkpoint, engine: str) -> Iterator[Mismatch]:
    try:
        formats = _formats(checkpoint.quant)
    except Unreadable as error:
        problem = f"which weights are quantised was not checked, because {error}"
        yield Mismatch(problem, "Compare the server's answers to long prompts with the original's.")
        return
    stored, layers = _stored(checkpoint.header.names), defaultdict(list)
    for layer in range(min(checkpoint.settings.layers, MAX_LAYERS)):
        for parent, members in _fused(checkpoint, engine, layer):
            modules = {member: f"layers.{layer}.{parent}.{member}" for member in members}
            said = {
                member: next(f for names, f in formats if names is None or module in names)
                for member, module in modules.items()
            }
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


def _formats(quant: Config) -> list[tuple[Names | None, str]]:
    """The first list that holds a module gives its format. `None` holds every module."""
    lists: dict[str, list[object]] = defaultdict(list)
    for key in IGNORE_KEYS:
        lists[PLAIN] += _listed(quant.get(key))
    lists[PLAIN] += [f"re:{name[2:]}" for name in _section(quant, "dynamic") if name.startswith("-:")]  # GPTQ
    rest = QUANTISED if quant else PLAIN
    for name, layer in _section(quant, "extra_config").items():  # auto-round
        if (bits := str(lookup(layer, "bits") or quant.get("bits"))) != str(quant.get("bits")):
            lists[PLAIN if bits in ("16", "32") else f"in {bits} bits"].append(_as_entry(name))
    for name, layer in _section(quant, "quantized_layers").items():
        lists[f"in {lookup(layer, 'quant_algo')}".lower()].append(name)
        rest = PLAIN
    groups = [] if quant.get("quantized_layers") else _section(quant, "config_groups").values()
    targets = [(f"in {scheme_format(group)}", _listed(lookup(group, "targets"))) for group in groups]
    for kind, names in targets:
        lists[kind] += names
    if targets:
        rest = next((kind for kind, names in targets if "Linear" in names), PLAIN)
    if len(lists) > MAX_FORMATS:
        raise Unreadable(f"the config has more than {MAX_FORMATS} formats")
    return [*((Names(names), kind) for kind, names in lists.items()), (None, rest)]


def _stored(names: list[str]) -> dict[str, str]:
    """A quantised module has a `weight_scale`, a `qweight` or the like."""
    stored: dict[str, str] = {}
    for module, _, tensor in (name.rpartition(".") for name in names):
        if "weight" in tensor and stored.get(module := _unprefixed(module)) != QUANTISED:
            stored[module] = PLAIN if tensor == "weight" else QUANTISED
    return stored


def _held(stored: dict[str, str], module: str) -> str | None:
    return next(filter(None, map(stored.get, _spellings(module))), None)


def _spellings(module: str) -> set[str]:
    parts = module.split(".")
    moved = [RENAMED.get(part, part) for part in parts]
    return {module, ".".join(moved), ".".join([*parts[:-1], moved[-1]])}


def _unprefixed(name: str) -> str:
    return re.sub(r"^((language_)?model\.)+", "", name)


def _as_entry(name: str) -> str:
    return f"re:.*{name}" if re.search(r"[*+\\[(|]", name) else name


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _section(quant: Config, key: str) -> Mapping[str, Any]:
    section = quant.get(key)
    return section if isinstance(section, Mapping) else {}
