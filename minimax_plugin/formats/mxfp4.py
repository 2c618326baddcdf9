"""MXFP4: e2m1 values, two in a byte, and a power of two for each 32 of a row, stored as e8m0."""

import torch

from .packing import (
    E2M1_MAX,
    Tensors,
    from_e2m1,
    from_e8m0,
    groups_of,
    scaled,
    scales_of,
    to_e2m1,
    to_e8m0,
    values_of,
)

GROUP = 32


def quantize(weight: torch.Tensor) -> Tensors:
    groups = groups_of(weight, GROUP)
    exponents = to_e8m0(groups.abs().amax(2) / E2M1_MAX)
    values = groups / from_e8m0(exponents)[..., None]
    return {"weight_packed": to_e2m1(values.flatten(1)), "weight_scale": exponents}


def dequantize(stored: Tensors) -> torch.Tensor:
    return scaled(from_e2m1(values_of(stored)), from_e8m0(scales_of(stored)))
