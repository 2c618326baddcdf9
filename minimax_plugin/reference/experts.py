import torch

from ..formats import stacked
from ..swiglu import SwigluParams


def fused_experts(
    hidden: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    weight_format: str = "plain",
    weight_layout: str = "gate_up",
    w13_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    w13_global_scale: torch.Tensor | None = None,
    w2_global_scale: torch.Tensor | None = None,
    swiglu: SwigluParams | None = None,
    expert_map: torch.Tensor | None = None,
    scale: float = 1.0,
) -> torch.Tensor:
    """Computes in fp32, or in fp64 if `hidden` is, and rounds once."""
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    ids = _local_ids(topk_ids, expert_map, len(w13))

    def matrix(values: torch.Tensor, scales: torch.Tensor | None, expert: int) -> torch.Tensor:
        own = None if scales is None else scales[expert]
        return stacked.dequantize(weight_format, weight_layout, values[expert], own).to(dtype)

    out = torch.zeros_like(hidden, dtype=dtype)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        both = hidden[token].to(dtype) @ matrix(w13, w13_scale, expert).T
        gate, up = (both[:, rows] for rows in stacked.gate_and_up_rows(weight_layout, both.shape[1] // 2))
        if w13_global_scale is not None:
            gate, up = gate * w13_global_scale[expert, 0], up * w13_global_scale[expert, 1]
        result = _activation(gate, up, swiglu) @ matrix(w2, w2_scale, expert).T
        if w2_global_scale is not None:
            result *= w2_global_scale[expert]
        out.index_add_(0, token, result * topk_weights[token, slot, None])
    return (out * scale).to(hidden.dtype)


def _activation(gate: torch.Tensor, up: torch.Tensor, swiglu: SwigluParams | None) -> torch.Tensor:
    if swiglu is None:
        return torch.nn.functional.silu(gate) * up
    clamp = swiglu.clamp if swiglu.clamp <= torch.finfo(torch.float32).max else torch.inf
    gate = gate.clamp(max=clamp)
    return gate * torch.sigmoid(swiglu.alpha * gate) * (up.clamp(-clamp, clamp) + swiglu.beta)


def _local_ids(ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int) -> torch.Tensor:
    if expert_map is None:
        return _within("topk_ids", ids, experts)
    mapped = expert_map[_within("topk_ids", ids, len(expert_map)).clamp(min=0)]
    return _within("expert_map", mapped.where(ids >= 0, -1), experts)


def _within(name: str, ids: torch.Tensor, end: int) -> torch.Tensor:
    if len(wrong := ids[(ids < -1) | (ids >= end)]):
        raise ValueError(f"{name} must hold -1 or an expert from 0 to {end - 1}, got {int(wrong[0])}")
    return ids
