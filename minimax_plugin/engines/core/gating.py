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
    if weight.is_cuda and "gate" not in report.choice.named:
        on_hopper = torch.cuda.get_device_capability(weight.device)[0] == 9
        if not (on_hopper and hidden == torch.bfloat16):
            return "ours has been timed only in bf16 on Hopper; name the part to run it"
    return None


def describe(weight: torch.Tensor) -> str:
    return f"{str(weight.dtype).removeprefix('torch.')} weights, fused with the router"


def no_logits(hidden: torch.Tensor) -> torch.Tensor:
    """What the engine's gate returns once it is skipped. With no columns, it cannot pass for real logits."""
    return hidden.new_empty((hidden.shape[0], 0), dtype=torch.float32)


def skipped_forward(hidden: torch.Tensor) -> tuple[torch.Tensor, None]:
    """`no_logits` as the `forward` of an engine's linear layer, which also returns a bias."""
    return no_logits(hidden), None
