"""Exact top-k over a window of each row."""

from collections.abc import Callable

import torch

from .. import reference
from ..common.limits import MAX_COLUMNS, MAX_K
from .checks import FLOATS, INTEGERS, check_int, check_tensor, check_writable
from .dispatch import Plans, custom_op, runs_kernels, signature

_PLANS = Plans[Callable[..., None]]()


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
        scores: `[rows, columns]` in fp32, bf16 or fp16, with any strides and up to 4M columns. NaNs tie,
            below `-inf`.
        k: how many to choose, up to 8,192.
        starts, ends: `[rows]`. Row `r` chooses among `starts[r] <= c < ends[r]`, cut to the row.
        out: int32 `[rows, k]`, to write the result into.

    Returns:
        int32 `[rows, k]`: `min(k, window)` indices, relative to the window's start and ascending, then -1.
    """
    check_tensor("scores", scores, FLOATS, rows=None, columns=None)
    check_int("k", k, 1)
    if k > MAX_K:
        raise ValueError(f"k must be at most {MAX_K}, got {k}")
    rows = scores.shape[0]
    for name, bound in (("starts", starts), ("ends", ends)):
        if bound is not None:
            check_tensor(name, bound, INTEGERS, scores.device, rows=rows)
    if out is None:
        out = scores.new_empty((rows, k), dtype=torch.int32)
    else:
        check_tensor("out", out, (torch.int32,), scores.device, rows=rows, k=k)
        check_writable("out", out)
    if torch.compiler.is_compiling():
        _topk_op(scores.detach(), starts, ends, out)
    else:
        _topk(scores, starts, ends, out)
    return out


def _topk(
    scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, out: torch.Tensor
) -> None:
    k, columns = out.shape[1], scores.shape[1]
    if columns > MAX_COLUMNS:  # Here, since `torch.compile` may not know the size while it traces.
        raise ValueError(f"scores must have at most {MAX_COLUMNS} columns, got {columns}")
    if not runs_kernels(scores) or scores.numel() == 0:
        out.copy_(reference.topk(scores.detach(), k, starts=starts, ends=ends))
        return
    room = scores.untyped_storage().nbytes() // scores.itemsize - scores.storage_offset()  # For wide reads.
    key = (signature(scores), signature(starts), signature(ends), signature(out), room)
    if not (run := _PLANS.get(key)):
        from ..kernels.topk.launch import plan

        run = _PLANS.keep(key, plan(scores, starts, ends, out))
    run(scores, starts, ends, out)


_topk_op = custom_op("topk", writes=("out",))(_topk)


def warm_topk(dtype: torch.dtype, k: int, device: torch.device | str) -> None:
    """Compile every kernel that a `k` above 64 can need, for any shape and with int32 windows or none."""
    columns = 32 * max(k, 512)  # Too many for one tile.
    scores = torch.zeros(1, columns + 1, dtype=dtype, device=device)
    if runs_kernels(scores):
        for aligned_or_not in (scores[:, :-1], scores[:, 1:]):
            topk(aligned_or_not, k)
