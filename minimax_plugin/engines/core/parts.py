"""The registry of parts. Each is one entry here, and a file of its name in each adapter."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...checkpoint.config import Config, Family, ModelSettings, parse_config

PROBE = "probe"
"""Not a part, but listed like one: its rows hold the verdicts on the experts' activation."""


def _moe_layers(model: ModelSettings) -> Iterable[int]:
    return model.routing.layers


def _sparse_layers(model: ModelSettings) -> Iterable[int]:
    return model.indexer.layers if model.indexer else ()


def _gate_loses(engine: str, family: Family) -> bool:
    """vLLM's own product is quicker for a single token."""
    return family == "m3" or engine == "vllm"


class Part(NamedTuple):
    families: tuple[Family | None, ...]
    """The models that it applies to. `None` stands for any that is not MiniMax's."""
    default: bool = True
    """Whether the plain flag switches it on."""
    slower: Callable[[str, Family], bool] = lambda engine, family: False
    """Whether it waits to be named all the same, since it loses in some of that server's batches."""
    absent: str = "none"
    """What a MiniMax model that it does not apply to has in its place."""
    layers: Callable[[ModelSettings], Iterable[int]] = lambda model: range(model.layers)
    """Where a MiniMax model has it."""


PARTS = {
    "router": Part(("m2", "m3"), layers=_moe_layers),
    "swiglu": Part(("m3",)),
    "indexer": Part(("m3",), layers=_sparse_layers),
    "attention": Part(("m3",), layers=_sparse_layers),
    "gate": Part(("m2", "m3"), slower=_gate_loses, layers=_moe_layers),
    "topk": Part((None,), default=False, absent="no token indexer"),
}
SPEED_PARTS = tuple(name for name in PARTS if name != "swiglu")
"""Those that are there for speed. Without `swiglu`, some of the engines' paths answer wrongly."""
DEFAULT_PARTS = tuple(name for name, part in PARTS.items() if part.default)


def held_by(stage: range, config: Config) -> list[str]:
    """The parts that a stage of a pipeline must meet. If the config cannot tell, all of them."""
    try:
        model = parse_config(config)
    except ValueError:
        return list(PARTS)
    return [name for name, part in PARTS.items() if any(layer in stage for layer in part.layers(model))]


def held_back(name: str, engine: str, family: Family | None) -> str | None:
    """Why the plain flag leaves a default part off in a server, if it does."""
    if family and PARTS[name].slower(engine, family):
        return f"for {family.upper()}, ours is slower in some batches; name the part to run it"
    return None


def inapplicable(name: str, family: Family | None) -> str | None:
    """Why a part does not apply to a model, if it does not."""
    if family in PARTS[name].families:
        return None
    return f"{family.upper()} has {PARTS[name].absent}" if family else "the model is not MiniMax-M2 or M3"
