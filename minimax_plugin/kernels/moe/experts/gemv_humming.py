"""A GEMV thread's products in Humming's layout, where its chunk is four columns of eight rows.

Both functions give `[THREADS, 8]` in fp32. `formats/humming.py` says which bits hold which row and column.
"""

import triton
import triton.language as tl

from .matrix import decode_scales, unpack, unpack_e2m1, unpack_e4m3

HUMMING_ROWS = tl.constexpr(8)
PEAK_EXPONENT = tl.constexpr(4)
MAX_FP16_TILES = tl.constexpr(8)
"""With activations under `2 ** (PEAK_EXPONENT + 1)`, this many tiles' scaled sums cannot overflow fp16."""


@triton.jit
def mxfp8_sums(tile: tl.tuple, x: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """A word holds one row."""
    words, scales = tile
    first, second = unpack(words[0], None, W), unpack(words[1], None, W)
    x = (x[0][:, None], x[1][:, None], x[2][:, None], x[3][:, None])
    low = first[0] * x[0] + first[2] * x[1] + first[1] * x[2] + first[3] * x[3]
    high = second[0] * x[0] + second[2] * x[1] + second[1] * x[2] + second[3] * x[3]
    sums = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (low.shape[0], HUMMING_ROWS))
    both = _words_of(scales[0])
    return sums * decode_scales(_by_row((both & 255, both >> 8 & 255, both >> 16 & 255, both >> 24 & 255)), W)


@triton.jit
def nvfp4_sums(tiles: tl.tuple, inputs: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """Over several tiles. A word holds two rows.

    Here the arithmetic takes longer than the loads. So a thread's few products are scaled and summed in fp16,
    two rows to an instruction, which errs by under 0.001. Its activations are first scaled by a power of two,
    so that nothing overflows and nothing that matters underflows.
    """
    tl.static_assert(len(tiles) <= MAX_FP16_TILES)
    peak = tl.abs(inputs[0][0])
    for index in tl.static_range(1, 4 * len(tiles)):
        peak = tl.maximum(peak, tl.abs(inputs[index // 4][index % 4]))
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) & 0x7F800000) - (PEAK_EXPONENT << 23), 1 << 23)
    inverse = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    total = tl.zeros((peak.shape[0], HUMMING_ROWS), tl.float16)
    for step in tl.static_range(len(tiles)):
        words, scales = tiles[step]
        values, x = unpack_e2m1(words[0], W.has_cvt), inputs[step]
        sums = tl.join(values[0], values[2]) * _as_fp16(x[0] * inverse)
        sums += tl.join(values[4], values[6]) * _as_fp16(x[1] * inverse)
        sums += tl.join(values[1], values[3]) * _as_fp16(x[2] * inverse)
        sums += tl.join(values[5], values[7]) * _as_fp16(x[3] * inverse)
        total += tl.reshape(sums, total.shape) * _by_row(unpack_e4m3(_words_of(scales[0]), W.has_cvt))
    return total.to(tl.float32) * exponent.to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _as_fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16)[:, None, None]


@triton.jit
def _words_of(scales: tl.tensor) -> tl.tensor:
    """`[THREADS, 2]`, from the int64 that holds a thread's eight scales."""
    return tl.join(scales.to(tl.int32), (scales >> 32).to(tl.int32))


@triton.jit
def _by_row(each_byte: tl.tuple) -> tl.tensor:
    """`[THREADS, 8]`, from a value for each of the four bytes of those two words."""
    joined = tl.join(tl.join(each_byte[0], each_byte[2]), tl.join(each_byte[1], each_byte[3]))
    return tl.reshape(joined, (joined.shape[0], HUMMING_ROWS))
