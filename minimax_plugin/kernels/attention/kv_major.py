"""KV-major attention, for the blocks that overflowed the q-major kernel's lists.

Each block is read once, for all of a request's tokens that chose it, so the time hardly depends on how the
choices scatter. The price is a partial result in the workspace for each token and block.
"""

from typing import Any

import triton
import triton.language as tl

from ..common.device import Gpu, wait_for_inputs
from ..common.paging import (
    BLOCK,
    LANES,
    Batch,
    BlockTable,
    TableRows,
    Vector,
    entry_ptr,
    find_token,
    request_tokens,
    table_row,
)
from .gather import SLOT_RANGE, GatherJob, attend
from .tensors import Heads, Offsets, Partials, cache_views, kernel, partials_view

kv_major_sm90: Any = None
"""`kernel_for` imports it on Hopper. It is a global because Triton looks up callees there. They cannot be
constexpr arguments: Triton fails to serialize a Gluon function for its compile hooks, and vLLM sets one."""
SCAN = tl.constexpr(1024)
"""The tokens that are scanned at a time."""


@triton.jit
def _arange(COUNT: tl.constexpr, SM90: tl.constexpr) -> tl.tensor:
    if SM90:
        return kv_major_sm90.arange(COUNT)
    else:
        return tl.arange(0, COUNT)


@triton.jit
def _attend(job: GatherJob, GROUP_PAD: tl.constexpr, SM90: tl.constexpr) -> None:
    """Under a run-time `if`, Triton looks up the callees of both branches, and one may not be imported."""
    if SM90:
        kv_major_sm90.attend(job, GROUP_PAD)
    else:
        attend(job, GROUP_PAD)


@triton.jit
def _next_overflow(partials: Partials, begin: tl.tensor, end: tl.tensor, SM90: tl.constexpr) -> tl.tensor:
    """The first of these tokens whose tile overflowed, or `end`."""
    found = 0 * _arange(4 * SCAN, SM90) + end
    for first in range(begin, end, 4 * SCAN):
        token = first + _arange(4 * SCAN, SM90)
        flag = tl.load(partials.flags_ptr + partials.origin + token, mask=token < end, other=0)
        found = tl.minimum(found, tl.where(flag != 0, token, end))
    return tl.min(found)


@triton.jit
def _list_tokens(
    partials: Partials,
    stride_overflow: tl.tensor,
    request: tl.tuple,
    token_range: tl.tuple,
    block: tl.tensor,
    list_ptr: tl.tensor,
    block_q: tl.tensor,
    SM90: tl.constexpr,
) -> tl.tensor:
    """List the tokens in `token_range` for which this block overflowed, and count them."""
    begin, end = request
    count = tl.cast(0, tl.int32)
    for first in range(token_range[0], token_range[1], SCAN):
        token = first + _arange(SCAN, SM90)
        tile_token = (token - begin) & (block_q - 1)
        in_range, tile_size = token < token_range[1], tl.minimum(end - token + tile_token, block_q)
        tile_map = (partials.origin + token - tile_token) * stride_overflow
        place = tile_map + block * tile_size + tile_token
        slot = tl.load(partials.map_ptr + place, mask=in_range, other=0).to(tl.int32) - 1
        # Only tiles that overflowed wrote their part of the map. The rest of it is stale.
        overflowed = tl.load(partials.flags_ptr + partials.origin + token, mask=in_range, other=0) != 0
        chose = overflowed & (slot >= 0)
        entry_ptrs = list_ptr + count + tl.cumsum(chose.to(tl.int32)) - 1
        tl.store(entry_ptrs, (token - begin) * SLOT_RANGE + slot, mask=chose)
        count += tl.sum(chose.to(tl.int32))
    return count


@triton.jit
def _page(table: BlockTable, row: tl.tensor, block: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    """Clamped, to be safe to read. The q-major kernel has given NaN to a token whose page does not exist."""
    page = tl.load(entry_ptr(table, row, block)) // table.entries_per_page
    return tl.minimum(tl.maximum(page, 0), num_pages - 1)


def _attend_kv_major(
    query_ptr: tl.tensor,
    key_pages_ptr: tl.tensor,
    value_pages_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    qk_scale: tl.tensor,
    v_scale: tl.tensor,
    q_strides: tl.tuple,
    cache_strides: tl.tuple,
    num_pages: tl.tensor,
    stride_query_start: tl.tensor,
    stride_seq_lens: tl.tensor,
    num_requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_table_rows: tl.tensor,
    table_height: tl.tensor,
    offsets: Offsets,
    num_partials: tl.tensor,
    stride_overflow: tl.tensor,
    max_blocks: tl.tensor,
    chunk: tl.tensor,
    block_q: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    SM90: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A work item is one block against `chunk` of a request's tokens. Programs take items round-robin."""
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    table_rows = TableRows(table_rows_ptr, stride_table_rows, table_height)
    table = BlockTable(block_table_ptr, stride_table_row, stride_table_block, ENTRIES_PER_PAGE, table_rows)
    queries = Heads(query_ptr, GROUP, *q_strides)
    caches = cache_views(key_pages_ptr, value_pages_ptr, cache_strides, PAGE_STRIDES)
    partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, queries)
    program = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    list_ptr = (scratch_ptr + offsets.token_lists).to(tl.pointer_type(tl.int32)) + program * chunk
    wait_for_inputs(USE_PDL)

    found, item = _next_overflow(partials, first_token, end_token, SM90), tl.program_id(0)
    while found < end_token:
        request = find_token(batch, found, _arange(LANES, SM90))[0]
        begin, end, position_offset = request_tokens(batch, request)
        row_index = table_row(table_rows, request, request < num_requests, "")
        blocks = tl.maximum(tl.minimum((end - 1 + position_offset) // BLOCK, max_blocks), 1)
        items = blocks * tl.cdiv(end - begin, chunk)
        while item < items:
            block, first = item % blocks, begin + item // blocks * chunk
            page = _page(table, row_index, block, num_pages)
            next_item = tl.where(item + tl.num_programs(0) < items, item + tl.num_programs(0), item)
            next_page = _page(table, row_index, next_item % blocks, num_pages)
            token_range = (first, tl.minimum(first + chunk, end))
            count = _list_tokens(
                partials, stride_overflow, (begin, end), token_range, block, list_ptr, block_q, SM90
            )
            tl.debug_barrier()
            if count > 0:
                job = GatherJob(
                    list_ptr, count, begin, page, next_page, queries, caches, partials, qk_scale, v_scale
                )
                _attend(job, GROUP_PAD, SM90)
                tl.debug_barrier()  # The list is written again next.
            item += tl.num_programs(0)
        item -= items
        found = _next_overflow(partials, tl.maximum(end, found + 1), end_token, SM90)


KERNEL = kernel(triton.jit)(_attend_kv_major)


def kernel_for(gpu: Gpu, sm90: bool) -> Any:
    global kv_major_sm90
    if gpu.takes_sm90:  # Before either kernel is compiled: Triton hashes a function's callees only once.
        from . import kv_major_sm90
    return kv_major_sm90.KERNEL if sm90 else KERNEL
