"""Per-channel FP8, as compressed-tensors stores it: e4m3 values, and an fp32 scale for each row."""

import torch

from .packing import E4M3_MAX, Tensors, divide, to_e4m3


def quantize(weight: torch.Tensor) -> Tensors:
    scales = weight.float().abs().amax(1, keepdim=True) / E4M3_MAX
    return {"weight": to_e4m3(divide(weight.float(), scales)), "weight_scale": scales}


def dequantize(stored: Tensors) -> torch.Tensor:
    return stored["weight"].float() * stored["weight_scale"]
