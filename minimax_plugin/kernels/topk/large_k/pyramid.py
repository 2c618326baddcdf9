"""A pyramid of maxima over a window of one row. Level 0 is the scores, and each entry above is the best
of `2**SPLIT` adjacent entries below. The top level is the first that fits in a tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.device import widen

ALIGN = tl.constexpr(32)
"""Each level starts on a cache line."""
MOST_LEVELS = 8


class Pyramid(NamedTuple):
    ptr: tl.tensor  # The scores, from a multiple of the group size on.
    stride: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    levels_ptr: tl.tensor  # The levels above 0, end to end.


@triton.jit
def entries(end: tl.tensor, level: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    return ((end - 1) >> (level * SPLIT)) + 1


@triton.jit
def top_level(end: tl.tensor, WIDTH: tl.constexpr, SPLIT: tl.constexpr) -> tl.tensor:
    level = tl.full([], 0, tl.int32)
    while entries(end, level, SPLIT) > WIDTH:
        level += 1
    return level


@triton.jit
def _stored(pyramid: Pyramid, level: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """Where a level above 0 starts. Those below it sum as a geometric series, but for their rounding."""
    below = (pyramid.end - (pyramid.end >> ((level - 1) * SPLIT))) // ((1 << SPLIT) - 1)
    return pyramid.levels_ptr + (below // ALIGN + 2 * (level - 1)) * ALIGN


def stored_size(columns: int, width: int, split: int) -> int:
    """The most room that the levels above 0 take."""
    if columns <= width:
        return 0
    return (columns // (2**split - 1) // ALIGN.value + 2 * MOST_LEVELS) * ALIGN.value


@triton.jit
def read(
    pyramid: Pyramid, level: tl.tensor, column: tl.tensor, SPLIT: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """These entries of a level, and NaN outside the window. With `PACKED`, whole quads may be read."""
    count = entries(pyramid.end, level, SPLIT)
    in_quads = column < tl.cdiv(count, 4) * 4
    if level > 0:
        scores = tl.load(_stored(pyramid, level, SPLIT) + column, mask=in_quads)
    elif PACKED:
        scores = widen(tl.load(pyramid.ptr + column, mask=in_quads))
    else:
        scores = widen(tl.load(pyramid.ptr + column.to(tl.int64) * pyramid.stride, mask=column < count))
    first = pyramid.begin >> (level * SPLIT)
    return tl.where((column - first).to(tl.uint32) < (count - first).to(tl.uint32), scores, float("nan"))


@triton.jit
def build(
    pyramid: Pyramid,
    top: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    SPLIT: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """Fill the levels above the columns `first .. end - 1`, which must make up whole top entries."""
    group = tl.arange(0, TILE >> SPLIT)
    member = tl.arange(0, 1 << SPLIT)
    for level in range(top):
        above = _stored(pyramid, level + 1, SPLIT)
        stop = entries(end, level + 1, SPLIT)
        for start in range(first >> ((level + 1) * SPLIT), stop, TILE >> SPLIT):
            # Groups from `stop` on are another program's, which may be writing them.
            ours = tl.minimum(start + group, stop - 1)
            scores = read(pyramid, level, ours[:, None] * (1 << SPLIT) + member[None, :], SPLIT, PACKED)
            # Stored in vectors, these would spread their layout to the walk.
            places = tl.max_contiguous(above + start + group, 1)
            tl.store(places, tl.max(scores, axis=1), mask=start + group < stop)
        tl.debug_barrier()
