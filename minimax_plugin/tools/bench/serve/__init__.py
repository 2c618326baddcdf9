"""Real servers in pairs, plugin off and on. They start side by side, and are timed one at a time."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import CannotRun
from ...intervals import change_over_starts
from . import workloads
from .models import Model
from .pair import Pair, Rounds, Sides
from .workloads import Workload

Times = dict[Pair, dict[str, list[Rounds]]]
"""For each pair and figure, the rounds of each start."""
STARTS = 2
VLLM_M3, SGLANG_M3 = Model("vllm", "m3", "mxfp8"), Model("sglang", "m3", "bf16")
PAIRS = (
    Pair(VLLM_M3, workloads.M3),
    Pair(Model("vllm", "m2", "fp8_block"), workloads.M2),
    Pair(SGLANG_M3, workloads.M3),
    Pair(Model("sglang", "m2", "fp8_block"), workloads.M2),
    Pair(replace(VLLM_M3, drafts=True), workloads.DRAFTED, "with drafts and an fp8 cache"),
    Pair(VLLM_M3, workloads.LONGEST, "with a long context"),
    Pair(SGLANG_M3, workloads.LONGEST, "with a long context"),
)


class Case(NamedTuple):
    pair: Pair
    workload: Workload

    @property
    def label(self) -> str:
        return f"{self.pair.label}, {self.workload.name}"


def cases() -> Iterator[Case]:
    return (Case(pair, workload) for pair in PAIRS for workload in pair.workloads)


def pairs_for(chosen: Sequence[Case], free_bytes: int) -> Iterator[Pair]:
    """If both of the longest cold prompts are chosen, the 1M one runs where two such servers fit."""
    for pair in dict.fromkeys(case.pair for case in chosen):
        own = [case.workload for case in chosen if case.pair == pair]
        if {workloads.COLD_1M, workloads.COLD_512K} <= set(own):
            fits = pair.with_only(own).model.pair_bytes <= free_bytes
            own.remove(workloads.COLD_512K if fits else workloads.COLD_1M)
        yield pair.with_only(own)


def serve(pairs: Sequence[Pair], results: dict[str, Any], free_bytes: int, starts: int = STARTS) -> None:
    """A pair that fails is named in `missing`, and the rest go on. A stop keeps the finished workloads."""
    times: Times = {pair: defaultdict(list) for pair in pairs}
    try:
        _time_pairs(times, results, free_bytes, starts)
    finally:
        for pair, figures in times.items():
            enough = {what: each for what, each in figures.items() if len(each) > 1 or len(each[0][0]) > 1}
            results["servers"] += [row(pair, what, each) for what, each in enough.items()]


def _time_pairs(times: Times, results: dict[str, Any], free_bytes: int, starts: int) -> None:
    def measure(pair: Pair, sides: Sides) -> None:
        is_first_start = not times[pair]
        for what, rounds in pair.times(sides, min_rounds=2 if starts == 1 else 1):  # An interval needs two.
            times[pair][what].append(rounds)
        if is_first_start:
            results["traces"].extend(pair.traces(sides))

    for group in _groups([*times] * starts, free_bytes):
        with contextlib.ExitStack() as stack:
            servers = []
            alone_last = sorted(group, key=lambda each: each.model.loads_alone)
            for pair in (each for each in alone_last if each.label not in results["missing"]):
                own = stack.enter_context(contextlib.ExitStack())
                servers.append((pair, pair.start(own), own))
            for stage, (pair, sides, own) in itertools.product((Pair.wait, Pair.warm, measure), servers):
                try:
                    if pair.label not in results["missing"]:
                        stage(pair, sides)
                except (CannotRun, OSError) as error:
                    results["missing"][pair.label] = str(error)
                if pair.label in results["missing"]:
                    own.close()  # A server that still loads would disturb the others' timing.
            for pair, sides, _ in servers:
                pair.terminate(sides)


def row(pair: Pair, what: str, starts: list[Rounds]) -> dict[str, Any]:
    off, on = ([time for start in starts for time in start[side]] for side in (0, 1))
    return (
        {"server": pair.label, "what": what, "unit": "ms"}
        | {"off": statistics.median(off), "on": statistics.median(on), **change_over_starts(starts)._asdict()}
        | {"rounds": len(off), "starts": len(starts), "overrides": pair.overrides()}
    )


def _groups(pairs: Sequence[Pair], free_bytes: int) -> list[list[Pair]]:
    """Each pair joins the first group that leaves it room on the GPU."""
    groups: list[list[Pair]] = []
    for pair in pairs:
        for group in groups:
            if sum(each.model.pair_bytes for each in (*group, pair)) <= free_bytes:
                group.append(pair)
                break
        else:
            groups.append([pair])
    return groups
