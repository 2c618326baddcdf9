"""The prefill scorer for Hopper, in Gluon. It writes the same scores as `score.py`.

Left to itself, Triton waits for each matrix product before taking its maximum, and reads the queries from
shared memory for every page. Here the queries stay in registers, in slices; one slice is multiplied while
the maximum of the last is taken; and TMA fetches the pages.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..common.device import Gpu, wait_for_inputs
from ..common.gluon import barrier, tma_to_shared
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr
from .qk import Queries, query_ptrs
from .scheduler import UNSPECIALIZED, Scoring, find_request, find_split

DIM = tl.constexpr(128)
_NEVER = tl.constexpr(
    """{
    .reg .pred never;
    setp.eq.u32 never, $0, 0x7F800001;
    setp.eq.or.u32 never, $1, 0x7F800001, never;
    @never nanosleep.u32 0;
    }"""
)


class Pipeline(NamedTuple):
    k_desc: tl.tensor
    page_rows: tl.tensor
    pages: tl.tensor
    buffers: tl.tensor
    arrived: tl.tensor


@gluon.jit
def _load_queries(
    queries: Queries, first_row: tl.tensor, end_row: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """One slice, with 16 rows for each warp."""
    BITS: tl.constexpr = queries.ptr.dtype.element_ty.primitive_bitwidth
    WARPS: tl.constexpr = gl.num_warps()
    LOADS: tl.constexpr = gl.BlockedLayout([1, 128 // BITS], [4, 8], [WARPS, 1], [1, 0])
    row = gl.minimum(first_row + gl.arange(0, 16 * WARPS, gl.SliceLayout(1, LOADS)), end_row - 1)
    return gl.load(query_ptrs(queries, row, gl.arange(0, DIM, gl.SliceLayout(0, LOADS)), HEADS))


@gluon.jit
def _fetch(pipe: Pipeline, page: tl.tensor, stage: tl.tensor, wanted: tl.tensor) -> None:
    first_row = gl.minimum(gl.maximum(page, 0), pipe.pages - 1).to(tl.int32) * pipe.page_rows
    mbarrier.expect(pipe.arrived.index(stage), pipe.k_desc.block_type.nbytes, pred=wanted)
    tma_to_shared(
        pipe.k_desc, [first_row, 0], pipe.arrived.index(stage), pipe.buffers.index(stage), pred=wanted
    )


@gluon.jit
def _now(best: tl.tensor) -> tl.tensor:
    """A branch on the maxima that is never taken, since none is a signalling NaN.

    Without it, ptxas puts them off, runs out of registers for the products, and then waits for every one.
    """
    return gl.inline_asm_elementwise(_NEVER, "=r,=r,0,1", [best], tl.float32, is_pure=False, pack=2)


@gluon.jit
def _max_qk(q: tl.tuple, k: tl.tensor, QK: tl.constexpr) -> tl.tuple:
    """For each slice, each query's largest product. Two slices are under way at a time."""
    SLICES: tl.constexpr = len(q)
    unset = gl.zeros([q[0].shape[0], BLOCK], tl.float32, QK)
    started: tl.tuple = ()
    best: tl.tuple = ()
    for step in gl.static_range(SLICES + 1):
        if step < SLICES:
            started += (hopper.warpgroup_mma(q[step], k, unset, use_acc=False, is_async=True),)
        if step > 0:
            maxima = gl.max(hopper.warpgroup_mma_wait(len(started) - step, deps=[started[step - 1]]), axis=1)
            best += (_now(maxima) if step + 1 < SLICES else maxima,)
    return best


@gluon.jit
def _score_split(
    job: Scoring,
    queries: Queries,
    pipe: Pipeline,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
    REGISTER_SLICES: tl.constexpr,
) -> None:
    STAGES: tl.constexpr = pipe.buffers.shape[0]
    WARPS: tl.constexpr = gl.num_warps()
    SLICE: tl.constexpr = 16 * WARPS
    BITS: tl.constexpr = pipe.buffers.dtype.primitive_bitwidth
    QK: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK, 256 // BITS])
    PENDING: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 8, 256 // BITS])

    lanes = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [WARPS], [0]))
    split = find_split(job, find_request(job, lanes, HEADS, ROWS, FLUSH), lanes, HEADS, ROWS, FLUSH)
    table, first_block, end_block = job.table, split.first_block, split.end_block
    if first_block >= end_block:
        return

    entries: tl.tuple = ()
    for stage in gl.static_range(STAGES + 1):
        entries += (
            gl.load(entry_ptr(table, split.table_row, gl.minimum(first_block + stage, end_block - 1))),
        )
    loaded: tl.tuple = ()
    for index in gl.static_range(ROWS // SLICE):
        loaded += (_load_queries(queries, split.first_row + index * SLICE, split.end_token * HEADS, HEADS),)

    for stage in gl.static_range(STAGES):
        _fetch(pipe, entries[stage] // table.entries_per_page, stage, first_block + stage < end_block)

    q: tl.tuple = ()
    pending: tl.tuple = ()
    for index in gl.static_range(ROWS // SLICE):
        if index < REGISTER_SLICES:
            q += (gl.convert_layout(loaded[index], gl.DotOperandLayout(0, QK, 32 // BITS)),)
        else:
            q += (
                gl.allocate_shared_memory(
                    pipe.buffers.dtype, [SLICE, DIM], pipe.k_desc.layout, loaded[index]
                ),
            )
        pending += (gl.zeros([SLICE, FLUSH], tl.float32, PENDING),)
    if ROWS // SLICE > REGISTER_SLICES:
        hopper.fence_async_shared()
    row = split.first_row + gl.arange(0, SLICE, gl.SliceLayout(1, PENDING))[:, None]
    lane = gl.arange(0, FLUSH, gl.SliceLayout(0, PENDING))[None, :]
    scores = job.scores_ptr + ((row - job.batch.first_token * HEADS) * job.stride_scores + lane)

    entry = entries[STAGES]
    for turn in range(end_block - first_block):
        block = first_block + turn
        buffer = turn % STAGES
        mbarrier.wait(pipe.arrived.index(buffer), turn // STAGES & 1)
        best = _max_qk(q, pipe.buffers.index(buffer).permute((1, 0)), QK)
        barrier()  # Every warp is done with this buffer.
        _fetch(pipe, entry // table.entries_per_page, buffer, block + STAGES < end_block)
        # A turn ahead. Read in its own turn, ptxas waits for it between two WGMMAs.
        entry = gl.load(entry_ptr(table, split.table_row, gl.minimum(block + STAGES + 1, end_block - 1)))

        updated: tl.tuple = ()
        for index in gl.static_range(ROWS // SLICE):
            column = gl.convert_layout(best[index], gl.SliceLayout(1, PENDING), assert_trivial=True)[:, None]
            updated += (gl.where(lane == (block & (FLUSH - 1)), column, pending[index]),)
        pending = updated
        if ((block + 1) & (FLUSH - 1) == 0) | (block + 1 == end_block):
            for index in gl.static_range(ROWS // SLICE):
                place = index * SLICE * job.stride_scores + block // FLUSH * FLUSH
                gl.store(scores + place, pending[index], mask=row + index * SLICE < split.end_token * HEADS)


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "page_rows", "rows"])
def _block_scores_sm90(
    q_ptr: tl.tensor,
    k_desc: tl.tensor,
    scores_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    pages: tl.tensor,
    stride_scores: tl.tensor,
    stride_start: tl.tensor,
    stride_len: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_rows: tl.tensor,
    table_height: tl.tensor,
    top_k: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    num_splits: tl.tensor,
    page_rows: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    PER_PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
    STAGES: tl.constexpr,
    REGISTER_SLICES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    batch = Batch(query_start_ptr, seq_lens_ptr, stride_start, stride_len, requests, first_token, end_token)
    table = BlockTable(
        table_ptr, table_rows_ptr, stride_table_row, stride_table_block, stride_rows, table_height, PER_PAGE
    )
    job = Scoring(batch, table, top_k, local_blocks, max_blocks, num_splits, scores_ptr, stride_scores)
    queries = Queries(q_ptr, stride_q_token, stride_q_head, stride_q_dim)
    buffers = gl.allocate_shared_memory(k_desc.dtype, [STAGES, BLOCK, DIM], k_desc.layout)
    arrived = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    pipe = Pipeline(k_desc, page_rows, pages, buffers, arrived)
    for stage in gl.static_range(STAGES):
        mbarrier.init(arrived.index(stage), count=1)
    hopper.fence_async_shared()
    wait_for_inputs(USE_PDL)
    # Every size of tile is compiled in, so that a larger batch compiles nothing.
    for size in gl.static_range(len(ROWS)):
        if rows == ROWS[size]:
            _score_split(job, queries, pipe, HEADS, ROWS[size], FLUSH, REGISTER_SLICES)
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(arrived.index(stage))


def takes(gpu: Gpu, query: torch.Tensor, key_pages: torch.Tensor) -> bool:
    """TMA needs the pages to be rows of one aligned matrix."""
    stride_page, stride_slot, stride_dim = key_pages.stride()
    usual = gpu.has_wgmma and query.dtype == key_pages.dtype and query.shape[2] == DIM.value
    aligned = key_pages.data_ptr() % 16 == 0 and stride_slot * key_pages.itemsize % 16 == 0
    rows = stride_dim == 1 and stride_slot >= DIM.value and stride_page % stride_slot == 0
    return usual and aligned and rows and len(key_pages) * (stride_page // stride_slot) < 2**31 - BLOCK.value


class _Address(NamedTuple):
    """Stands for a cache in a descriptor that is kept, and must not keep the cache alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@lru_cache(maxsize=1024)
def descriptor(dtype: torch.dtype, rows: int, stride_slot: int, address: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * dtype.itemsize)
    return TensorDescriptor(
        _Address(address, dtype), [rows, DIM.value], [stride_slot, 1], [BLOCK.value, DIM.value], layout
    )
