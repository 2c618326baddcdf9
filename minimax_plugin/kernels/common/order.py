"""The one order of scores, which the router, the indexer and `topk` share, and the loop for a small k.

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
MAX_UNROLLED = tl.constexpr(16)


@triton.jit
def key_of(score: tl.tensor) -> tl.tensor:
    """The int32 that compares as this fp32 score ranks."""
    bits = score.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > INFINITY_BITS, NAN_KEY, tl.where(bits < 0, -size, size))


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    """The fp32 score of a key. A number is `>=` it exactly if its own key is, unless the key is NaN's."""
    return tl.where(key < 0, -key | -0x80000000, key).to(tl.float32, bitcast=True)


@triton.jit
def _packed(keys: tl.tensor) -> tl.tensor:
    """Each key's distance from the best, clamped, in the high bits, and its index in the low bits."""
    BLOCK_N: tl.constexpr = keys.shape[0]
    distance = (tl.max(keys) - keys).to(tl.uint32, bitcast=True)
    return tl.minimum(distance, 2**32 // BLOCK_N - 1) * BLOCK_N + tl.arange(0, BLOCK_N).to(tl.uint32)


@triton.jit
def _is_exact(packed: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return packed // BLOCK_N < 2**32 // BLOCK_N - 1


@triton.jit
def _after(best: tl.tensor, packed: tl.tensor) -> tl.tensor:
    """The next best. Unsigned subtraction wraps the entries already taken to the largest values."""
    return tl.min(packed - (best + 1)) + (best + 1)


@triton.jit
def best_first(keys: tl.tensor, k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The positions of the `k` best of a vector of keys, best first. At least `k` must not be `ABSENT`.

    The result has `SLOTS` entries. Those past `k` lie past the end of `keys`, and ascend.
    """
    BLOCK_N: tl.constexpr = keys.shape[0]
    slot = tl.arange(0, SLOTS)
    chosen = BLOCK_N + slot
    taken = 0
    while taken < k:
        packed = _packed(keys)
        best = tl.min(packed)
        while (taken < k) & _is_exact(best, BLOCK_N):
            chosen = tl.where(slot == taken, (best % BLOCK_N).to(tl.int32), chosen)
            taken += 1
            best = _after(best, packed)
        keys = tl.where(packed < best, ABSENT, keys)
    return chosen


@triton.jit
def best_few(keys: tl.tensor, K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """`best_first` for a fixed `K`: unrolled, with a fallback if the last distance was clamped."""
    BLOCK_N: tl.constexpr = keys.shape[0]
    if K > MAX_UNROLLED:
        chosen = best_first(keys, K, SLOTS)
    else:
        slot = tl.arange(0, SLOTS)
        packed = _packed(keys)
        best = tl.min(packed)
        found = tl.zeros([SLOTS], tl.uint32) + best
        for taken in tl.static_range(1, K):
            best = _after(best, packed)
            found = tl.where(slot == taken, best, found)
        chosen = tl.where(slot < K, (found % BLOCK_N).to(tl.int32), BLOCK_N + slot)
        if not _is_exact(best, BLOCK_N):
            chosen = best_first(keys, K, SLOTS)
    return chosen


@triton.jit
def rank(distinct: tl.tensor) -> tl.tensor:
    """Where each of a few distinct integers stands in ascending order."""
    return tl.sum((distinct[:, None] < distinct[None, :]).to(tl.int32), axis=0)
