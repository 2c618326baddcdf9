"""NVFP4: e2m1 values, two in a byte, an e4m3 scale for each 16 of a row, and an fp32 global scale.

ModelOpt stores the global scale as `weight_scale_2`, and compressed-tensors its reciprocal as
`weight_global_scale`. Kernels that also quantise the activations take a calibrated global scale for those.
"""

import torch

from .packing import E2M1_MAX, E4M3_MAX, Tensors, divide, from_e2m1, groups_of, scaled, to_e2m1, to_e4m3

GROUP = 16
RANGE = E2M1_MAX * E4M3_MAX
"""The largest magnitude that can be stored, in units of the global scale."""


def quantize(weight: torch.Tensor, largest: float | torch.Tensor | None = None) -> Tensors:
    """Magnitudes above `largest`, by default the matrix's own, saturate. Gate and up should share theirs."""
    groups = groups_of(weight, GROUP)
    peaks = groups.abs().amax(2)
    global_scale = (peaks.max() if largest is None else torch.as_tensor(largest).to(peaks)) / RANGE
    scales = to_e4m3(divide(peaks / E2M1_MAX, global_scale))
    values = divide(groups, scales.float()[..., None] * global_scale)
    return {"weight": to_e2m1(values.flatten(1)), "weight_scale": scales, "weight_scale_2": global_scale}


def dequantize(stored: Tensors) -> torch.Tensor:
    inverted = "weight_global_scale" in stored
    global_scale = 1 / stored["weight_global_scale"] if inverted else stored["weight_scale_2"]
    return scaled(from_e2m1(stored["weight"]), stored["weight_scale"].float() * global_scale)
