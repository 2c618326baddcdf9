"""Reading keys from a window of a row of scores, and writing the chosen columns.

A span is `(row, stride, readable, begin, end)`: columns below `readable` may be read, and those from
`begin` to `end - 1` count. A target is `(out, stride, shift)`: where ids go, and what to add to a column.
"""

import triton
import triton.language as tl

from .device import widen
from .order import ABSENT, key_of


@triton.jit
def _read(span: tl.tuple, column: tl.tensor) -> tl.tuple:
    row, stride, readable, begin, end = span
    scores = widen(tl.load(row + column.to(tl.int64) * stride, mask=column < readable))
    return scores, (end - 1 - column).to(tl.uint32) < (end - begin).to(tl.uint32)


@triton.jit
def keys_at(span: tl.tuple, column: tl.tensor) -> tl.tensor:
    scores, inside = _read(span, column)
    return tl.where(inside, key_of(scores), ABSENT)


@triton.jit
def group_keys(span: tl.tuple, group: tl.tensor, member: tl.tensor) -> tl.tensor:
    """The best key in each of these groups of adjacent columns. `member` counts through one group."""
    SIZE: tl.constexpr = member.shape[0]
    scores, inside = _read(span, group[:, None] * SIZE + member[None, :])
    best = tl.max(tl.where(inside, scores, float("nan")), axis=1)  # NaN only if there is nothing else.
    return tl.where(((group + 1) * SIZE > span[3]) & (group * SIZE < span[4]), key_of(best), ABSENT)


@triton.jit
def write(target: tl.tuple, column: tl.tensor, place: tl.tensor, won: tl.tensor) -> None:
    out, stride, shift = target
    tl.store(out + place * stride, column + shift, mask=won)
