"""Top-k for a large `k` or a few long rows: build a pyramid of maxima, then descend it.

The best `k` scores lie in the best `k` groups, ties included. So each level selects among the members of the
groups that the level above selected, and those always fit in one tile. Only they are read twice, and the time
hardly depends on the scores' values.

With many rows, one program builds and descends each of its rows in turn, in its own part of the workspace.
With few, `_topk_build` first builds all the pyramids, spread over the whole GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....common.limits import SCRATCH_BYTES
from ....runtime.launch import Launch, Values
from ....runtime.op import Program
from ...common.device import describe, register_limit, wait_for_inputs
from ...common.order import NAN_KEY, key_of
from ..row import select_all
from ..window import Window
from .compact import compact
from .pyramid import Pyramid, build, level_size, levels_size, load_level, top_level
from .threshold import search


class Config(NamedTuple):
    max_k: int
    """Also the most groups that a level keeps."""
    group_bits: int
    """A group has `2**group_bits` members."""
    num_warps: int
    programs_per_sm: int


# Measured on an H100.
CONFIGS = (
    Config(256, 4, 4, 4),
    Config(512, 4, 8, 2),
    Config(2048, 2, 8, 2),
    Config(4096, 2, 16, 1),
    Config(8192, 2, 16, 1),
)
BUILD_TILE = tl.constexpr(2048)
BUILD_PROGRAMS_PER_SM = 16
TOP_HINT = tl.constexpr(0.4)
LOWER_HINT = tl.constexpr(0.03)
"""`search`'s hints. Below the top, a level's threshold is usually just above that of the level before."""
DOUBLES_DIVISOR = tl.constexpr(4)
DOUBLES_MARGIN = tl.constexpr(10)
"""For a low estimate of the groups that hold two of the best `k` scores. With `n` groups and random scores,
about `3 * k * k / (8 * n)` do."""

_UNSPECIALIZED = ["scores_ptr", "stride_row", "stride_column", "columns"]
_UNSPECIALIZED += ["starts_ptr", "stride_starts", "has_starts", "ends_ptr", "stride_ends", "has_ends"]


@triton.jit
def _bound(ptr: tl.tensor, given: tl.tensor, default: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A row's start or end. A run-time flag marks a missing one, which saves compiling more variants."""
    return tl.minimum(tl.maximum(tl.load(ptr, mask=given != 0, other=default), 0), columns).to(tl.int32)


@triton.jit
def _pyramid(
    row: Window, levels_ptr: tl.tensor, GROUP_BITS: tl.constexpr, VECTORIZED: tl.constexpr
) -> Pyramid:
    base = row.begin >> GROUP_BITS << GROUP_BITS
    ptr = row.ptr + base.to(tl.int64) * row.stride
    if VECTORIZED:
        ptr = tl.multiple_of(ptr, ptr.dtype.element_ty.primitive_bitwidth // 2)
    return Pyramid(ptr, row.stride, row.begin - base, row.end - base, levels_ptr)


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "splits"])
def _topk_build(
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
    splits: tl.tensor,
    MAX_K: tl.constexpr,
    GROUP_BITS: tl.constexpr,
    VECTORIZED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each of a row's `splits` programs builds the pyramid over one range of its columns."""
    wait_for_inputs(USE_PDL)
    row = (tl.program_id(0) // splits).to(tl.int64)
    begin = _bound(starts_ptr + row * stride_starts, has_starts, 0, columns)
    end = _bound(ends_ptr + row * stride_ends, has_ends, columns, columns)
    window = Window(scores_ptr + row * stride_row, stride_column, columns, begin, end)
    pyramid = _pyramid(window, scratch_ptr + row * stride_scratch + MAX_K, GROUP_BITS, VECTORIZED)
    top = top_level(pyramid.end, MAX_K << GROUP_BITS, GROUP_BITS)
    unit = tl.maximum(1 << (top * GROUP_BITS), BUILD_TILE)
    length = tl.cdiv(pyramid.end, unit * splits) * unit
    first = tl.program_id(0) % splits * length
    if first < pyramid.end:
        last = tl.minimum(first + length, pyramid.end)
        build(pyramid, top, first, last, BUILD_TILE, GROUP_BITS, VECTORIZED)


@triton.jit
def _descend(
    pyramid: Pyramid,
    top: tl.tensor,
    k: tl.tensor,
    kept_ptr: tl.tensor,
    out_ptr: tl.tensor,
    MAX_K: tl.constexpr,
    GROUP_BITS: tl.constexpr,
    VECTORIZED: tl.constexpr,
) -> None:
    """Select level by level, from the top. Each level leaves its groups in `kept_ptr` for the next.

    A search is far quicker if a range of counts will do, but when `k` is `MAX_K` there is no room for
    more than `k` groups. So a level may keep a few less than `k`, speculating that some of them hold two of
    the best scores. If a lower level then finds too few scores at or above the same threshold, the descent
    starts again without speculating.
    """
    QUADS: tl.constexpr = 1 << (GROUP_BITS - 2)
    quad = tl.arange(0, MAX_K * QUADS)
    column = quad * 4
    level, count, speculating = top + 0, k + 0, tl.cast(1, tl.int32)
    floor, ceiling = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    while level >= 0:
        members = tl.multiple_of(column, 4)[:, None] + tl.arange(0, 4)[None, :]
        scores = load_level(pyramid, level, members, GROUP_BITS, VECTORIZED)
        if level == top:
            floor, ceiling = key_of(tl.min(scores)), key_of(tl.max(scores)) + 1
        groups = level_size(pyramid.end, level, GROUP_BITS)
        doubles = tl.maximum(k * k // (DOUBLES_DIVISOR * groups) - DOUBLES_MARGIN, 0) * speculating
        min_count, max_count = tl.where(level == 0, k, k - doubles), tl.where(level == 0, k, MAX_K)
        hint = tl.where(level == top, TOP_HINT, LOWER_HINT)
        bracket = search(scores, min_count, max_count, floor, ceiling, hint)
        floor = bracket[0]
        if (floor == NAN_KEY) & (count < k):
            level, count, speculating = top + 0, k + 0, speculating * 0
            column = quad * 4
        else:
            count = tl.where(bracket[1] <= max_count, bracket[1], k)
            begin = tl.where(level == 0, pyramid.begin, 0)
            compact(scores, column - begin, bracket, count, tl.where(level == 0, out_ptr, kept_ptr))
            tl.debug_barrier()
            if level > 0:
                # Prevents a vectorized load, whose layout would need converting at every level.
                ptrs = tl.max_contiguous(kept_ptr + quad // QUADS, 1)
                group = tl.load(ptrs, mask=quad // QUADS < count, other=groups)
                column = (group << GROUP_BITS) + quad % QUADS * 4
            level -= 1


@triton.jit(do_not_specialize=[*_UNSPECIALIZED, "out_ptr", "stride_out", "rows", "k", "prebuilt"])
def _topk_large_k(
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
    prebuilt: tl.tensor,
    MAX_K: tl.constexpr,
    GROUP_BITS: tl.constexpr,
    VECTORIZED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    scratch_ptr += tl.program_id(0) * stride_scratch
    for row in tl.range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0), disable_licm=True):
        begin = _bound(starts_ptr + row * stride_starts, has_starts, 0, columns)
        end = _bound(ends_ptr + row * stride_ends, has_ends, columns, columns)
        window = Window(scores_ptr + row * stride_row, stride_column, columns, begin, end)
        pyramid = _pyramid(window, scratch_ptr + MAX_K, GROUP_BITS, VECTORIZED)
        out_row = out_ptr + row * stride_out
        if pyramid.end - pyramid.begin > k:
            top = top_level(pyramid.end, MAX_K << GROUP_BITS, GROUP_BITS)
            if prebuilt == 0:
                build(pyramid, top, 0, pyramid.end, MAX_K << GROUP_BITS, GROUP_BITS, VECTORIZED)
            _descend(pyramid, top, k, scratch_ptr.to(out_ptr.dtype), out_row, MAX_K, GROUP_BITS, VECTORIZED)
        else:
            select_all(out_row, 1, tl.arange(0, MAX_K), pyramid.end - pyramid.begin, k)


def _can_vectorize(scores: torch.Tensor) -> bool:
    """Whether every row can be loaded in aligned quads, without reading past the tensor's storage."""
    rows, columns = scores.shape
    stride_row, stride_column = scores.stride()
    aligned = scores.data_ptr() % (4 * scores.itemsize) == 0 and (rows == 1 or stride_row % 4 == 0)
    end = int(scores.storage_offset()) + (rows - 1) * stride_row + triton.cdiv(columns, 4) * 4
    return aligned and stride_column == 1 and end * scores.itemsize <= scores.untyped_storage().nbytes()


def plan(scores: torch.Tensor, k: int, bounds: Values, stride_out: int, shared: dict[str, Any]) -> Program:
    """`shared` has the arguments that describe the scores and the bounds, which both kernels take."""
    (rows, columns), device = scores.shape, scores.device
    gpu, config = describe(device), next(config for config in CONFIGS if k <= config.max_k)
    # A program's scratch holds the groups that a level keeps, and then the pyramid's levels above 0.
    levels = levels_size(columns, config.max_k << config.group_bits, config.group_bits)
    scratch_per_program = config.max_k + levels
    programs = min(rows, config.programs_per_sm * gpu.num_sms, SCRATCH_BYTES // (4 * scratch_per_program))
    prebuilt = levels > 0 and rows == programs < gpu.num_sms
    launch: Callable[..., Launch] = partial(
        Launch,
        has_starts=int(bounds["starts"] is not None),
        has_ends=int(bounds["ends"] is not None),
        stride_scratch=scratch_per_program,
        MAX_K=config.max_k,
        GROUP_BITS=config.group_bits,
        VECTORIZED=_can_vectorize(scores),
        **shared,
        **gpu.pdl_options,
    )
    inputs = ("scores", "starts", "ends", "scratch")
    select = launch(
        _topk_large_k,
        (programs,),
        device,
        (*inputs, "out"),
        stride_out=stride_out,
        rows=rows,
        k=k,
        prebuilt=int(prebuilt),
        num_warps=config.num_warps,
        enable_fp_fusion=True,  # It can change only the search's guesses, and so not the result.
        **register_limit(config.num_warps * config.programs_per_sm),
    )
    launches = [select]
    if prebuilt:
        splits = min(triton.cdiv(columns, BUILD_TILE.value), BUILD_PROGRAMS_PER_SM * gpu.num_sms // rows)
        builder = launch(_topk_build, (rows * splits,), device, inputs, splits=splits, enable_fp_fusion=False)
        launches = [builder, select]
    # A missing bound is never read, but its parameter needs an int32 pointer, so it gets a tiny buffer.
    buffers = {name: ((1,), torch.int32) for name, bound in bounds.items() if bound is None}
    return Program(launches, buffers | {"scratch": ((programs * scratch_per_program,), torch.float32)})
