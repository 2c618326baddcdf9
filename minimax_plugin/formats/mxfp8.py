"""MXFP8, as M3 is published: e4m3 values, and a power of two for each 32 of a row, stored as e8m0."""

import torch

from .packing import E4M3_MAX, Tensors, from_e8m0, groups_of, scaled, scales_of, to_e4m3, to_e8m0

GROUP = 32


def quantize(weight: torch.Tensor) -> Tensors:
    groups = groups_of(weight, GROUP)
    exponents = to_e8m0(groups.abs().amax(2) / E4M3_MAX)
    values = groups / from_e8m0(exponents)[..., None]
    return {"weight": to_e4m3(values.flatten(1)), "weight_scale_inv": exponents}


def dequantize(stored: Tensors) -> torch.Tensor:
    return scaled(stored["weight"].float(), from_e8m0(scales_of(stored)))
