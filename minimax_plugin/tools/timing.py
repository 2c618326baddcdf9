"""TTFT and TPOT as a client sees them, and the order in which two servers are timed."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .replies import BadReply, generated_tokens, require_complete

T = TypeVar("T")
Side = TypeVar("Side")


class Timing(NamedTuple):
    """In milliseconds."""

    ttft: float
    tpot: float


def timed(lines: Iterable[tuple[float, str]], request: Mapping[str, Any]) -> list[tuple[str, Timing]]:
    """Each prompt's text and timing, from what `Client.timed_lines` returned for `request`."""
    arrivals: dict[int, list[float]] = defaultdict(list)
    texts: dict[int, str] = defaultdict(str)
    events, all_ran_to_the_limit = [], True
    for now, line in lines:
        if line.startswith("data:") and "{" in line:
            events.append(event := json.loads(line.removeprefix("data:")))
            for choice in event.get("choices") or ():
                arrivals[choice["index"]].append(now)
                texts[choice["index"]] += choice["text"]
                all_ran_to_the_limit &= choice.get("finish_reason") in (None, "length")
    require_complete(request, events)
    tokens = request["max_tokens"]
    if not all_ran_to_the_limit and not request.get("ignore_eos"):  # The model ended its answer itself.
        tokens = generated_tokens(events) if len(arrivals) == 1 else None
        if tokens is None:
            raise BadReply("the model stopped early, and the server does not say after how many tokens")
    return [
        (texts[index], Timing(times[0], (times[-1] - times[0]) / max(tokens - 1, 1)))
        for index, times in sorted(arrivals.items())
    ]


def median(timings: Iterable[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def in_turns(
    run: Callable[[Side, int], T], sides: Sequence[Side], rounds: int, rehearsed: bool = True
) -> list[list[T]]:
    """Each side's results, by round. The sides' order alternates, so that changing load favours neither.

    With `rehearsed`, a warm-up round 0 runs first, and its results are dropped.
    """
    results: list[list[T]] = [[] for _ in sides]
    for turn in range(0 if rehearsed else 1, rounds + 1):
        for index in range(len(sides))[:: 1 if turn % 2 else -1]:
            results[index].append(run(sides[index], turn))
    return [each[-rounds:] for each in results]
