"""The kernels against their references, on the GPU at hand, with inputs full of ties and garbage.

A `SelfTest` holds one operation's settings and its one list of cases, which is also its warm-up. It makes
its own inputs, and runs the reference on the CPU.
"""

from .base import Outcome, SelfTest
from .fused_experts import FusedExperts
from .gate_route import GateRoute
from .route import Route
from .select_blocks import SelectBlocks
from .sparse_attention import SparseAttention
from .swiglu_oai import SwigluOai
from .topk import TopK

__all__ = [
    "FusedExperts",
    "GateRoute",
    "Outcome",
    "Route",
    "SelectBlocks",
    "SelfTest",
    "SparseAttention",
    "SwigluOai",
    "TopK",
]
