"""GPTQ's symmetric int4 without activation reordering: the tensors of `int4`, transposed."""

import torch

from . import int4
from .packing import Tensors, UnknownFormat, pack_nibbles, unpack_nibbles

GROUP = 128


def quantize(weight: torch.Tensor) -> Tensors:
    """GPTQ stores each zero point minus 1."""
    stored = int4.quantize(weight, GROUP)
    scales = stored["weight_scale"].T.contiguous()
    zeros = pack_nibbles(torch.full_like(scales, int4.OFFSET - 1), torch.int32)
    return {"qweight": stored["weight_packed"].T.contiguous(), "qzeros": zeros, "scales": scales}


def dequantize(stored: Tensors) -> torch.Tensor:
    """The second version of the format stores the zero points as they are, so both 7 and 8 mean symmetric."""
    zeros = unpack_nibbles(stored["qzeros"]).unique().tolist() if "qzeros" in stored else [int4.OFFSET]
    if zeros not in ([int4.OFFSET - 1], [int4.OFFSET]):
        raise UnknownFormat("these GPTQ weights are not symmetric int4")
    return int4.dequantize({"weight_packed": stored["qweight"].T, "weight_scale": stored["scales"].T})
