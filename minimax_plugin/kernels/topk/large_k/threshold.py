"""The best of a tile of thousands of scores, by searching for the key that separates them from the rest.

A step counts the scores that reach each of two keys, which narrows a bracket. The keys are guessed by
interpolation, so a few steps are usual. After a poor guess the bracket is halved instead, so no input
takes many. Nothing is buffered or added atomically: nothing can overflow or depend on timing.

A tile is `[quads, 4]` fp32 scores in the order of their columns, with NaN where there is none. A bracket
is `(low, reach_low, high, reach_high)`: two keys, and how many scores reach each.
"""

import triton
import triton.language as tl

from ...common.order import NAN_KEY, key_of, score_of

HALF = tl.constexpr(2**16)
"""Two counts share an int32, and so a reduction."""
FEW = tl.constexpr(32)
"""In a bracket with fewer scores, any gain is a good guess."""


@triton.jit
def quad_sums(whole_numbers: tl.tensor) -> tl.tensor:
    """As int32. Floats add beside the comparisons, and from `2**23` on their last bits count units."""
    return (tl.sum(whole_numbers, axis=1) + 2.0**23).to(tl.int32, bitcast=True) & (2**23 - 1)


@triton.jit
def reaching(scores: tl.tensor, key: tl.tensor) -> tl.tensor:
    """1.0 for each number that is at least as good as a number's key."""
    return (scores >= score_of(key)).to(tl.float32)


@triton.jit
def _narrowest(scores: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """The narrowest bracket of keys that holds the same numbers as this one."""
    least = tl.min(tl.where(scores >= score_of(low), scores, float("inf")))
    most = tl.max(tl.where(scores >= score_of(high), float("nan"), scores))
    return key_of(least), key_of(most) + 1


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, share: tl.tensor) -> tl.tensor:
    """A key inside the bracket, even where infinities make nonsense of the guess."""
    guess = key_of(score_of(low) * (1.0 - share) + score_of(high - 1) * share)
    return tl.minimum(tl.maximum(guess, low + 1), high - 1)


@triton.jit
def _guesses(bracket: tl.tuple, wanted: tl.tensor) -> tl.tuple:
    """Two keys that should lie on either side of the one that `wanted` scores reach."""
    low, reach_low, high, reach_high = bracket
    noise = tl.rsqrt((reach_low - reach_high).to(tl.float32))
    share = (reach_low - wanted).to(tl.float32) * (noise * noise)
    # Scores grow rare towards the top, so a bracket that holds most of them is far from even.
    # The factors were fitted to the number of steps on normal, uniform and exponential scores.
    skew = share * tl.fdiv((reach_low - reach_high).to(tl.float32), reach_low.to(tl.float32))
    first = _between(low, high, tl.maximum(share - 0.6 * skew - 0.15 * noise, 0.25 * share))
    second = _between(low, high, tl.minimum(share - 0.05 * skew + 0.15 * noise, 0.75 + 0.25 * share))
    return first, tl.maximum(first, second)


@triton.jit
def search(
    scores: tl.tensor, k: tl.tensor, most: tl.tensor, floor: tl.tensor, ceiling: tl.tensor, hint: tl.tensor
) -> tl.tuple:
    """A bracket whose `low` from `k` to `most` scores reach, or else that holds only the `k`-th best key.

    No score may reach `ceiling`. If fewer than `k` reach `floor`, `low` is NaN's key, and the bracket is
    right only if no number lies below `floor`. `hint` is how far up from there the answer is expected.
    """
    # Adding 0 makes a copy. Triton miscompiles a loop in which two changing names share a value.
    low, reach_low = tl.full([], NAN_KEY, tl.int32), tl.full([], HALF, tl.int32)
    high, reach_high = ceiling + 0, tl.full([], 0, tl.int32)
    first = tl.maximum(floor, NAN_KEY + 1)
    second = _between(first, ceiling, hint)
    while (reach_low > most) & (high - 1 > low):
        counts = tl.sum(quad_sums(reaching(scores, first) + reaching(scores, second) * HALF))
        reach_first, reach_second = counts & (HALF - 1), (counts >> 16) & (HALF - 1)
        before = reach_low - reach_high
        if reach_first < k:
            high, reach_high = tl.where(low == NAN_KEY, NAN_KEY + 1, first), reach_first
        elif reach_second < k:
            low, reach_low, high, reach_high = first + 0, reach_first, second + 0, reach_second
        else:
            low, reach_low = second + 0, reach_second
        if (reach_low > most) & (high - 1 > low):
            if 8 * (reach_low - reach_high) <= tl.where(before <= FEW, 8 * before - 8, 7 * before):
                first, second = _guesses((low, reach_low, high, reach_high), (k + most) // 2)
            else:
                # Ties, or scores of many magnitudes. Try the middle key, and the nearer end.
                low, high = _narrowest(scores, low, high)
                middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
                near_low = reach_low - k < k - reach_high
                first = tl.where(near_low, low + 1, middle)
                second = tl.where(near_low, middle, high - 1)
    return low, reach_low, high, reach_high
