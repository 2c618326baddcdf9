"""The indexer's top-k: each row of block scores becomes block ids.

The initial and the local blocks are the two ends of a row. They are written without a look at the scores,
and the top-k runs over the window between them, so no score can push one of them out.
"""

import triton.language as tl

from ..common.device import wait_for_inputs
from ..common.paging import LANES, Batch, Vector, find_token, visible_blocks
from ..topk.row import RowKernel, arange, rows_per_program, select_all, select_window
from ..topk.window import Output, Window


def _block_select(
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_slot: tl.tensor,
    stride_scores: tl.tensor,
    stride_query_start: tl.tensor,
    stride_seq_lens: tl.tensor,
    num_requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    top_k: tl.tensor,
    init_blocks: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    HEADS: tl.constexpr,
    K_PAD: tl.constexpr,
    METHOD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    # A scorer lets this kernel start only after its own PDL wait, so the lengths are ready. Only with no
    # scorer in front must this kernel wait before it reads them.
    if max_blocks <= top_k:
        wait_for_inputs(USE_PDL)
    slot = arange(K_PAD, METHOD)
    for iteration in range(rows_per_program((end_token - first_token) * HEADS, METHOD)):
        row = tl.program_id(0) + iteration * tl.num_programs(0)
        token = first_token + row // HEADS
        position = find_token(batch, token, arange(LANES, METHOD))[1]
        visible = visible_blocks(position)
        # Past the caller's bound, some of a token's blocks have no score. It gets only -1, like padding.
        visible = tl.where(visible <= max_blocks, visible, 0)
        ids = out_ptr + token.to(tl.int64) * stride_out_token + (row % HEADS).to(tl.int64) * stride_out_head
        wait_for_inputs(USE_PDL)

        if visible <= top_k:
            select_all(ids, stride_out_slot, slot, visible, top_k)
        else:
            initial = slot < init_blocks
            forced = initial | (slot >= top_k - local_blocks) & (slot < top_k)
            tl.store(
                ids + slot * stride_out_slot, tl.where(initial, slot, visible - top_k + slot), mask=forced
            )
            free = top_k - init_blocks - local_blocks
            if free > 0:
                scores_ptr = scratch_ptr + row * stride_scores
                window = Window(scores_ptr, 1, stride_scores, init_blocks, visible - local_blocks)
                free_ids = Output(ids + init_blocks * stride_out_slot, stride_out_slot, 0)
                select_window(window, free, free_ids, K_PAD, METHOD)


BLOCK_SELECT = RowKernel(_block_select, specialized=("scratch_ptr", "stride_scores"))
