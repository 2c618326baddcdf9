"""The registry of parts. Each is one entry here, and a file of its name in each adapter."""

from typing import NamedTuple

from ...config import Family


class Part(NamedTuple):
    families: tuple[Family | None, ...]
    """The models that it applies to. `None` stands for any that is not MiniMax's."""
    default: bool = True
    """Whether the plain flag switches it on."""
    absent: str = "none"
    """What a MiniMax model that it does not apply to has in its place."""


PARTS = {
    "router": Part(("m2", "m3")),
    "swiglu": Part(("m3",)),
    "indexer": Part(("m3",)),
    "attention": Part(("m3",)),
    "topk": Part((None,), default=False, absent="no token indexer"),
}
DEFAULT_PARTS = tuple(name for name, part in PARTS.items() if part.default)


def inapplicable(name: str, family: Family | None) -> str | None:
    """Why a part does not apply to a model, if it does not."""
    if family in PARTS[name].families:
        return None
    return f"{family.upper()} has {PARTS[name].absent}" if family else "the model is not MiniMax-M2 or M3"
