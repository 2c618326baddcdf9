"""The layouts of one warp group's 64 rows on Hopper, and their product with a block."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

ROWS = tl.constexpr(64)
MMA = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
OPERAND = tl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
ROW = tl.constexpr(gl.SliceLayout(1, MMA.value))
MEMORY = tl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SHARED = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))


@gluon.jit
def product(a: tl.tensor, b: tl.tensor, acc: tl.tensor, ADD: tl.constexpr) -> tl.tensor:
    return hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(a, b, acc, use_acc=ADD, is_async=True)])
