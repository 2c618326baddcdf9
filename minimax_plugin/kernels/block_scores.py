"""The indexer's scores: for each token, head and block, the largest product of the query with a key.

Prefill, decode and verification use one matrix instruction, so a token's scores have the same bits in all
three. A program holds a tile of queries and walks a run of one request's blocks. `hopper_prefill.py` does
the same for the usual prefill on Hopper.

A token that sees no more blocks than it may choose is not scored. Nor are its local blocks, which are
chosen anyway; since only the last of those is partly visible, the usual case needs no causal mask.
"""

import torch
import triton
import triton.language as tl

from . import hopper_prefill
from .device import describe, provided, wait_for_inputs
from .prefetch import extent, guess
from .products import best_products, load_queries
from .shared_pages import any_shared, score_shared
from .shares import ANY_VALUE, BLOCK, LANES, find_request, find_run, request_tokens, work_is
from .tiling import plan, sharing_programs, tiling_for


@triton.jit(do_not_specialize=[*ANY_VALUE, "sharers", "table_height", "page_bytes", "pages_ahead"])
def _block_scores(
    query: tl.tensor,
    query_token: tl.tensor,
    query_head: tl.tensor,
    query_dim: tl.tensor,
    keys: tl.tensor,
    key_page: tl.tensor,
    key_slot: tl.tensor,
    key_dim: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    table_column: tl.tensor,
    table_rows: tl.tensor,
    table_rows_stride: tl.tensor,
    query_start: tl.tensor,
    start_stride: tl.tensor,
    seq_lens: tl.tensor,
    lens_stride: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    top_k: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    scores: tl.tensor,
    scores_row: tl.tensor,
    shares: tl.tensor,
    sharers: tl.tensor,
    table_height: tl.tensor,
    page_bytes: tl.tensor,
    pages_ahead: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    DENSE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch = (query_start, start_stride, seq_lens, lens_stride, requests, first_token, end_token)
    choice = (top_k, local_blocks, max_blocks)
    query_source = (query, query_token, query_head, query_dim)
    # With a known stride, most of a page's addresses are constants.
    key_source = (keys, key_page, DIM if DENSE else key_slot, key_dim, pages)
    table_source = (table, table_row, table_column, table_rows_stride)
    GUESS: tl.constexpr = OVERLAP and FLUSH == 1
    if GUESS:
        blocks, guessed = guess(
            batch,
            choice,
            key_source,
            table_source,
            table_rows,
            table_height,
            shares,
            sharers,
            page_bytes,
            pages_ahead,
            ENTRIES_PER_PAGE,
        )
    wait_for_inputs(OVERLAP)
    if FLUSH == 1 and sharers > 0:
        if any_shared(batch, choice, table_source, table_rows):
            if tl.program_id(0) < sharers:
                score_shared(
                    batch,
                    choice,
                    query_source,
                    key_source,
                    table_source,
                    table_rows,
                    scores,
                    scores_row,
                    sharers,
                    HEADS,
                    DIM,
                    DEPTH,
                    ENTRIES_PER_PAGE,
                    CAUSAL,
                    ROWS,
                )
            return

    lanes = tl.arange(0, LANES)
    if GUESS and (pages_ahead > 0) & work_is(blocks, batch, choice, HEADS, ROWS):
        request, number, run = guessed
    else:
        request, number, run = find_request(batch, choice, lanes, requests, shares, HEADS, ROWS, FLUSH)
    if request >= requests:
        return
    begin, end, to_position = request_tokens(batch, request)
    first_row, first_block, end_block = find_run(
        begin, end, to_position, choice, lanes, number, run, HEADS, ROWS, FLUSH
    )
    if first_block >= end_block:
        return

    if table_rows is not None:
        request = tl.load(table_rows + request * table_rows_stride).to(tl.int32)
    table += request.to(tl.int64) * table_row
    # The table is read one turn ahead. Read in the same turn, it would stall the pipeline of keys.
    entry = tl.load(table + first_block * table_column)

    row = first_row + tl.arange(0, ROWS)
    token = row // HEADS
    real = token < end
    queries = load_queries(query_source, row, real, HEADS, DIM, DEPTH)
    lane = tl.arange(0, FLUSH)
    scores += (row - first_token * HEADS)[:, None] * scores_row + lane[None, :]

    pending = tl.zeros([ROWS, FLUSH], tl.float32)
    for block in range(first_block, end_block):
        page = entry // ENTRIES_PER_PAGE
        entry = tl.load(table + tl.minimum(block + 1, end_block - 1) * table_column)
        best = best_products(queries, key_source, page, token + to_position - block * BLOCK, DIM, CAUSAL)
        pending = tl.where(lane[None, :] == block % FLUSH, best[:, None], pending)
        full = (block % FLUSH == FLUSH - 1) | (block == end_block - 1)
        tl.store(scores + block // FLUSH * FLUSH, pending, mask=provided(real[:, None], full))


def block_scores(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    table: torch.Tensor,
    table_rows: torch.Tensor | None,
    entries_per_page: int,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    tokens: range,
    top_k: int,
    local_blocks: int,
    max_blocks: int,
    max_query_len: int,
    scores: torch.Tensor,
) -> None:
    """Fill `scores`, which has a row for each head of each of `tokens`, as far as a choice depends on it."""
    _, heads, dim = query.shape
    requests = len(seq_lens)
    device = describe(query.device)
    depth = max(32, triton.next_power_of_2(dim))
    pipelined = local_blocks > 0 and hopper_prefill.takes(device, query, key_pages)
    tiling = tiling_for(device, max_query_len * heads, max_blocks, depth, query.itemsize, pipelined)
    shares, programs = plan(device, tiling, requests, len(tokens) * heads, max_query_len, max_blocks)
    common = (
        len(key_pages),
        table,
        table.stride(0),
        table.stride(1) * entries_per_page,
        table_rows,
        0 if table_rows is None else table_rows.stride(0),
        query_start,
        query_start.stride(0),
        seq_lens,
        seq_lens.stride(0),
        requests,
        tokens.start,
        tokens.stop,
        top_k,
        local_blocks,
        max_blocks,
        scores,
        scores.stride(0),
        shares,
    )
    options = {"HEADS": heads, "ENTRIES_PER_PAGE": entries_per_page, **device.launch_options}
    options |= {"FLUSH": tiling.flush, "num_warps": tiling.num_warps}
    if tiling.any_rows:
        hopper_prefill.launch(programs, tiling, query, key_pages, common, options)
        return
    _block_scores[(programs,)](
        query,
        *query.stride(),
        key_pages,
        *key_pages.stride(),
        *common,
        sharing_programs(device, tiling, requests, len(tokens) * heads, max_blocks),
        len(table),
        *extent(key_pages, requests),
        DIM=dim,
        DEPTH=depth,
        ROWS=tiling.rows,
        DENSE=key_pages.stride(1) == dim,
        CAUSAL=local_blocks == 0,
        num_stages=tiling.num_stages,
        **options,
    )
