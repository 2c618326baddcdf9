"""Top-k for a large `k` or a few long rows: build a pyramid of maxima, then walk down it.

The best `k` scores lie in the best `k` groups, ties included. So each level's choice is made among the
members of the groups that the level above chose, and those always fit in one tile. Only those are read twice,
and the time hardly depends on what the row holds.

With many rows, a program builds and walks each of its rows in turn, in its own piece of scratch memory.
With few, an earlier launch builds all the pyramids, on the whole GPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....common.limits import SCRATCH_BYTES
from ...common.device import describe, register_limit, wait_for_inputs
from ...common.launcher import Launch
from ...common.order import NAN_KEY, key_of
from ..row import select_all
from .compact import compact
from .pyramid import Pyramid, build, entries, read, stored_size, top_level
from .threshold import search


class Walk(NamedTuple):
    kept: int
    """The most groups that a level keeps, and so the largest `k`."""
    split: int
    """A group has `2**split` members."""
    num_warps: int
    occupancy: int
    """Programs that an SM runs at once."""


# Measured on an H100.
WALKS = (
    Walk(256, 4, 4, 4),
    Walk(512, 4, 8, 2),
    Walk(2048, 2, 8, 2),
    Walk(4096, 2, 16, 1),
    Walk(8192, 2, 16, 1),
)
SPREAD_TILE = tl.constexpr(2048)
SPREAD_PROGRAMS_PER_SM = 16
TOP_HINT = tl.constexpr(0.4)
LOWER_HINT = tl.constexpr(0.03)
"""Few members beat the key that chose their groups, beside the groups' own maxima."""
BET_DIVISOR = tl.constexpr(4)
BET_MARGIN = tl.constexpr(10)
"""Of `k` groups chosen from `n`, some `3 * k * k / (8 * n)` hold two of the best, if scores are random."""

_UNSPECIALIZED = ["scores_ptr", "stride_row", "stride_column", "columns"]
_UNSPECIALIZED += ["starts_ptr", "stride_starts", "has_starts", "ends_ptr", "stride_ends", "has_ends"]


class Bounds(NamedTuple):
    ptr: tl.tensor
    stride: tl.tensor
    given: tl.tensor


class Rows(NamedTuple):
    ptr: tl.tensor
    stride_row: tl.tensor
    stride_column: tl.tensor
    columns: tl.tensor
    starts: Bounds
    ends: Bounds


@triton.jit
def _bound(bounds: Bounds, row: tl.tensor, default: tl.tensor, columns: tl.tensor) -> tl.tensor:
    value = tl.load(bounds.ptr + row * bounds.stride, mask=bounds.given != 0, other=default)
    return tl.minimum(tl.maximum(value, 0), columns).to(tl.int32)


@triton.jit
def _pyramid(
    rows: Rows, row: tl.tensor, levels: tl.tensor, SPLIT: tl.constexpr, PACKED: tl.constexpr
) -> Pyramid:
    begin = _bound(rows.starts, row, 0, rows.columns)
    end = _bound(rows.ends, row, rows.columns, rows.columns)
    base = begin >> SPLIT << SPLIT
    values = rows.ptr + (row * rows.stride_row + base.to(tl.int64) * rows.stride_column)
    if PACKED:
        values = tl.multiple_of(values, rows.ptr.dtype.element_ty.primitive_bitwidth // 2)
    return Pyramid(values, rows.stride_column, begin - base, end - base, levels)


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "parts"])
def _topk_spread(
    scores_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    stride_row: tl.int64,
    stride_column: tl.int64,
    columns: tl.tensor,
    stride_starts: tl.tensor,
    stride_ends: tl.tensor,
    has_starts: tl.tensor,
    has_ends: tl.tensor,
    stride_scratch: tl.tensor,
    parts: tl.tensor,
    KEPT: tl.constexpr,
    SPLIT: tl.constexpr,
    PACKED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    starts, ends = Bounds(starts_ptr, stride_starts, has_starts), Bounds(ends_ptr, stride_ends, has_ends)
    source = Rows(scores_ptr, stride_row, stride_column, columns, starts, ends)
    row = (tl.program_id(0) // parts).to(tl.int64)
    pyramid = _pyramid(source, row, scratch_ptr + row * stride_scratch + KEPT, SPLIT, PACKED)
    end = pyramid.end
    top = top_level(end, KEPT << SPLIT, SPLIT)
    unit = tl.maximum(1 << (top * SPLIT), SPREAD_TILE)
    length = tl.cdiv(end, unit * parts) * unit
    first = tl.program_id(0) % parts * length
    if first < end:
        build(pyramid, top, first, tl.minimum(first + length, end), SPREAD_TILE, SPLIT, PACKED)


@triton.jit
def _walk(
    pyramid: Pyramid,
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
    level may keep a few groups less, since some hold two chosen scores. If a lower level then finds too few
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
        groups = entries(pyramid.end, level, SPLIT)
        doubles = tl.maximum(k * k // (BET_DIVISOR * groups) - BET_MARGIN, 0) * betting
        least, most = tl.where(level == 0, k, k - doubles), tl.where(level == 0, k, KEPT)
        bracket = search(scores, least, most, floor, ceiling, tl.where(level == top, TOP_HINT, LOWER_HINT))
        floor = bracket[0]
        if (floor == NAN_KEY) & (count < k):
            level, count, betting = top + 0, k + 0, betting * 0
            column = quad * 4
        else:
            count = tl.where(bracket[1] <= most, bracket[1], k)
            begin = tl.where(level == 0, pyramid.begin, 0)
            compact(scores, column - begin, bracket, count, tl.where(level == 0, out, chosen))
            tl.debug_barrier()
            if level > 0:
                # Read in vectors, these would take a layout of their own, and every step would convert it.
                places = tl.max_contiguous(chosen + quad // QUADS, 1)
                group = tl.load(places, mask=quad // QUADS < count, other=groups)
                column = (group << SPLIT) + quad % QUADS * 4
            level -= 1


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "out_ptr", "stride_out", "rows", "k", "built"])
def _topk_wide(
    scores_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_row: tl.int64,
    stride_column: tl.int64,
    columns: tl.tensor,
    stride_starts: tl.tensor,
    stride_ends: tl.tensor,
    has_starts: tl.tensor,
    has_ends: tl.tensor,
    stride_scratch: tl.tensor,
    stride_out: tl.int64,
    rows: tl.int64,
    k: tl.tensor,
    built: tl.tensor,
    KEPT: tl.constexpr,
    SPLIT: tl.constexpr,
    PACKED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    starts, ends = Bounds(starts_ptr, stride_starts, has_starts), Bounds(ends_ptr, stride_ends, has_ends)
    source = Rows(scores_ptr, stride_row, stride_column, columns, starts, ends)
    scratch_ptr += tl.program_id(0) * stride_scratch
    for row in tl.range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0), disable_licm=True):
        pyramid = _pyramid(source, row, scratch_ptr + KEPT, SPLIT, PACKED)
        ids = out_ptr + row * stride_out
        if pyramid.end - pyramid.begin > k:
            top = top_level(pyramid.end, KEPT << SPLIT, SPLIT)
            if built == 0:
                build(pyramid, top, 0, pyramid.end, KEPT << SPLIT, SPLIT, PACKED)
            _walk(pyramid, top, k, scratch_ptr.to(out_ptr.dtype), ids, KEPT, SPLIT, PACKED)
        else:
            select_all(ids, 1, tl.arange(0, KEPT), pyramid.end - pyramid.begin, k)


def _is_packed(scores: torch.Tensor) -> bool:
    """Whether every row is made of aligned quads, the last of which lies within the tensor's memory."""
    rows, columns = scores.shape
    stride_row, stride_column = scores.stride()
    aligned = scores.data_ptr() % (4 * scores.itemsize) == 0 and (rows == 1 or stride_row % 4 == 0)
    reach = int(scores.storage_offset()) + (rows - 1) * stride_row + triton.cdiv(columns, 4) * 4
    return aligned and stride_column == 1 and reach * scores.itemsize <= scores.untyped_storage().nbytes()


def plan(
    scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, out: torch.Tensor
) -> Callable[..., None]:
    (rows, columns), k, device = scores.shape, out.shape[1], scores.device
    gpu = describe(device)
    walk = next(walk for walk in WALKS if k <= walk.kept)
    stored = stored_size(columns, walk.kept << walk.split, walk.split)
    programs = min(rows, walk.occupancy * gpu.num_sms, SCRATCH_BYTES // (4 * (walk.kept + stored)))
    # A missing bound is a flag, and not one more variant to compile.
    strides, given = zip(*((0, 0) if b is None else (b.stride(0), 1) for b in (starts, ends)), strict=True)
    shared = (*scores.stride(), columns, *strides, *given, walk.kept + stored)
    options = {"KEPT": walk.kept, "SPLIT": walk.split, "PACKED": _is_packed(scores), **gpu.pdl_options}
    spread = None
    if stored > 0 and rows == programs < gpu.num_sms:
        parts = min(triton.cdiv(columns, SPREAD_TILE.value), SPREAD_PROGRAMS_PER_SM * gpu.num_sms // rows)
        spread = Launch(
            _topk_spread, (rows * parts,), device, (*shared, parts), enable_fp_fusion=False, **options
        )
    in_place = out.stride(1) == 1
    scalars = (*shared, out.stride(0) if in_place else k, rows, k, int(spread is not None))
    options |= {"num_warps": walk.num_warps, **register_limit(walk.num_warps * walk.occupancy)}
    # Fusion moves only the search's guesses, and sums of small whole numbers.
    wide = Launch(_topk_wide, (programs,), device, scalars, enable_fp_fusion=True, **options)

    def run(
        scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        scratch = scores.new_empty(programs * (walk.kept + stored), dtype=torch.float32)
        pointers = (scores, out if starts is None else starts, out if ends is None else ends, scratch)
        ids = out if in_place else out.new_empty(out.shape)
        if spread:
            spread(*pointers)
        wide(*pointers, ids)
        if not in_place:
            out.copy_(ids)

    return run
