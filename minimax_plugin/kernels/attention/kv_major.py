"""KV-major attention, for the blocks that overflowed the q-major kernel's lists.

Each block is read once, for all of a request's tokens that chose it, so the time hardly depends on how the
choices scatter. The price is a partial result in the workspace for each token and block.
"""

import triton
import triton.language as tl

from ..common.device import wait_for_inputs
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr, find_token, request_tokens, table_row
from .gather import SLOT_RANGE, GatherJob, attend
from .tensors import UNSPECIALIZED, Cache, Heads, Overflow, Partials, overflow_view, partials_view

NOT_SPECIALIZED = (*UNSPECIALIZED, "max_blocks", "chunk", "block_q")
SCAN = tl.constexpr(1024)
"""The tokens that are scanned at a time."""


@triton.jit
def _arange(COUNT: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COUNT)


@triton.jit
def _next_overflow(
    partials: Partials, overflow: Overflow, begin: tl.tensor, end: tl.tensor, ARANGE: tl.constexpr
) -> tl.tensor:
    """The first of these tokens whose tile overflowed, or `end`."""
    found = 0 * ARANGE(4 * SCAN) + end
    for first in range(begin, end, 4 * SCAN):
        token = first + ARANGE(4 * SCAN)
        flag = tl.load(overflow.flags_ptr + partials.origin + token, mask=token < end, other=0)
        found = tl.minimum(found, tl.where(flag != 0, token, end))
    return tl.min(found)


@triton.jit
def _list_tokens(
    partials: Partials,
    overflow: Overflow,
    request: tl.tuple,
    token_range: tl.tuple,
    block: tl.tensor,
    list_ptr: tl.tensor,
    block_q: tl.tensor,
    ARANGE: tl.constexpr,
) -> tl.tensor:
    """List the tokens in `token_range` for which this block overflowed, and count them."""
    begin, end = request
    count = tl.cast(0, tl.int32)
    for first in range(token_range[0], token_range[1], SCAN):
        token = first + ARANGE(SCAN)
        tile_token = (token - begin) & (block_q - 1)
        place = (
            (partials.origin + token - tile_token) * overflow.stride_token
            + block * tl.minimum(end - token + tile_token, block_q)
            + tile_token
        )
        slot = tl.load(overflow.map_ptr + place, mask=token < token_range[1], other=0).to(tl.int32) - 1
        # Only tiles that overflowed wrote their part of the map. The rest of it is stale.
        chose = (
            tl.load(overflow.flags_ptr + partials.origin + token, mask=token < token_range[1], other=0) != 0
        ) & (slot >= 0)
        tl.store(
            list_ptr + count + tl.cumsum(chose.to(tl.int32)) - 1,
            (token - begin) * SLOT_RANGE + slot,
            mask=chose,
        )
        count += tl.sum(chose.to(tl.int32))
    return count


@triton.jit
def _page(table: BlockTable, row: tl.tensor, block: tl.tensor, num_pages: tl.tensor) -> tl.tensor:
    return tl.minimum(
        tl.maximum(tl.load(entry_ptr(table, row, block)) // table.entries_per_page, 0), num_pages - 1
    )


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
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_head: tl.tensor,
    stride_v_page: tl.tensor,
    stride_v_head: tl.tensor,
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
    lse_offset: tl.tensor,
    partials_offset: tl.tensor,
    num_partials: tl.tensor,
    flags_offset: tl.tensor,
    overflow_offset: tl.tensor,
    stride_overflow: tl.tensor,
    max_blocks: tl.tensor,
    token_lists_offset: tl.tensor,
    chunk: tl.tensor,
    block_q: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    ARANGE: tl.constexpr,
    ATTEND: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A work item is one block against `chunk` of a request's tokens. Programs take items round-robin."""
    batch = Batch(
        query_start_ptr,
        seq_lens_ptr,
        stride_query_start,
        stride_seq_lens,
        num_requests,
        first_token,
        end_token,
    )
    table = BlockTable(
        block_table_ptr,
        table_rows_ptr,
        stride_table_row,
        stride_table_block,
        stride_table_rows,
        table_height,
        ENTRIES_PER_PAGE,
    )
    kv_head = tl.program_id(2).to(tl.int64)
    queries = Heads(query_ptr, stride_q_token, stride_q_head, stride_q_dim)
    keys = Cache(key_pages_ptr + kv_head * stride_k_head, stride_k_page, PAGE_STRIDES[0], PAGE_STRIDES[1])
    values = Cache(value_pages_ptr + kv_head * stride_v_head, stride_v_page, PAGE_STRIDES[2], PAGE_STRIDES[3])
    partials = partials_view(
        scratch_ptr,
        lse_offset,
        partials_offset,
        num_partials,
        (first_token, end_token),
        query_ptr.dtype.element_ty,
    )
    overflow = overflow_view(scratch_ptr, flags_offset, overflow_offset, stride_overflow)
    program = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    list_ptr = (scratch_ptr + token_lists_offset).to(tl.pointer_type(tl.int32)) + program * chunk
    wait_for_inputs(USE_PDL)

    found, item = _next_overflow(partials, overflow, first_token, end_token, ARANGE), tl.program_id(0)
    while found < end_token:
        request = find_token(batch, found, ARANGE(LANES))[0]
        begin, end, position_offset = request_tokens(batch, request)
        row_index = table_row(table, request, request < num_requests, "")
        blocks = tl.maximum(tl.minimum((end - 1 + position_offset) // BLOCK, max_blocks), 1)
        items = blocks * tl.cdiv(end - begin, chunk)
        while item < items:
            block, first = item % blocks, begin + item // blocks * chunk
            page = _page(table, row_index, block, num_pages)
            next_page = _page(
                table,
                row_index,
                tl.where(item + tl.num_programs(0) < items, item + tl.num_programs(0), item) % blocks,
                num_pages,
            )
            token_range = (first, tl.minimum(first + chunk, end))
            count = _list_tokens(
                partials, overflow, (begin, end), token_range, block, list_ptr, block_q, ARANGE
            )
            tl.debug_barrier()
            if count > 0:
                job = GatherJob(
                    list_ptr,
                    count,
                    begin,
                    page,
                    next_page,
                    queries,
                    keys,
                    values,
                    partials,
                    qk_scale,
                    v_scale,
                )
                ATTEND(job, GROUP, GROUP_PAD)
                tl.debug_barrier()  # The list is written again next.
            item += tl.num_programs(0)
        item -= items
        found = _next_overflow(partials, overflow, tl.maximum(end, found + 1), end_token, ARANGE)


KERNEL = triton.jit(_attend_kv_major, do_not_specialize=NOT_SPECIALIZED)
HELPERS = {"ARANGE": _arange, "ATTEND": attend}
"""The kernel's constexpr arguments that differ between Triton and Gluon."""
