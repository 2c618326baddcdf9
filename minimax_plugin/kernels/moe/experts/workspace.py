"""Where the experts' intermediate results lie in the scratch buffer. A "pair" is one slot of one token."""

from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl

from ....common.limits import MAX_GEMV_TOKENS
from ...common.device import cdiv

ALIGNMENT = tl.constexpr(256)
"""Offsets are counted in this many bytes, so that the compiler knows every region to be aligned."""
QUANT_GROUP = tl.constexpr(128)
"""The activations that share a scale, where they are quantised."""
SORT_CHUNK = tl.constexpr(1024)
"""The pairs that one program sorts."""
TILE_RECORD = tl.constexpr(4)
"""The int32 that describe a tile: its expert, its first sorted row, its rows, and the number of all tiles."""
MIN_BLOCK_M = 64


class Shape(NamedTuple):
    slots: int
    experts: int
    hidden: int
    width: int


def max_tiles(pairs: int, experts: int, block_m: int) -> int:
    return min(pairs, pairs // block_m + experts)


def region_bytes(shape: Shape, tokens: int, grouped: bool, quantized: bool) -> dict[str, int]:
    pairs, size = tokens * shape.slots, 1 if quantized else 2
    regions = {"activations": pairs * shape.width * size}
    if grouped:
        regions |= {
            "counts": cdiv(pairs, SORT_CHUNK.value) * triton.next_power_of_2(shape.experts) * 4,
            "ranks": pairs * 4,
            "order": pairs * 4,
            "tiles": max_tiles(pairs, shape.experts, MIN_BLOCK_M) * TILE_RECORD.value * 4,
            "results": pairs * shape.hidden * 2,
        }
    if quantized:
        regions |= {
            "activation_scales": pairs * shape.width // QUANT_GROUP.value * 4,
            "inputs": tokens * shape.hidden,
            "input_scales": tokens * shape.hidden // QUANT_GROUP.value * 4,
        }
    return regions


def lay_out(regions: dict[str, int]) -> tuple[dict[str, int], int]:
    """Each region's offset, and the bytes of all."""
    *starts, end = accumulate((cdiv(size, ALIGNMENT.value) for size in regions.values()), initial=0)
    return dict(zip(regions, starts, strict=True)), end * ALIGNMENT.value


def scratch_bytes(shape: Shape, tokens: int) -> int:
    """Enough to do this many tokens in one piece, in any format."""
    kinds = ((True, False), (True, True)) if tokens > MAX_GEMV_TOKENS else ((False, False),)
    return max(lay_out(region_bytes(shape, tokens, *kind))[1] for kind in kinds)


@triton.jit
def region(scratch_ptr: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (scratch_ptr + offset.to(tl.int64) * ALIGNMENT).to(tl.pointer_type(DTYPE))
