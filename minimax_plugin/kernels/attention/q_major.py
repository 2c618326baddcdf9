"""Q-major attention: a tile of neighbouring tokens, with all their heads, loops over its KV block list.

Neighbours choose nearly the same blocks, so little work is wasted and each block is read once for the tile. A
token that did not choose a block gives it a weight of 0. But 0 times NaN is NaN, so if a tile's result holds
a NaN, the tile is computed again, one token at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import narrow, wait_for_inputs
from ..common.paging import BLOCK, Batch, BlockTable, TableRows, Vector
from .block_list import SelectedBlocks, Tile, list_entry, pack_list
from .softmax import M_INIT, initial_sum, online_softmax, store_result, to_fp16
from .tensors import (
    DIM,
    Heads,
    Offsets,
    cache_views,
    dot,
    head_ptrs,
    kernel,
    lse_ptrs,
    partials_view,
    slot_ptrs,
)
from .tiles import TileInputs, build_block_list, find_tile, request_token_range, zero_padding


class Rows(NamedTuple):
    """For each row of the tile: its query, its softmax scale in base 2, and its token within the tile."""

    q: tl.tensor
    scale: tl.tensor
    tile_token: tl.tensor
    invalid: tl.tensor  # One mask for all rows, with a bit for each token whose result must be NaN.


@triton.jit
def _attend_blocks(
    rows: Rows,
    tile: Tile,
    caches: tl.tuple,
    block_list: tl.tuple,
    list_range: tl.tuple,
    only_token: tl.tensor,
    BLOCK_N: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tuple:
    """Each row's `acc`, `m_i` and `l_i`. Unless `only_token` is -1, only that token's keys are loaded."""
    ROWS: tl.constexpr = rows.q.shape[0]
    STEPS: tl.constexpr = BLOCK // BLOCK_N
    wanted = tl.where(only_token < 0, -1, 1 << tl.maximum(only_token, 0))
    length = tile.position + tl.where(only_token < 0, tile.count, only_token + 1)
    key = tl.arange(0, BLOCK_N)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    m_i, l_i = tl.full([ROWS], M_INIT, tl.float32), initial_sum(rows.invalid >> rows.tile_token & 1 != 0)
    # Count from 0. If the start depends on an earlier loop's result, as the list's length can, Triton's
    # analysis misses the pointers' alignment, and it neither vectorizes nor pipelines the loads.
    for step in range((list_range[1] - list_range[0]) * STEPS):
        n = list_range[0] * STEPS + tl.cast(step, tl.int32)
        index, offset = n // STEPS, n % STEPS * BLOCK_N
        start = list_entry(block_list, index, 1) * BLOCK + offset
        page = list_entry(block_list, index, 2)
        token_mask = list_entry(block_list, index, 3)
        readable = (key < tl.where((token_mask & wanted) != 0, length - start, 0))[:, None]
        k = tl.load(slot_ptrs(caches[0], page, offset, key, tl.arange(0, DIM)), mask=readable, other=0.0)
        v = tl.load(slot_ptrs(caches[1], page, offset, key, tl.arange(0, DIM)), mask=readable, other=0.0)
        qk = dot(rows.q, k.T, tl.zeros([ROWS, BLOCK_N], tl.float32))
        # Prefill always masks. A branch here would hide that one dot feeds the other, and without WGMMA
        # Triton would then spread each row over several warps.
        if not DECODE or start + BLOCK_N > tile.position:
            last_key = tile.position - start + rows.tile_token
            qk = tl.where(key[None, :] <= last_key[:, None], qk, float("-inf"))
        chose = (token_mask >> rows.tile_token & 1) != 0
        p, alpha, m_i, l_i = online_softmax(qk, rows.scale, chose, m_i, l_i)
        acc = dot(narrow(p, rows.q.dtype), v, acc * alpha[:, None])
    return acc, m_i, l_i


@kernel(triton.jit)
def _attend_q_major(
    query_ptr: tl.tensor,
    key_pages_ptr: tl.tensor,
    value_pages_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,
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
    stride_blocks_token: tl.tensor,
    stride_blocks_head: tl.tensor,
    stride_blocks_slot: tl.tensor,
    out_strides: tl.tuple,
    top_k: tl.tensor,
    max_blocks: tl.tensor,
    max_list_len: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DECODE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, splits of the list, KV heads). `GROUP_PAD` is `GROUP` padded to a power of 2."""
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    table_rows = TableRows(table_rows_ptr, stride_table_rows, table_height)
    table = BlockTable(block_table_ptr, stride_table_row, stride_table_block, ENTRIES_PER_PAGE, table_rows)
    out = Heads(out_ptr, GROUP, *out_strides)
    partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, out)
    blocks_ptr += tl.program_id(2).to(tl.int64) * stride_blocks_head
    selected = SelectedBlocks(blocks_ptr, stride_blocks_token, stride_blocks_slot, top_k, max_blocks)
    inputs = TileInputs(batch, table, num_pages, selected, out, partials, stride_overflow, max_list_len)
    queries = Heads(query_ptr, GROUP, *q_strides)
    caches = cache_views(key_pages_ptr, value_pages_ptr, cache_strides, PAGE_STRIDES)
    split = tl.program_id(1)
    wait_for_inputs(USE_PDL)
    token_range = request_token_range(batch)
    tile = find_tile(inputs, BLOCK_Q, DECODE)
    if tile.count > 0:
        row, dim = tl.arange(0, max(16, BLOCK_Q * GROUP_PAD)), tl.arange(0, DIM)
        tile_token, head = row // GROUP_PAD, row % GROUP_PAD
        token, live = tile.first + tile_token, (tile_token < tile.count) & (head < GROUP)
        q = tl.load(head_ptrs(queries, token, head, dim), mask=live[:, None], other=0.0)
        entries, count, splits, invalid = build_block_list(
            inputs, tile, tl.num_programs(1), BLOCK_Q, TOP_K_PAD, DECODE
        )
        block_list, list_range = pack_list(entries), (split * count // splits, (split + 1) * count // splits)

        scale = tl.zeros(row.shape, tl.float32) + qk_scale
        if key_pages_ptr.dtype.element_ty == tl.float8e4nv and q.dtype == tl.bfloat16:
            in_range, inverse = to_fp16(q)
            rows = Rows(in_range, scale * inverse, tile_token, invalid)
        else:
            rows = Rows(q, scale, tile_token, invalid)
        only_token, retry_tokens = tl.where(split < splits, -1, 0), tl.cast(0, tl.int32)
        while only_token < retry_tokens:
            acc, m_i, l_i = _attend_blocks(
                rows, tile, caches, block_list, list_range, only_token, BLOCK_N, DECODE
            )
            store_mask = live & (tile_token == tl.where(only_token < 0, tile_token, only_token))
            result = narrow(acc * tl.where(l_i == 0, 0.0, v_scale / l_i)[:, None], q.dtype)
            store_result(result, out, partials, split, (token, head, dim), store_mask)
            tl.store(lse_ptrs(partials, token, split - 1, head), m_i + tl.log2(l_i), mask=store_mask)
            if BLOCK_Q > 1:
                nan_probe = tl.sum(acc * 0.0)
                retry_tokens = tl.where(nan_probe == nan_probe, retry_tokens, tile.count)
            only_token += 1
    zero_padding(inputs, token_range)
