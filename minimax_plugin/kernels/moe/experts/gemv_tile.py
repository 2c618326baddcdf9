"""The piece of a matrix that a GEMV program loads at once, and its product with the activations.

A program computes `ROWS` outputs. Their inputs are cut into chunks, and a tile holds one chunk in each
thread, so a thread multiplies and scales its chunk without talking to another. Every tensor here has an axis
of `THREADS`, and all its other axes lie in registers.

In a checkpoint's layout, a chunk is the 8, 16 or 32 columns that fill 16 bytes, in all of the program's rows.
In Humming's (see `formats/humming.py`), it is one lane's fragments: 4 columns of 8 rows that lie 8 apart.
Four lanes, a quad, cover 16 columns of those rows, and a program takes `ROWS / 8` adjacent quads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .gemv_humming import HUMMING_ROWS, mxfp8_sums, nvfp4_sums
from .matrix import Matrix, decode_scales, scale_ptrs, unpack, unpack_16_bits


class Weights(NamedTuple):
    values_ptr: tl.tensor
    scales_ptr: tl.tensor


def count_chunks(matrix: Matrix, rows: int) -> int:
    """The chunks in a program's rows of one expert."""
    if matrix.layout == "humming":
        return matrix.columns * rows // 32
    return matrix.columns // (4 * matrix.values_per_word)


@triton.jit
def rows_of(block: tl.tensor, ROWS: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The first of a program's rows, and all of them."""
    if W.layout == "humming":
        QUADS: tl.constexpr = ROWS // HUMMING_ROWS
        first, index = block * QUADS // 8 * 64 + block * QUADS % 8, tl.arange(0, ROWS)
        return first, first + index // QUADS * 8 + index % QUADS
    else:
        return block * ROWS, block * ROWS + tl.arange(0, ROWS)


@triton.jit
def _unbind(x: tl.tensor) -> tl.tuple:
    """The four slices along the last axis."""
    if len(x.shape) == 2:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], 2, 2)))
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _load(ptrs: tl.tensor, live: tl.tensor, VECTOR: tl.constexpr, EVICT: tl.constexpr = "") -> tl.tensor:
    """`live` says which threads have a chunk, if not all. With `VECTOR`, the threads' axis is not last."""
    if live is None:
        return tl.load(ptrs, eviction_policy=EVICT)
    else:
        return tl.load(ptrs, mask=live[:, None] if VECTOR else live, other=0, eviction_policy=EVICT)


@triton.jit
def load_tile(
    weights: Weights,
    expert: tl.tensor,
    first_row: tl.tensor,
    chunk: tl.tensor,
    live: tl.tensor,
    ROWS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """The words and the scales, as they are stored. `expert` is one for all threads, or one for each."""
    words_ptr = weights.values_ptr.to(tl.pointer_type(tl.int32)) + expert.to(tl.int64) * W.stride_expert
    vector = tl.arange(0, 4)
    words: tl.tuple = ()
    scales: tl.tuple = ()
    if W.layout == "humming":
        LANE_WORDS: tl.constexpr = 32 // W.values_per_word
        tile, lane = chunk // (ROWS // 2), chunk % (ROWS // 2)
        quads_before = first_row // 64 * 8 + first_row % 8
        words_ptr += tile * W.stride_row + (4 * quads_before + lane) * LANE_WORDS
        for first in tl.static_range(0, LANE_WORDS, 4):
            words += (_load(words_ptr[:, None] + first + vector, live, True),)
        scales_ptr = weights.scales_ptr.to(tl.pointer_type(tl.int64)) + quads_before
        scales_ptr += expert.to(tl.int64) * (W.scale_strides[0] // 8)
        scales_ptr += tile // (W.block_columns // 16) * (W.scale_strides[1] // 8) + lane // 4
        scales += (_load(scales_ptr, live, False),)
    else:
        COLUMNS: tl.constexpr = 4 * W.values_per_word
        row = first_row + tl.arange(0, ROWS)[:, None]
        row_ptrs = (words_ptr + chunk * 4)[None, :] + row.to(tl.int64) * W.stride_row
        words += (_load(row_ptrs[:, :, None] + vector, live, True, "evict_first"),)
        if W.format != "plain":
            scales_ptr = weights.scales_ptr
            if W.format != "fp8_block":
                scales_ptr = scales_ptr.to(tl.pointer_type(tl.uint8))
            for first in tl.static_range(0, COLUMNS, W.block_columns):
                ptrs = scale_ptrs(scales_ptr, expert, first_row, chunk * COLUMNS + first, W)[None, :]
                if W.block_rows < ROWS:
                    ptrs += tl.arange(0, ROWS)[:, None] // W.block_rows * W.scale_strides[1]
                scales += (_load(ptrs, live, False),)
    return words, scales


@triton.jit
def load_inputs(
    ptr: tl.tensor, chunk: tl.tensor, live: tl.tensor, ROWS: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """The 16-bit activations for a chunk's columns, as one tensor of words for each two columns."""
    words_ptr = ptr.to(tl.pointer_type(tl.int32))
    if W.layout == "humming":
        words_ptr += chunk // (ROWS // 2) * 8 + chunk % 4
        return _load(words_ptr, live, False), _load(words_ptr + 4, live, False)
    else:
        WORDS: tl.constexpr = 2 * W.values_per_word
        words_ptr = words_ptr + chunk * WORDS
        words: tl.tuple = ()
        for first in tl.static_range(0, WORDS, 4):
            words += _unbind(_load(words_ptr[:, None] + first + tl.arange(0, 4), live, True))
        return words


@triton.jit
def zero_sums(ROWS: tl.constexpr, THREADS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """A sum for each row that a thread works on."""
    return tl.zeros((HUMMING_ROWS if W.layout == "humming" else ROWS, THREADS), tl.float32)


@triton.jit
def unpack_inputs(steps: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """For each result of `load_inputs`, one fp32 tensor for each column."""
    unpacked: tl.tuple = ()
    for step in tl.static_range(len(steps)):
        values: tl.tuple = ()
        for index in tl.static_range(len(steps[step])):
            values += unpack_16_bits(steps[step][index], DTYPE)
        unpacked += (values,)
    return unpacked


@triton.jit
def accumulate(
    acc: tl.tensor, tiles: tl.tuple, inputs: tl.tuple, DTYPE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """Add each tile times its inputs to `acc`, which began as `zero_sums`. `DTYPE` is a plain matrix's."""
    if W.layout == "humming" and W.format == "nvfp4":
        acc += tl.trans(nvfp4_sums(tiles, inputs, W))
    else:
        for step in tl.static_range(len(tiles)):
            if W.layout == "humming":
                acc += tl.trans(mxfp8_sums(tiles[step], inputs[step], W))
            else:
                acc = _add_products(acc, tiles[step], inputs[step], DTYPE, W)
    return acc


@triton.jit
def _add_products(
    acc: tl.tensor, tile: tl.tuple, x: tl.tuple, DTYPE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    words, scales = tile
    vector = _unbind(words[0])
    values: tl.tuple = ()
    for index in tl.static_range(4):
        values += unpack(vector[index], DTYPE, W)
    if W.format == "plain":
        for index in tl.static_range(len(x)):
            acc += values[index] * x[index]
    else:
        GROUP: tl.constexpr = len(x) // len(scales)
        for group in tl.static_range(len(scales)):
            total = values[group * GROUP] * x[group * GROUP]
            for index in tl.static_range(group * GROUP + 1, (group + 1) * GROUP):
                total += values[index] * x[index]
            acc += total * decode_scales(scales[group], W)
    return acc


@triton.jit
def fold_rows(acc: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Partial sums `[THREADS / ROWS, ROWS]` of `acc`, with one in each thread.

    Each step adds neighbouring threads' sums and leaves each with half of the rows. That takes a quarter of
    the shuffles of summing every row in every thread.
    """
    OWN: tl.constexpr = acc.shape[0]
    QUADS: tl.constexpr = ROWS // OWN
    if QUADS == 1:
        return _fold(acc[:, :, None])
    else:  # In Humming's layout, neighbouring quads of threads hold other rows.
        by_quad = tl.permute(tl.reshape(acc, (OWN, acc.shape[1] // (4 * QUADS), QUADS, 4)), (0, 1, 3, 2))
        return _fold(tl.reshape(by_quad, (OWN, acc.shape[1] // QUADS, QUADS)))


@triton.jit
def _fold(acc: tl.tensor) -> tl.tensor:
    """The axes are the rows in registers, the threads still to be summed, and the rows across threads."""
    ROWS: tl.constexpr = acc.shape[0] // 2
    THREADS: tl.constexpr = acc.shape[1] // 2
    FOLDED: tl.constexpr = acc.shape[2]
    if ROWS == 0:
        return tl.reshape(acc, (acc.shape[1], FOLDED))
    else:
        even, odd = tl.split(tl.permute(tl.reshape(acc, (ROWS, 2, THREADS, 2, FOLDED)), (0, 2, 3, 4, 1)))
        keeps_even = tl.arange(0, 2)[None, None, :, None] == 0
        kept = tl.where(keeps_even, tl.sum(even, 2, keep_dims=True), tl.sum(odd, 2, keep_dims=True))
        return _fold(tl.reshape(kept, (ROWS, THREADS, 2 * FOLDED)))
