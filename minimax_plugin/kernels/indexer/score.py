"""The scorer: for each row and block, the largest product of the query with one of the block's keys.

Prefill, decode and verification use the same matrix instruction, so a token's scores have the same bits in
all three. A program loads one query tile and loops over a split of the request's blocks. `score_sm90.py`
does the same for most prefills on Hopper.

A token that sees at most `top_k` blocks takes them all, and is not scored. Its local blocks are always
chosen, so they are not scored either. Only a token's last block is partly visible, so with any local block
there is no causal mask.
"""

import triton
import triton.language as tl

from ..common.device import provided, wait_for_inputs
from ..common.paging import BLOCK, LANES, Batch, BlockTable, TableRows, Vector, entry_ptr
from .prefetch import schedule_holds, speculate
from .qk import Keys, Queries, load_queries, max_qk
from .scheduler import UNSPECIALIZED, ScoreParams, Scores, find_request, find_split
from .shared_prefix import any_shared, score_shared


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "shared_prefix_programs", "page_bytes", "prefetch_pages"])
def _block_scores(
    query_ptr: tl.tensor,
    key_pages_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    num_pages: tl.tensor,
    stride_scores: tl.tensor,
    stride_query_start: tl.tensor,
    stride_seq_lens: tl.tensor,
    num_requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_table_rows: tl.tensor,
    table_height: tl.tensor,
    top_k: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    num_splits: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_slot: tl.tensor,
    stride_k_dim: tl.tensor,
    shared_prefix_programs: tl.tensor,
    page_bytes: tl.tensor,
    prefetch_pages: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STORE_BLOCKS: tl.constexpr,
    PACKED_KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
    DECODE: tl.constexpr,
    PREFETCH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    table_rows = TableRows(table_rows_ptr, stride_table_rows, table_height)
    table = BlockTable(block_table_ptr, stride_table_row, stride_table_block, ENTRIES_PER_PAGE, table_rows)
    queries = Queries(query_ptr, stride_q_token, stride_q_head, stride_q_dim, HEADS)
    out = Scores(scratch_ptr, stride_scores, STORE_BLOCKS)
    params = ScoreParams(batch, table, queries, out, top_k, local_blocks, max_blocks, num_splits)
    # With a constant stride, the offsets within a page are constants too.
    keys = Keys(key_pages_ptr, stride_k_page, DIM if PACKED_KEYS else stride_k_slot, stride_k_dim, num_pages)
    if PREFETCH:
        guessed_blocks, guessed = speculate(
            params, keys, shared_prefix_programs > 0, page_bytes, prefetch_pages
        )
    wait_for_inputs(USE_PDL)
    if DECODE and shared_prefix_programs > 0:
        if any_shared(params):
            if tl.program_id(0) < shared_prefix_programs:
                score_shared(params, keys, shared_prefix_programs, DIM, CAUSAL, BLOCK_M)
            return

    lane = tl.arange(0, LANES)
    if PREFETCH and (prefetch_pages > 0) & schedule_holds(params, guessed_blocks, BLOCK_M):
        request, index, split_size = guessed
    else:
        request, index, split_size = find_request(params, lane, BLOCK_M)
    split = find_split(params, (request, index, split_size), lane, BLOCK_M)
    if split.first_block >= split.end_block:
        return
    # The table is read one iteration ahead. Reading it in the same iteration would stall the key loads.
    entry = tl.load(entry_ptr(table, split.table_row, split.first_block))

    row = split.first_row + tl.arange(0, BLOCK_M)
    token = row // HEADS
    real = token < split.end_token
    q = load_queries(queries, row, real, DIM)
    column = tl.arange(0, STORE_BLOCKS)
    scores_ptrs = scratch_ptr + ((row - first_token * HEADS)[:, None] * stride_scores + column[None, :])

    scores = tl.zeros([BLOCK_M, STORE_BLOCKS], tl.float32)
    for block in range(split.first_block, split.end_block):
        page = entry // ENTRIES_PER_PAGE
        entry = tl.load(entry_ptr(table, split.table_row, tl.minimum(block + 1, split.end_block - 1)))
        best = max_qk(q, keys, page, token + split.position_offset - block * BLOCK, DIM, CAUSAL)
        scores = tl.where(column[None, :] == block % STORE_BLOCKS, best[:, None], scores)
        full = (block % STORE_BLOCKS == STORE_BLOCKS - 1) | (block == split.end_block - 1)
        tl.store(
            scores_ptrs + block // STORE_BLOCKS * STORE_BLOCKS, scores, mask=provided(real[:, None], full)
        )
