"""Stream compaction: write a tile's selected columns in ascending order, given `threshold.search`'s bracket.

Each quad of scores gets a pattern, an integer whose bits 1 to 4 mark its selected members and whose bits
from 5 up count them. A prefix sum of the counts gives the output positions. The members' offsets are looked
up by the marks, in 32-bit constants that serve as tables of sixteen 2-bit entries.
"""

import triton
import triton.language as tl

from ...common.order import NAN_KEY
from .threshold import at_least, quad_sums

_SET_BITS = [[bit for bit in range(4) if pattern >> bit & 1] for pattern in range(16)]
_NTH = [sum(bits[n] << 2 * index for index, bits in enumerate(_SET_BITS) if n < len(bits)) for n in range(4)]
NTH_MEMBER = tl.constexpr(tuple(_NTH))
"""For each n, the table from a quad's four marks to the offset of its n-th selected member."""


@triton.jit
def _pattern(selected: tl.tensor) -> tl.tensor:
    """Each quad's pattern, from a tile with 1.0 for a selected score and 0.0 for any other."""
    return quad_sums(selected * (32 + (2 << tl.arange(0, 4))).to(tl.float32)[None, :])


@triton.jit
def _with_first_ties(scores: tl.tensor, column: tl.tensor, bracket: tl.tuple, count: tl.tensor) -> tl.tensor:
    """The patterns that select every score above the bracket, then the first ties in it, up to `count`."""
    low, _, high, count_high = bracket
    pattern = _pattern(at_least(scores, high))
    if low == NAN_KEY:  # All the rest tie, except for the columns before the window.
        before = tl.minimum(tl.maximum(-column, 0), 4)
        tied = (4 - before) * 32 + (32 - (2 << before)) - pattern
    else:
        tied = _pattern(at_least(scores, low)) - pattern
    spare = count - count_high - (tl.cumsum(tied >> 5) - (tied >> 5))
    tied &= 31
    for n in tl.static_range(4):
        lowest = tied & -tied
        pattern += tl.where((spare > n) & (lowest > 0), 32 + lowest, 0)
        tied -= lowest
    return pattern


@triton.jit
def compact(
    scores: tl.tensor, column: tl.tensor, bracket: tl.tuple, count: tl.tensor, out_ptr: tl.tensor
) -> None:
    """Write `count` columns. `column` is each quad's first.

    An entry that holds no score must have a negative column, or come after all the scores.
    """
    if bracket[1] == count:
        pattern = _pattern(at_least(scores, bracket[0]))
    else:
        pattern = _with_first_ties(scores, column, bracket, count)
    out_ptr += tl.cumsum(pattern >> 5) - (pattern >> 5)
    for n in tl.static_range(4):
        member = (tl.cast(NTH_MEMBER[n], tl.uint32) >> (pattern & 31).to(tl.uint32)) & 3
        tl.store(out_ptr + n, column + member.to(tl.int32), mask=pattern >= 32 * (n + 1))
