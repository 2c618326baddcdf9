"""What the adapter hooks and calls in transformers."""

from collections.abc import Iterator
from typing import Any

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


def modules(model: Any, *kinds: str) -> Iterator[tuple[int, Any]]:
    """Each module of these classes, with its layer."""
    return ((layer_of(name), each) for name, each in model.named_modules() if type(each).__name__ in kinds)


def replace(module: Any, name: str, function: object) -> None:
    TRANSFORMERS.read(module, name)
    if name == "forward" and hasattr(module, "_old_forward"):  # accelerate has wrapped it to move tensors.
        name = "_old_forward"
    vars(module)[name] = function
