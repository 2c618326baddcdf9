"""What the kernels for Hopper share: layouts, the warp-group MMA, and packed loads."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from .tensors import DIM, Cache

MMA = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
OPERAND = tl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
ROW = tl.constexpr(gl.SliceLayout(1, MMA.value))
MEMORY = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SHARED = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
_WIDEN = tl.constexpr(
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


@gluon.jit
def mma(a: tl.tensor, b: tl.tensor, acc: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    return hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(a, b, acc, use_acc=ADD, is_async=True)])


@gluon.jit
def as_words(cache: Cache) -> Cache:
    """The cache as int32 words. Packed values share a register until they are used."""
    EACH: tl.constexpr = 32 // cache.ptr.dtype.element_ty.primitive_bitwidth
    return Cache(
        cache.ptr.to(tl.pointer_type(tl.int32)), cache.stride_page // EACH, cache.stride_slot // EACH, 1
    )


@gluon.constexpr_function
def _rows_of(shape: list[int]) -> list[int]:
    return [*shape[:-1], DIM.value]


@gluon.jit
def widened(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Unpack words of `DTYPE` values. fp8 is widened to fp16."""
    if DTYPE.primitive_bitwidth == 8:
        a, b, c, d = gl.inline_asm_elementwise(
            _WIDEN,
            "=h,=h,=h,=h,r",
            [words],
            (tl.float16, tl.float16, tl.float16, tl.float16),
            is_pure=True,
            pack=1,
        )
        values = gl.join(gl.join(a, c), gl.join(b, d))
    else:
        a, b = gl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=True, pack=1
        )
        values = gl.join(a, b).to(DTYPE, bitcast=True)
    return values.reshape(_rows_of(words.shape))
