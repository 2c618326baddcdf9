"""The registry of parts. A part has one entry here, and a file of the same name in each adapter."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...checkpoint.config import Config, Family, ModelSettings, parse_config

PROBE = "probe"
"""Not a part, but listed like one: its rows hold the verdicts on the experts' activation."""


def _moe_layers(model: ModelSettings) -> Iterable[int]:
    return model.routing.layers


def _sparse_layers(model: ModelSettings) -> Iterable[int]:
    return model.indexer.layers if model.indexer else ()


class Part(NamedTuple):
    families: tuple[Family | None, ...]
    """The models that it applies to. `None` stands for any model that is not MiniMax's."""
    layers: Callable[[ModelSettings], Iterable[int]] = lambda model: range(model.layers)
    """The layers of a MiniMax model that have it."""
    default: bool = True
    """Whether `--plugin minimax`, with no list of parts, switches it on."""
    absent: str = "none"
    """Completes "M2 has ..." for a MiniMax model that it does not apply to."""
    not_in: tuple[str, ...] = ()
    """The engines whose adapter does not have it, on purpose."""


PARTS = {
    "router": Part(("m2", "m3"), _moe_layers),
    "swiglu": Part(("m3",)),
    "indexer": Part(("m3",), _sparse_layers),
    "attention": Part(("m3",), _sparse_layers),
    "gate": Part(("m2", "m3"), _moe_layers),
    "experts": Part(("m2", "m3"), _moe_layers, not_in=("transformers",)),
    "topk": Part((None,), default=False, absent="no token indexer"),
}
SPEED_PARTS = tuple(name for name in PARTS if name != "swiglu")
"""The parts that only add speed. Without `swiglu`, some of the engines' code paths give wrong answers."""
DEFAULT_PARTS = tuple(name for name, part in PARTS.items() if part.default)


def local_parts(stage: range, config: Config) -> list[str]:
    """The parts that have a layer in this pipeline stage. All of them, if the config cannot be parsed."""
    try:
        model = parse_config(config)
    except ValueError:
        return list(PARTS)
    return [name for name, part in PARTS.items() if any(layer in stage for layer in part.layers(model))]


def lacking(name: str, engine: str) -> str | None:
    """Says so if an engine's adapter does not have this part."""
    return f"the {engine} adapter has no such part" if engine in PARTS[name].not_in else None


def inapplicable(name: str, family: Family | None) -> str | None:
    """Why a part does not apply to a model, or `None` if it does."""
    if family in PARTS[name].families:
        return None
    return f"{family.upper()} has {PARTS[name].absent}" if family else "the model is not MiniMax-M2 or M3"
