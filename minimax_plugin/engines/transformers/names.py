"""Every name that the adapter takes from inside transformers."""

from ..hooks import Engine, Target

TRANSFORMERS = Engine("transformers", "transformers", tested=("5.17.0", "5.27.1"))

ROUTERS = ("MiniMaxM2TopKRouter", "MiniMaxM3VLTopKRouter")
MLP = "MiniMaxM3VLDenseMLP"
EXPERTS = "MiniMaxM3VLExperts"
EXPERT_ACTIVATION = "_apply_gate"
INDEXER = "MiniMaxM3VLIndexer"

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
DENSE_ATTENTION = ("eager", "sdpa")

LOAD = Target("transformers.modeling_utils:PreTrainedModel.from_pretrained")
COMMAND = Target("transformers.cli.transformers:main")
