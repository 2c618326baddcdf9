"""FP8 in blocks, as M2 is published: e4m3 values, and an fp32 scale for each block of 128 by 128."""

import torch

from .packing import E4M3_MAX, Tensors, divide, to_e4m3

BLOCK = 128


def quantize(weight: torch.Tensor) -> Tensors:
    """The blocks at the edges may be smaller. Despite its name, the scale multiplies the values."""
    weight = weight.float()
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / E4M3_MAX
    values = divide(weight, _spread(scales, (BLOCK, BLOCK), weight.shape))
    return {"weight": to_e4m3(values), "weight_scale_inv": scales}


def dequantize(stored: Tensors) -> torch.Tensor:
    """The size of a block follows from the shapes: an engine may refine the blocks for tensor parallelism.

    So this also reads one scale for each row, or one for the whole matrix.
    """
    values, scales = stored["weight"], stored["weight_scale_inv"]
    scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    block = [block_size(size, count) for size, count in zip(values.shape, scales.shape, strict=True)]
    return values.float() * _spread(scales, (block[0], block[1]), values.shape)


def block_size(size: int, count: int) -> int:
    """The smallest power of two of which `count` blocks cover `size`."""
    return 1 << ((size - 1) // count).bit_length()


def _spread(scales: torch.Tensor, block: tuple[int, int], shape: torch.Size) -> torch.Tensor:
    """The scale of each value."""
    return scales.repeat_interleave(block[0], 0)[: shape[0]].repeat_interleave(block[1], 1)[:, : shape[1]]
