"""int4, as compressed-tensors stores it: eight values in an int32, and a scale for each group of a row.

A value is stored plus 8. An asymmetric checkpoint has a zero point for each group, packed down the columns.
"""

import torch

from .packing import Tensors, divide, groups_of, pack_nibbles, scaled, unpack_nibbles

GROUP = 32
OFFSET = 8


def quantize(weight: torch.Tensor, group: int = GROUP) -> Tensors:
    groups = groups_of(weight, group)
    scales = (groups.abs().amax(2, keepdim=True) / (OFFSET - 1)).bfloat16()
    codes = divide(groups, scales).round() + OFFSET
    return {
        "weight_packed": pack_nibbles(codes.flatten(1), torch.int32),
        "weight_scale": scales[..., 0],
        "weight_shape": torch.tensor(weight.shape),
    }


def dequantize(stored: Tensors) -> torch.Tensor:
    scales, packed_zeros = stored["weight_scale"].float(), stored.get("weight_zero_point")
    codes = unpack_nibbles(stored["weight_packed"]).float().unflatten(1, (scales.shape[1], -1))
    zeros = OFFSET if packed_zeros is None else unpack_nibbles(packed_zeros.T).T[..., None]
    return scaled((codes - zeros).flatten(1), scales)
