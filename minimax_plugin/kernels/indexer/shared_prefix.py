"""Scoring for a decode batch whose requests share pages, as they do after a hit in the prefix cache.

The whole batch's rows fit in one query tile, so a page is loaded once and scored for all requests that share
it. The (block, request) pairs go to the programs round-robin. A program skips a pair if an earlier request
has the same page for that block. Every table entry is compared, so the shared pages need not be a prefix.
"""

import triton
import triton.language as tl

from ..common.paging import BLOCK, LANES, entry_ptr, request_tokens, table_row
from .qk import Keys, load_queries, max_qk
from .scheduler import ScoreParams, scored_blocks

PROBED_BLOCK = tl.constexpr(16)
"""This path runs if two requests share this block. Those that do not share too little to gain from it."""


@triton.jit
def _requests(params: ScoreParams) -> tl.tuple:
    """For each request: its row of the block table, and how many blocks it scores."""
    request = tl.arange(0, LANES)
    begin, end, position_offset = request_tokens(params.batch, request)
    rows = table_row(params.table.rows, request, request < params.batch.requests, "")
    return rows, tl.where(end > begin, scored_blocks(params, end - 1 + position_offset), 0)


@triton.jit
def any_shared(params: ScoreParams) -> tl.tensor:
    rows, blocks = _requests(params)
    request = tl.arange(0, LANES)
    # Loaded even for a request that is too short, so that this load need not wait for the lengths.
    probes = entry_ptr(params.table, rows, PROBED_BLOCK)
    entry = tl.load(probes, mask=request < params.batch.requests, other=0)
    entry = tl.where(blocks > PROBED_BLOCK, entry.to(tl.int32), -1 - request)
    return tl.sum((entry[:, None] == entry[None, :]).to(tl.int32)) > LANES


@triton.jit
def _load_pages(params: ScoreParams, rows: tl.tensor, blocks: tl.tensor, pair: tl.tensor) -> tl.tuple:
    """`[pair, request]`: whether the request scores the pair's block, and its page for that block."""
    block = pair // params.batch.requests
    scored = block[:, None] < blocks[None, :]
    entries = tl.load(entry_ptr(params.table, rows[None, :], block[:, None]), mask=scored, other=0)
    return scored, (entries // params.table.entries_per_page).to(tl.int32)


@triton.jit
def _work_list(
    loaded: tl.tuple, pair: tl.tensor, requests: tl.tensor, first_iteration: tl.tensor
) -> tl.tuple:
    """For each pair: the iteration that scores it (-1 to skip it), its block, its page, and a request mask.

    The mask has a bit for each request that shares the page. The pair is scored if its own bit is the lowest.
    """
    scored, pages = loaded
    lane = tl.arange(0, LANES)
    page = tl.sum(tl.where(lane[None, :] == (pair % requests)[:, None], pages, 0), axis=1)
    mask = tl.sum((scored & (pages == page[:, None])).to(tl.int32) << lane[None, :], axis=1)
    # The gathers copy all pairs to each warp. From Triton 3.8 on, `_at` would otherwise sum across warps.
    page, mask = tl.gather(page, lane, 0), tl.gather(mask, lane, 0)
    lowest = (mask & -mask) == tl.full([LANES], 1, tl.int32) << pair % requests
    iteration = tl.where(lowest, first_iteration + tl.cumsum(lowest.to(tl.int32)) - 1, -1)
    return iteration, pair // requests, page, mask


@triton.jit
def _at(iteration: tl.tensor, early: tl.tuple, late: tl.tuple, FIELD: tl.constexpr) -> tl.tensor:
    """One field of the pair that this iteration scores, from whichever of two work lists has it."""
    return tl.sum(
        tl.where(early[0] == iteration, early[FIELD], tl.where(late[0] == iteration, late[FIELD], 0))
    )


@triton.jit
def score_shared(
    params: ScoreParams,
    keys: Keys,
    programs: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    batch, heads = params.batch, params.queries.heads
    lane = tl.arange(0, LANES)
    rows, blocks = _requests(params)

    row = tl.arange(0, BLOCK_M)
    token = batch.first_token + row // heads
    begin, end, position_offset = request_tokens(batch, lane)
    in_request = (token[:, None] >= begin[None, :]) & (token[:, None] < end[None, :])
    request_bit = tl.sum(in_request.to(tl.int32) << lane[None, :], axis=1)
    position = token + tl.sum(tl.where(in_request, position_offset[None, :], 0), axis=1)
    q = load_queries(params.queries, batch.first_token * heads + row, token < batch.end_token, DIM)
    scores_ptrs = params.out.ptr + row * params.out.stride_row

    # Two lists of `LANES` pairs at a time, because the pipeline of key loads drains at each table read.
    for first in range(tl.program_id(0), tl.max(blocks) * batch.requests, 2 * programs * LANES):
        early_pair = first + lane * programs
        late_pair = early_pair + programs * LANES
        early_pages = _load_pages(params, rows, blocks, early_pair)
        late_pages = _load_pages(params, rows, blocks, late_pair)
        early = _work_list(early_pages, early_pair, batch.requests, 0)
        late = _work_list(late_pages, late_pair, batch.requests, tl.max(early[0]) + 1)
        for iteration in range(tl.max(tl.maximum(early[0], late[0])) + 1):
            block = _at(iteration, early, late, 1)
            page = _at(iteration, early, late, 2)
            best = max_qk(q, keys, page, position - block * BLOCK, DIM, CAUSAL)
            tl.store(scores_ptrs + block, best, mask=(_at(iteration, early, late, 3) & request_bit) != 0)
