"""The plans that a step's layers share.

An engine hands each layer the same tensors, so the first layer's plan is found again by their identity. A
plan reads their values only on the GPU, so one that is met again in a later step is still right.
"""

from functools import lru_cache

from ...ops.route import RoutePlan
from ...ops.select_blocks import SelectBlocksPlan
from ...ops.sparse_attention import SparseAttentionPlan

STEPS = 4
"""Prefill and decode, of two micro-batches. More would only keep old batches' tensors alive."""

route = lru_cache(maxsize=64)(RoutePlan)
select_blocks = lru_cache(maxsize=STEPS)(SelectBlocksPlan)
sparse_attention = lru_cache(maxsize=STEPS)(SparseAttentionPlan)
