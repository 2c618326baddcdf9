"""Where the experts' intermediate results lie in the scratch buffer."""

from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl

from ....common.limits import MAX_GEMV_TOKENS
from ...common.device import cdiv

OFFSET_UNIT = tl.constexpr(16)
"""In bytes. Every offset is also a multiple of 16 units, so Triton compiles one variant for all batches."""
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


class Offsets(NamedTuple):
    activations: int
    """The result of "up", with a row for each pair. The GEMV kernels need no other region."""
    counts: int = 0
    """For each chunk of pairs, how many chose each expert."""
    sorted_rows: int = 0
    """For each pair, its row once the pairs are sorted by expert."""
    tokens: int = 0
    """For each sorted row, its token."""
    tiles: int = 0
    results: int = 0
    """The result of "down", for each sorted row. It is bf16, since before its weight it may overflow fp16."""
    activation_scales: int = 0
    inputs: int = 0
    """The hidden states in fp8."""
    input_scales: int = 0


def max_tiles(pairs: int, experts: int, block_m: int) -> int:
    return min(pairs, pairs // block_m + experts)


def lay_out(shape: Shape, tokens: int, grouped: bool, quantized: bool) -> tuple[Offsets, int]:
    """Each region's offset, and the bytes of all."""
    pairs = tokens * shape.slots
    sizes = {"activations": pairs * shape.width * (1 if quantized else 2)}
    if grouped:
        sizes |= {
            "counts": cdiv(pairs, SORT_CHUNK.value) * triton.next_power_of_2(shape.experts) * 4,
            "sorted_rows": pairs * 4,
            "tokens": pairs * 4,
            "tiles": max_tiles(pairs, shape.experts, MIN_BLOCK_M) * TILE_RECORD.value * 4,
            "results": pairs * shape.hidden * 2,
        }
    if quantized:
        sizes |= {
            "activation_scales": pairs * shape.width // QUANT_GROUP.value * 4,
            "inputs": tokens * shape.hidden,
            "input_scales": tokens * shape.hidden // QUANT_GROUP.value * 4,
        }
    *starts, end = accumulate((cdiv(size, 16 * OFFSET_UNIT.value) * 16 for size in sizes.values()), initial=0)
    return Offsets(**dict(zip(sizes, starts, strict=True))), end * OFFSET_UNIT.value


def scratch_bytes(shape: Shape, tokens: int) -> int:
    """Enough to do this many tokens in one pass, in any format."""
    kinds = ((True, False), (True, True)) if tokens > MAX_GEMV_TOKENS else ((False, False),)
    return max(lay_out(shape, tokens, *kind)[1] for kind in kinds)


@triton.jit
def region(scratch_ptr: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (scratch_ptr + offset.to(tl.int64) * OFFSET_UNIT).to(tl.pointer_type(DTYPE))
