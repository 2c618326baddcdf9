"""AWQ's int4: transposed, with a scale and a zero point for each group of a row.

An int32 holds the values of eight neighbouring rows: the even ones in its low half, the odd ones above.
"""

import torch

from .packing import Tensors, divide, groups_of, pack_nibbles, scaled, unpack_nibbles

GROUP = 128
LARGEST_CODE = 15


def quantize(weight: torch.Tensor) -> Tensors:
    groups = groups_of(weight, GROUP)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = ((high - low) / LARGEST_CODE).bfloat16()
    zeros = divide(-low, scales).round().clamp(max=LARGEST_CODE)
    codes = (divide(groups, scales).round() + zeros).clamp(0, LARGEST_CODE)
    return {
        "qweight": _pack(codes.flatten(1)),
        "qzeros": _pack(zeros[..., 0]),
        "scales": scales[..., 0].T.contiguous(),
    }


def dequantize(stored: Tensors) -> torch.Tensor:
    scales, zeros = stored["scales"].T.float(), _unpack(stored["qzeros"])
    codes = _unpack(stored["qweight"]).unflatten(1, (scales.shape[1], -1))
    return scaled((codes - zeros[..., None]).flatten(1), scales)


def _pack(codes: torch.Tensor) -> torch.Tensor:
    return pack_nibbles(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), torch.int32)


def _unpack(packed: torch.Tensor) -> torch.Tensor:
    return unpack_nibbles(packed).unflatten(1, (-1, 2, 4)).mT.flatten(1).T.float()
