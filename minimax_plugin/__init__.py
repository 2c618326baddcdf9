"""Exact, repeatable and fast choices of experts and key blocks for MiniMax-M2 and M3.

The engines import this package in every process, switched on or not, so each name loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoint.config import ModelSettings as ModelSettings, load_config as load_config
    from .common.batch import Requests as Requests
    from .common.layout import BlockIds as BlockIds, Layout as Layout
    from .ops.fused_experts import fused_experts as fused_experts
    from .ops.gate_route import GateRoutePlan as GateRoutePlan, gate_route as gate_route
    from .ops.route import RoutePlan as RoutePlan, route as route
    from .ops.select_blocks import SelectBlocksPlan as SelectBlocksPlan, select_blocks as select_blocks
    from .ops.sparse_attention import (
        SparseAttentionPlan as SparseAttentionPlan,
        sparse_attention as sparse_attention,
    )
    from .ops.swiglu_oai import swiglu_oai as swiglu_oai
    from .ops.topk import topk as topk
    from .swiglu import SwigluParams as SwigluParams, resolve_swiglu as resolve_swiglu

_HOMES = {
    "BlockIds": "common.layout",
    "GateRoutePlan": "ops.gate_route",
    "Layout": "common.layout",
    "ModelSettings": "checkpoint.config",
    "Requests": "common.batch",
    "RoutePlan": "ops.route",
    "SelectBlocksPlan": "ops.select_blocks",
    "SparseAttentionPlan": "ops.sparse_attention",
    "SwigluParams": "swiglu",
    "fused_experts": "ops.fused_experts",
    "gate_route": "ops.gate_route",
    "load_config": "checkpoint.config",
    "resolve_swiglu": "swiglu",
    "route": "ops.route",
    "select_blocks": "ops.select_blocks",
    "sparse_attention": "ops.sparse_attention",
    "swiglu_oai": "ops.swiglu_oai",
    "topk": "ops.topk",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
