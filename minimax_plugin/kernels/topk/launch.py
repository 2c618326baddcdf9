"""Top-k over windows of rows. The shapes choose between `row.py` and `large_k/`."""

from collections.abc import Callable

import torch
import triton.language as tl

from ...common.limits import MAX_TOP_K
from ..common.device import describe, wait_for_inputs
from . import cta_per_row
from .large_k import launch as large_k
from .row import RowKernel, arange, many_rows_from, rows_per_program, select_all, select_window
from .window import Output, Window


def _topk(
    scores_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_row: tl.tensor,
    stride_column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride_starts: tl.tensor,
    stride_ends: tl.tensor,
    k: tl.tensor,
    stride_out_row: tl.tensor,
    stride_out_slot: tl.tensor,
    K_PAD: tl.constexpr,
    METHOD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_inputs(USE_PDL)
    for turn in range(rows_per_program(rows, METHOD)):
        row = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64)
        begin = tl.cast(0, tl.int32)
        end = begin + columns
        if starts_ptr is not None:
            begin = tl.minimum(tl.maximum(tl.load(starts_ptr + row * stride_starts), 0), columns).to(tl.int32)
        if ends_ptr is not None:
            end = tl.minimum(tl.maximum(tl.load(ends_ptr + row * stride_ends), 0), columns).to(tl.int32)
        ids = out_ptr + row * stride_out_row
        if end - begin > k:
            window = Window(scores_ptr + row * stride_row, stride_column, columns, begin, end)
            select_window(window, k, Output(ids, stride_out_slot, -begin), K_PAD, METHOD)
        else:
            select_all(ids, stride_out_slot, arange(K_PAD, METHOD), end - begin, k)


_TOPK = RowKernel(_topk, specialized=("scores_ptr", "stride_row", "stride_column", "columns"))


def plan(
    scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, out: torch.Tensor
) -> Callable[..., None]:
    """Returns a function of tensors like these."""
    (rows, columns), k = scores.shape, out.shape[1]
    if k > MAX_TOP_K or (
        columns > cta_per_row.MAX_COLUMNS and rows < many_rows_from(describe(scores.device))
    ):
        return large_k.plan(scores, starts, ends, out)
    strides = (0 if bound is None else bound.stride(0) for bound in (starts, ends))
    return _TOPK.plan(
        scores.device, rows, columns, k, (*scores.stride(), rows, columns, *strides, k, *out.stride())
    )
