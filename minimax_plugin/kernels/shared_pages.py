"""Scoring for a decode batch whose requests share pages, as they do after a hit in the prefix cache.

The whole batch's queries fit in one tile, so a page is read once and scored for all who hold it. The
pairs of a block and a request are dealt out to the programs in turn. A program skips a pair if an
earlier request holds the same page for that block. No prefix is assumed: every entry is compared.
"""

import triton
import triton.language as tl

from .products import best_products, load_queries
from .shares import BLOCK, LANES, request_tokens, scored_blocks

PROBED_BLOCK = tl.constexpr(16)
"""Requests that do not share this block share too little to gain."""


@triton.jit
def _requests(batch: tl.tuple, choice: tl.tuple, table_source: tl.tuple, table_rows: tl.tensor) -> tl.tuple:
    """For each request: its row of the table, and the blocks that it scores."""
    table, row_stride, _, rows_stride = table_source
    request = tl.arange(0, LANES)
    begin, end, to_position = request_tokens(batch, request)
    row = request.to(tl.int64)
    if table_rows is not None:
        row = tl.load(table_rows + request * rows_stride, mask=request < batch[4], other=0).to(tl.int64)
    return table + row * row_stride, tl.where(end > begin, scored_blocks(end - 1 + to_position, choice), 0)


@triton.jit
def any_shared(batch: tl.tuple, choice: tl.tuple, table_source: tl.tuple, table_rows: tl.tensor) -> tl.tensor:
    rows, blocks = _requests(batch, choice, table_source, table_rows)
    request = tl.arange(0, LANES)
    # Read whether or not it is live, so as not to wait for the lengths.
    entry = tl.load(rows + PROBED_BLOCK * table_source[2], mask=request < batch[4], other=0).to(tl.int32)
    entry = tl.where(blocks > PROBED_BLOCK, entry, -1 - request)
    return tl.sum((entry[:, None] == entry[None, :]).to(tl.int32)) > LANES


@triton.jit
def _held(holding: tl.tuple, pair: tl.tensor, ENTRIES_PER_PAGE: tl.constexpr) -> tl.tuple:
    """For each pair and each request: whether it scores the pair's block, and its page for that."""
    rows, blocks, column_stride, requests = holding
    block = pair // requests
    scored = block[:, None] < blocks[None, :]
    entries = tl.load(rows[None, :] + block[:, None] * column_stride, mask=scored, other=0)
    return scored, (entries // ENTRIES_PER_PAGE).to(tl.int32)


@triton.jit
def _pages_to_score(pages: tl.tuple, pair: tl.tensor, requests: tl.tensor, first_turn: tl.tensor) -> tl.tuple:
    """For each pair: its turn (-1 to skip it), its block, its page, and a bit for each holder of that."""
    scored, held = pages
    lane = tl.arange(0, LANES)
    page = tl.sum(tl.where(lane[None, :] == (pair % requests)[:, None], held, 0), axis=1)
    holders = tl.sum((scored & (held == page[:, None])).to(tl.int32) << lane[None, :], axis=1)
    ours = (holders & -holders) == tl.full([LANES], 1, tl.int32) << pair % requests  # The lowest bit.
    return tl.where(ours, first_turn + tl.cumsum(ours.to(tl.int32)) - 1, -1), pair // requests, page, holders


@triton.jit
def _at_turn(turn: tl.tensor, early: tl.tuple, late: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(early[0] == turn, early[FIELD], tl.where(late[0] == turn, late[FIELD], 0)))


@triton.jit
def score_shared(
    batch: tl.tuple,
    choice: tl.tuple,
    query_source: tl.tuple,
    key_source: tl.tuple,
    table_source: tl.tuple,
    table_rows: tl.tensor,
    scores: tl.tensor,
    scores_row: tl.tensor,
    programs: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    _, _, _, _, requests, first_token, end_token = batch
    lane = tl.arange(0, LANES)
    rows, blocks = _requests(batch, choice, table_source, table_rows)

    row = tl.arange(0, ROWS)
    token = first_token + row // HEADS
    begin, end, to_position = request_tokens(batch, lane)
    owns = (token[:, None] >= begin[None, :]) & (token[:, None] < end[None, :])
    owner_bit = tl.sum(owns.to(tl.int32) << lane[None, :], axis=1)
    position = token + tl.sum(tl.where(owns, to_position[None, :], 0), axis=1)
    queries = load_queries(query_source, first_token * HEADS + row, token < end_token, HEADS, DIM, DEPTH)
    scores += row * scores_row

    # Two warps' worth of pairs at a time: the pipeline of keys drains whenever the table is read.
    for first in range(tl.program_id(0), tl.max(blocks) * requests, 2 * programs * LANES):
        pair = first + lane * programs
        holding = (rows, blocks, table_source[2], requests)
        later = pair + programs * LANES
        held, held_later = _held(holding, pair, ENTRIES_PER_PAGE), _held(holding, later, ENTRIES_PER_PAGE)
        early = _pages_to_score(held, pair, requests, 0)
        late = _pages_to_score(held_later, later, requests, tl.max(early[0]) + 1)
        for turn in range(tl.max(tl.maximum(early[0], late[0])) + 1):
            block = _at_turn(turn, early, late, 1)
            page = _at_turn(turn, early, late, 2)
            best = best_products(queries, key_source, page, position - block * BLOCK, DIM, CAUSAL)
            tl.store(scores + block, best, mask=(_at_turn(turn, early, late, 3) & owner_bit) != 0)
