"""`router_gemm` for Hopper, in Gluon. It gives the same bits, for bf16 hidden states of whole slices.

Triton waits for each of the many small MMAs. Here, those of one block of K are issued back to back.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..common.device import wait_for_inputs
from ..common.gluon import barrier, copy_to_shared
from .router_gemm import BLOCK_EXPERTS, BLOCK_K, SLICE_K, split_to_bf16, store_partials, tile_origin

HIDDEN_SHARED = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
WEIGHT_SHARED = tl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))


class Matrix(NamedTuple):
    """It has `end` rows, and the tile's start at `first`. `ptr` is at this split's first column."""

    ptr: tl.tensor
    stride: tl.tensor
    first: tl.tensor
    end: tl.tensor


@gluon.constexpr_function
def _copy_layout(dtype: tl.dtype) -> gl.BlockedLayout:
    """Each thread copies 16 adjacent bytes."""
    each = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, each], [32 * each // BLOCK_K.value, BLOCK_K.value // each], [4, 1], [1, 0])


@gluon.jit
def _block_ptrs(matrix: Matrix, ROWS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    row = gl.minimum(matrix.first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), matrix.end - 1)
    row_ptrs = (matrix.ptr + row.to(tl.int64) * matrix.stride)[:, None]
    return row_ptrs + gl.arange(0, BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _issue_mmas(parts: tl.tuple, hidden: tl.tensor, acc: tl.tensor, FRESH: tl.constexpr) -> tl.tensor:
    """One asynchronous MMA for each bf16 part of the weights. With `FRESH`, the sum starts from zero."""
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
    EARLY_WEIGHT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """A split of one slice. With `EARLY_WEIGHT`, the weights load while the previous kernel still runs."""
    weight_ptrs = _block_ptrs(weight, zeros.shape[0], gl.DotOperandLayout(0, zeros.type.layout, 2))
    hidden_ptrs = _block_ptrs(hidden, zeros.shape[1], _copy_layout(tl.bfloat16))
    buffers = gl.allocate_shared_memory(tl.bfloat16, [2, zeros.shape[1], BLOCK_K], HIDDEN_SHARED)
    wait_for_inputs(USE_PDL and not EARLY_WEIGHT)
    first, second = gl.load(weight_ptrs), gl.load(weight_ptrs + BLOCK_K)
    wait_for_inputs(USE_PDL and EARLY_WEIGHT)
    for step in gl.static_range(2):
        copy_to_shared(buffers.index(step), hidden_ptrs + step * BLOCK_K)
    async_copy.commit_group()
    parts = (split_to_bf16(first, PARTS), split_to_bf16(second, PARTS))
    _wait_for_copies(0)
    acc = _issue_mmas(parts[0], buffers.index(0), zeros, True)
    acc = _issue_mmas(parts[1], buffers.index(1), acc, False)
    return hopper.warpgroup_mma_wait(0, deps=[acc])


@gluon.jit
def _wait_for_copies(PENDING: tl.constexpr) -> None:
    async_copy.wait_group(PENDING)
    barrier()
    hopper.fence_async_shared()


@gluon.jit
def _prefetch(buffers: tl.tuple, ptrs: tl.tuple, step: tl.tensor, steps: tl.tensor) -> None:
    if step < steps:
        for which in gl.static_range(2):
            copy_to_shared(buffers[which].index(step % buffers[0].shape[0]), ptrs[which] + step * BLOCK_K)
    async_copy.commit_group()


@gluon.jit
def _many_slices(
    weight: Matrix,
    hidden: Matrix,
    zeros: tl.tensor,
    steps: tl.tensor,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """A split of several slices, each of two steps, through a pipeline of `STAGES` buffers."""
    DTYPE: tl.constexpr = weight.ptr.dtype.element_ty
    ptrs = (
        _block_ptrs(weight, zeros.shape[0], _copy_layout(DTYPE)),
        _block_ptrs(hidden, zeros.shape[1], _copy_layout(tl.bfloat16)),
    )
    buffers = (
        gl.allocate_shared_memory(DTYPE, [STAGES, zeros.shape[0], BLOCK_K], WEIGHT_SHARED),
        gl.allocate_shared_memory(tl.bfloat16, [STAGES, zeros.shape[1], BLOCK_K], HIDDEN_SHARED),
    )
    for step in gl.static_range(STAGES - 1):
        _prefetch(buffers, ptrs, gl.to_tensor(step), steps)
    sums = zeros
    for first in range(0, steps, 2):
        acc = zeros
        for half in gl.static_range(2):
            stage = (first + half) % STAGES
            _wait_for_copies(STAGES - 2)
            parts = split_to_bf16(
                buffers[0].index(stage).load(gl.DotOperandLayout(0, zeros.type.layout, 2)), PARTS
            )
            pending = _issue_mmas(parts, buffers[1].index(stage), acc, half == 0)
            _prefetch(buffers, ptrs, first + half + STAGES - 1, steps)
            acc = hopper.warpgroup_mma_wait(0, deps=[pending])
        sums += acc
    return sums


@gluon.jit(do_not_specialize=["tokens"])
def _gate_gemm_sm90(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    stride_token: tl.tensor,
    stride_expert: tl.tensor,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY_WEIGHT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 3 if weight_ptr.dtype.element_ty == tl.float32 else 1
    MMA: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_TOKENS, 16])
    first_expert, first_token = tile_origin(EXPERTS, BLOCK_TOKENS)
    begin, zeros = gl.program_id(1) * K_PER_SPLIT, gl.zeros([BLOCK_EXPERTS, BLOCK_TOKENS], tl.float32, MMA)
    weight = Matrix(weight_ptr + begin, stride_expert, first_expert, EXPERTS)
    hidden = Matrix(hidden_ptr + begin, stride_token, first_token, tokens)
    if K_PER_SPLIT == SLICE_K:
        sums = _one_slice(weight, hidden, zeros, PARTS, EARLY_WEIGHT, USE_PDL)
    else:
        wait_for_inputs(USE_PDL)
        sums = _many_slices(
            weight, hidden, zeros, gl.minimum(K_PER_SPLIT, HIDDEN - begin) // BLOCK_K, PARTS, STAGES
        )
    expert = first_expert + gl.arange(0, BLOCK_EXPERTS, gl.SliceLayout(1, MMA))
    token = first_token + gl.arange(0, BLOCK_TOKENS, gl.SliceLayout(0, MMA))
    store_partials(partials_ptr, sums, expert, token, tokens, EXPERTS_PAD)
