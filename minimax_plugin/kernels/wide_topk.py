"""Top-k for a large `k` or a few long rows: build a pyramid of maxima, then walk down it.

The best `k` scores lie in the best `k` groups, ties included. So each level's choice is made among the
members of the groups that the level above chose, and those always fit in one tile. Only those are read twice,
and the time hardly depends on what the row holds.

With many rows, a program builds and walks each of its rows in turn, in its own piece of scratch memory.
With few, an earlier launch builds all the pyramids, on the whole GPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..limits import SCRATCH_BYTES
from .device import describe, register_limit, wait_for_inputs
from .order import NAN_KEY, key_of
from .pyramid import build, entries, read, stored_size, top_level
from .threshold import search
from .winners import write_winners


class Walk(NamedTuple):
    kept: int
    """The most groups that a level keeps, and so the largest `k`."""
    split: int
    """A group has `2**split` members."""
    num_warps: int
    resident: int
    """Programs that a processor runs at once."""


# Measured on an H100.
WALKS = (
    Walk(256, 4, 4, 4),
    Walk(512, 4, 8, 2),
    Walk(2048, 2, 8, 2),
    Walk(4096, 2, 16, 1),
    Walk(8192, 2, 16, 1),
)
SPREAD_TILE = tl.constexpr(2048)
SPREAD_PROGRAMS_PER_PROCESSOR = 16
TOP_HINT = tl.constexpr(0.4)
LOWER_HINT = tl.constexpr(0.03)
"""Few members beat the key that chose their groups, beside the groups' own maxima."""
BET_DIVISOR = tl.constexpr(4)
BET_MARGIN = tl.constexpr(10)
"""Of `k` groups chosen from `n`, some `3 * k * k / (8 * n)` hold a second winner, if scores are random."""

_WINDOW_ARGUMENTS = ["scores", "row_stride", "column_stride", "columns", "k"]
_WINDOW_ARGUMENTS += ["starts", "starts_stride", "has_starts", "ends", "ends_stride", "has_ends"]


@triton.jit
def _bound(bounds: tl.tuple, row: tl.tensor, default: tl.tensor, columns: tl.tensor) -> tl.tensor:
    values, stride, given = bounds
    value = tl.load(values + row * stride, mask=given != 0, other=default)
    return tl.minimum(tl.maximum(value, 0), columns).to(tl.int32)


@triton.jit
def _pyramid(
    source: tl.tuple, row: tl.tensor, levels: tl.tensor, SPLIT: tl.constexpr, PACKED: tl.constexpr
) -> tl.tuple:
    scores, row_stride, stride, columns, starts, ends = source
    begin = _bound(starts, row, 0, columns)
    end = _bound(ends, row, columns, columns)
    base = begin >> SPLIT << SPLIT
    values = scores + (row * row_stride + base.to(tl.int64) * stride)
    if PACKED:
        values = tl.multiple_of(values, scores.dtype.element_ty.primitive_bitwidth // 2)
    return values, stride, begin - base, end - base, levels


@triton.jit(do_not_specialize=[*_WINDOW_ARGUMENTS, "parts"])
def _topk_spread(
    scores: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    columns: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    has_starts: tl.tensor,
    ends: tl.tensor,
    ends_stride: tl.tensor,
    has_ends: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    scratch_row: tl.tensor,
    parts: tl.tensor,
    KEPT: tl.constexpr,
    SPLIT: tl.constexpr,
    PACKED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    bounds = ((starts, starts_stride, has_starts), (ends, ends_stride, has_ends))
    source = (scores, row_stride, column_stride, columns, bounds[0], bounds[1])
    row = (tl.program_id(0) // parts).to(tl.int64)
    pyramid = _pyramid(source, row, scratch + row * scratch_row + KEPT, SPLIT, PACKED)
    end = pyramid[3]
    top = top_level(end, KEPT << SPLIT, SPLIT)
    unit = tl.maximum(1 << (top * SPLIT), SPREAD_TILE)
    length = tl.cdiv(end, unit * parts) * unit
    first = tl.program_id(0) % parts * length
    if first < end:
        build(pyramid, top, first, tl.minimum(first + length, end), SPREAD_TILE, SPLIT, PACKED)


@triton.jit
def _walk(
    pyramid: tl.tuple,
    top: tl.tensor,
    k: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    KEPT: tl.constexpr,
    SPLIT: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """From the top level down. `chosen` holds the groups that the last level kept.

    A search is far quicker if it need not hit its count exactly, and there may be no room above `k`. So a
    level may keep a few groups less, since some hold two winners. If a lower level then finds too few
    scores that reach the same key, the walk starts again without that bet.
    """
    QUADS: tl.constexpr = 1 << (SPLIT - 2)
    quad = tl.arange(0, KEPT * QUADS)
    column = quad * 4
    level, count, betting = top + 0, k + 0, tl.cast(1, tl.int32)
    floor, ceiling = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    while level >= 0:
        members = tl.multiple_of(column, 4)[:, None] + tl.arange(0, 4)[None, :]
        scores = read(pyramid, level, members, SPLIT, PACKED)
        if level == top:
            floor, ceiling = key_of(tl.min(scores)), key_of(tl.max(scores)) + 1
        groups = entries(pyramid[3], level, SPLIT)
        doubles = tl.maximum(k * k // (BET_DIVISOR * groups) - BET_MARGIN, 0) * betting
        least, most = tl.where(level == 0, k, k - doubles), tl.where(level == 0, k, KEPT)
        bracket = search(scores, least, most, floor, ceiling, tl.where(level == top, TOP_HINT, LOWER_HINT))
        floor = bracket[0]
        if (floor == NAN_KEY) & (count < k):
            level, count, betting = top + 0, k + 0, betting * 0
            column = quad * 4
        else:
            count = tl.where(bracket[1] <= most, bracket[1], k)
            begin = tl.where(level == 0, pyramid[2], 0)
            write_winners(scores, column - begin, bracket, count, tl.where(level == 0, out, chosen))
            tl.debug_barrier()
            if level > 0:
                # Read in vectors, these would take a layout of their own, and every step would convert it.
                places = tl.max_contiguous(chosen + quad // QUADS, 1)
                group = tl.load(places, mask=quad // QUADS < count, other=groups)
                column = (group << SPLIT) + quad % QUADS * 4
            level -= 1


@triton.jit(do_not_specialize=[*_WINDOW_ARGUMENTS, "rows", "built", "out", "out_row"])
def _topk_wide(
    scores: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    columns: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    has_starts: tl.tensor,
    ends: tl.tensor,
    ends_stride: tl.tensor,
    has_ends: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    scratch_row: tl.tensor,
    rows: tl.int64,
    built: tl.tensor,
    out: tl.tensor,
    out_row: tl.int64,
    KEPT: tl.constexpr,
    SPLIT: tl.constexpr,
    PACKED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    bounds = ((starts, starts_stride, has_starts), (ends, ends_stride, has_ends))
    source = (scores, row_stride, column_stride, columns, bounds[0], bounds[1])
    scratch += tl.program_id(0) * scratch_row
    for row in tl.range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0), disable_licm=True):
        pyramid = _pyramid(source, row, scratch + KEPT, SPLIT, PACKED)
        _, _, begin, end, _ = pyramid
        ids = out + row * out_row
        if end - begin > k:
            top = top_level(end, KEPT << SPLIT, SPLIT)
            if built == 0:
                build(pyramid, top, 0, end, KEPT << SPLIT, SPLIT, PACKED)
            _walk(pyramid, top, k, scratch.to(out.dtype), ids, KEPT, SPLIT, PACKED)
        else:
            slot = tl.arange(0, KEPT)
            tl.store(ids + slot, tl.where(slot < end - begin, slot, -1), mask=slot < k)


def _is_packed(scores: torch.Tensor) -> bool:
    """Whether every row is made of aligned quads, the last of which lies within the tensor's memory."""
    rows, columns = scores.shape
    row_stride, column_stride = scores.stride()
    aligned = scores.data_ptr() % (4 * scores.itemsize) == 0 and (rows == 1 or row_stride % 4 == 0)
    reach = int(scores.storage_offset()) + (rows - 1) * row_stride + triton.cdiv(columns, 4) * 4
    return aligned and column_stride == 1 and reach * scores.itemsize <= scores.untyped_storage().nbytes()


def wide_topk(
    scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, out: torch.Tensor
) -> None:
    rows, columns = scores.shape
    k = out.shape[1]
    device = describe(scores.device)
    walk = next(walk for walk in WALKS if k <= walk.kept)
    stored = stored_size(columns, walk.kept << walk.split, walk.split)
    programs = min(rows, walk.resident * device.processors, SCRATCH_BYTES // (4 * (walk.kept + stored)))
    scratch = scores.new_empty((programs, walk.kept + stored), dtype=torch.float32)
    # A missing bound is a flag, and not one more variant to compile.
    bounds = [(out, 0, 0) if bound is None else (bound, bound.stride(0), 1) for bound in (starts, ends)]
    shared = (scores, *scores.stride(), columns, *bounds[0], *bounds[1], k, scratch, scratch.stride(0))
    options = {"KEPT": walk.kept, "SPLIT": walk.split, "PACKED": _is_packed(scores), **device.launch_options}
    spread = stored > 0 and rows == programs < device.processors
    if spread:
        most = SPREAD_PROGRAMS_PER_PROCESSOR * device.processors // rows
        parts = min(triton.cdiv(columns, SPREAD_TILE.value), most)
        _topk_spread[(rows * parts,)](*shared, parts, **options)
    options |= register_limit(walk.num_warps * walk.resident)
    ids = out if out.stride(1) == 1 else torch.empty_like(out, memory_format=torch.contiguous_format)
    _topk_wide[(programs,)](
        *shared, rows, int(spread), ids, ids.stride(0), num_warps=walk.num_warps, **options
    )
    if ids is not out:
        out.copy_(ids)
