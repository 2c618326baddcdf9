"""Routing plans, cached by their settings so that all layers share one."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch.compiler import is_compiling

from ...ops.gate_route import GateRoutePlan
from ...ops.route import RoutePlan


def _cached(kind: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` cannot trace the cache, and needs none."""
    cached = lru_cache(maxsize=64)(kind)
    return lambda *args, **kwargs: (kind if is_compiling() else cached)(*args, **kwargs)


route, gate_route = _cached(RoutePlan), _cached(GateRoutePlan)
