"""The grouped GEMMs of `fp8_block` for Hopper, in Gluon.

Both kernels are persistent and warp-specialized. An item of work is a tile of 128 sorted rows times two
blocks of 128 weight rows: gate's and up's, or two adjacent ones of `w2`. A producer warp group gathers the
tile's inputs with `cp.async` and loads the weights with TMA, into a ring of shared-memory buffers. Two
consumer warp groups each own 64 rows. While one scales and adds a product, the other uses the tensor cores.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ....runtime.launch import Address
from ...common.device import wait_for_inputs
from ...common.gluon import barrier, copy_to_shared, tma_to_shared
from ..activation import activate
from .matrix import Matrix, gate_and_up_rows, scale_ptrs
from .rows import quantize_rows
from .sort import count_tiles, read_tile
from .workspace import Offsets, region

BLOCK = tl.constexpr(128)
"""A tile's rows, and both sides of a block of weights."""
ROWS = tl.constexpr(64)
"""Of one consumer."""
STAGES = tl.constexpr(4)
CONSUMER_REGISTERS = tl.constexpr(232)
"""For each consumer thread, of which 192 hold its two sums and one product. The producer gets the rest."""
PRODUCER_THREADS = tl.constexpr(128)
SHARED = tl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))
MMA = tl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
MMA_ROWS = tl.constexpr(gl.SliceLayout(1, MMA.value))
FRAGMENTS = tl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 32], [0, 64], [8, 0]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 128],
    )
)
"""`MMA` with each 32 columns reordered, so that the eight that a thread holds are adjacent."""


class Work(NamedTuple):
    tiles_ptr: tl.tensor
    tokens_ptr: tl.tensor
    inputs_ptr: tl.tensor
    input_scales_ptr: tl.tensor
    weights_desc: tl.tensor
    weight_scales_ptr: tl.tensor
    out_ptr: tl.tensor
    out_scales_ptr: tl.tensor


class Ring(NamedTuple):
    inputs: tl.tensor
    weights: tl.tensor  # Two blocks a stage.
    scales: tl.tensor  # Three a stage for each row: its input's, and those of the two blocks of weights.
    full: tl.tensor
    empty: tl.tensor


@gluon.jit
def _input_rows(
    work: Work, first: tl.tensor, count: tl.tensor, LAYOUT: tl.constexpr, UP: tl.constexpr
) -> tl.tensor:
    """Past the tile's end, its last row is repeated."""
    row = first + gl.minimum(gl.arange(0, BLOCK, LAYOUT), count - 1)
    if UP:
        row = gl.load(work.tokens_ptr + row)
    return row


@gluon.jit
def _produce(work: Work, ring: Ring, W: tl.constexpr, UP: tl.constexpr) -> None:
    LOADS: tl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    SCALES: tl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    BLOCKS: tl.constexpr = W.rows // (2 * BLOCK)
    step, each_row = 0, gl.zeros([BLOCK], tl.int32, SCALES)
    for item in range(gl.program_id(0), count_tiles(work.tiles_ptr) * BLOCKS, gl.num_programs(0)):
        expert, first, count = read_tile(work.tiles_ptr, item // BLOCKS)
        if UP:
            weight_rows = gate_and_up_rows(item % BLOCKS * BLOCK, W)
        else:
            weight_rows = (item % BLOCKS * 2 * BLOCK, item % BLOCKS * 2 * BLOCK + BLOCK)
        row = _input_rows(work, first, count, gl.SliceLayout(1, LOADS), UP)[:, None]
        inside = gl.arange(0, BLOCK, gl.SliceLayout(1, LOADS))[:, None] < count
        scale_row = _input_rows(work, first, count, SCALES, UP)
        for column in range(0, W.columns, BLOCK):
            stage = step % STAGES
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), step // STAGES & 1 ^ 1)
            mbarrier.expect(full, 2 * BLOCK * BLOCK)
            for which in gl.static_range(2):
                origin = [expert * W.rows + weight_rows[which], column]
                tma_to_shared(work.weights_desc, origin, full, ring.weights.index(2 * stage + which))
            columns = column + gl.arange(0, BLOCK, gl.SliceLayout(0, LOADS))[None, :]
            copy_to_shared(
                ring.inputs.index(stage), work.inputs_ptr + columns + row.to(tl.int64) * W.columns, inside
            )
            input_scales = work.input_scales_ptr + scale_row * (W.columns // BLOCK) + column // BLOCK
            copy_to_shared(ring.scales.index(3 * stage), input_scales)
            for which in gl.static_range(2):
                weight_scale = scale_ptrs(work.weight_scales_ptr, expert, weight_rows[which], column, W)
                copy_to_shared(ring.scales.index(3 * stage + 1 + which), weight_scale + each_row)
            async_copy.mbarrier_arrive(full, increment_count=False)
            step += 1


@gluon.jit
def _wait_full(ring: Ring, step: tl.tensor) -> tl.tensor:
    mbarrier.wait(ring.full.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def _release(ring: Ring, stage: tl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.empty.index(stage), count=1)


@gluon.jit
def _product(
    ring: Ring,
    stage: tl.tensor,
    last: tl.tensor,
    opaque_false: tl.tensor,
    FIRST_ROW: tl.constexpr,
    WHICH: tl.constexpr,
) -> tl.tuple:
    """The consumer's rows times one of the stage's two blocks of weights, and each row's scale.

    ptxas cannot see that `opaque_false` is false. So it must reuse the `last` product's registers, where it
    would otherwise take new ones and spill.
    """
    inputs, weights = ring.inputs.index(stage).slice(FIRST_ROW, ROWS), ring.weights.index(2 * stage + WHICH)
    pending = hopper.warpgroup_mma(inputs, weights.permute((1, 0)), last, use_acc=opaque_false, is_async=True)
    scale = ring.scales.index(3 * stage).slice(FIRST_ROW, ROWS).load(MMA_ROWS)
    scale *= ring.scales.index(3 * stage + 1 + WHICH).slice(FIRST_ROW, ROWS).load(MMA_ROWS)
    return hopper.warpgroup_mma_wait(0, deps=[pending]), scale[:, None]


@gluon.jit
def _store(
    ptr: tl.tensor, values: tl.tensor, first: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr
) -> None:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, values.type.layout))[:, None]
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(ptr + first.to(tl.int64) * STRIDE + (row * STRIDE + column), values, mask=row < count)


@gluon.jit
def _in_fragment_order(result: tl.tensor) -> tl.tensor:
    """A thread can store its columns 16 bytes at a time, with no shuffle. `_experts_sum` puts them back."""
    reordered = result.reshape(ROWS, BLOCK // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, BLOCK)
    return gl.convert_layout(reordered, FRAGMENTS, assert_trivial=True)


@gluon.jit
def _consume(
    work: Work, ring: Ring, W: tl.constexpr, UP: tl.constexpr, SWIGLU: tl.constexpr, FIRST_ROW: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = W.rows // (2 * BLOCK)
    step = 0
    for item in range(gl.program_id(0), count_tiles(work.tiles_ptr) * BLOCKS, gl.num_programs(0)):
        _, first, count = read_tile(work.tiles_ptr, item // BLOCKS)
        first, count, block = first + FIRST_ROW, count - FIRST_ROW, item % BLOCKS
        if count > 0:
            product = gl.zeros([ROWS, BLOCK], tl.float32, MMA)
            left, right = product, product
            for offset in range(W.columns // BLOCK):
                stage = _wait_full(ring, step + offset)
                hopper.fence_async_shared()
                product, scale = _product(ring, stage, product, first < 0, FIRST_ROW, 0)
                left += product * scale
                product, scale = _product(ring, stage, product, first < 0, FIRST_ROW, 1)
                _release(ring, stage)
                right += product * scale
            if UP:
                values, scales = quantize_rows(activate(left, right, SWIGLU))
                values = gl.convert_layout(values, gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
                _store(work.out_ptr + block * BLOCK, values, first, count, W.rows // 2)
                row = gl.arange(0, ROWS, MMA_ROWS)
                gl.store(work.out_scales_ptr + (first + row) * BLOCKS + block, scales, mask=row < count)
            else:
                out_ptr = work.out_ptr + block * 2 * BLOCK
                _store(out_ptr, _in_fragment_order(left.to(tl.bfloat16)), first, count, W.rows)
                _store(out_ptr + BLOCK, _in_fragment_order(right.to(tl.bfloat16)), first, count, W.rows)
        else:
            for offset in range(W.columns // BLOCK):
                _release(ring, _wait_full(ring, step + offset))
        step += W.columns // BLOCK


@gluon.jit
def _run(work: Work, W: tl.constexpr, UP: tl.constexpr, SWIGLU: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    ring = Ring(
        gl.allocate_shared_memory(tl.float8e4nv, [STAGES, BLOCK, BLOCK], SHARED),
        gl.allocate_shared_memory(tl.float8e4nv, [2 * STAGES, BLOCK, BLOCK], SHARED),
        gl.allocate_shared_memory(tl.float32, [3 * STAGES, BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), count=PRODUCER_THREADS + 1)  # One more announces TMA's bytes.
        mbarrier.init(ring.empty.index(stage), count=2)
    hopper.fence_async_shared()
    wait_for_inputs(USE_PDL)
    gl.warp_specialize(
        [
            (_produce, (work, ring, W, UP)),
            (_consume, (work, ring, W, UP, SWIGLU, 0)),
            (_consume, (work, ring, W, UP, SWIGLU, ROWS)),
        ],
        [4, 4],
        [CONSUMER_REGISTERS, CONSUMER_REGISTERS],
    )
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(ring.full.index(stage))
        mbarrier.invalidate(ring.empty.index(stage))


@gluon.jit
def _experts_grouped_up_sm90(
    w13_desc: tl.tensor,
    w13_scale_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    W13: tl.constexpr,
    SWIGLU: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    work = Work(
        region(scratch_ptr, offsets.tiles, tl.int32),
        region(scratch_ptr, offsets.tokens, tl.int32),
        region(scratch_ptr, offsets.inputs, tl.float8e4nv),
        region(scratch_ptr, offsets.input_scales, tl.float32),
        w13_desc,
        w13_scale_ptr,
        region(scratch_ptr, offsets.activations, tl.float8e4nv),
        region(scratch_ptr, offsets.activation_scales, tl.float32),
    )
    _run(work, W13, True, SWIGLU, USE_PDL)


@gluon.jit
def _experts_grouped_down_sm90(
    w2_desc: tl.tensor,
    w2_scale_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    offsets: Offsets,
    W2: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    work = Work(
        region(scratch_ptr, offsets.tiles, tl.int32),
        None,
        region(scratch_ptr, offsets.activations, tl.float8e4nv),
        region(scratch_ptr, offsets.activation_scales, tl.float32),
        w2_desc,
        w2_scale_ptr,
        region(scratch_ptr, offsets.results, tl.bfloat16),
        None,
    )
    _run(work, W2, False, None, USE_PDL)


@lru_cache(maxsize=1024)
def weights_descriptor(matrix: Matrix, address: int) -> TensorDescriptor:
    """All experts as one matrix. It is cached, so it holds the weights' address and not the tensor."""
    shape, strides = [matrix.experts * matrix.rows, matrix.columns], [4 * matrix.stride_row, 1]
    return TensorDescriptor(
        Address(address, torch.float8_e4m3fn), shape, strides, [BLOCK.value] * 2, SHARED.value
    )
