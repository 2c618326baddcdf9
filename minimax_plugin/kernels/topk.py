"""Top-k over windows of rows. The shapes choose between `window.py` and `wide_topk.py`."""

import torch
import triton.language as tl

from ..limits import MAX_TOP_K
from . import few_rows
from .device import wait_for_inputs
from .wide_topk import wide_topk
from .window import RowKernel, indices, many_rows_from, rows_of_program, select_window


def _topk(
    scores: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    ends: tl.tensor,
    ends_stride: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    out_row: tl.tensor,
    out_slot: tl.tensor,
    SLOTS: tl.constexpr,
    METHOD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_inputs(OVERLAP)
    for turn in range(rows_of_program(rows, METHOD)):
        row = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64)
        begin = tl.cast(0, tl.int32)
        end = begin + columns
        if starts is not None:
            begin = tl.minimum(tl.maximum(tl.load(starts + row * starts_stride), 0), columns).to(tl.int32)
        if ends is not None:
            end = tl.minimum(tl.maximum(tl.load(ends + row * ends_stride), 0), columns).to(tl.int32)
        ids = out + row * out_row
        if end - begin > k:
            values = scores + row * row_stride
            select_window(values, column_stride, columns, begin, end, k, ids, out_slot, begin, SLOTS, METHOD)
        else:
            slot = indices(SLOTS, METHOD)
            tl.store(ids + slot * out_slot, tl.where(slot < end - begin, slot, -1), mask=slot < k)


_KERNEL = RowKernel(
    _topk,
    any_value=["rows", "starts", "starts_stride", "ends", "ends_stride", "k", "out", "out_row", "out_slot"],
)


def topk(
    scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, out: torch.Tensor
) -> None:
    rows, k = out.shape
    if k > MAX_TOP_K or (scores.shape[1] > few_rows.MAX_COLUMNS and rows < many_rows_from(scores.device)):
        wide_topk(scores, starts, ends, out)
        return
    _KERNEL.sized(scores.device, rows, scores.shape[1], k)(
        scores,
        *scores.stride(),
        *scores.shape,
        starts,
        0 if starts is None else starts.stride(0),
        ends,
        0 if ends is None else ends.stride(0),
        k,
        out,
        *out.stride(),
    )
