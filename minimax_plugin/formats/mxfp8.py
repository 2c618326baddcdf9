"""MXFP8, as M3 is published: e4m3 values, and a power of two for each 32 of a row, stored as e8m0."""

import torch

from .packing import E4M3_MAX, Tensors, from_e8m0, groups_of, scaled, to_e4m3, to_mx

GROUP = 32


def quantize(weight: torch.Tensor) -> Tensors:
    values, exponents = to_mx(groups_of(weight, GROUP), E4M3_MAX)
    return {"weight": to_e4m3(values), "weight_scale_inv": exponents}


def dequantize(stored: Tensors) -> torch.Tensor:
    return scaled(stored["weight"].float(), from_e8m0(stored["weight_scale_inv"]))
