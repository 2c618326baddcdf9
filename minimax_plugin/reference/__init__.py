"""The operations in plain torch: what CPU tensors run, and what the kernels must equal.

Each takes the arguments of the public function of the same name. It takes wider dtypes, and checks
only what would otherwise give a plausible wrong result.
"""

from .activation import swiglu_oai
from .attention import sparse_attention
from .experts import fused_experts
from .indexer import block_scores, select_blocks
from .order import topk
from .routing import expert_scores, gate_route, route

__all__ = [
    "block_scores",
    "expert_scores",
    "fused_experts",
    "gate_route",
    "route",
    "select_blocks",
    "sparse_attention",
    "swiglu_oai",
    "topk",
]
