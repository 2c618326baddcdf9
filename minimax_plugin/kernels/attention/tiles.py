"""Cut the requests into tiles of neighbouring tokens, and build each tile's KV block list."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import provided, reduce_or, wait_for_inputs
from ..common.paging import (
    BLOCK,
    LANES,
    Batch,
    BlockTable,
    TableRows,
    Vector,
    checked_row,
    load_pages,
    request_tokens,
    visible_blocks,
)
from .block_list import MAX_LIST_LEN, BlockList, SelectedBlocks, Tile, is_common, load_ids, token_masks
from .tensors import DIM, Heads, Offsets, Partials, head_ptrs, kernel, partials_view

CLEAR_WORDS = tl.constexpr(4096)
HEADER = tl.constexpr(5)
RECORD = tl.constexpr(HEADER + 2 * MAX_LIST_LEN)
"""The int32 words of a tile's record, which `_attend_plan_tiles` writes.

The header holds the first token, the number of tokens, the list's length, the number of splits and the mask
of invalid tokens. Each list entry follows as a page and a packed word. The low 16 bits of that word are the
token mask. The high bits are the first token's position relative to the block's start, capped at `BLOCK`.
"""


class TileInputs(NamedTuple):
    batch: Batch
    table: BlockTable
    num_pages: tl.tensor
    selected: SelectedBlocks
    out: Heads
    partials: Partials
    stride_overflow: tl.tensor  # A token's bytes in the map of overflow blocks.
    max_list_len: tl.tensor


@triton.jit
def _fill_token(inputs: TileInputs, token: tl.tensor, VALUE: tl.constexpr) -> None:
    """Write the result of a token that is in no tile, and tell the later kernels to leave it alone."""
    out, head, dim = inputs.out, tl.arange(0, 16), tl.arange(0, DIM)
    tl.store(head_ptrs(out, token + 0 * head, head, dim), VALUE, mask=(head < out.group)[:, None])
    tl.store(inputs.partials.used_ptr + inputs.partials.origin + token, 0)
    tl.store(inputs.partials.flags_ptr + inputs.partials.origin + token, 0)


@triton.jit
def _search_tile(batch: Batch, BLOCK_Q: tl.constexpr) -> tl.tuple:
    """This program's request, and the number of its tile within that request.

    The grid has one program for each `BLOCK_Q` tokens, plus one for each request's last, partial tile.
    """
    request, before = -1, 0
    for first in range(0, batch.requests, LANES):
        each = first + tl.arange(0, LANES)
        real = each < batch.requests
        start = tl.load(batch.query_start.ptr + each * batch.query_start.stride, mask=real, other=0)
        start = tl.minimum(tl.maximum(start.to(tl.int32), batch.first_token), batch.end_token)
        tiles = (start - batch.first_token) // BLOCK_Q + each
        reached = real & (tiles <= tl.program_id(0))
        request += tl.sum(reached.to(tl.int32))
        before = tl.maximum(before, tl.max(tl.where(reached, tiles, 0)))
    return tl.where(request < 0, batch.requests, request), tl.program_id(0) - before


@triton.jit
def find_tile(inputs: TileInputs, BLOCK_Q: tl.constexpr, DECODE: tl.constexpr) -> Tile:
    """This program's tile, which may have no tokens.

    A decode whose requests each fit in one tile has a program for each request, and needs no search. If
    `max_query_len` was too low, a request does not fit after all, and its tokens past the tile get NaN.
    """
    if DECODE and tl.num_programs(0) <= inputs.batch.requests:
        request, number = tl.program_id(0), tl.cast(0, tl.int32)
    else:
        request, number = _search_tile(inputs.batch, BLOCK_Q)
    begin, end, position_offset = request_tokens(inputs.batch, request)
    first = begin + number * BLOCK_Q
    row = checked_row(inputs.table.rows, request, request < inputs.batch.requests)
    if DECODE and tl.num_programs(0) <= inputs.batch.requests:
        for token in range(first + BLOCK_Q, end):
            _fill_token(inputs, tl.cast(token, tl.int32), float("nan"))
    return Tile(first, tl.minimum(end - first, BLOCK_Q), first + position_offset, row)


@triton.jit
def _write_overflow(
    inputs: TileInputs, tile: Tile, ids: tl.tensor, overflow: tl.tensor, TOP_K_PAD: tl.constexpr
) -> None:
    ptr = inputs.partials.map_ptr + (inputs.partials.origin + tile.first) * inputs.stride_overflow
    entry = tl.arange(0, ids.shape[0])
    size = tile.count * inputs.stride_overflow // 4
    for first in range(0, size, CLEAR_WORDS):
        word = first + tl.arange(0, CLEAR_WORDS)
        tl.store(ptr.to(tl.pointer_type(tl.int32)) + word, 0, mask=word < size)
    tl.debug_barrier()
    tl.store(ptr + ids * tile.count + entry // TOP_K_PAD, (entry % TOP_K_PAD + 1).to(tl.int8), mask=overflow)


@triton.jit
def build_block_list(
    inputs: TileInputs,
    tile: Tile,
    splits: tl.tensor,
    BLOCK_Q: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tuple:
    """Returns an entry for each of the tile's ids, the list's length, the splits and the invalid tokens.

    Of the entries for one block, only the first is listed. If more than `max_list_len` would be, the tile
    overflows: its less common blocks go to the kv-major kernel, and it is not split. `DECODE` tiles are small
    enough never to overflow. A token's bit is set in the invalid mask if it lies past `max_blocks`, or chose
    a block that has no page.
    """
    entry, token = tl.arange(0, BLOCK_Q * TOP_K_PAD), tl.arange(0, BLOCK_Q)
    entry_token = entry // TOP_K_PAD
    ids = load_ids(inputs.selected, tile, entry_token, entry % TOP_K_PAD)
    token_bit = tl.full([], 1, tl.int32) << entry_token
    page, no_page = load_pages(inputs.table, tile.table_row, ids, ids >= 0, inputs.num_pages)
    token_mask, repeat = token_masks(ids, inputs.selected, tile, TOP_K_PAD)
    counted = (ids >= 0) & ~repeat
    listed = counted & ((token_mask & -token_mask) == token_bit)
    used = tl.zeros([BLOCK_Q], tl.int64) + ((1 << (splits - 1)) - 1)
    token_index = inputs.partials.origin + tile.first + token
    write_mask = provided(token < tile.count, tl.program_id(1) == 0)
    if not DECODE:
        overflows = tl.sum(listed.to(tl.int32)) > inputs.max_list_len
        overflow = provided(counted & (ids < tile.position // BLOCK) & ~is_common(token_mask), overflows)
        listed &= ~overflow
        bits = overflow.to(tl.int64) << (entry % TOP_K_PAD).to(tl.int64)
        used = tl.where(overflows, tl.sum(tl.reshape(bits, [BLOCK_Q, TOP_K_PAD]), axis=1), used)
        splits = tl.where(overflows, 1, splits)
        tl.store(inputs.partials.flags_ptr + token_index, overflows.to(tl.int8), mask=write_mask)
        if overflows and tl.program_id(1) == 0:
            _write_overflow(inputs, tile, ids, overflow, TOP_K_PAD)
    tl.store(inputs.partials.used_ptr + token_index, used, mask=write_mask)
    index = tl.where(listed, tl.cumsum(listed.to(tl.int32)) - 1, -1)
    length = tl.minimum(tl.sum(listed.to(tl.int32)), MAX_LIST_LEN)
    past_bound = visible_blocks(tile.position + entry_token) > inputs.selected.max_blocks
    invalid = reduce_or(tl.where(no_page | past_bound, token_bit, 0))
    return BlockList(index, ids, page, token_mask), length, splits, invalid


@triton.jit
def request_token_range(batch: Batch) -> tl.tuple:
    starts = batch.query_start
    return tl.load(starts.ptr), tl.load(starts.ptr + batch.requests * starts.stride)


@triton.jit
def zero_padding(inputs: TileInputs, token_range: tl.tuple) -> None:
    """Write zeros for the tokens outside `token_range`, which belong to no request."""
    batch = inputs.batch
    begin = tl.minimum(tl.maximum(token_range[0].to(tl.int32), batch.first_token), batch.end_token)
    end = tl.minimum(tl.maximum(token_range[1].to(tl.int32), begin), batch.end_token)
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    programs = tl.num_programs(0) * tl.num_programs(1)
    for index in range(batch.first_token + program, batch.end_token - (end - begin), programs):
        _fill_token(inputs, tl.where(index < begin, index, index + (end - begin)), 0.0)


@kernel(triton.jit)
def _attend_plan_tiles(
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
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
    splits: tl.tensor,
    GROUP: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write each tile's record, for `_attend_q_major_sm90`."""
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    table_rows = TableRows(table_rows_ptr, stride_table_rows, table_height)
    table = BlockTable(block_table_ptr, stride_table_row, stride_table_block, ENTRIES_PER_PAGE, table_rows)
    out = Heads(out_ptr, GROUP, *out_strides)
    partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, out)
    blocks_ptr += tl.program_id(2).to(tl.int64) * stride_blocks_head
    selected = SelectedBlocks(blocks_ptr, stride_blocks_token, stride_blocks_slot, top_k, max_blocks)
    inputs = TileInputs(batch, table, num_pages, selected, out, partials, stride_overflow, max_list_len)
    number = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    record = (scratch_ptr + offsets.records).to(tl.pointer_type(tl.int32)) + number * RECORD
    wait_for_inputs(USE_PDL)
    token_range = request_token_range(batch)
    tile = find_tile(inputs, BLOCK_Q, False)
    if tile.count > 0:
        entries, count, splits, invalid = build_block_list(inputs, tile, splits, BLOCK_Q, TOP_K_PAD, False)
        in_record = (entries.index >= 0) & (entries.index < MAX_LIST_LEN)
        packed = tl.minimum(tile.position - entries.block * BLOCK, BLOCK) * 2**16 + entries.token_mask
        tl.store(record + HEADER + 2 * entries.index, entries.page, mask=in_record)
        tl.store(record + HEADER + 2 * entries.index + 1, packed, mask=in_record)
    else:
        count, splits, invalid = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for word in tl.static_range(HEADER):
        tl.store(record + word, (tile.first, tile.count, count, splits, invalid)[word])
    zero_padding(inputs, token_range)
