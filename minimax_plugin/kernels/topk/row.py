"""Top-k of one window of a row, for a `k` up to 64. `topk` and the indexer's block selection share it.

There are two methods, `warp_per_row` and `cta_per_row`, and both rest on one fact. Cut a row into groups of
adjacent scores, and rank the groups by their maximum and then by position: the best `k` scores lie in the
best `k` groups, ties included.

A kernel's `METHOD` is `"cta"`, `"warp_long"`, or `"warp_short"` for rows that one warp can load whole.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl

from ...runtime.launch import Launch
from ..common.device import Gpu, describe
from . import warp_per_row
from .configs import CTA_MAX_COLUMNS, CTA_MAX_K, CTA_WARPS
from .window import Output, Window

cta_per_row: Any = None
"""`RowKernel.plan` imports it where Gluon can run. It is a global because Triton looks up callees there."""

ALIGN = tl.constexpr(16)
"""Loads start and end on multiples of this many columns, so that they can be vectorized."""

# Measured on an H100, which starts about one program a nanosecond however little the program does.
FEW_ROWS_PER_SM = 3
SHORT_ROW_PROGRAMS_PER_SM = 16


@triton.jit
def select_window(row: Window, k: tl.tensor, out: Output, K_PAD: tl.constexpr, METHOD: tl.constexpr) -> None:
    """Write the indices of the window's best `k` columns, ascending. It needs `0 < k <= end - begin`."""
    base = row.begin // ALIGN * ALIGN
    readable = tl.minimum(tl.cdiv(row.end, ALIGN) * ALIGN, row.readable) - base
    window = Window(
        row.ptr + base.to(tl.int64) * row.stride, row.stride, readable, row.begin - base, row.end - base
    )
    shifted = Output(out.ptr, out.stride, out.shift + base)
    if METHOD == "cta":
        cta_per_row.select(window, k, shifted)
    else:
        warp_per_row.select(window, k, shifted, K_PAD, METHOD == "warp_long")


@triton.jit
def select_all(
    out_ptr: tl.tensor, stride: tl.tensor, slot: tl.tensor, count: tl.tensor, k: tl.tensor
) -> None:
    """For a window of `count <= k` columns: write `0 .. count - 1`, then -1. `slot` is an `arange`."""
    tl.store(out_ptr + slot * stride, tl.where(slot < count, slot, -1), mask=slot < k)


@triton.jit
def rows_per_program(rows: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """Only `warp_short` loops over rows. For the others, the constant 1 lets the compiler drop the loop."""
    if METHOD == "warp_short":
        return tl.cdiv(rows - tl.program_id(0), tl.num_programs(0))
    else:
        return 1


@triton.jit
def arange(COUNT: tl.constexpr, METHOD: tl.constexpr) -> tl.tensor:
    """`0 .. COUNT - 1`, in Gluon for the `cta` method and else in Triton."""
    if METHOD == "cta":
        return cta_per_row.arange(COUNT)
    else:
        return tl.arange(0, COUNT)


def many_rows_from(gpu: Gpu) -> int:
    """The number of rows from which throughput matters more than one row's latency."""
    return FEW_ROWS_PER_SM * gpu.num_sms + 1


class RowKernel:
    """Compiles a plain function that calls `select_window`, with Triton or with Gluon as its method needs.

    The function's last parameters are `K_PAD`, `METHOD` and `USE_PDL`, which `plan` supplies. Triton may
    specialize only on the parameters in `specialized`, so other sizes compile no new variant.
    """

    def __init__(self, function: Callable[..., None], specialized: Collection[str]) -> None:
        names = inspect.signature(function).parameters
        self._unspecialized = [name for name in names if name.islower() and name not in specialized]
        self._triton = triton.jit(function, do_not_specialize=self._unspecialized)

    @cached_property
    def _gluon(self) -> Any:
        from triton.experimental import gluon

        return gluon.jit(self._triton.fn, do_not_specialize=self._unspecialized)

    def plan(
        self, device: torch.device, rows: int, columns: int, k: int, per_call: Sequence[str], /, **fixed: Any
    ) -> Launch:
        """The launch with the fastest method for these sizes. All methods give the same indices."""
        global cta_per_row
        gpu = describe(device)
        if gpu.takes_gluon:
            # Before any method is compiled: Triton hashes the source of a function's callees only once.
            from . import cta_per_row

        kernel, warps, programs = self._triton, 1, rows
        fits_cta = k <= CTA_MAX_K.value and columns <= CTA_MAX_COLUMNS
        if gpu.takes_gluon and fits_cta and rows < many_rows_from(gpu):
            kernel, warps, method = self._gluon, CTA_WARPS, "cta"
        elif columns > warp_per_row.SHORT.value:
            method = "warp_long"
        else:
            programs, method = min(rows, SHORT_ROW_PROGRAMS_PER_SM * gpu.num_sms), "warp_short"
        return Launch(
            kernel,
            (programs,),
            device,
            per_call,
            K_PAD=max(CTA_MAX_K.value, triton.next_power_of_2(k)),
            METHOD=method,
            num_warps=warps,
            enable_fp_fusion=False,
            **fixed,
            **gpu.pdl_options,
        )
