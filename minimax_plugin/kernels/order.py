"""The one order of scores, and the one top-k loop. The router, the indexer and `topk` all choose here.

Higher score first, then lower index. `-0.0` equals `0.0`, and all NaNs tie below `-inf`. A score
becomes an int32 key in that order, which leaves room below for "no score here".

A warp finds its smallest integer in one instruction, but a key and an index do not fit in one. A key's
distance from the best key nearly always does, so each choice costs one reduction. When the next best
is too far away, the distances are taken again from what is left: that costs time and never exactness.
"""

import triton
import triton.language as tl

INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_KEY = tl.constexpr(-0x7F800001)
ABSENT = tl.constexpr(-0x7FFFFFFF)
"""The key of a position that holds no score. No score has it."""


@triton.jit
def key_of(score: tl.tensor) -> tl.tensor:
    """The int32 that compares as this fp32 score ranks."""
    bits = score.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > INFINITY_BITS, NAN_KEY, tl.where(bits < 0, -size, size))


@triton.jit
def best_first(keys: tl.tensor, k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The positions of the `k` best of a vector of keys, best first. At least `k` must not be `ABSENT`.

    The result has `SLOTS` entries. Those past `k` lie past the end of `keys`, and ascend.
    """
    WIDTH: tl.constexpr = keys.shape[0]
    TOO_FAR: tl.constexpr = 2**32 // WIDTH - 1
    position = tl.arange(0, WIDTH).to(tl.uint32)
    slot = tl.arange(0, SLOTS)
    chosen = WIDTH + slot
    taken = 0
    while taken < k:
        distance = (tl.max(keys) - keys).to(tl.uint32, bitcast=True)
        packed = tl.minimum(distance, TOO_FAR) * WIDTH + position
        best = tl.min(packed)
        while (taken < k) & (best // WIDTH < TOO_FAR):
            chosen = tl.where(slot == taken, (best % WIDTH).to(tl.int32), chosen)
            taken += 1
            # Unsigned subtraction wraps whatever has been taken round to the far end.
            best = tl.min(packed - (best + 1)) + (best + 1)
        keys = tl.where(packed < best, ABSENT, keys)
    return chosen


@triton.jit
def rank(distinct: tl.tensor) -> tl.tensor:
    """Where each of a few distinct integers stands in ascending order."""
    return tl.sum((distinct[:, None] < distinct[None, :]).to(tl.int32), axis=0)
