"""Exact top-k over a window of each row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.limits import MAX_COLUMNS, MAX_K
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from .checks import FLOATS, INTEGERS, check_int, check_tensor, check_writable

OptionalTensor = torch.Tensor | None


def topk(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The indices of the `k` best scores of each row. Of equal scores, the lower index is better.

    Args:
        scores: `[rows, columns]` in fp32, bf16 or fp16, with any strides and up to 4M columns. NaNs rank
            below `-inf`.
        k: how many to choose, up to 8,192.
        starts, ends: `[rows]`. Row `r` chooses among `starts[r] <= c < ends[r]`, clipped to the row.
        out: int32 `[rows, k]`, to write the result into. It must not overlap another argument.

    Returns:
        int32 `[rows, k]`: `min(k, window)` indices, relative to the window's start and ascending, then -1.
    """
    check_tensor("scores", scores, FLOATS, rows=None, columns=None)
    check_int("k", k, 1)
    if k > MAX_K:
        raise ValueError(f"k must be at most {MAX_K}, got {k}")
    if not torch.compiler.is_compiling():
        return _topk(scores, k, starts, ends, out)
    if out is None:
        out = scores.new_empty((scores.shape[0], k), dtype=torch.int32)
    _check(scores, k, starts, ends, out)
    _topk_op(scores.detach(), k, starts, ends, out)
    return out


def _check(
    scores: torch.Tensor, k: int, starts: OptionalTensor, ends: OptionalTensor, out: OptionalTensor
) -> None:
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            check_tensor(name, bound, INTEGERS, scores.device, rows=scores.shape[0])
    if out is not None:
        check_tensor("out", out, (torch.int32,), scores.device, rows=scores.shape[0], k=k)
        check_writable("out", out)


def _topk(
    scores: torch.Tensor, k: int, starts: OptionalTensor, ends: OptionalTensor, out: OptionalTensor
) -> torch.Tensor:
    # Vectorized loads can pass the last row's end, so the plan also depends on how far the storage goes.
    readable = scores.untyped_storage().nbytes() // scores.itemsize - scores.storage_offset()
    return _OP.run((k, readable), {"scores": scores, "starts": starts, "ends": ends, "out": out})["out"]


def _prepare(settings: tuple[int, int], scores: torch.Tensor, out: OptionalTensor, **bounds: Any) -> Program:
    k, _ = settings
    _check(scores, k, out=out, **bounds)
    if scores.shape[1] > MAX_COLUMNS:  # Not in `_check`: `torch.compile` may trace without knowing the size.
        raise ValueError(f"scores must have at most {MAX_COLUMNS} columns, got {scores.shape[1]}")
    result = {"out": ((len(scores), k), torch.int32)}
    if not runs_kernels(scores) or scores.numel() == 0:
        return Program(partial(_copy_result, reference.topk, k), result)
    from ..kernels.topk.launch import plan, takes_large_k

    out_strides = (k, 1) if out is None else out.stride()
    if out_strides[1] != 1 and takes_large_k(scores, k):  # That kernel writes only adjacent indices.
        return Program(partial(_copy_result, partial(_topk, out=None), k))
    program = plan(scores, k, bounds, out_strides)
    return program._replace(buffers={**result, **program.buffers})


def _copy_result(function: Callable[..., torch.Tensor], k: int, values: Values) -> None:
    values["out"].copy_(function(values["scores"], k, starts=values["starts"], ends=values["ends"]))


_OP = Op(_prepare, writes=("out",))


@custom_op("topk", writes=("out",))
def _topk_op(
    scores: torch.Tensor, k: int, starts: OptionalTensor, ends: OptionalTensor, out: torch.Tensor
) -> None:
    _topk(scores, k, starts, ends, out)


def warm_up_cases(k: int, *, small: bool = False) -> tuple[slice, slice]:
    """The ranges of a matrix's columns that reach each kernel variant: one aligned, and one not.

    They are too long for one tile, so that a pyramid is built. `small` ones are for Triton's interpreter.
    """
    columns = 4 * k + 16 if small else 32 * max(k, 512)
    return slice(0, columns), slice(1, columns + 1)


def warm_topk(dtype: torch.dtype, k: int, device: torch.device | str) -> None:
    """Compile every kernel that a `k` above 64 can need, for any shape and with int32 windows or none."""
    cases = warm_up_cases(k)
    scores = torch.zeros(1, cases[-1].stop, dtype=dtype, device=device)
    if runs_kernels(scores):
        for columns in cases:
            topk(scores[:, columns], k)
