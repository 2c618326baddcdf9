"""`product` for Hopper, in Gluon, for bf16 hidden states in whole slices. It writes the same bits.

Triton waits for each of the many small products. Here a step's run back to back.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..common.device import wait_for_inputs
from ..common.gluon import barrier, copy_to_shared
from .router_gemm import SLICE, STEP, TILE_EXPERTS, parts_of, store_sums, tile_at

HIDDEN_SHARED = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
WEIGHT_SHARED = tl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


class Matrix(NamedTuple):
    """A tile's rows, from this program's first column."""

    ptr: tl.tensor
    stride: tl.tensor
    first: tl.tensor
    end: tl.tensor


@gluon.constexpr_function
def _in_16_bytes(dtype: tl.dtype) -> gl.BlockedLayout:
    each = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, each], [32 * each // STEP.value, STEP.value // each], [4, 1], [1, 0])


@gluon.jit
def _step_ptrs(matrix: Matrix, ROWS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    row = gl.minimum(matrix.first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), matrix.end - 1)
    return (matrix.ptr + row.to(tl.int64) * matrix.stride)[:, None] + gl.arange(
        0, STEP, gl.SliceLayout(0, LAYOUT)
    )[None, :]


@gluon.jit
def _start_products(parts: tl.tuple, hidden: tl.tensor, acc: tl.tensor, FRESH: tl.constexpr) -> tl.tensor:
    for part in gl.static_range(len(parts)):
        acc = hopper.warpgroup_mma(
            parts[part], hidden.permute((1, 0)), acc, use_acc=part > 0 or not FRESH, is_async=True
        )
    return acc


@gluon.jit
def _one_slice(
    weight: Matrix,
    hidden: Matrix,
    zeros: tl.tensor,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """With `EARLY`, the weights are loaded while the kernel before this one still runs."""
    weight_ptrs = _step_ptrs(weight, zeros.shape[0], gl.DotOperandLayout(0, zeros.type.layout, 2))
    hidden_ptrs = _step_ptrs(hidden, zeros.shape[1], _in_16_bytes(tl.bfloat16))
    buffers = gl.allocate_shared_memory(tl.bfloat16, [2, zeros.shape[1], STEP], HIDDEN_SHARED)
    wait_for_inputs(USE_PDL and not EARLY)
    first, second = gl.load(weight_ptrs), gl.load(weight_ptrs + STEP)
    wait_for_inputs(USE_PDL and EARLY)
    for step in gl.static_range(2):
        copy_to_shared(buffers.index(step), hidden_ptrs + step * STEP)
    async_copy.commit_group()
    parts = (parts_of(first, PARTS), parts_of(second, PARTS))
    _await_copies(0)
    acc = _start_products(
        parts[1], buffers.index(1), _start_products(parts[0], buffers.index(0), zeros, True), False
    )
    return hopper.warpgroup_mma_wait(0, deps=[acc])


@gluon.jit
def _await_copies(LATER: tl.constexpr) -> None:
    async_copy.wait_group(LATER)
    barrier()
    hopper.fence_async_shared()


@gluon.jit
def _fetch(buffers: tl.tuple, ptrs: tl.tuple, step: tl.tensor, steps: tl.tensor) -> None:
    if step < steps:
        for which in gl.static_range(2):
            copy_to_shared(buffers[which].index(step % buffers[0].shape[0]), ptrs[which] + step * STEP)
    async_copy.commit_group()


@gluon.jit
def _slices(
    weight: Matrix,
    hidden: Matrix,
    zeros: tl.tensor,
    steps: tl.tensor,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    ptrs = (
        _step_ptrs(weight, zeros.shape[0], _in_16_bytes(DTYPE)),
        _step_ptrs(hidden, zeros.shape[1], _in_16_bytes(tl.bfloat16)),
    )
    buffers = (
        gl.allocate_shared_memory(DTYPE, [STAGES, zeros.shape[0], STEP], WEIGHT_SHARED),
        gl.allocate_shared_memory(tl.bfloat16, [STAGES, zeros.shape[1], STEP], HIDDEN_SHARED),
    )
    for step in gl.static_range(STAGES - 1):
        _fetch(buffers, ptrs, gl.to_tensor(step), steps)
    sums = zeros
    for first in range(0, steps, 2):
        acc = zeros
        for half in gl.static_range(2):
            stage = (first + half) % STAGES
            _await_copies(STAGES - 2)
            parts = parts_of(
                buffers[0].index(stage).load(gl.DotOperandLayout(0, zeros.type.layout, 2)), PARTS
            )
            started = _start_products(parts, buffers[1].index(stage), acc, half == 0)
            _fetch(buffers, ptrs, first + half + STAGES - 1, steps)
            acc = hopper.warpgroup_mma_wait(0, deps=[started])
        sums += acc
    return sums


@gluon.jit(do_not_specialize=["tokens"])
def _gate_sm90(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: tl.tensor,
    stride_token: tl.tensor,
    stride_expert: tl.tensor,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 3 if weight_ptr.dtype.element_ty == tl.float32 else 1
    MMA: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_TOKENS, 16])
    first_expert, first_token = tile_at(EXPERTS, TILE_TOKENS)
    begin, zeros = gl.program_id(1) * SPAN, gl.zeros([TILE_EXPERTS, TILE_TOKENS], tl.float32, MMA)
    weight = Matrix(weight_ptr + begin, stride_expert, first_expert, EXPERTS)
    hidden = Matrix(hidden_ptr + begin, stride_token, first_token, tokens)
    if SPAN == SLICE:
        sums = _one_slice(weight, hidden, zeros, PARTS, EARLY, USE_PDL)
    else:
        wait_for_inputs(USE_PDL)
        sums = _slices(weight, hidden, zeros, gl.minimum(SPAN, HIDDEN - begin) // STEP, PARTS, STAGES)
    expert = first_expert + gl.arange(0, TILE_EXPERTS, gl.SliceLayout(1, MMA))
    token = first_token + gl.arange(0, TILE_TOKENS, gl.SliceLayout(0, MMA))
    store_sums(sums_ptr, sums, expert, token, tokens, WIDTH)
