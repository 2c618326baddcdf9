"""Read sort keys from a window of a row of scores, and write the indices of the selected columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import widen
from ..common.order import ABSENT, key_of


class Window(NamedTuple):
    """The candidates are the columns `begin .. end - 1`. Any column below `readable` is safe to load."""

    ptr: tl.tensor
    stride: tl.tensor
    readable: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Output(NamedTuple):
    """One row of the result. `shift` is added to each column index before it is stored."""

    ptr: tl.tensor
    stride: tl.tensor
    shift: tl.tensor


@triton.jit
def _load(window: Window, column: tl.tensor) -> tl.tuple:
    """The scores in fp32, and whether each column is inside the window."""
    scores = widen(tl.load(window.ptr + column.to(tl.int64) * window.stride, mask=column < window.readable))
    return scores, (window.end - 1 - column).to(tl.uint32) < (window.end - window.begin).to(tl.uint32)


@triton.jit
def keys_at(window: Window, column: tl.tensor) -> tl.tensor:
    scores, inside = _load(window, column)
    return tl.where(inside, key_of(scores), ABSENT)


@triton.jit
def group_keys(window: Window, group: tl.tensor, member: tl.tensor) -> tl.tensor:
    """The best key in each of these groups of adjacent columns. `member` is `arange(group size)`."""
    SIZE: tl.constexpr = member.shape[0]
    scores, inside = _load(window, group[:, None] * SIZE + member[None, :])
    best = tl.max(tl.where(inside, scores, float("nan")), axis=1)  # `tl.max` skips NaNs, unless all are.
    return tl.where(((group + 1) * SIZE > window.begin) & (group * SIZE < window.end), key_of(best), ABSENT)


@triton.jit
def store_indices(out: Output, column: tl.tensor, slot: tl.tensor, mask: tl.tensor) -> None:
    tl.store(out.ptr + slot * out.stride, column + out.shift, mask=mask)
