"""Cut the requests into tiles of neighbouring tokens, and settle which blocks each tile visits."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import provided, wait_for_inputs
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr, request_tokens, table_row
from .tensors import DIM, UNSPECIALIZED, Handed, Heads, Scratch, cut_handed, cut_scratch, head_ptrs
from .union import CAPACITY, Choices, Tile, Visits, choosers_of, chosen, is_common

FILL = tl.constexpr(4096)
HEADER = tl.constexpr(4)
RECORD = tl.constexpr(HEADER + 2 * CAPACITY)
"""A tile's words in `_attend_plan`'s output: its first token, tokens, visits and splits; then each visit's
page and mark. A mark's low half has a bit for each token that chose the block, and its high half is the first
token's position within the block, up to `BLOCK`."""
TILE_UNSPECIALIZED = (
    *UNSPECIALIZED,
    *(
        "ids_ptr",
        "stride_ids_token",
        "stride_ids_head",
        "stride_ids_slot",
        "top_k",
        "max_blocks",
        "most_visits",
    ),
)


class Step(NamedTuple):
    batch: Batch
    table: BlockTable
    pages: tl.tensor
    choices: Choices
    scratch: Scratch
    handed: Handed
    most_visits: tl.tensor


@triton.jit
def _search(batch: Batch, TOKENS: tl.constexpr) -> tl.tuple:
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
def find_tile(step: Step, TOKENS: tl.constexpr, DECODE: tl.constexpr) -> tl.tuple:
    """This program's tile, which may have no tokens, and its row of the table."""
    if DECODE and tl.num_programs(0) <= step.batch.requests:
        request, number = tl.program_id(0), tl.cast(0, tl.int32)
    else:
        request, number = _search(step.batch, TOKENS)
    begin, end, to_position = request_tokens(step.batch, request)
    first = begin + number * TOKENS
    tile = Tile(first, tl.minimum(end - first, TOKENS), first + to_position)
    return tile, table_row(step.table, request, request < step.batch.requests, "")


@triton.jit
def _hand_over(step: Step, tile: Tile, ids: tl.tensor, handed: tl.tensor, SLOTS: tl.constexpr) -> None:
    ptr = step.handed.table_ptr + (step.scratch.origin + tile.first) * step.handed.stride_token
    entry = tl.arange(0, ids.shape[0])
    size = tile.count * step.handed.stride_token // 4
    for first in range(0, size, FILL):
        word = first + tl.arange(0, FILL)
        tl.store(ptr.to(tl.pointer_type(tl.int32)) + word, 0, mask=word < size)
    tl.debug_barrier()
    tl.store(ptr + ids * tile.count + entry // SLOTS, (entry % SLOTS + 1).to(tl.int8), mask=handed)


@triton.jit
def plan_visits(
    step: Step,
    tile: Tile,
    table_at: tl.tensor,
    splits: tl.tensor,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tuple:
    """An entry for each choice, with turn -1 unless it stands for a visit; the visits; and the splits.

    A tile whose choices scatter hands the rarer blocks over, and is not split. `DECODE` tiles never do.
    """
    entry, token = tl.arange(0, TOKENS * SLOTS), tl.arange(0, TOKENS)
    ids = chosen(step.choices, tile, entry // SLOTS, entry % SLOTS)
    page = (
        tl.load(entry_ptr(step.table, table_at, ids), mask=ids >= 0, other=0) // step.table.entries_per_page
    )
    choosers = choosers_of(ids, step.choices, tile, SLOTS)
    kept = (ids >= 0) & ((choosers & -choosers) == tl.full([], 1, tl.int32) << entry // SLOTS)
    parts = tl.zeros([TOKENS], tl.int64) + ((1 << (splits - 1)) - 1)
    place, written = (
        step.scratch.origin + tile.first + token,
        provided(token < tile.count, tl.program_id(1) == 0),
    )
    if not DECODE:
        scattered = tl.sum(kept.to(tl.int32)) > step.most_visits
        handed = provided((ids >= 0) & (ids < tile.position // BLOCK) & ~is_common(choosers), scattered)
        kept &= ~handed
        bits = handed.to(tl.int64) << (entry % SLOTS).to(tl.int64)
        parts = tl.where(scattered, tl.sum(tl.reshape(bits, [TOKENS, SLOTS]), axis=1), parts)
        splits = tl.where(scattered, 1, splits)
        tl.store(step.handed.flags_ptr + place, scattered.to(tl.int8), mask=written)
        if scattered and tl.program_id(1) == 0:
            _hand_over(step, tile, ids, handed, SLOTS)
    tl.store(step.scratch.parts_ptr + place, parts, mask=written)
    turn = tl.where(kept, tl.cumsum(kept.to(tl.int32)) - 1, -1)
    page = tl.minimum(tl.maximum(page.to(tl.int32), 0), step.pages - 1)
    return Visits(turn, ids, page, choosers), tl.minimum(tl.sum(kept.to(tl.int32)), CAPACITY), splits


@triton.jit
def real_tokens(batch: Batch) -> tl.tuple:
    return tl.load(batch.query_start_ptr), tl.load(
        batch.query_start_ptr + batch.requests * batch.stride_start
    )


@triton.jit
def zero_padding(step: Step, real: tl.tuple, out: Heads, GROUP: tl.constexpr) -> None:
    """The tokens outside `real` belong to no request. All programs share them out."""
    batch, scratch = step.batch, step.scratch
    begin = tl.minimum(tl.maximum(real[0].to(tl.int32), batch.first_token), batch.end_token)
    end = tl.minimum(tl.maximum(real[1].to(tl.int32), begin), batch.end_token)
    head = tl.arange(0, 16)
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    for index in range(
        batch.first_token + program, batch.end_token - (end - begin), tl.num_programs(0) * tl.num_programs(1)
    ):
        token = tl.where(index < begin, index, index + (end - begin))
        tl.store(
            head_ptrs(out, token + 0 * head, head, tl.arange(0, DIM), GROUP),
            0.0,
            mask=(head < GROUP)[:, None],
        )
        tl.store(scratch.parts_ptr + scratch.origin + token, 0)
        tl.store(step.handed.flags_ptr + scratch.origin + token, 0)


@triton.jit(do_not_specialize=[*TILE_UNSPECIALIZED, "splits"])
def _attend_plan(
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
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
    records_at: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    PER_PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write each tile's record, for `by_tile_sm90`."""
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
    number = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    record = (scratch_ptr + records_at).to(tl.pointer_type(tl.int32)) + number * RECORD
    wait_for_inputs(USE_PDL)
    real = real_tokens(batch)
    tile, table_at = find_tile(step, TOKENS, False)
    if tile.count > 0:
        entries, count, splits = plan_visits(step, tile, table_at, splits, TOKENS, SLOTS, False)
        listed = (entries.turn >= 0) & (entries.turn < CAPACITY)
        mark = tl.minimum(tile.position - entries.block * BLOCK, BLOCK) * 2**16 + entries.choosers
        tl.store(record + HEADER + 2 * entries.turn, entries.page, mask=listed)
        tl.store(record + HEADER + 2 * entries.turn + 1, mark, mask=listed)
    else:
        count, splits = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for word in tl.static_range(HEADER):
        tl.store(record + word, (tile.first, tile.count, count, splits)[word])
    zero_padding(step, real, out, GROUP)
