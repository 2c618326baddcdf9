"""A tile of neighbouring tokens, with all their heads, visits each block that any of them chose.

Neighbours choose nearly the same blocks, so little work is wasted and a block is read once for all.
A token that did not choose a block gives it a weight of 0. But 0 times NaN is NaN, so a tile that ends with
one goes through its blocks again, a token at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import provided, wait_for_inputs, widen
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr, request_tokens, table_row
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
from .union import CAPACITY, Choices, Tile, at_turn, choosers_of, chosen, is_common, list_visits

LOWEST = tl.constexpr(-3e38)
FILL = tl.constexpr(4096)


class Rows(NamedTuple):
    """For each row of the tile: its query, what turns its products into powers of two, and whose it is."""

    q: tl.tensor
    scale: tl.tensor
    member: tl.tensor


@triton.jit
def _find_tile(batch: Batch, TOKENS: tl.constexpr) -> tl.tuple:
    """This program's request, and its tile there. Each request is left room for one tile that is not full."""
    request, before = -1, 0
    for first in range(0, batch.requests, LANES):
        each = first + tl.arange(0, LANES)
        start = tl.load(
            batch.query_start_ptr + each * batch.stride_start, mask=each < batch.requests, other=0
        )
        start = tl.minimum(tl.maximum(start.to(tl.int32), batch.first_token), batch.end_token)
        tiles = (start - batch.first_token) // TOKENS + each
        reached = (each < batch.requests) & (tiles <= tl.program_id(0))
        request += tl.sum(reached.to(tl.int32))
        before = tl.maximum(before, tl.max(tl.where(reached, tiles, 0)))
    return tl.where(request < 0, batch.requests, request), tl.program_id(0) - before


@triton.jit
def _rows(q: tl.tensor, qk_scale: tl.tensor, member: tl.tensor, FP8: tl.constexpr) -> Rows:
    """fp8 widens fastest to fp16. A bf16 query fits there too, once a power of two brings it into range."""
    scale = tl.zeros([q.shape[0]], tl.float32) + qk_scale
    if FP8 and q.dtype == tl.bfloat16:
        exponent = tl.max(widen(q).to(tl.int32, bitcast=True) & 0x7F800000, axis=1) >> 23
        shift = tl.minimum(tl.maximum(127 + 14 - exponent, -100), 40)
        up, down = (
            ((127 + shift) << 23).to(tl.float32, bitcast=True),
            ((127 - shift) << 23).to(tl.float32, bitcast=True),
        )
        return Rows((widen(q) * up[:, None]).to(tl.float16), scale * down, member)
    else:
        return Rows(q, scale, member)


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
        k = tl.load(slot_ptrs(keys, page, offset, KEYS), mask=readable, other=0.0)
        v = tl.load(slot_ptrs(values, page, offset, KEYS), mask=readable, other=0.0)
        qk = dot(rows.q, k.T, tl.zeros([ROWS, KEYS], tl.float32))
        if start + KEYS > tile.position:
            qk = tl.where(key[None, :] <= (tile.position - start + rows.member)[:, None], qk, float("-inf"))
        chose = (choosers >> rows.member & 1) != 0
        new_top = tl.where(chose, tl.maximum(top, tl.max(qk, axis=1) * rows.scale), top)
        weights = tl.exp2(qk * rows.scale[:, None] - tl.where(chose, new_top, float("inf"))[:, None])
        shrink = tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, axis=1)
        acc = dot(narrow(weights, rows.q.dtype), v, acc * shrink[:, None])
    return acc, top, total


@triton.jit
def _hand_over(
    ptr: tl.tensor, width: tl.tensor, tile: Tile, ids: tl.tensor, handed: tl.tensor, SLOTS: tl.constexpr
) -> None:
    """Write the tile's `[block, token]`: 1 plus the slot of that choice, or 0."""
    entry = tl.arange(0, ids.shape[0])
    size = tile.count * width // 4
    for first in range(0, size, FILL):
        word = first + tl.arange(0, FILL)
        tl.store(ptr.to(tl.pointer_type(tl.int32)) + word, 0, mask=word < size)
    tl.debug_barrier()
    tl.store(ptr + ids * tile.count + entry // SLOTS, (entry % SLOTS + 1).to(tl.int8), mask=handed)


@triton.jit
def _zero_padding(batch: Batch, real: tl.tuple, out: Heads, scratch: Scratch, GROUP: tl.constexpr) -> None:
    """The tokens outside `real` belong to no request. All programs share them out."""
    begin = tl.minimum(tl.maximum(real[0].to(tl.int32), batch.first_token), batch.end_token)
    end = tl.minimum(tl.maximum(real[1].to(tl.int32), begin), batch.end_token)
    head = tl.arange(0, 16)
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    for index in range(
        batch.first_token + program, batch.end_token - (end - begin), tl.num_programs(0) * tl.num_programs(1)
    ):
        token = tl.where(index < begin, index, index + (end - begin))
        tl.store(head_ptrs(out, token + 0 * head, head, GROUP), 0.0, mask=(head < GROUP)[:, None])
        tl.store(scratch.parts_ptr + scratch.origin + token, 0)


@triton.jit(
    do_not_specialize=[
        *UNSPECIALIZED,
        "ids_ptr",
        "stride_ids_token",
        "stride_ids_head",
        "stride_ids_slot",
        "top_k",
        "max_blocks",
        "most_visits",
    ]
)
def _attend_by_tile(
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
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
    """`WIDTH` is `GROUP` rounded up. `DECODE` tiles may be split, and never hand a block over."""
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
    out = Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim)
    choices = Choices(
        ids_ptr + kv_head * stride_ids_head, stride_ids_token, stride_ids_slot, top_k, max_blocks
    )
    split, splits = tl.program_id(1), tl.num_programs(1)
    wait_for_inputs(USE_PDL)
    real = (tl.load(query_start_ptr), tl.load(query_start_ptr + requests * stride_start))
    if DECODE and tl.num_programs(0) <= requests:
        request, number = tl.program_id(0), tl.cast(0, tl.int32)
    else:
        request, number = _find_tile(batch, TOKENS)
    begin, end, to_position = request_tokens(batch, request)
    first = begin + number * TOKENS
    tile = Tile(first, tl.minimum(end - first, TOKENS), first + to_position)
    table_at = table_row(table, request, request < requests, "")
    if tile.count > 0:
        row = tl.arange(0, max(16, TOKENS * WIDTH))
        member, head = row // WIDTH, row % WIDTH
        live = (member < tile.count) & (head < GROUP)
        q = tl.load(head_ptrs(queries, first + member, head, GROUP), mask=live[:, None], other=0.0)

        entry = tl.arange(0, TOKENS * SLOTS)
        ids = chosen(choices, tile, entry // SLOTS, entry % SLOTS)
        page = (tl.load(entry_ptr(table, table_at, ids), mask=ids >= 0, other=0) // PER_PAGE).to(tl.int32)
        choosers = choosers_of(ids, choices, tile, SLOTS)
        kept = (ids >= 0) & ((choosers & -choosers) == tl.full([], 1, tl.int32) << entry // SLOTS)
        parts = tl.zeros([TOKENS], tl.int64) + ((1 << (splits - 1)) - 1)
        if not DECODE:
            scattered = tl.sum(kept.to(tl.int32)) > most_visits
            handed = provided((ids >= 0) & (ids < tile.position // BLOCK) & ~is_common(choosers), scattered)
            kept &= ~handed
            bits = handed.to(tl.int64) << (entry % SLOTS).to(tl.int64)
            parts = tl.sum(tl.reshape(bits, [TOKENS, SLOTS]), axis=1)
            if scattered:
                _hand_over(
                    handed_ptr + (scratch.origin + first) * stride_handed,
                    stride_handed,
                    tile,
                    ids,
                    handed,
                    SLOTS,
                )
        token = tl.arange(0, TOKENS)
        tl.store(
            scratch.parts_ptr + scratch.origin + first + token,
            parts,
            mask=token < tl.where(split == 0, tile.count, 0),
        )
        visits = list_visits(kept, ids, tl.minimum(tl.maximum(page, 0), pages - 1), choosers)
        count = tl.minimum(tl.sum(kept.to(tl.int32)), CAPACITY)
        turns = (split * count // splits, (split + 1) * count // splits)

        rows = _rows(q, qk_scale, member, k_ptr.dtype.element_ty == tl.float8e4nv)
        only, again = tl.cast(-1, tl.int32), tl.cast(0, tl.int32)
        while only < again:
            acc, top, total = _softmax_over(rows, tile, keys, values, visits, turns, only, KEYS)
            ours = live & (member == tl.where(only < 0, member, only))
            result = narrow(acc * tl.where(total == 0, 0.0, v_scale / total)[:, None], q.dtype)
            if DECODE and split > 0:
                partials = partial_rows(scratch, first + member, split - 1, head, GROUP)
                tl.store(partials[:, None] + tl.arange(0, DIM)[None, :], result, mask=ours[:, None])
            else:
                tl.store(head_ptrs(out, first + member, head, GROUP), result, mask=ours[:, None])
            tl.store(
                lse_ptrs(scratch, first + member, split - 1, head, GROUP), top + tl.log2(total), mask=ours
            )
            if TOKENS > 1:
                poison = tl.sum(acc * 0.0)
                again = tl.where(poison == poison, again, tile.count)
            only += 1
    _zero_padding(batch, real, out, scratch, GROUP)
