"""Arguments for `fused_experts`, and its error against float64."""

import torch

from minimax_plugin import SwigluParams, reference
from minimax_plugin.formats import stacked

FP8 = torch.float8_e4m3fn
M3 = SwigluParams(1.702, 1, 7)
KINDS = [(name, layout) for name, each in stacked.FORMATS.items() for layout in each.layouts]


def make_weights(
    device, weight_format="plain", layout="gate_up", *, experts=3, hidden=64, width=32, dtype=torch.bfloat16
):
    """Magnitudes vary along both axes, so that a scale from the wrong place shows."""

    def matrices(rows, columns):
        blocks = 2 ** torch.randint(-2, 2, (experts, rows // 16, columns // 16), device=device).float()
        sizes = blocks.repeat_interleave(16, 1).repeat_interleave(16, 2)
        return (torch.randn(experts, rows, columns, device=device) * sizes / columns**0.5).to(dtype)

    stacks = (3 * matrices(width, hidden), matrices(width, hidden), matrices(hidden, width))
    named = {"weight_format": weight_format, "weight_layout": layout}
    return stacked.quantize(*stacks, weight_format, layout) | named


def make_tokens(device, tokens, *, slots=2, experts=3, hidden=64, dtype=torch.bfloat16):
    weights, ids = torch.rand(tokens, experts, device=device).topk(slots)
    states = torch.randn(tokens, hidden, device=device).to(dtype)
    return {"hidden": states, "topk_weights": weights, "topk_ids": ids.int()}


def make_call(device, tokens, *kind, slots=2, width=32, **sizes):
    return make_weights(device, *kind, width=width, **sizes) | make_tokens(
        device, tokens, slots=slots, **sizes
    )


def rows_of(call, rows):
    return call | {name: call[name][rows] for name in ("hidden", "topk_weights", "topk_ids")}


def errors(result, call):
    """Each token's, relative to its exact result. A token that should get zeros must get just those."""
    exact = reference.fused_experts(**call | {"hidden": call["hidden"].double()})
    assert (result.shape, result.dtype) == (call["hidden"].shape, call["hidden"].dtype)
    return (result - exact).norm(dim=1).nan_to_num(torch.inf) / exact.norm(dim=1).clamp(min=1e-200)
