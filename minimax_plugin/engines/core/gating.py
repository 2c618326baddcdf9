"""What every adapter's `gate` part shares: which gates `gate_route` supports, and their row in the table."""

import torch

from ...ops.gate_route import HIDDEN_DTYPES, WEIGHT_DTYPES
from .report import Report

LORA = "a LoRA adapter could change the gate"


def unsupported_reason(report: Report, layer: int, hidden: torch.dtype, weight: torch.Tensor) -> str | None:
    if not report.runs("router", layer):
        return "it is fused with our router, which does not run there"
    if hidden not in HIDDEN_DTYPES:
        return f"its hidden states are {hidden}, not bf16 or fp16"
    if weight.dtype not in WEIGHT_DTYPES:
        return f"its weights are {weight.dtype}, not fp32 or bf16"
    return report.held_back("gate", hidden) if weight.is_cuda else None


def describe(weight: torch.Tensor) -> str:
    return f"{str(weight.dtype).removeprefix('torch.')} weights, fused with the router"


def no_logits(hidden: torch.Tensor) -> torch.Tensor:
    """What the engine's gate returns once it is skipped. With no columns, it cannot pass for real logits."""
    return hidden.new_empty((hidden.shape[0], 0), dtype=torch.float32)


def skipped_forward(hidden: torch.Tensor) -> tuple[torch.Tensor, None]:
    """`no_logits` as the `forward` of an engine's linear layer, which also returns a bias."""
    return no_logits(hidden), None
