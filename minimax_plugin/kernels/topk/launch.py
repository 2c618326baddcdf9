"""The kernel of `topk` for a small `k`, and the choice between it and `large_k/`."""

import torch
import triton.language as tl

from ...common.limits import MAX_TOP_K
from ...runtime.launch import Values
from ...runtime.op import Program
from ..common.device import describe, wait_for_inputs
from .configs import CTA_MAX_COLUMNS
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
    for iteration in range(rows_per_program(rows, METHOD)):
        row = (tl.program_id(0) + iteration * tl.num_programs(0)).to(tl.int64)
        begin = tl.cast(0, tl.int32)
        end = begin + columns
        if starts_ptr is not None:
            begin = tl.minimum(tl.maximum(tl.load(starts_ptr + row * stride_starts), 0), columns).to(tl.int32)
        if ends_ptr is not None:
            end = tl.minimum(tl.maximum(tl.load(ends_ptr + row * stride_ends), 0), columns).to(tl.int32)
        out_row = out_ptr + row * stride_out_row
        if end - begin > k:
            window = Window(scores_ptr + row * stride_row, stride_column, columns, begin, end)
            select_window(window, k, Output(out_row, stride_out_slot, -begin), K_PAD, METHOD)
        else:
            select_all(out_row, stride_out_slot, arange(K_PAD, METHOD), end - begin, k)


_TOPK = RowKernel(_topk, specialized=("scores_ptr", "stride_row", "stride_column", "columns"))


def takes_large_k(scores: torch.Tensor, k: int) -> bool:
    rows, columns = scores.shape
    return k > MAX_TOP_K or (columns > CTA_MAX_COLUMNS and rows < many_rows_from(describe(scores.device)))


def plan(scores: torch.Tensor, k: int, bounds: Values, out_strides: tuple[int, ...]) -> Program:
    """`bounds` has `starts` and `ends`, each a tensor or `None`."""
    rows, columns = scores.shape
    fixed = {"columns": columns, "stride_row": scores.stride(0), "stride_column": scores.stride(1)}
    fixed |= {f"stride_{name}": 0 if bound is None else bound.stride(0) for name, bound in bounds.items()}
    if takes_large_k(scores, k):
        return large_k.plan(scores, k, bounds, out_strides[0], fixed)
    fixed |= {"rows": rows, "k": k, "stride_out_row": out_strides[0], "stride_out_slot": out_strides[1]}
    return Program([_TOPK.plan(scores.device, rows, columns, k, ("scores", *bounds, "out"), **fixed)])
