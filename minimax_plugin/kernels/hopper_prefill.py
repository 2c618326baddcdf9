"""The prefill scorer for Hopper, in Gluon. It writes the same scores as `block_scores.py`.

Left to itself, Triton waits for each matrix product before taking its maximum, and reads the queries from
shared memory for every page. Here the queries stay in registers, in slices; one slice is multiplied while
the maximum of the last is taken; and the copy engine fetches the pages.
"""

from typing import Any

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .device import Device, wait_for_inputs
from .shares import ANY_VALUE, BLOCK, LANES, find_request, find_run, request_tokens
from .tiling import Tiling

DIM = tl.constexpr(128)
_NEVER = tl.constexpr(
    """{
    .reg .pred never;
    setp.eq.u32 never, $0, 0x7F800001;
    setp.eq.or.u32 never, $1, 0x7F800001, never;
    @never nanosleep.u32 0;
    }"""
)

# Both were renamed after Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _load_queries(
    query_source: tl.tuple, first_row: tl.tensor, end_row: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """One slice, with 16 rows for each warp."""
    query, token_stride, head_stride, dim_stride = query_source
    BITS: tl.constexpr = query.dtype.element_ty.primitive_bitwidth
    WARPS: tl.constexpr = gl.num_warps()
    LOADS: tl.constexpr = gl.BlockedLayout([1, 128 // BITS], [4, 8], [WARPS, 1], [1, 0])
    row = first_row + gl.arange(0, 16 * WARPS, gl.SliceLayout(1, LOADS))
    row = gl.minimum(row, end_row - 1)
    query += ((row // HEADS).to(tl.int64) * token_stride + (row % HEADS).to(tl.int64) * head_stride)[:, None]
    return gl.load(query + gl.arange(0, DIM, gl.SliceLayout(0, LOADS))[None, :] * dim_stride)


@gluon.jit
def _fetch(
    pipeline: tl.tuple, entry: tl.tensor, stage: tl.tensor, wanted: tl.tensor, PER_PAGE: tl.constexpr
) -> None:
    keys, page_rows, pages, buffers, arrived = pipeline
    page = gl.minimum(gl.maximum(entry // PER_PAGE, 0), pages - 1).to(tl.int32)
    mbarrier.expect(arrived.index(stage), keys.block_type.nbytes, pred=wanted)
    _copy(keys, [page * page_rows, 0], arrived.index(stage), buffers.index(stage), pred=wanted)


@gluon.jit
def _now(best: tl.tensor) -> tl.tensor:
    """A branch on the maxima that is never taken, since none is a signalling NaN.

    Without it, ptxas puts them off, runs out of registers for the products, and then waits for every one.
    """
    return gl.inline_asm_elementwise(_NEVER, "=r,=r,0,1", [best], tl.float32, is_pure=False, pack=2)


@gluon.jit
def _best_products(queries: tl.tuple, page_keys: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tuple:
    """For each slice, each query's largest product. Two slices are under way at a time."""
    SLICES: tl.constexpr = len(queries)
    unset = gl.zeros([queries[0].shape[0], BLOCK], tl.float32, PRODUCTS)
    started: tl.tuple = ()
    best: tl.tuple = ()
    for step in gl.static_range(SLICES + 1):
        if step < SLICES:
            started += (hopper.warpgroup_mma(queries[step], page_keys, unset, use_acc=False, is_async=True),)
        if step > 0:
            products = hopper.warpgroup_mma_wait(len(started) - step, deps=[started[step - 1]])
            maxima = gl.max(products, axis=1)
            best += (_now(maxima) if step + 1 < SLICES else maxima,)
    return best


@gluon.jit
def _score_run(
    batch: tl.tuple,
    choice: tl.tuple,
    query_source: tl.tuple,
    pipeline: tl.tuple,
    table_source: tl.tuple,
    table_rows: tl.tensor,
    scores: tl.tensor,
    scores_row: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
) -> None:
    table, table_row, table_column, table_rows_stride = table_source
    _, _, _, buffers, arrived = pipeline
    _, _, _, _, requests, first_token, _ = batch
    STAGES: tl.constexpr = buffers.shape[0]
    WARPS: tl.constexpr = gl.num_warps()
    SLICE: tl.constexpr = 16 * WARPS
    BITS: tl.constexpr = buffers.dtype.primitive_bitwidth
    PRODUCTS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, BLOCK, 256 // BITS])
    PENDING: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 8, 256 // BITS])

    lanes = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [WARPS], [0]))
    request, number, run = find_request(batch, choice, lanes, requests, shares, HEADS, ROWS, FLUSH)
    if request >= requests:
        return
    begin, end, to_position = request_tokens(batch, request)
    first_row, first_block, end_block = find_run(
        begin, end, to_position, choice, lanes, number, run, HEADS, ROWS, FLUSH
    )
    if first_block >= end_block:
        return

    if table_rows is not None:
        request = gl.load(table_rows + request * table_rows_stride).to(tl.int32)
    table += request.to(tl.int64) * table_row
    entries: tl.tuple = ()
    for stage in gl.static_range(STAGES):
        entries += (gl.load(table + gl.minimum(first_block + stage, end_block - 1) * table_column),)
    loaded: tl.tuple = ()
    for index in gl.static_range(ROWS // SLICE):
        loaded += (_load_queries(query_source, first_row + index * SLICE, end * HEADS, HEADS),)

    for stage in gl.static_range(STAGES):
        _fetch(pipeline, entries[stage], stage, first_block + stage < end_block, ENTRIES_PER_PAGE)

    queries: tl.tuple = ()
    pending: tl.tuple = ()
    for index in gl.static_range(ROWS // SLICE):
        queries += (gl.convert_layout(loaded[index], gl.DotOperandLayout(0, PRODUCTS, 32 // BITS)),)
        pending += (gl.zeros([SLICE, FLUSH], tl.float32, PENDING),)
    row = first_row + gl.arange(0, SLICE, gl.SliceLayout(1, PENDING))[:, None]
    lane = gl.arange(0, FLUSH, gl.SliceLayout(0, PENDING))[None, :]
    scores += (row - first_token * HEADS) * scores_row + lane

    for turn in range(end_block - first_block):
        block = first_block + turn
        entry = gl.load(table + gl.minimum(block + STAGES, end_block - 1) * table_column)
        buffer = turn % STAGES
        mbarrier.wait(arrived.index(buffer), turn // STAGES & 1)
        best = _best_products(queries, buffers.index(buffer).permute((1, 0)), PRODUCTS)
        _barrier()  # Every warp is done with this buffer.
        _fetch(pipeline, entry, buffer, block + STAGES < end_block, ENTRIES_PER_PAGE)

        updated: tl.tuple = ()
        for index in gl.static_range(ROWS // SLICE):
            column = gl.convert_layout(best[index], gl.SliceLayout(1, PENDING), assert_trivial=True)[:, None]
            updated += (gl.where(lane == (block & (FLUSH - 1)), column, pending[index]),)
        pending = updated
        if ((block + 1) & (FLUSH - 1) == 0) | (block + 1 == end_block):
            for index in gl.static_range(ROWS // SLICE):
                place = index * SLICE * scores_row + block // FLUSH * FLUSH
                gl.store(scores + place, pending[index], mask=row + index * SLICE < end * HEADS)


@gluon.jit(do_not_specialize=[*ANY_VALUE, "page_rows", "rows"])
def _block_scores_hopper(
    query: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    query_dim: tl.tensor,
    keys: tl.tensor,
    page_rows: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    table_column: tl.tensor,
    table_rows: tl.tensor,
    table_rows_stride: tl.tensor,
    query_start: tl.tensor,
    start_stride: tl.tensor,
    seq_lens: tl.tensor,
    lens_stride: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    top_k: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    scores: tl.tensor,
    scores_row: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch = (query_start, start_stride, seq_lens, lens_stride, requests, first_token, end_token)
    choice = (top_k, local_blocks, max_blocks)
    query_source = (query, query_token, query_head, query_dim)
    table_source = (table, table_row, table_column, table_rows_stride)
    buffers = gl.allocate_shared_memory(keys.dtype, [STAGES, BLOCK, DIM], keys.layout)
    arrived = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    pipeline = (keys, page_rows, pages, buffers, arrived)
    for stage in gl.static_range(STAGES):
        mbarrier.init(arrived.index(stage), count=1)
    hopper.fence_async_shared()
    wait_for_inputs(OVERLAP)
    # Every size of tile is compiled in, so that a larger batch compiles nothing.
    for size in gl.static_range(len(ROWS)):
        if rows == ROWS[size]:
            _score_run(
                batch,
                choice,
                query_source,
                pipeline,
                table_source,
                table_rows,
                scores,
                scores_row,
                shares,
                HEADS,
                ENTRIES_PER_PAGE,
                ROWS[size],
                FLUSH,
            )
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(arrived.index(stage))


def takes(device: Device, query: torch.Tensor, key_pages: torch.Tensor) -> bool:
    """The copy engine needs the pages to be rows of one aligned matrix."""
    page_stride, slot_stride, dim_stride = key_pages.stride()
    usual = device.hopper and query.dtype == key_pages.dtype and query.shape[2] == DIM.value
    aligned = key_pages.data_ptr() % 16 == 0 and slot_stride * key_pages.itemsize % 16 == 0
    rows = dim_stride == 1 and slot_stride >= DIM.value and page_stride % slot_stride == 0
    return usual and aligned and rows and len(key_pages) * (page_stride // slot_stride) < 2**31 - BLOCK.value


def launch(
    programs: int,
    tiling: Tiling,
    query: torch.Tensor,
    key_pages: torch.Tensor,
    common: tuple[Any, ...],
    options: dict[str, Any],
) -> None:
    page_stride, slot_stride, _ = key_pages.stride()
    page_rows = page_stride // slot_stride
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * key_pages.itemsize)
    shape = [(len(key_pages) - 1) * page_rows + BLOCK.value, DIM.value]
    _block_scores_hopper[(programs,)](
        query,
        *query.stride(),
        TensorDescriptor(key_pages, shape, [slot_stride, 1], [BLOCK.value, DIM.value], layout),
        page_rows,
        *common,
        tiling.rows,
        ROWS=tiling.any_rows,
        STAGES=tiling.num_stages,
        **options,
    )
