"""What the adapter hooks and calls in transformers, and how a part finds and patches a module."""

from collections.abc import Callable
from typing import Any, ClassVar

from ..core.install import BaseInstaller, Replacement
from ..core.patching import Engine, Target, layer_of

TRANSFORMERS = Engine("transformers", "transformers", tested=("5.17.0", "5.27.1"))

ROUTERS = ("MiniMaxM2TopKRouter", "MiniMaxM3VLTopKRouter")
MLP = "MiniMaxM3VLDenseMLP"
EXPERTS = "MiniMaxM3VLExperts"
EXPERT_ACTIVATION = "_apply_gate"
INDEXER = "MiniMaxM3VLIndexer"
ATTENTION = "MiniMaxM3VLAttention"

_M3 = "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl"
ROTATE = Target(f"{_M3}:apply_rotary_pos_emb", "q k cos sin")
INDEX_BY_POSITIONS = Target(
    f"{_M3}:{INDEXER}.forward",
    "hidden_states position_embeddings past_key_values position_ids",
    may_take="self",
)
"""The indexer of 5.17."""
INDEX_BY_MASK = Target(
    f"{_M3}:{INDEXER}.forward",
    "hidden_states position_embeddings attention_mask cache",
    may_take="self kwargs",
)
"""The indexer of 5.27."""
ATTEND = Target(
    f"{_M3}:{ATTENTION}.forward",
    "hidden_states position_embeddings attention_mask cache",
    may_take="self kwargs",
)
DENSE_ATTENTION = ("eager", "sdpa")

LOAD = Target("transformers.modeling_utils:PreTrainedModel.from_pretrained")
COMMAND = Target("transformers.cli.transformers:main")


class ModuleInstaller(BaseInstaller):
    """A part that is asked for the `replacement` of each module whose class is named in `MODULES`."""

    MODULES: ClassVar[tuple[str, ...]]

    def replacement(self, layer: int, module: Any) -> Replacement | str | None:
        """`None` skips a module that the part does not apply to."""
        raise NotImplementedError

    def after_load(self) -> None:
        for name, module in self.worker.named_modules():
            if type(module).__name__ in self.MODULES and (found := self.replacement(layer_of(name), module)):
                self.install([layer_of(name)], found)


def patch(module: Any, name: str, function: object) -> Callable[[], None]:
    """The `Replacement.patch` that sets a method on this one module."""
    TRANSFORMERS.read(module, name)
    if name == "forward" and hasattr(module, "_old_forward"):  # accelerate has wrapped it to move tensors.
        name = "_old_forward"
    return lambda: vars(module).update({name: function})
