"""A tile of neighbouring tokens, with all their heads, visits each block that any of them chose.

Neighbours choose nearly the same blocks, so little work is wasted and a block is read once for all.
A token that did not choose a block gives it a weight of 0. But 0 times NaN is NaN, so a tile that ends with
one goes through its blocks again, a token at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import wait_for_inputs
from ..common.paging import BLOCK, Batch, BlockTable
from .softmax import LOWEST, store_result, to_fp16, weigh
from .tensors import DIM, Cache, Heads, cut_handed, cut_scratch, dot, head_ptrs, lse_ptrs, narrow, slot_ptrs
from .tiles import TILE_UNSPECIALIZED, Step, find_tile, plan_visits, real_tokens, zero_padding
from .union import Choices, Tile, at_turn, list_visits


class Rows(NamedTuple):
    """For each row of the tile: its query, what turns its products into powers of two, and whose it is."""

    q: tl.tensor
    scale: tl.tensor
    member: tl.tensor


@triton.jit
def _softmax_over(
    rows: Rows,
    tile: Tile,
    keys: Cache,
    values: Cache,
    visits: tl.tuple,
    turns: tl.tuple,
    only: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Each row's weighted values, top score and total weight: of every token if `only` is -1."""
    ROWS: tl.constexpr = rows.q.shape[0]
    STEPS: tl.constexpr = BLOCK // KEYS
    wanted = tl.where(only < 0, -1, 1 << tl.maximum(only, 0))
    length = tile.position + tl.where(only < 0, tile.count, only + 1)
    key = tl.arange(0, KEYS)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    for step in range(turns[0] * STEPS, turns[1] * STEPS):
        turn, offset = tl.cast(step, tl.int32) // STEPS, tl.cast(step, tl.int32) % STEPS * KEYS
        start, page, choosers = (
            at_turn(visits, turn, 1) * BLOCK + offset,
            at_turn(visits, turn, 2),
            at_turn(visits, turn, 3),
        )
        readable = (key < tl.where((choosers & wanted) != 0, length - start, 0))[:, None]
        k = tl.load(slot_ptrs(keys, page, offset, key, tl.arange(0, DIM)), mask=readable, other=0.0)
        v = tl.load(slot_ptrs(values, page, offset, key, tl.arange(0, DIM)), mask=readable, other=0.0)
        qk = dot(rows.q, k.T, tl.zeros([ROWS, KEYS], tl.float32))
        if start + KEYS > tile.position:
            qk = tl.where(key[None, :] <= (tile.position - start + rows.member)[:, None], qk, float("-inf"))
        weights, shrink, top, total = weigh(qk, rows.scale, (choosers >> rows.member & 1) != 0, top, total)
        acc = dot(narrow(weights, rows.q.dtype), v, acc * shrink[:, None])
    return acc, top, total


@triton.jit(do_not_specialize=TILE_UNSPECIALIZED)
def _attend_by_tile(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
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
    stride_ids_token: tl.tensor,
    stride_ids_head: tl.tensor,
    stride_ids_slot: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    top_k: tl.tensor,
    max_blocks: tl.tensor,
    most_visits: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    PER_PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    DECODE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`WIDTH` is `GROUP` rounded up. The grid's middle axis splits a tile's visits."""
    batch = Batch(query_start_ptr, seq_lens_ptr, stride_start, stride_len, requests, first_token, end_token)
    table = BlockTable(
        table_ptr, table_rows_ptr, stride_table_row, stride_table_block, stride_rows, table_height, PER_PAGE
    )
    kv_head = tl.program_id(2).to(tl.int64)
    out = Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim)
    scratch = cut_scratch(
        scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), out_ptr.dtype.element_ty
    )
    choices = Choices(
        ids_ptr + kv_head * stride_ids_head, stride_ids_token, stride_ids_slot, top_k, max_blocks
    )
    handed = cut_handed(scratch_ptr, flags_at, handed_at, stride_handed)
    step = Step(batch, table, pages, choices, scratch, handed, most_visits)
    queries = Heads(q_ptr, stride_q_token, stride_q_head, stride_q_dim)
    keys = Cache(k_ptr + kv_head * stride_k_head, stride_k_page, PAGE_STRIDES[0], PAGE_STRIDES[1])
    values = Cache(v_ptr + kv_head * stride_v_head, stride_v_page, PAGE_STRIDES[2], PAGE_STRIDES[3])
    split = tl.program_id(1)
    wait_for_inputs(USE_PDL)
    real = real_tokens(batch)
    tile, table_at = find_tile(step, TOKENS, DECODE)
    if tile.count > 0:
        row, dim = tl.arange(0, max(16, TOKENS * WIDTH)), tl.arange(0, DIM)
        member, head = row // WIDTH, row % WIDTH
        token, live = tile.first + member, (member < tile.count) & (head < GROUP)
        q = tl.load(head_ptrs(queries, token, head, dim, GROUP), mask=live[:, None], other=0.0)
        entries, count, splits = plan_visits(step, tile, table_at, tl.num_programs(1), TOKENS, SLOTS, DECODE)
        visits, turns = list_visits(entries), (split * count // splits, (split + 1) * count // splits)

        scale = tl.zeros(row.shape, tl.float32) + qk_scale
        if k_ptr.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
            in_range, inverse = to_fp16(q)
            rows = Rows(in_range, scale * inverse, member)
        else:
            rows = Rows(q, scale, member)
        only, again = tl.where(split < splits, -1, 0), tl.cast(0, tl.int32)
        while only < again:
            acc, top, total = _softmax_over(rows, tile, keys, values, visits, turns, only, KEYS)
            ours = live & (member == tl.where(only < 0, member, only))
            result = narrow(acc * tl.where(total == 0, 0.0, v_scale / total)[:, None], q.dtype)
            store_result(result, out, scratch, split, (token, head, dim), ours, GROUP)
            tl.store(lse_ptrs(scratch, token, split - 1, head, GROUP), top + tl.log2(total), mask=ours)
            if TOKENS > 1:
                poison = tl.sum(acc * 0.0)
                again = tl.where(poison == poison, again, tile.count)
            only += 1
    zero_padding(step, real, out, GROUP)
