"""Reading keys from a window of a row of scores, and writing the chosen columns."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import widen
from ..common.order import ABSENT, key_of


class Window(NamedTuple):
    """Columns below `readable` may be read, and those from `begin` to `end - 1` count."""

    ptr: tl.tensor
    stride: tl.tensor
    readable: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Output(NamedTuple):
    """Where the chosen columns go, and what to add to each."""

    ptr: tl.tensor
    stride: tl.tensor
    shift: tl.tensor


@triton.jit
def _read(window: Window, column: tl.tensor) -> tl.tuple:
    scores = widen(tl.load(window.ptr + column.to(tl.int64) * window.stride, mask=column < window.readable))
    return scores, (window.end - 1 - column).to(tl.uint32) < (window.end - window.begin).to(tl.uint32)


@triton.jit
def keys_at(window: Window, column: tl.tensor) -> tl.tensor:
    scores, inside = _read(window, column)
    return tl.where(inside, key_of(scores), ABSENT)


@triton.jit
def group_keys(window: Window, group: tl.tensor, member: tl.tensor) -> tl.tensor:
    """The best key in each of these groups of adjacent columns. `member` counts through one group."""
    SIZE: tl.constexpr = member.shape[0]
    scores, inside = _read(window, group[:, None] * SIZE + member[None, :])
    best = tl.max(tl.where(inside, scores, float("nan")), axis=1)  # NaN only if there is nothing else.
    return tl.where(((group + 1) * SIZE > window.begin) & (group * SIZE < window.end), key_of(best), ABSENT)


@triton.jit
def write(ids: Output, column: tl.tensor, place: tl.tensor, won: tl.tensor) -> None:
    tl.store(ids.ptr + place * ids.stride, column + ids.shift, mask=won)
