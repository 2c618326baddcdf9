"""Scoring for a decode batch whose requests share pages, as they do after a hit in the prefix cache.

The whole batch's queries fit in one tile, so a page is read once and scored for all who hold it. The
pairs of a block and a request are dealt out to the programs in turn. A program skips a pair if an
earlier request holds the same page for that block. No prefix is assumed: every entry is compared.
"""

import triton
import triton.language as tl

from ..common.paging import BLOCK, LANES, entry_ptr, request_tokens, table_row
from .qk import Keys, Queries, load_queries, max_qk
from .scheduler import Scoring, scored_blocks

PROBED_BLOCK = tl.constexpr(16)
"""Requests that do not share this block share too little to gain."""


@triton.jit
def _requests(job: Scoring) -> tl.tuple:
    """For each request: its row of the table, and the blocks that it scores."""
    request = tl.arange(0, LANES)
    begin, end, to_position = request_tokens(job.batch, request)
    rows = table_row(job.table, request, request < job.batch.requests, "")
    return rows, tl.where(end > begin, scored_blocks(job, end - 1 + to_position), 0)


@triton.jit
def any_shared(job: Scoring) -> tl.tensor:
    rows, blocks = _requests(job)
    request = tl.arange(0, LANES)
    # Read whether or not it is live, so as not to wait for the lengths.
    entry = tl.load(entry_ptr(job.table, rows, PROBED_BLOCK), mask=request < job.batch.requests, other=0)
    entry = tl.where(blocks > PROBED_BLOCK, entry.to(tl.int32), -1 - request)
    return tl.sum((entry[:, None] == entry[None, :]).to(tl.int32)) > LANES


@triton.jit
def _held(job: Scoring, rows: tl.tensor, blocks: tl.tensor, pair: tl.tensor) -> tl.tuple:
    """For each pair and each request: whether it scores the pair's block, and its page for that."""
    block = pair // job.batch.requests
    scored = block[:, None] < blocks[None, :]
    entries = tl.load(entry_ptr(job.table, rows[None, :], block[:, None]), mask=scored, other=0)
    return scored, (entries // job.table.entries_per_page).to(tl.int32)


@triton.jit
def _pages_to_score(pages: tl.tuple, pair: tl.tensor, requests: tl.tensor, first_turn: tl.tensor) -> tl.tuple:
    """For each pair: its turn (-1 to skip it), its block, its page, and a bit for each holder of that."""
    scored, held = pages
    lane = tl.arange(0, LANES)
    page = tl.sum(tl.where(lane[None, :] == (pair % requests)[:, None], held, 0), axis=1)
    holders = tl.sum((scored & (held == page[:, None])).to(tl.int32) << lane[None, :], axis=1)
    # A gather gives each warp all the pairs. From Triton 3.8 on, each turn would otherwise sum across warps.
    page, holders = tl.gather(page, lane, 0), tl.gather(holders, lane, 0)
    ours = (holders & -holders) == tl.full([LANES], 1, tl.int32) << pair % requests  # The lowest bit.
    return tl.where(ours, first_turn + tl.cumsum(ours.to(tl.int32)) - 1, -1), pair // requests, page, holders


@triton.jit
def _at_turn(turn: tl.tensor, early: tl.tuple, late: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(early[0] == turn, early[FIELD], tl.where(late[0] == turn, late[FIELD], 0)))


@triton.jit
def score_shared(
    job: Scoring,
    queries: Queries,
    keys: Keys,
    programs: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch = job.batch
    lane = tl.arange(0, LANES)
    rows, blocks = _requests(job)

    row = tl.arange(0, ROWS)
    token = batch.first_token + row // HEADS
    begin, end, to_position = request_tokens(batch, lane)
    owns = (token[:, None] >= begin[None, :]) & (token[:, None] < end[None, :])
    owner_bit = tl.sum(owns.to(tl.int32) << lane[None, :], axis=1)
    position = token + tl.sum(tl.where(owns, to_position[None, :], 0), axis=1)
    q = load_queries(queries, batch.first_token * HEADS + row, token < batch.end_token, HEADS, DIM)
    scores = job.scores_ptr + row * job.stride_scores

    # Two warps' worth of pairs at a time: the pipeline of keys drains whenever the table is read.
    for first in range(tl.program_id(0), tl.max(blocks) * batch.requests, 2 * programs * LANES):
        pair = first + lane * programs
        later = pair + programs * LANES
        held, held_later = _held(job, rows, blocks, pair), _held(job, rows, blocks, later)
        early = _pages_to_score(held, pair, batch.requests, 0)
        late = _pages_to_score(held_later, later, batch.requests, tl.max(early[0]) + 1)
        for turn in range(tl.max(tl.maximum(early[0], late[0])) + 1):
            block = _at_turn(turn, early, late, 1)
            best = max_qk(q, keys, _at_turn(turn, early, late, 2), position - block * BLOCK, DIM, CAUSAL)
            tl.store(scores + block, best, mask=(_at_turn(turn, early, late, 3) & owner_bit) != 0)
