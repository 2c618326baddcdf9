"""The plans that a step's layers share.

An engine hands each layer the same tensors, so the first layer's plan is found again by their identity. A
plan reads their values only on the GPU, so one that is met again in a later step is still right.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from torch.compiler import is_compiling

from ...ops.gate_route import GateRoutePlan
from ...ops.route import RoutePlan

Plan = TypeVar("Plan")


def _shared(kind: Callable[..., Plan], most: int) -> Callable[..., Plan]:
    """`torch.compile` cannot trace the cache, and needs none."""
    kept = lru_cache(maxsize=most)(kind)

    def plan(*args: Any, **kwargs: Any) -> Plan:
        return kind(*args, **kwargs) if is_compiling() else kept(*args, **kwargs)

    return plan


route = _shared(RoutePlan, 64)
gate_route = _shared(GateRoutePlan, 64)
