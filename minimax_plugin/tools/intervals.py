"""The change from one side to the other, from timings that were taken in pairs."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

TRIMMED = 0.2
"""Of the pairs, at each end, so that one stall does not decide."""
STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)
"""By degrees of freedom, from 1."""


class Change(NamedTuple):
    """Relative, with its 95% interval."""

    change: float
    low: float
    high: float


def paired_change(before: Sequence[float], after: Sequence[float]) -> Change:
    """The trimmed mean of the log ratios, with Tukey and McLaughlin's interval. It needs two pairs."""
    logs = sorted(math.log(new / old) for old, new in zip(before, after, strict=True))
    count, cut = len(logs), int(TRIMMED * len(logs))
    kept = logs[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = statistics.stdev(winsorized) * math.sqrt(count) / len(kept)
    freedom = len(kept) - 1
    reach = error * (STUDENT_95[freedom - 1] if freedom <= len(STUDENT_95) else 1.96 + 2.7 / freedom)
    middle = statistics.fmean(kept)
    return Change(*(math.expm1(middle + step) for step in (0, -reach, reach)))
