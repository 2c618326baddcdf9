"""The piece of a matrix that a GEMV program loads at once, and its product with the activations.

A program computes `ROWS` outputs. Their inputs are cut into chunks, and a tile holds one chunk in each
thread, so a thread multiplies and scales its chunk without talking to another. Every tensor here has an axis
of `THREADS`, and all its other axes lie in registers.

| Layout | A program's rows | A chunk's columns |
|---|---|---|
| a checkpoint's | adjacent | the 8, 16 or 32 that fill 16 bytes |
| Humming's | 8 that lie 8 apart | the 4 of one lane's MMA fragment (see `formats/humming.py`) |
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .matrix import Matrix, decode_scales, scale_ptrs, unpack, unpack_16_bits, unpack_e4m3

HUMMING_ROWS = tl.constexpr(8)


class Weights(NamedTuple):
    values_ptr: tl.tensor
    scales_ptr: tl.tensor


def chunks_per_row(matrix: Matrix) -> int:
    return matrix.columns // (4 if matrix.layout == "humming" else 4 * matrix.values_per_word)


@triton.jit
def rows_of(block: tl.tensor, ROWS: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The first of a program's rows, and all of them."""
    if W.layout == "humming":
        first = block // 8 * 64 + block % 8
        return first, first + 8 * tl.arange(0, ROWS)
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
    vector, words, scales = tl.arange(0, 4), (), ()
    if W.layout == "humming":
        LANE_WORDS: tl.constexpr = 32 // W.values_per_word
        lanes_before = first_row // 64 * 32 + first_row % 8 * 4
        words_ptr += chunk // 4 * W.stride_row + (lanes_before + chunk % 4) * LANE_WORDS
        for first in tl.static_range(0, LANE_WORDS, 4):
            words += (_load(words_ptr[:, None] + first + vector, live, True),)
        scales_ptr = weights.scales_ptr.to(tl.pointer_type(tl.int64)) + first_row // 64 * 8 + first_row % 8
        scales_ptr += expert.to(tl.int64) * (W.scale_strides[0] // 8)
        scales += (
            _load(scales_ptr + chunk // (W.block_columns // 4) * (W.scale_strides[1] // 8), live, False),
        )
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
def load_inputs(ptr: tl.tensor, chunk: tl.tensor, live: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The 16-bit activations for a chunk's columns, as one tensor of words for each two columns."""
    words_ptr = ptr.to(tl.pointer_type(tl.int32))
    if W.layout == "humming":
        words_ptr += chunk // 4 * 8 + chunk % 4
        return _load(words_ptr, live, False), _load(words_ptr + 4, live, False)
    else:
        WORDS: tl.constexpr = 2 * W.values_per_word
        words, words_ptr = (), words_ptr + chunk * WORDS
        for first in tl.static_range(0, WORDS, 4):
            words += _unbind(_load(words_ptr[:, None] + first + tl.arange(0, 4), live, True))
        return words


@triton.jit
def unpack_inputs(words: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    values = ()
    for index in tl.static_range(len(words)):
        values += unpack_16_bits(words[index], DTYPE)
    return values


@triton.jit
def accumulate(
    acc: tl.tensor, tile: tl.tuple, x: tl.tuple, DTYPE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """Add each thread's products to `acc`, which is `[ROWS, THREADS]`. `DTYPE` is a plain matrix's."""
    words, scales = tile
    if W.layout == "humming":
        return acc + tl.trans(_humming_sums(words, x, W) * _humming_scales(scales[0], W))
    else:
        values, vector = (), _unbind(words[0])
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
def _humming_sums(words: tl.tuple, x: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """`[THREADS, 8]`, with the sum of the four products of each row."""
    first = unpack(words[0], None, W)
    if W.format == "nvfp4":  # A word holds two rows.
        even = _fragment_sum(first[0], first[4], first[1], first[5], x)
        odd = _fragment_sum(first[2], first[6], first[3], first[7], x)
        sums = tl.join(even, odd)
    else:  # A word holds one row.
        second = unpack(words[1], None, W)
        low = _fragment_sum(first[0], first[2], first[1], first[3], x)
        high = _fragment_sum(second[0], second[2], second[1], second[3], x)
        sums = tl.permute(tl.join(low, high), (0, 2, 1))
    return tl.reshape(sums, (sums.shape[0], HUMMING_ROWS))


@triton.jit
def _fragment_sum(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, x: tl.tuple) -> tl.tensor:
    return a * x[0][:, None] + b * x[1][:, None] + c * x[2][:, None] + d * x[3][:, None]


@triton.jit
def _humming_scales(packed: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """`[THREADS, 8]`, from the eight bytes of an int64."""
    words = tl.join(packed.to(tl.int32), (packed >> 32).to(tl.int32))
    if W.format == "nvfp4":
        a, b, c, d = unpack_e4m3(words, W.has_cvt)
    else:
        a, b = decode_scales(words & 255, W), decode_scales(words >> 8 & 255, W)
        c, d = decode_scales(words >> 16 & 255, W), decode_scales(words >> 24 & 255, W)
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (packed.shape[0], HUMMING_ROWS))


@triton.jit
def fold_rows(acc: tl.tensor) -> tl.tensor:
    """Partial sums `[THREADS / ROWS, ROWS]` of `acc`, with one in each thread.

    Each step adds neighbouring threads' sums and leaves each with half of the rows. That takes a quarter of
    the shuffles of summing every row in every thread.
    """
    return _fold(acc[:, :, None])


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
