"""The blocks that `by_tile` handed over: each is read once, for all of a request's tokens that chose it.

The time then hardly depends on the choices. The price is a partial result for each choice.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.device import wait_for_inputs
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr, find_token, request_tokens, table_row
from .gathered import SLOT_RANGE, Gathered, attend, attend_sm90
from .tensors import UNSPECIALIZED, Cache, Handed, Heads, Scratch, cut_handed, cut_scratch

SCAN = tl.constexpr(1024)
"""Tokens that are looked through at a time."""


@triton.jit
def _range(COUNT: tl.constexpr, SM90: tl.constexpr) -> tl.tensor:
    if SM90:
        return gl.arange(0, COUNT, gl.BlockedLayout([max(COUNT // 128, 1)], [32], [4], [0]))
    else:
        return tl.arange(0, COUNT)


@triton.jit
def _next_handed(
    scratch: Scratch, handed: Handed, begin: tl.tensor, end: tl.tensor, SM90: tl.constexpr
) -> tl.tensor:
    """The first of these tokens whose tile handed blocks over, or `end`."""
    found = 0 * _range(4 * SCAN, SM90) + end
    for first in range(begin, end, 4 * SCAN):
        token = first + _range(4 * SCAN, SM90)
        flag = tl.load(handed.flags_ptr + scratch.origin + token, mask=token < end, other=0)
        found = tl.minimum(found, tl.where(flag != 0, token, end))
    return tl.min(found)


@triton.jit
def _list_choices(
    scratch: Scratch,
    handed: Handed,
    request: tl.tuple,
    some: tl.tuple,
    block: tl.tensor,
    list_ptr: tl.tensor,
    tile: tl.tensor,
    SM90: tl.constexpr,
) -> tl.tensor:
    """List those of `some` of a request's tokens that handed this block over, and count them."""
    begin, end = request
    count = tl.cast(0, tl.int32)
    for first in range(some[0], some[1], SCAN):
        token = first + _range(SCAN, SM90)
        member = (token - begin) & (tile - 1)
        place = (
            (scratch.origin + token - member) * handed.stride_token
            + block * tl.minimum(end - token + member, tile)
            + member
        )
        slot = tl.load(handed.table_ptr + place, mask=token < some[1], other=0).to(tl.int32) - 1
        # A tile that handed nothing over left its part of that table as it was.
        chose = (tl.load(handed.flags_ptr + scratch.origin + token, mask=token < some[1], other=0) != 0) & (
            slot >= 0
        )
        tl.store(
            list_ptr + count + tl.cumsum(chose.to(tl.int32)) - 1,
            (token - begin) * SLOT_RANGE + slot,
            mask=chose,
        )
        count += tl.sum(chose.to(tl.int32))
    return count


@triton.jit
def _page(table: BlockTable, row: tl.tensor, block: tl.tensor, pages: tl.tensor) -> tl.tensor:
    return tl.minimum(
        tl.maximum(tl.load(entry_ptr(table, row, block)) // table.entries_per_page, 0), pages - 1
    )


def _attend_by_block(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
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
    slots: tl.tensor,
    flags_at: tl.tensor,
    handed_at: tl.tensor,
    stride_handed: tl.tensor,
    max_blocks: tl.tensor,
    lists_at: tl.tensor,
    chunk: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    PER_PAGE: tl.constexpr,
    SM90: tl.constexpr,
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
    handed = cut_handed(scratch_ptr, flags_at, handed_at, stride_handed)
    program = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    list_ptr = (scratch_ptr + lists_at).to(tl.pointer_type(tl.int32)) + program * chunk
    wait_for_inputs(USE_PDL)

    found, turn = _next_handed(scratch, handed, first_token, end_token, SM90), tl.program_id(0)
    while found < end_token:
        request = find_token(batch, found, _range(LANES, SM90))[0]
        begin, end, to_position = request_tokens(batch, request)
        table_at = table_row(table, request, request < requests, "")
        blocks = tl.maximum(tl.minimum((end - 1 + to_position) // BLOCK, max_blocks), 1)
        pieces = blocks * tl.cdiv(end - begin, chunk)
        while turn < pieces:
            block, first = turn % blocks, begin + turn // blocks * chunk
            page = _page(table, table_at, block, pages)
            next_page = _page(
                table,
                table_at,
                tl.where(turn + tl.num_programs(0) < pieces, turn + tl.num_programs(0), turn) % blocks,
                pages,
            )
            some = (first, tl.minimum(first + chunk, end))
            count = _list_choices(scratch, handed, (begin, end), some, block, list_ptr, tile, SM90)
            tl.debug_barrier()
            if count > 0:
                job = Gathered(
                    list_ptr, count, begin, page, next_page, queries, keys, values, scratch, qk_scale, v_scale
                )
                if SM90:
                    attend_sm90(job, GROUP, WIDTH)
                else:
                    attend(job, GROUP, WIDTH)
                tl.debug_barrier()  # The list is written again next.
            turn += tl.num_programs(0)
        turn -= pieces
        found = _next_handed(scratch, handed, tl.maximum(end, found + 1), end_token, SM90)


_UNSPECIALIZED = [*UNSPECIALIZED, "max_blocks", "chunk", "tile"]
in_triton = triton.jit(_attend_by_block, do_not_specialize=_UNSPECIALIZED)
in_gluon = gluon.jit(_attend_by_block, do_not_specialize=_UNSPECIALIZED)
