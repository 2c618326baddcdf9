"""Search a tile of thousands of scores for the threshold that separates the best `k` from the rest.

Each step counts the scores at or above each of two trial keys, and narrows a bracket around the threshold.
The trial keys come from interpolation, so a few steps usually do. After a poor guess the search bisects
instead, so no input takes many. There is no candidate buffer to overflow, and no atomic to depend on timing.

A tile is `[quads, 4]` fp32 scores in the order of their columns, with NaN where there is none. A bracket is
`(low, count_low, high, count_high)`: two sort keys, and how many scores are at or above each.
"""

import triton
import triton.language as tl

from ...common.order import NAN_KEY, key_of, score_of

UPPER_HALF = tl.constexpr(2**16)
"""Two 16-bit counts are packed into one int32, so that one reduction sums both."""
FEW = tl.constexpr(32)
"""In a bracket with at most this many scores, a guess counts as good if it narrows the bracket at all."""


@triton.jit
def quad_sums(whole_numbers: tl.tensor) -> tl.tensor:
    """Each quad's sum, as int32.

    Float adds can run alongside the comparisons. Adding `2**23` leaves the sum in the mantissa's low bits,
    which saves a conversion.
    """
    return (tl.sum(whole_numbers, axis=1) + 2.0**23).to(tl.int32, bitcast=True) & (2**23 - 1)


@triton.jit
def at_least(scores: tl.tensor, key: tl.tensor) -> tl.tensor:
    """1.0 for each score at or above `key`, and else 0.0. `key` must not be `NAN_KEY`."""
    return (scores >= score_of(key)).to(tl.float32)


@triton.jit
def _narrowest(scores: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """The narrowest pair of keys with the same scores between them as `low` and `high` have."""
    smallest = tl.min(tl.where(scores >= score_of(low), scores, float("inf")))
    largest = tl.max(tl.where(scores >= score_of(high), float("nan"), scores))
    return key_of(smallest), key_of(largest) + 1


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """Interpolate by score. The result is strictly inside the bracket, even if an end is infinite."""
    guess = key_of(score_of(low) * (1.0 - fraction) + score_of(high - 1) * fraction)
    return tl.minimum(tl.maximum(guess, low + 1), high - 1)


@triton.jit
def _guesses(bracket: tl.tuple, wanted: tl.tensor) -> tl.tuple:
    """Two trial keys that should lie on either side of the `wanted`-th best."""
    low, count_low, high, count_high = bracket
    noise = tl.rsqrt((count_low - count_high).to(tl.float32))
    fraction = (count_low - wanted).to(tl.float32) * (noise * noise)
    # Scores grow rare towards the top, so they are unevenly spread in a bracket that holds most of them.
    # The factors were fitted to take the fewest steps on normal, uniform and exponential scores.
    skew = fraction * tl.fdiv((count_low - count_high).to(tl.float32), count_low.to(tl.float32))
    first = _between(low, high, tl.maximum(fraction - 0.6 * skew - 0.15 * noise, 0.25 * fraction))
    second = _between(low, high, tl.minimum(fraction - 0.05 * skew + 0.15 * noise, 0.75 + 0.25 * fraction))
    return first, tl.maximum(first, second)


@triton.jit
def search(
    scores: tl.tensor,
    k: tl.tensor,
    max_count: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    hint: tl.tensor,
) -> tl.tuple:
    """A bracket with `k <= count_low <= max_count`, or failing that, with `low` the `k`-th best key.

    Every score must be below `ceiling`. If fewer than `k` are at or above `floor`, `low` is `NAN_KEY`, and
    the bracket is right only if no score but NaN is below `floor`. `hint` is where the threshold is expected,
    as a fraction of the way from `floor` to `ceiling`.
    """
    # Adding 0 makes a copy. Triton miscompiles a loop in which two loop-carried variables share a value.
    low, count_low = tl.full([], NAN_KEY, tl.int32), tl.full([], UPPER_HALF, tl.int32)
    high, count_high = ceiling + 0, tl.full([], 0, tl.int32)
    first = tl.maximum(floor, NAN_KEY + 1)
    second = _between(first, ceiling, hint)
    while (count_low > max_count) & (high - 1 > low):
        counts = tl.sum(quad_sums(at_least(scores, first) + at_least(scores, second) * UPPER_HALF))
        count_first, count_second = counts & (UPPER_HALF - 1), (counts >> 16) & (UPPER_HALF - 1)
        before = count_low - count_high
        if count_first < k:
            high, count_high = tl.where(low == NAN_KEY, NAN_KEY + 1, first), count_first
        elif count_second < k:
            low, count_low, high, count_high = first + 0, count_first, second + 0, count_second
        else:
            low, count_low = second + 0, count_second
        if (count_low > max_count) & (high - 1 > low):
            if 8 * (count_low - count_high) <= tl.where(before <= FEW, 8 * before - 8, 7 * before):
                first, second = _guesses((low, count_low, high, count_high), (k + max_count) // 2)
            else:
                # The guess was poor, through ties or scores of many magnitudes. Bisect, and also try
                # the end of the bracket whose count is nearer to `k`.
                low, high = _narrowest(scores, low, high)
                middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
                near_low = count_low - k < k - count_high
                first = tl.where(near_low, low + 1, middle)
                second = tl.where(near_low, middle, high - 1)
    return low, count_low, high, count_high
