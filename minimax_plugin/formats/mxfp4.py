"""MXFP4: e2m1 values, two in a byte, and a power of two for each 32 of a row, stored as e8m0."""

import torch

from .packing import E2M1_MAX, Tensors, from_e2m1, from_e8m0, groups_of, scaled, to_e2m1, to_mx

GROUP = 32


def quantize(weight: torch.Tensor) -> Tensors:
    values, exponents = to_mx(groups_of(weight, GROUP), E2M1_MAX)
    return {"weight_packed": to_e2m1(values), "weight_scale": exponents}


def dequantize(stored: Tensors) -> torch.Tensor:
    return scaled(from_e2m1(stored["weight_packed"]), from_e8m0(stored["weight_scale"]))
