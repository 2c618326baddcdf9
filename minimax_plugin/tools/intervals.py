"""The relative change between two sets of timings that were taken in pairs, with a confidence interval."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

TRIMMED = 0.2
"""The share of pairs that is dropped at each end, so that one stall does not decide the result."""


class Change(NamedTuple):
    """A relative change and its 95% confidence interval. -0.1 means 10% less time."""

    change: float
    low: float
    high: float


def paired_change(before: Sequence[float], after: Sequence[float]) -> Change:
    """The trimmed mean of the log ratios, with Tukey and McLaughlin's interval. Needs at least two pairs."""
    logs = sorted(math.log(new / old) for old, new in zip(before, after, strict=True))
    count, cut = len(logs), int(TRIMMED * len(logs))
    kept = logs[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    standard_error = statistics.stdev(winsorized) * math.sqrt(count) / len(kept)
    margin = standard_error * stdtrit(len(kept) - 1, 0.975)  # The quantile of Student's t.
    mean = statistics.fmean(kept)
    return Change(math.expm1(mean), math.expm1(mean - margin), math.expm1(mean + margin))
