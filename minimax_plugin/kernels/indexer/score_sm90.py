"""The prefill scorer for Hopper, in Gluon. It writes the same scores as `score.py`.

Triton's compiler waits for each matrix product before taking its maximum, and reads the queries from shared
memory for every page. Here the query tile is cut into subtiles, some of which stay in registers. One subtile
is multiplied while the previous one's maximum is taken, and TMA loads the pages.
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

from ...runtime.launch import Address
from ..common.device import wait_for_inputs
from ..common.gluon import barrier, tma_to_shared
from ..common.paging import BLOCK, LANES, Batch, BlockTable, TableRows, Vector, entry_ptr
from .qk import SM90_DIM as DIM, Queries, query_ptrs
from .scheduler import UNSPECIALIZED, ScoreParams, Scores, Split, find_request, find_split

_SLEEP_IF_SIGNALLING_NAN = tl.constexpr(
    """{
    .reg .pred never;
    setp.eq.u32 never, $0, 0x7F800001;
    setp.eq.or.u32 never, $1, 0x7F800001, never;
    @never nanosleep.u32 0;
    }"""
)


class KeyPipeline(NamedTuple):
    """A ring of page buffers in shared memory, each with an mbarrier that TMA signals when it is full."""

    desc: tl.tensor
    rows_per_page: tl.tensor
    num_pages: tl.tensor
    buffers: tl.tensor
    full: tl.tensor


@gluon.jit
def _load_queries(queries: Queries, first_row: tl.tensor, end_row: tl.tensor) -> tl.tensor:
    """One subtile, with 16 rows for each warp."""
    BITS: tl.constexpr = queries.ptr.dtype.element_ty.primitive_bitwidth
    WARPS: tl.constexpr = gl.num_warps()
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 128 // BITS], [4, 8], [WARPS, 1], [1, 0])
    row = gl.minimum(first_row + gl.arange(0, 16 * WARPS, gl.SliceLayout(1, LAYOUT)), end_row - 1)
    return gl.load(query_ptrs(queries, row, gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT))))


@gluon.jit
def _load_entry(table: BlockTable, split: Split, block: tl.tensor) -> tl.tensor:
    return gl.load(entry_ptr(table, split.table_row, gl.minimum(block, split.end_block - 1)))


@gluon.jit
def _start_load(pipe: KeyPipeline, page: tl.tensor, stage: tl.tensor, pred: tl.tensor) -> None:
    first_row = gl.minimum(gl.maximum(page, 0), pipe.num_pages - 1).to(tl.int32) * pipe.rows_per_page
    mbarrier.expect(pipe.full.index(stage), pipe.desc.block_type.nbytes, pred=pred)
    tma_to_shared(pipe.desc, [first_row, 0], pipe.full.index(stage), pipe.buffers.index(stage), pred=pred)


@gluon.jit
def _compute_now(maxima: tl.tensor) -> tl.tensor:
    """Make ptxas compute the maxima here, with a branch on them that is never taken.

    Otherwise it defers them, runs out of registers for the products, and then waits for every WGMMA.
    """
    return gl.inline_asm_elementwise(
        _SLEEP_IF_SIGNALLING_NAN, "=r,=r,0,1", [maxima], tl.float32, is_pure=False, pack=2
    )


@gluon.jit
def _max_qk(q: tl.tuple, k: tl.tensor, QK_LAYOUT: tl.constexpr) -> tl.tuple:
    """For each subtile, each row's largest product. Two WGMMAs are in flight at a time."""
    SUBTILES: tl.constexpr = len(q)
    unused_acc = gl.zeros([q[0].shape[0], BLOCK], tl.float32, QK_LAYOUT)
    started: tl.tuple = ()
    best: tl.tuple = ()
    for i in gl.static_range(SUBTILES + 1):
        if i < SUBTILES:
            started += (hopper.warpgroup_mma(q[i], k, unused_acc, use_acc=False, is_async=True),)
        if i > 0:
            maxima = gl.max(hopper.warpgroup_mma_wait(len(started) - i, deps=[started[i - 1]]), axis=1)
            best += (_compute_now(maxima) if i + 1 < SUBTILES else maxima,)
    return best


@gluon.jit
def _prologue(
    params: ScoreParams,
    pipe: KeyPipeline,
    split: Split,
    SUBTILES: tl.constexpr,
    REGISTER_SUBTILES: tl.constexpr,
    QK_LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Fill the pipeline. Returns the query subtiles as WGMMA operands, and the next block's table entry."""
    STAGES: tl.constexpr = pipe.buffers.shape[0]
    SUB_M: tl.constexpr = 16 * gl.num_warps()
    DTYPE: tl.constexpr = pipe.buffers.dtype
    table, queries = params.table, params.queries
    entries: tl.tuple = ()
    for stage in gl.static_range(STAGES + 1):
        entries += (_load_entry(table, split, split.first_block + stage),)
    loaded: tl.tuple = ()
    for i in gl.static_range(SUBTILES):
        loaded += (_load_queries(queries, split.first_row + i * SUB_M, split.end_token * queries.heads),)
    for stage in gl.static_range(STAGES):
        _start_load(
            pipe, entries[stage] // table.entries_per_page, stage, split.first_block + stage < split.end_block
        )

    q: tl.tuple = ()
    for i in gl.static_range(SUBTILES):
        if i < REGISTER_SUBTILES:
            q += (
                gl.convert_layout(
                    loaded[i], gl.DotOperandLayout(0, QK_LAYOUT, 32 // DTYPE.primitive_bitwidth)
                ),
            )
        else:
            q += (gl.allocate_shared_memory(DTYPE, [SUB_M, DIM], pipe.desc.layout, loaded[i]),)
    if SUBTILES > REGISTER_SUBTILES:
        hopper.fence_async_shared()
    return q, entries[STAGES]


@gluon.jit
def _score_split(
    params: ScoreParams,
    pipe: KeyPipeline,
    BLOCK_M: tl.constexpr,
    STORE_BLOCKS: tl.constexpr,
    REGISTER_SUBTILES: tl.constexpr,
) -> None:
    STAGES: tl.constexpr = pipe.buffers.shape[0]
    WARPS: tl.constexpr = gl.num_warps()
    SUB_M: tl.constexpr = 16 * WARPS
    SUBTILES: tl.constexpr = BLOCK_M // SUB_M
    BITS: tl.constexpr = pipe.buffers.dtype.primitive_bitwidth
    QK_LAYOUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK, 256 // BITS])
    OUT_LAYOUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 8, 256 // BITS])

    lane = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [WARPS], [0]))
    found = find_request(params, lane, BLOCK_M)
    split = find_split(params, found, lane, BLOCK_M)
    table, first_block, end_block = params.table, split.first_block, split.end_block
    if first_block >= end_block:
        return

    q, entry = _prologue(params, pipe, split, SUBTILES, REGISTER_SUBTILES, QK_LAYOUT)
    scores: tl.tuple = ()
    for _ in gl.static_range(SUBTILES):
        scores += (gl.zeros([SUB_M, STORE_BLOCKS], tl.float32, OUT_LAYOUT),)
    row = split.first_row + gl.arange(0, SUB_M, gl.SliceLayout(1, OUT_LAYOUT))[:, None]
    column = gl.arange(0, STORE_BLOCKS, gl.SliceLayout(0, OUT_LAYOUT))[None, :]
    out, heads = params.out, params.queries.heads
    out_ptrs = out.ptr + ((row - params.batch.first_token * heads) * out.stride_row + column)

    for iteration in range(end_block - first_block):
        block = first_block + iteration
        stage = iteration % STAGES
        mbarrier.wait(pipe.full.index(stage), iteration // STAGES & 1)
        best = _max_qk(q, pipe.buffers.index(stage).permute((1, 0)), QK_LAYOUT)
        barrier()  # Every warp is done with this buffer.
        _start_load(pipe, entry // table.entries_per_page, stage, block + STAGES < end_block)
        # One iteration ahead. Otherwise ptxas waits for this load between two WGMMAs.
        entry = _load_entry(table, split, block + STAGES + 1)

        updated: tl.tuple = ()
        for i in gl.static_range(SUBTILES):
            new = gl.convert_layout(best[i], gl.SliceLayout(1, OUT_LAYOUT), assert_trivial=True)[:, None]
            updated += (gl.where(column == (block & (STORE_BLOCKS - 1)), new, scores[i]),)
        scores = updated
        if ((block + 1) & (STORE_BLOCKS - 1) == 0) | (block + 1 == end_block):
            for i in gl.static_range(SUBTILES):
                offset = i * SUB_M * out.stride_row + block // STORE_BLOCKS * STORE_BLOCKS
                gl.store(out_ptrs + offset, scores[i], mask=row + i * SUB_M < split.end_token * heads)


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "rows_per_page", "block_m"])
def _block_scores_sm90(
    query_ptr: tl.tensor,
    key_pages_desc: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    num_pages: tl.tensor,
    stride_scores: tl.tensor,
    stride_query_start: tl.tensor,
    stride_seq_lens: tl.tensor,
    num_requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_table_rows: tl.tensor,
    table_height: tl.tensor,
    top_k: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    num_splits: tl.tensor,
    rows_per_page: tl.tensor,
    block_m: tl.tensor,
    HEADS: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    BLOCK_MS: tl.constexpr,
    STORE_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    REGISTER_SUBTILES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    table_rows = TableRows(table_rows_ptr, stride_table_rows, table_height)
    table = BlockTable(block_table_ptr, stride_table_row, stride_table_block, ENTRIES_PER_PAGE, table_rows)
    queries = Queries(query_ptr, stride_q_token, stride_q_head, stride_q_dim, HEADS)
    out = Scores(scratch_ptr, stride_scores, STORE_BLOCKS)
    params = ScoreParams(batch, table, queries, out, top_k, local_blocks, max_blocks, num_splits)
    buffers = gl.allocate_shared_memory(key_pages_desc.dtype, [STAGES, BLOCK, DIM], key_pages_desc.layout)
    full = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    pipe = KeyPipeline(key_pages_desc, rows_per_page, num_pages, buffers, full)
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
    hopper.fence_async_shared()
    wait_for_inputs(USE_PDL)
    # Every tile size is compiled in, so that a larger batch causes no recompile.
    for i in gl.static_range(len(BLOCK_MS)):
        if block_m == BLOCK_MS[i]:
            _score_split(params, pipe, BLOCK_MS[i], STORE_BLOCKS, REGISTER_SUBTILES)
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(stage))


@lru_cache(maxsize=1024)
def key_descriptor(dtype: torch.dtype, rows: int, stride_slot: int, address: int) -> TensorDescriptor:
    """It is cached, so it holds the key cache's address and not the tensor."""
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * dtype.itemsize)
    return TensorDescriptor(
        Address(address, dtype), [rows, DIM.value], [stride_slot, 1], [BLOCK.value, DIM.value], layout
    )
