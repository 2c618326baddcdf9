"""A stack of expert matrices as the kernels see it, and its packed values as fp32.

The kernels load weights as int32 words, whose values share a register until they are used.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....formats import stacked
from ...common.device import widen

INTERLEAVE = tl.constexpr(stacked.INTERLEAVE)
E2M1_FACTOR = tl.constexpr(64.0)
"""`unpack` gives 4-bit values divided by this, which the kernels make up for in the global scale."""
_CONVERT_E4M3 = tl.constexpr(
    """{
    .reg .b16 first, second;
    .reg .b32 pair;
    mov.b32 {first, second}, $4;
    cvt.rn.f16x2.e4m3x2 pair, first;
    mov.b32 {$0, $1}, pair;
    cvt.rn.f16x2.e4m3x2 pair, second;
    mov.b32 {$2, $3}, pair;
    }"""
)


class Matrix(NamedTuple):
    """All that is fixed about `w13` or `w2`. A kernel takes it as one constant."""

    format: str
    layout: str
    experts: int
    rows: int
    columns: int
    values_per_word: int
    stride_expert: int
    stride_row: int
    """In words, like `stride_expert`. In Humming's layout it leads to the next 16 columns instead."""
    scale_strides: tuple[int, ...]
    block_rows: int
    block_columns: int
    """With `block_rows`, the size of the block that shares a scale."""
    global_scale_strides: tuple[int, ...]
    has_cvt: bool
    """Whether the GPU has an instruction that converts e4m3."""


@triton.jit
def gate_and_up_rows(column: tl.tensor, W13: tl.constexpr) -> tl.tuple:
    """The two rows of `w13` that give this column of the activations."""
    if W13.layout == "interleaved_32":
        up = column + column // INTERLEAVE * INTERLEAVE
        return up + INTERLEAVE, up
    elif W13.layout == "up_gate":
        return column + W13.rows // 2, column
    else:
        return column, column + W13.rows // 2


@triton.jit
def global_scale(ptr: tl.tensor, expert: tl.tensor, HALF: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """NVFP4's scale for a whole matrix, or 1. `HALF` is 1 for up, and 0 for gate and for `w2`."""
    if ptr is None:
        return 1.0
    else:
        offset = expert * W.global_scale_strides[0] + HALF * W.global_scale_strides[-1]
        return widen(tl.load(ptr + offset)) * E2M1_FACTOR


@triton.jit
def scale_ptrs(
    ptr: tl.tensor, expert: tl.tensor, row: tl.tensor, column: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """To the scales of these weights, in any layout but Humming's."""
    within = row // W.block_rows * W.scale_strides[1] + column // W.block_columns * W.scale_strides[2]
    return ptr + expert.to(tl.int64) * W.scale_strides[0] + within


@triton.jit
def decode_scales(stored: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """As fp32, from fp32 or from bytes."""
    if W.format == "mxfp8":
        return (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif W.format == "nvfp4":
        return unpack_e4m3(stored.to(tl.int32), W.has_cvt)[0].to(tl.float32)
    else:
        return stored


@triton.jit
def unpack(words: tl.tensor, DTYPE: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """One fp32 tensor for each value of a word, from the lowest bits up. `DTYPE` is a plain matrix's."""
    if W.format == "plain":
        return unpack_16_bits(words, DTYPE)
    elif W.format == "nvfp4":
        return _to_fp32(unpack_e2m1(words, W.has_cvt))
    else:
        return _to_fp32(unpack_e4m3(words, W.has_cvt))


@triton.jit
def unpack_16_bits(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if DTYPE == tl.bfloat16:
        return (words << 16).to(tl.float32, bitcast=True), (words >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        return _to_fp32(_halves(words))


@triton.jit
def unpack_e2m1(words: tl.tensor, HAS_CVT: tl.constexpr) -> tl.tuple:
    """In fp16. Each e2m1 moves into a byte whose e4m3 value is a 64th of it, subnormals included."""
    bits = words.to(tl.uint32, bitcast=True)
    even = unpack_e4m3((bits << 4 & 0x80808080) | (bits << 2 & 0x1C1C1C1C), HAS_CVT)
    odd = unpack_e4m3((bits & 0x80808080) | (bits >> 2 & 0x1C1C1C1C), HAS_CVT)
    return even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]


@triton.jit
def unpack_e4m3(words: tl.tensor, HAS_CVT: tl.constexpr) -> tl.tuple:
    """In fp16."""
    if HAS_CVT:
        a, b, c, d = tl.inline_asm_elementwise(
            _CONVERT_E4M3,
            "=h,=h,=h,=h,r",
            [words],
            (tl.float16, tl.float16, tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
        return a, b, c, d
    else:
        bits = words.to(tl.uint32, bitcast=True)
        even, odd = _odd_bytes_as_e4m3(bits << 8), _odd_bytes_as_e4m3(bits)
        return even[0], odd[0], even[1], odd[1]


@triton.jit
def _odd_bytes_as_e4m3(bits: tl.tensor) -> tl.tuple:
    """Shifted by one bit, an e4m3 is an fp16 of a 256th of its value. Only its NaN carries into bit 14."""
    magnitudes = (bits & 0x7F007F00) >> 1
    low, high = _halves((bits & 0x80008000) | magnitudes | (magnitudes + 0x00800080 & 0x40004000))
    return low * 256.0, high * 256.0


@triton.jit
def _halves(words: tl.tensor) -> tl.tuple:
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True), high.to(tl.float16, bitcast=True)


@triton.jit
def _to_fp32(values: tl.tuple) -> tl.tuple:
    wide: tl.tuple = ()
    for index in tl.static_range(len(values)):
        wide += (values[index].to(tl.float32),)
    return wide
