"""The operations in plain torch: what CPU tensors run, and what the kernels must equal.

Each takes the arguments of its public twin, and checks none of them.
"""

from ._gate_route import gate_route
from ._route import expert_scores, route
from ._select_blocks import block_scores, select_blocks
from ._sparse_attention import sparse_attention
from ._swiglu_oai import swiglu_oai
from ._topk import topk

__all__ = [
    "block_scores",
    "expert_scores",
    "gate_route",
    "route",
    "select_blocks",
    "sparse_attention",
    "swiglu_oai",
    "topk",
]
