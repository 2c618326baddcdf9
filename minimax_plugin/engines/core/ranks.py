"""A server's ranks compare what they run, since two that route a token differently give wrong answers.

They use the key-value store of the engine's process group instead of a collective, so a rank without the
plugin is not disturbed, and every wait has a deadline.
"""

import importlib.metadata
import json
import os
import time
from collections import defaultdict
from typing import Any

from torch import distributed

from . import options
from .parts import PROBE, SPEED_PARTS
from .patching import PluginError
from .report import Report
from .table import ranges

POLL_SECONDS = 0.05
AGREE_TIMEOUT_FACTOR = 10
"""Ranks that are known to have the plugin get this many times longer, since they may be compiling."""

Facts = dict[str, str]


def compare_before_load(report: Report) -> bool:
    """Compare versions and parts before the weights load. Returns whether to call `agree` later."""
    facts = {"the plugin's version": importlib.metadata.version("minimax-plugin")}
    if not report.disabled.issuperset(SPEED_PARTS):
        # Each kind of GPU has its own file. Between kinds, the parts and the self-tests must still agree.
        facts[f"the checksum of the tuned file for {report.tuned.gpu}"] = report.tuned.checksum
    facts["the parts that are switched on"] = ", ".join(report.wanted) or "none"
    advice = (
        f"Every node needs the package and {options.FLAG}. "
        f"If one is only slow to start, raise {options.TIMEOUT_VARIABLE}."
    )
    # A rank with every part off behaves like one without the plugin, so it waits for nobody.
    _compare(_exchange("meet", facts, options.rank_timeout() if report.wanted else None, advice))
    return bool(report.wanted)


def compare_after_load(report: Report) -> None:
    """Compare the self-tests and the tables. Pipeline stages are compared only on what they share."""
    facts: Facts = {}
    for (part, test), outcome in report.self_tests.items():
        facts[f"the self-test of {part} ({test})"] = "failed" if outcome.failure else "passed"
        if test.SAME_BITS and not outcome.failure:
            facts[f"the checksum of {part}'s results ({test})"] = f"{outcome.checksum:08x}"
    facts |= {f"the hooks of {part}": "matched" for part in report.wanted}
    facts |= {f"the hooks of {part}": "not matched" for part in report.dropped}
    for (part, runs, _), layers in sorted(report.layers.items()):
        facts |= {f"who runs {part} in layer {layer}": f"the {runs}" for layer in layers if part != PROBE}
    advice = f"Its log should say why. If it is only slow, raise {options.TIMEOUT_VARIABLE}."
    _compare(_exchange("agree", facts, AGREE_TIMEOUT_FACTOR * options.rank_timeout(), advice))


def _exchange(step: str, facts: Facts, seconds: int | None, advice: str) -> list[tuple[str, Facts]]:
    """Post this rank's facts, and return every rank's host and facts. Without `seconds`, only post."""
    if not (distributed.is_available() and distributed.is_initialized()) or distributed.get_world_size() == 1:
        return []
    world: Any = distributed.group.WORLD
    try:
        store, rank = world.get_group_store(), distributed.get_rank()
    except (AttributeError, RuntimeError) as error:
        if seconds is None:
            return []
        raise PluginError(
            f"minimax_plugin cannot compare its ranks, since torch gives no process group store: {error}. "
            f"Use a tested version of torch, or set {options.DISABLE_VARIABLE}=all."
        ) from error
    attempt = store.add(f"minimax_plugin/{step}/attempts/{rank}", 1)  # A process group may be reused.
    keys = [f"minimax_plugin/{step}/{attempt}/{each}" for each in range(distributed.get_world_size())]
    store.set(keys[rank], json.dumps([os.uname().nodename, facts]))
    if seconds is None:
        return []
    deadline = time.monotonic() + seconds
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if absent := [each for each, key in enumerate(keys) if not store.check([key])]:
        raise PluginError(f"minimax_plugin heard nothing from {_named(absent)} in {seconds} s. {advice}")
    return [tuple(json.loads(store.get(key))) for key in keys]


def _compare(ranks: list[tuple[str, Facts]]) -> None:
    for subject in dict.fromkeys(subject for _, facts in ranks for subject in facts):
        by_value = defaultdict(list)
        for rank, (_, facts) in enumerate(ranks):
            if subject in facts:
                by_value[facts[subject]].append(rank)
        (usual, most), *others = sorted(by_value.items(), key=lambda pair: -len(pair[1]))
        if others:
            odd = "; ".join(
                f"{value} for {_named(few)} on {', '.join(sorted({ranks[rank][0] for rank in few}))}"
                for value, few in others
            )
            raise PluginError(
                f"minimax_plugin's ranks differ in {subject}: {odd}, but {usual} for {_named(most)}. "
                f"Start every node alike, or switch the part off on all with {options.DISABLE_VARIABLE}."
            )


def _named(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {ranges(ranks)}"
