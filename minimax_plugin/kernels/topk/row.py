"""The best `k` of one window of one row of scores, written as ascending indices.

Both methods rest on one fact. Cut a row into groups of adjacent scores, and rank the groups by their
maximum and then by position: the best `k` scores lie in the best `k` groups, ties included.
"""

import inspect
from collections.abc import Callable, Collection, Sequence

import torch
import triton
import triton.language as tl
from triton.experimental import gluon

from ..common.device import INTERPRETED, Gpu, describe
from ..common.launcher import Launch
from . import cta_per_row, warp_per_row
from .window import Output, Window

ALIGN = tl.constexpr(16)
"""Reads start and end on multiples of this, so that they can be 16 bytes wide."""

# Measured on an H100, which starts about one program a nanosecond however little it does.
FEW_ROWS_PER_SM = 3
SHORT_ROW_PROGRAMS_PER_SM = 16


@triton.jit
def select_window(row: Window, k: tl.tensor, ids: Output, K_PAD: tl.constexpr, METHOD: tl.constexpr) -> None:
    """Write the best `k` columns of a window. Needs `0 < k <= end - begin`."""
    base = row.begin // ALIGN * ALIGN
    readable = tl.minimum(tl.cdiv(row.end, ALIGN) * ALIGN, row.readable) - base
    window = Window(
        row.ptr + base.to(tl.int64) * row.stride, row.stride, readable, row.begin - base, row.end - base
    )
    shifted = Output(ids.ptr, ids.stride, ids.shift + base)
    if METHOD == "cta":
        cta_per_row.select(window, k, shifted)
    else:
        warp_per_row.select(window, k, shifted, K_PAD, METHOD == "warp_long")


@triton.jit
def select_all(
    ids_ptr: tl.tensor, stride: tl.tensor, slot: tl.tensor, count: tl.tensor, k: tl.tensor
) -> None:
    """A window of no more than `k` is chosen whole."""
    tl.store(ids_ptr + slot * stride, tl.where(slot < count, slot, -1), mask=slot < k)


@triton.jit
def rows_per_program(rows: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """How many rows this program takes. A single one compiles to no loop at all."""
    if METHOD == "warp_short":
        return tl.cdiv(rows - tl.program_id(0), tl.num_programs(0))
    else:
        return 1


@triton.jit
def arange(COUNT: tl.constexpr, METHOD: tl.constexpr) -> tl.tensor:
    """`0 .. COUNT - 1`, in whichever language the caller is being compiled."""
    if METHOD == "cta":
        return cta_per_row.arange(COUNT)
    else:
        return tl.arange(0, COUNT)


def many_rows_from(gpu: Gpu) -> int:
    """The number of rows from which throughput matters more than latency."""
    return FEW_ROWS_PER_SM * gpu.num_sms + 1


class RowKernel:
    """A kernel that loops over rows and calls `select_window`, compiled once for each method."""

    def __init__(self, function: Callable[..., None], specialized: Collection[str]) -> None:
        others = [
            name
            for name in inspect.signature(function).parameters
            if name.islower() and name not in specialized
        ]
        self._warp = triton.jit(function, do_not_specialize=others)
        self._cta = None if INTERPRETED else gluon.jit(function, do_not_specialize=others)

    def plan(
        self, device: torch.device, rows: int, columns: int, k: int, scalars: Sequence[int], **constants: int
    ) -> Launch:
        """The launch that suits these sizes. All give the same ids."""
        gpu = describe(device)
        small = k <= cta_per_row.KEPT.value and columns <= cta_per_row.MAX_COLUMNS
        kernel, warps, programs = self._warp, 1, rows
        if self._cta and gpu.takes_gluon and small and rows < many_rows_from(gpu):
            kernel, warps, method = self._cta, cta_per_row.WARPS, "cta"
        elif columns > warp_per_row.SHORT.value:
            method = "warp_long"
        else:
            programs, method = min(rows, SHORT_ROW_PROGRAMS_PER_SM * gpu.num_sms), "warp_short"
        options = {
            "K_PAD": max(cta_per_row.KEPT.value, triton.next_power_of_2(k)),
            "METHOD": method,
            **constants,
        }
        return Launch(
            kernel,
            (programs,),
            device,
            scalars,
            enable_fp_fusion=False,
            num_warps=warps,
            **options,
            **gpu.pdl_options,
        )
