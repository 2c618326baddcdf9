"""Which gates `gate_route` can stand in for, and their row in the table."""

import torch

from ...ops.gate_route import HIDDEN_DTYPES, WEIGHT_DTYPES
from .report import Report

LORA = "a LoRA adapter could change the gate"


def uncovered(report: Report, layer: int, hidden: torch.dtype, weight: torch.Tensor) -> str | None:
    """Why it cannot, if it cannot."""
    if not report.runs_in("router", layer):
        return "it is fused with our router, which does not run there"
    if hidden not in HIDDEN_DTYPES or weight.dtype not in WEIGHT_DTYPES:
        return f"it multiplies {hidden} by {weight.dtype}"
    timed = not weight.is_cuda or (torch.cuda.get_device_capability(weight.device)[0], hidden) == (
        9,
        torch.bfloat16,
    )
    if not timed and "gate" not in report.choice.named:
        return "ours has been timed only in bf16 on Hopper; name the part to run it"
    return None


def describe(weight: torch.Tensor) -> str:
    return f"{str(weight.dtype).removeprefix('torch.')} weights, fused with the router"


def no_logits(hidden: torch.Tensor) -> torch.Tensor:
    """What the engine's gate gives instead. It has no columns, so nothing can take it for the logits."""
    return hidden.new_empty((hidden.shape[0], 0), dtype=torch.float32)
