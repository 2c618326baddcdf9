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
    mean, margin = _trimmed_mean([math.log(new / old) for old, new in zip(before, after, strict=True)])
    return _change(mean, margin)


def change_over_starts(starts: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Change:
    """Like `paired_change`, from several starts of both servers, each with its rounds before and after.

    A server can be a little faster or slower for as long as it runs, which more rounds do not show. So the
    margin is Student's for two samples of starts, or that of the rounds if it is wider.
    """
    mean, margin = _trimmed_mean(
        [math.log(new / old) for before, after in starts for old, new in zip(before, after, strict=True)]
    )
    if (count := len(starts)) > 1:
        sides = [
            [math.log(statistics.median(rounds)) for rounds in side] for side in zip(*starts, strict=True)
        ]
        standard_error = math.sqrt(sum(map(statistics.variance, sides)) / count)
        margin = max(margin, standard_error * stdtrit(2 * count - 2, 0.975))
    return _change(mean, margin)


def _trimmed_mean(values: list[float]) -> tuple[float, float]:
    """And its margin."""
    logs = sorted(values)
    count, cut = len(logs), int(TRIMMED * len(logs))
    kept = logs[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    standard_error = statistics.stdev(winsorized) * math.sqrt(count) / len(kept)
    margin = standard_error * stdtrit(len(kept) - 1, 0.975)  # The quantile of Student's t.
    return statistics.fmean(kept), margin


def _change(mean: float, margin: float) -> Change:
    return Change(math.expm1(mean), math.expm1(mean - margin), math.expm1(mean + margin))
