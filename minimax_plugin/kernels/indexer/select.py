"""Block selection: each token and head's row of block scores becomes block ids.

Forced blocks never meet the scores. They are the two ends of the row, and the rest is a top-k over
the window between them, so no score can push one out.
"""

import triton.language as tl

from ..common.device import wait_for_inputs
from ..common.paging import LANES, Batch, find_token, visible_blocks
from ..topk.row import RowKernel, arange, rows_per_program, select_all, select_window
from ..topk.window import Output, Window


def _block_select(
    out_ptr: tl.tensor,
    scores_ptr: tl.tensor,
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
    batch = Batch(
        query_start_ptr,
        seq_lens_ptr,
        stride_query_start,
        stride_seq_lens,
        num_requests,
        first_token,
        end_token,
    )
    # A scorer lets this kernel start only after its own wait. So if one ran, the lengths may be read at once.
    if max_blocks <= top_k:
        wait_for_inputs(USE_PDL)
    slot = arange(K_PAD, METHOD)
    for turn in range(rows_per_program((end_token - first_token) * HEADS, METHOD)):
        row = tl.program_id(0) + turn * tl.num_programs(0)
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
                window = Window(
                    scores_ptr + row * stride_scores, 1, stride_scores, init_blocks, visible - local_blocks
                )
                select_window(
                    window,
                    free,
                    Output(ids + init_blocks * stride_out_slot, stride_out_slot, 0),
                    K_PAD,
                    METHOD,
                )


BLOCK_SELECT = RowKernel(_block_select, specialized=("scores_ptr", "stride_scores"))
