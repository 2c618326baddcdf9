"""The blocks that `by_tile` handed over: each is read once, for all of a request's tokens that chose it.

The time then hardly depends on the choices. The price is a partial result for each choice. Such a block lies
before its tokens' own, so nothing in it needs a mask.
"""

import triton
import triton.language as tl

from ..common.device import wait_for_inputs
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr, find_token, request_tokens, table_row
from .tensors import (
    DIM,
    UNSPECIALIZED,
    Cache,
    Heads,
    Scratch,
    cut_scratch,
    dot,
    head_ptrs,
    lse_ptrs,
    narrow,
    partial_rows,
    slot_ptrs,
)

SCAN = tl.constexpr(1024)
"""Tokens that are looked through at a time."""
SLOT_RANGE = tl.constexpr(64)
"""A listed choice is its token times this, plus its slot."""


@triton.jit
def _next_handed(scratch: Scratch, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The first of these tokens that handed a block over, or `end`."""
    found = tl.zeros([4 * SCAN], tl.int32) + end
    for first in range(begin, end, 4 * SCAN):
        token = first + tl.arange(0, 4 * SCAN)
        parts = tl.load(scratch.parts_ptr + scratch.origin + token, mask=token < end, other=0)
        found = tl.minimum(found, tl.where(parts != 0, token, end))
    return tl.min(found)


@triton.jit
def _list_choices(
    scratch: Scratch,
    handed: tl.tuple,
    request: tl.tuple,
    some: tl.tuple,
    block: tl.tensor,
    list_ptr: tl.tensor,
    tile: tl.tensor,
) -> tl.tensor:
    """List those of `some` of a request's tokens that handed this block over, and count them."""
    handed_ptr, stride_handed = handed
    begin, end = request
    count = tl.cast(0, tl.int32)
    for first in range(some[0], some[1], SCAN):
        token = first + tl.arange(0, SCAN)
        member = (token - begin) & (tile - 1)
        place = (
            (scratch.origin + token - member) * stride_handed
            + block * tl.minimum(end - token + member, tile)
            + member
        )
        slot = tl.load(handed_ptr + place, mask=token < some[1], other=0).to(tl.int32) - 1
        # A tile that handed nothing over left its part of that table as it was.
        chose = (tl.load(scratch.parts_ptr + scratch.origin + token, mask=token < some[1], other=0) != 0) & (
            slot >= 0
        )
        tl.store(
            list_ptr + count + tl.cumsum(chose.to(tl.int32)) - 1,
            (token - begin) * SLOT_RANGE + slot,
            mask=chose,
        )
        count += tl.sum(chose.to(tl.int32))
    return count


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "max_blocks", "chunk", "tile"])
def _attend_by_block(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_head: tl.tensor,
    stride_v_page: tl.tensor,
    stride_v_head: tl.tensor,
    pages: tl.tensor,
    stride_start: tl.tensor,
    stride_len: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_rows: tl.tensor,
    table_height: tl.tensor,
    lse_at: tl.tensor,
    partial_at: tl.tensor,
    handed_at: tl.tensor,
    slots: tl.tensor,
    stride_handed: tl.tensor,
    qk_scale: tl.tensor,
    v_scale: tl.tensor,
    max_blocks: tl.tensor,
    lists_at: tl.tensor,
    chunk: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    PER_PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A piece of work is one block against `chunk` of a request's tokens. The programs take turns at them."""
    batch = Batch(query_start_ptr, seq_lens_ptr, stride_start, stride_len, requests, first_token, end_token)
    table = BlockTable(
        table_ptr, table_rows_ptr, stride_table_row, stride_table_block, stride_rows, table_height, PER_PAGE
    )
    kv_head = tl.program_id(2).to(tl.int64)
    queries = Heads(q_ptr, stride_q_token, stride_q_head, stride_q_dim)
    keys = Cache(k_ptr + kv_head * stride_k_head, stride_k_page, PAGE_STRIDES[0], PAGE_STRIDES[1])
    values = Cache(v_ptr + kv_head * stride_v_head, stride_v_page, PAGE_STRIDES[2], PAGE_STRIDES[3])
    scratch = cut_scratch(
        scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), q_ptr.dtype.element_ty
    )
    handed_ptr = (scratch_ptr + handed_at).to(tl.pointer_type(tl.int8))
    program = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    list_ptr = (scratch_ptr + lists_at).to(tl.pointer_type(tl.int32)) + program * chunk
    row = tl.arange(0, ROWS)
    member, head = row // WIDTH, row % WIDTH
    wait_for_inputs(USE_PDL)

    found, turn = _next_handed(scratch, first_token, end_token), tl.program_id(0)
    while found < end_token:
        request = find_token(batch, found, tl.arange(0, LANES))[0]
        begin, end, to_position = request_tokens(batch, request)
        table_at = table_row(table, request, request < requests, "")
        blocks = tl.maximum(tl.minimum((end - 1 + to_position) // BLOCK, max_blocks), 1)
        pieces = blocks * tl.cdiv(end - begin, chunk)
        while turn < pieces:
            block, first = turn % blocks, begin + turn // blocks * chunk
            page = tl.minimum(
                tl.maximum(tl.load(entry_ptr(table, table_at, block)) // PER_PAGE, 0), pages - 1
            )
            some = (first, tl.minimum(first + chunk, end))
            count = _list_choices(
                scratch, (handed_ptr, stride_handed), (begin, end), some, block, list_ptr, tile
            )
            tl.debug_barrier()
            if count > 0:
                k = tl.load(slot_ptrs(keys, page, page * 0, BLOCK))
                v = tl.load(slot_ptrs(values, page, page * 0, BLOCK))
                for listed in range(0, count, ROWS // WIDTH):
                    live = (listed + member < count) & (head < GROUP)
                    choice = tl.load(list_ptr + listed + member, mask=live, other=0)
                    token, slot = begin + choice // SLOT_RANGE, choice % SLOT_RANGE
                    q = tl.load(head_ptrs(queries, token, head, GROUP), mask=live[:, None], other=0.0)
                    qk = dot(q, k.T, tl.zeros([ROWS, BLOCK], tl.float32))
                    top = tl.max(qk, axis=1) * qk_scale
                    weights = tl.exp2(qk * qk_scale - top[:, None])
                    total = tl.sum(weights, axis=1)
                    acc = dot(narrow(weights, q.dtype), v, tl.zeros([ROWS, DIM], tl.float32))
                    partials = (
                        partial_rows(scratch, token, slot, head, GROUP)[:, None] + tl.arange(0, DIM)[None, :]
                    )
                    tl.store(partials, narrow(acc * (v_scale / total)[:, None], q.dtype), mask=live[:, None])
                    tl.store(lse_ptrs(scratch, token, slot, head, GROUP), top + tl.log2(total), mask=live)
                tl.debug_barrier()  # The list is written again next.
            turn += tl.num_programs(0)
        turn -= pieces
        found = _next_handed(scratch, tl.maximum(end, found + 1), end_token)
