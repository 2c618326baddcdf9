"""The indexer's choice: each token and head's row of block scores becomes block ids.

Forced blocks never meet the scores. They are the two ends of the row, and the rest is a top-k over
the window between them, so no score can push one out.
"""

import torch
import triton
import triton.language as tl

from .device import wait_for_inputs
from .shares import LANES, visible_blocks
from .window import RowKernel, indices, rows_of_program, select_window


@triton.jit
def _position(
    token: tl.tensor,
    query_start: tl.tensor,
    start_stride: tl.tensor,
    seq_lens: tl.tensor,
    lens_stride: tl.tensor,
    requests: tl.tensor,
    METHOD: tl.constexpr,
) -> tl.tensor:
    """A token's position in its request: negative if it is padding."""
    request = -1
    for first in range(0, requests + 1, LANES):
        index = first + indices(LANES, METHOD)
        start = tl.load(query_start + index * start_stride, mask=index <= requests, other=2**31 - 1)
        request += tl.sum((start <= token).to(tl.int32))
    real = (request >= 0) & (request < requests)
    end = tl.load(query_start + (request + 1) * start_stride, mask=real, other=0).to(tl.int32)
    length = tl.load(seq_lens + request * lens_stride, mask=real, other=0).to(tl.int32)
    return tl.where(real, length - end + token, -1)


def _block_choice(
    scores: tl.tensor,
    scores_row: tl.tensor,
    rows: tl.tensor,
    query_start: tl.tensor,
    start_stride: tl.tensor,
    seq_lens: tl.tensor,
    lens_stride: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    top_k: tl.tensor,
    init_blocks: tl.tensor,
    local_blocks: tl.tensor,
    max_blocks: tl.tensor,
    out: tl.tensor,
    out_token: tl.tensor,
    out_head: tl.tensor,
    out_slot: tl.tensor,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    METHOD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # If the scorer ran, it has waited for the lengths already, and they may be read while it still runs.
    if max_blocks <= top_k:
        wait_for_inputs(OVERLAP)
    slot = indices(SLOTS, METHOD)
    for turn in range(rows_of_program(rows, METHOD)):
        row = tl.program_id(0) + turn * tl.num_programs(0)
        token = first_token + row // HEADS
        position = _position(token, query_start, start_stride, seq_lens, lens_stride, requests, METHOD)
        visible = tl.minimum(visible_blocks(position), max_blocks)
        ids = out + token.to(tl.int64) * out_token + (row % HEADS).to(tl.int64) * out_head
        wait_for_inputs(OVERLAP)

        if visible <= top_k:
            tl.store(ids + slot * out_slot, tl.where(slot < visible, slot, -1), mask=slot < top_k)
        else:
            initial = slot < init_blocks
            local = (slot >= top_k - local_blocks) & (slot < top_k)
            tl.store(
                ids + slot * out_slot, tl.where(initial, slot, visible - top_k + slot), mask=initial | local
            )
            free = top_k - init_blocks - local_blocks
            if free > 0:
                values = scores + row * scores_row
                stop = visible - local_blocks
                between = ids + init_blocks * out_slot
                select_window(
                    values, 1, scores_row, init_blocks, stop, free, between, out_slot, 0, SLOTS, METHOD
                )


_KERNEL = RowKernel(
    _block_choice,
    any_value=[
        "rows",
        "query_start",
        "start_stride",
        "seq_lens",
        "lens_stride",
        "requests",
        "first_token",
        "top_k",
        "init_blocks",
        "local_blocks",
        "max_blocks",
        "out",
        "out_token",
        "out_head",
        "out_slot",
    ],
)


def block_choice(
    scores: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    tokens: range,
    init_blocks: int,
    local_blocks: int,
    max_blocks: int,
    out: torch.Tensor,
) -> None:
    """Write the rows of `tokens` in the token-major `out`.

    Must directly follow `block_scores`, unless `max_blocks` is so small that nothing is scored.
    """
    _, heads, top_k = out.shape
    rows = len(tokens) * heads
    _KERNEL.sized(out.device, rows, max_blocks, top_k)(
        scores,
        scores.stride(0),
        rows,
        query_start,
        query_start.stride(0),
        seq_lens,
        seq_lens.stride(0),
        len(seq_lens),
        tokens.start,
        top_k,
        init_blocks,
        local_blocks,
        max_blocks,
        out,
        *out.stride(),
        HEADS=heads,
    )
