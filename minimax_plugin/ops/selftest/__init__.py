"""The kernels against their torch twins, on the GPU at hand, with inputs full of ties and garbage.

A self-test is a `SelfTest` that holds one operation's settings. It first compiles what the warm-up does, and
then reaches each of those variants and no other. Its inputs are its own, and its twin runs on the CPU.
"""

from .base import Outcome, SelfTest
from .gate_route import GateRoute
from .route import Route
from .select_blocks import SelectBlocks
from .sparse_attention import SparseAttention
from .swiglu_oai import SwigluOai
from .topk import TopK

__all__ = [
    "GateRoute",
    "Outcome",
    "Route",
    "SelectBlocks",
    "SelfTest",
    "SparseAttention",
    "SwigluOai",
    "TopK",
]
