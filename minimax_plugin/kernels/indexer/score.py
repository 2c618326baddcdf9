"""The indexer's scores: for each token, head and block, the largest product of the query with a key.

Prefill, decode and verification use one matrix instruction, so a token's scores have the same bits in all
three. A program holds a tile of queries and walks a split of one request's blocks. `score_sm90.py` does
the same for the usual prefill on Hopper.

A token that sees no more blocks than it may choose is not scored. Nor are its local blocks, which are
chosen anyway; since only the last of those is partly visible, the usual case needs no causal mask.
"""

import triton
import triton.language as tl

from ..common.device import provided, wait_for_inputs
from ..common.paging import BLOCK, LANES, Batch, BlockTable, entry_ptr
from .prefetch import guess
from .qk import Keys, Queries, load_queries, max_qk
from .scheduler import UNSPECIALIZED, Scoring, find_request, find_split, work_of
from .shared_prefix import any_shared, score_shared


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "sharers", "page_bytes", "pages_ahead"])
def _block_scores(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    pages: tl.tensor,
    stride_scores: tl.tensor,
    stride_start: tl.tensor,
    stride_len: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_rows: tl.tensor,
    table_height: tl.tensor,
    top_k: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    num_splits: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_slot: tl.tensor,
    stride_k_dim: tl.tensor,
    sharers: tl.tensor,
    page_bytes: tl.tensor,
    pages_ahead: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PER_PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    FLUSH: tl.constexpr,
    DENSE: tl.constexpr,
    CAUSAL: tl.constexpr,
    DECODE: tl.constexpr,
    PREFETCH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    batch = Batch(query_start_ptr, seq_lens_ptr, stride_start, stride_len, requests, first_token, end_token)
    table = BlockTable(
        table_ptr, table_rows_ptr, stride_table_row, stride_table_block, stride_rows, table_height, PER_PAGE
    )
    job = Scoring(batch, table, top_k, local_blocks, max_blocks, num_splits, scores_ptr, stride_scores)
    queries = Queries(q_ptr, stride_q_token, stride_q_head, stride_q_dim)
    # With a known stride, most of a page's addresses are constants.
    keys = Keys(k_ptr, stride_k_page, DIM if DENSE else stride_k_slot, stride_k_dim, pages)
    if PREFETCH:
        guessed_blocks, guessed = guess(job, keys, sharers > 0, page_bytes, pages_ahead)
    wait_for_inputs(USE_PDL)
    if DECODE and sharers > 0:
        if any_shared(job):
            if tl.program_id(0) < sharers:
                score_shared(job, queries, keys, sharers, HEADS, DIM, CAUSAL, ROWS)
            return

    lanes = tl.arange(0, LANES)
    if PREFETCH and (pages_ahead > 0) & _work_is(job, guessed_blocks, HEADS, ROWS):
        request, number, size = guessed
    else:
        request, number, size = find_request(job, lanes, HEADS, ROWS, FLUSH)
    split = find_split(job, (request, number, size), lanes, HEADS, ROWS, FLUSH)
    if split.first_block >= split.end_block:
        return
    # The table is read one turn ahead. Read in the same turn, it would stall the pipeline of keys.
    entry = tl.load(entry_ptr(table, split.table_row, split.first_block))

    row = split.first_row + tl.arange(0, ROWS)
    token = row // HEADS
    real = token < split.end_token
    q = load_queries(queries, row, real, HEADS, DIM)
    lane = tl.arange(0, FLUSH)
    scores = scores_ptr + ((row - first_token * HEADS)[:, None] * stride_scores + lane[None, :])

    pending = tl.zeros([ROWS, FLUSH], tl.float32)
    for block in range(split.first_block, split.end_block):
        page = entry // PER_PAGE
        entry = tl.load(entry_ptr(table, split.table_row, tl.minimum(block + 1, split.end_block - 1)))
        best = max_qk(q, keys, page, token + split.to_position - block * BLOCK, DIM, CAUSAL)
        pending = tl.where(lane[None, :] == block % FLUSH, best[:, None], pending)
        full = (block % FLUSH == FLUSH - 1) | (block == split.end_block - 1)
        tl.store(scores + block // FLUSH * FLUSH, pending, mask=provided(real[:, None], full))


@triton.jit
def _work_is(job: Scoring, blocks: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Whether each of the first `LANES` requests scores this many blocks, for one tile of queries."""
    tiles, scored = work_of(job, tl.arange(0, LANES), HEADS, ROWS, 1)
    return tl.sum(((tiles > 1) | (tiles * scored != blocks)).to(tl.int32)) == 0
