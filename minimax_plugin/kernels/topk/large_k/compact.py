"""Compact the chosen scores of a tile in the order of their columns, given `threshold.py`'s bracket.

Each quad's choice becomes a pattern of four bits. Everything else is looked up by that pattern, in
integers that serve as tables of sixteen 2-bit entries.
"""

import triton
import triton.language as tl

from ...common.order import NAN_KEY
from .threshold import quad_sums, reaching

_SET_BITS = [[bit for bit in range(4) if pattern >> bit & 1] for pattern in range(16)]
_NTH = [sum(bits[n] << 2 * index for index, bits in enumerate(_SET_BITS) if n < len(bits)) for n in range(4)]
NTH_MEMBER = tl.constexpr(tuple(_NTH))
"""For each n, the table of a pattern's n-th set bit."""


@triton.jit
def _pattern(chosen: tl.tensor) -> tl.tensor:
    """Of a tile of ones and zeros: twice each quad's pattern, plus 32 for each of its ones."""
    return quad_sums(chosen * (32 + (2 << tl.arange(0, 4))).to(tl.float32)[None, :])


@triton.jit
def _with_first_ties(scores: tl.tensor, column: tl.tensor, bracket: tl.tuple, count: tl.tensor) -> tl.tensor:
    """The pattern of the scores above the bracket, and of the first ones in it, to `count` in all."""
    low, _, high, reach_high = bracket
    won = _pattern(reaching(scores, high))
    if low == NAN_KEY:
        before = tl.minimum(tl.maximum(-column, 0), 4)
        tied = (4 - before) * 32 + (32 - (2 << before)) - won
    else:
        tied = _pattern(reaching(scores, low)) - won
    spare = count - reach_high - (tl.cumsum(tied >> 5) - (tied >> 5))
    tied &= 31
    for n in tl.static_range(4):
        lowest = tied & -tied
        won += tl.where((spare > n) & (lowest > 0), 32 + lowest, 0)
        tied -= lowest
    return won


@triton.jit
def compact(
    scores: tl.tensor, column: tl.tensor, bracket: tl.tuple, count: tl.tensor, out_ptr: tl.tensor
) -> None:
    """Write `count` columns. `column` is each quad's first.

    Places without a score have negative columns, or come after all the scores.
    """
    if bracket[1] == count:
        won = _pattern(reaching(scores, bracket[0]))
    else:
        won = _with_first_ties(scores, column, bracket, count)
    out_ptr += tl.cumsum(won >> 5) - (won >> 5)
    for n in tl.static_range(4):
        member = (tl.cast(NTH_MEMBER[n], tl.uint32) >> (won & 31).to(tl.uint32)) & 3
        tl.store(out_ptr + n, column + member.to(tl.int32), mask=won >= 32 * (n + 1))
