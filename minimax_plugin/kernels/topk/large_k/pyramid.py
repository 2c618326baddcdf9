"""A pyramid of maxima over a window of one row.

Level 0 is the scores. Each entry of a higher level is the maximum of a group of `2**GROUP_BITS` adjacent
entries of the level below. The top level is the first that fits in one tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.device import widen

ALIGN = tl.constexpr(32)
"""Each level starts on a cache line."""
MAX_LEVELS = 8


class Pyramid(NamedTuple):
    ptr: tl.tensor  # The row's scores, from the start of the group in which the window begins.
    stride: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    levels_ptr: tl.tensor  # The workspace that holds the levels above 0, one after another.


@triton.jit
def level_size(end: tl.tensor, level: tl.tensor, GROUP_BITS: tl.constexpr) -> tl.tensor:
    return ((end - 1) >> (level * GROUP_BITS)) + 1


@triton.jit
def top_level(end: tl.tensor, TILE: tl.constexpr, GROUP_BITS: tl.constexpr) -> tl.tensor:
    level = tl.full([], 0, tl.int32)
    while level_size(end, level, GROUP_BITS) > TILE:
        level += 1
    return level


@triton.jit
def _level_ptr(pyramid: Pyramid, level: tl.tensor, GROUP_BITS: tl.constexpr) -> tl.tensor:
    """Where a level above 0 starts: after the geometric series of lower levels, with padding for each."""
    below = (pyramid.end - (pyramid.end >> ((level - 1) * GROUP_BITS))) // ((1 << GROUP_BITS) - 1)
    return pyramid.levels_ptr + (below // ALIGN + 2 * (level - 1)) * ALIGN


def levels_size(columns: int, tile: int, group_bits: int) -> int:
    """An upper bound on the entries of all levels above 0, padding included."""
    if columns <= tile:
        return 0
    return (columns // (2**group_bits - 1) // ALIGN.value + 2 * MAX_LEVELS) * ALIGN.value


@triton.jit
def load_level(
    pyramid: Pyramid, level: tl.tensor, column: tl.tensor, GROUP_BITS: tl.constexpr, VECTORIZED: tl.constexpr
) -> tl.tensor:
    """These entries of a level, with NaN outside the window. `VECTORIZED` loads the scores four at a time."""
    count = level_size(pyramid.end, level, GROUP_BITS)
    in_quads = column < tl.cdiv(count, 4) * 4
    if level > 0:
        scores = tl.load(_level_ptr(pyramid, level, GROUP_BITS) + column, mask=in_quads)
    elif VECTORIZED:
        scores = widen(tl.load(pyramid.ptr + column, mask=in_quads))
    else:
        scores = widen(tl.load(pyramid.ptr + column.to(tl.int64) * pyramid.stride, mask=column < count))
    first = pyramid.begin >> (level * GROUP_BITS)
    return tl.where((column - first).to(tl.uint32) < (count - first).to(tl.uint32), scores, float("nan"))


@triton.jit
def build(
    pyramid: Pyramid,
    top: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    GROUP_BITS: tl.constexpr,
    VECTORIZED: tl.constexpr,
) -> None:
    """Fill the levels above the columns `first .. end - 1`, which must cover whole top-level groups."""
    group = tl.arange(0, TILE >> GROUP_BITS)
    member = tl.arange(0, 1 << GROUP_BITS)
    for level in range(top):
        above = _level_ptr(pyramid, level + 1, GROUP_BITS)
        stop = level_size(end, level + 1, GROUP_BITS)
        for start in range(first >> ((level + 1) * GROUP_BITS), stop, TILE >> GROUP_BITS):
            # Groups from `stop` on belong to another program, which may be writing them now.
            clamped = tl.minimum(start + group, stop - 1)
            members = clamped[:, None] * (1 << GROUP_BITS) + member[None, :]
            scores = load_level(pyramid, level, members, GROUP_BITS, VECTORIZED)
            # Prevents a vectorized store, whose layout Triton would carry over into the descent.
            ptrs = tl.max_contiguous(above + start + group, 1)
            tl.store(ptrs, tl.max(scores, axis=1), mask=start + group < stop)
        tl.debug_barrier()
