"""The best `k` of one window of one row of scores, written as ascending indices.

Both methods rest on one fact. Cut a row into groups of adjacent scores, and rank the groups by their
maximum and then by position: the best `k` scores lie in the best `k` groups, ties included.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from triton.experimental import gluon

from . import few_rows, many_rows
from .device import INTERPRETED, describe

ALIGN = tl.constexpr(16)
"""Reads start and end on multiples of this, so that they can be 16 bytes wide."""

# Measured on an H100, which starts about one program a nanosecond however little it does.
FEW_ROWS_PER_PROCESSOR = 3
SHORT_ROW_PROGRAMS_PER_PROCESSOR = 16


@triton.jit
def select_window(
    row: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    k: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    origin: tl.tensor,
    SLOTS: tl.constexpr,
    METHOD: tl.constexpr,
) -> None:
    """Write the best `k` of the columns `begin .. end - 1`, less `origin`. Needs `0 < k <= end - begin`."""
    base = begin // ALIGN * ALIGN
    readable = tl.minimum(tl.cdiv(end, ALIGN) * ALIGN, columns) - base
    span = (row + base.to(tl.int64) * stride, stride, readable, begin - base, end - base)
    target = (out, out_stride, base - origin)
    if METHOD == "few":
        few_rows.select(span, k, target)
    else:
        many_rows.select(span, k, target, SLOTS, METHOD == "long")


@triton.jit
def rows_of_program(rows: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """How many rows this program takes. A single one compiles to no loop at all."""
    if METHOD == "short":
        return tl.cdiv(rows - tl.program_id(0), tl.num_programs(0))
    else:
        return 1


@triton.jit
def indices(COUNT: tl.constexpr, METHOD: tl.constexpr) -> tl.tensor:
    """`0 .. COUNT - 1`, in whichever language the caller is being compiled."""
    if METHOD == "few":
        return few_rows.indices(COUNT)
    else:
        return tl.arange(0, COUNT)


def many_rows_from(where: torch.device) -> int:
    """The number of rows from which throughput matters more than latency."""
    return FEW_ROWS_PER_PROCESSOR * describe(where).processors + 1


class RowKernel:
    """A kernel that loops over rows and calls `select_window`, compiled once for each method."""

    def __init__(self, function: Callable[..., None], any_value: list[str]) -> None:
        self._many = triton.jit(function, do_not_specialize=any_value)
        self._few = None if INTERPRETED else gluon.jit(function, do_not_specialize=any_value)

    def sized(self, where: torch.device, rows: int, columns: int, k: int) -> Callable[..., object]:
        """The launch that suits these sizes. All give the same ids."""
        device = describe(where)
        options = {"SLOTS": max(few_rows.KEPT.value, triton.next_power_of_2(k)), **device.launch_options}
        small = k <= few_rows.KEPT.value and columns <= few_rows.MAX_COLUMNS
        if self._few and device.hopper_or_later and small and rows < many_rows_from(where):
            return partial(self._few[(rows,)], METHOD="few", num_warps=few_rows.WARPS, **options)
        if columns > many_rows.SHORT.value:
            return partial(self._many[(rows,)], METHOD="long", num_warps=1, **options)
        programs = min(rows, SHORT_ROW_PROGRAMS_PER_PROCESSOR * device.processors)
        return partial(self._many[(programs,)], METHOD="short", num_warps=1, **options)
