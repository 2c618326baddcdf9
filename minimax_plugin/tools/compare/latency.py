"""TTFT and TPOT on both servers. In each round both get the same new prompts, which miss the prefix cache."""

import statistics
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..endpoint import concurrently
from ..intervals import paired_change
from ..timing import Timing, in_turns, median, timed
from .prompts import Prompt, is_long
from .sides import Side, Sides

TIMED_TOKENS = 64
MAX_INTERVAL_RATIO = 4
"""An interval wider than this, such as from half the time to twice the time, tells nothing."""


class Workload(NamedTuple):
    prompt: Prompt
    concurrency: int

    def __str__(self) -> str:
        return f"{self.prompt.tokens:,} tokens, concurrency {self.concurrency}"


def workloads(prompts: Sequence[Prompt], concurrency: int) -> list[Workload]:
    """The longest short prompt alone, the longest prompt alone, and a batch of the shortest long one."""
    ordered = sorted(prompts, key=lambda prompt: prompt.tokens)
    short = [prompt for prompt in ordered if not is_long(prompt.tokens)]
    batched = ordered[min(len(short), len(ordered) - 1)]
    chosen = [*(Workload(prompt, 1) for prompt in (*short[-1:], ordered[-1])), Workload(batched, concurrency)]
    return list({str(each): each for each in chosen}.values())


def shared_fields(sides: Sides) -> dict[str, Any]:
    """The fields of a timed request. If either server rejects `ignore_eos`, neither gets it."""
    fields = {"max_tokens": TIMED_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
    for side in sides:
        with side.asked("a short request"):
            if not side.if_accepted("ignore_eos", True):
                return fields
    return {**fields, "ignore_eos": True}


def _time(side: Side, text: str, fields: dict[str, Any]) -> Timing:
    request = {"model": side.model, "prompt": text, "stream": True, **fields}
    _, timing = timed(side.client.timed_lines(request), request)[0]
    return timing


def rows(sides: Sides, workload: Workload, rounds: int, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    prefixes = [[uuid.uuid4().hex[:8] for _ in range(workload.concurrency)] for _ in range(rounds + 1)]

    def run(side: Side, turn: int) -> Timing:
        texts = [f"{prefix}\n{workload.prompt.text}" for prefix in prefixes[turn]]
        with side.asked(f"the timing of {workload.prompt.name}"):
            return median(concurrently(lambda text: _time(side, text, fields), texts))

    both = in_turns(run, sides, rounds)
    for metric in Timing._fields:
        stock, plugin = ([getattr(timing, metric) for timing in side] for side in both)
        row = {"what": f"{metric.upper()}, {workload}", "unit": "ms", "rounds": rounds}
        if min(*stock, *plugin) > 0:
            medians = {"stock": statistics.median(stock), "plugin": statistics.median(plugin)}
            change = paired_change(stock, plugin)
            if 1 + change.high > MAX_INTERVAL_RATIO * (1 + change.low):
                row["detail"] = "too few rounds to tell"
            yield {**row, **medians, **change._asdict()}
        else:
            yield {**row, "detail": "not measured: an answer came in one piece"}
