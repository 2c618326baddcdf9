"""The plugin's drift from stock, against stock's drift from itself.

A server that prefills one prompt twice may give the same bits, which says nothing of how far rounding moves
this model. Its decode and its prefill of the same tokens take other kernels and another batch, as the
plugin does. That difference is the yardstick.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .prompts import DENSE_TOKENS, is_long
from .samples import Logprobs, Sample

FACTOR = 4
"""The limit, in yardsticks. The plugin also rounds the context otherwise, which the yardstick leaves out."""
FLOOR = 0.02
"""A drift that passes whatever the yardstick."""
USABLE = (1e-4, 0.25)
"""A smaller yardstick shows no rounding. A larger one is not rounding, and would let a fault pass."""
MOST_A_TOKEN = 10.0
"""vLLM gives -9999 for minus infinity, and one such token must not decide."""
IMPOSSIBLE, MOST_IMPOSSIBLE = -9999, 0.01
"""No server draws a token of that log-probability. Past that share of them, its scores are broken."""


class Row(NamedTuple):
    what: str
    verdict: str
    """`passed`, `failed`, `unjudged`, or `skipped` where no prompt has that length."""
    detail: str = ""
    tokens: int = 0
    drift: float | None = None
    yardstick: float | None = None
    limit: float | None = None


def _drift(pairs: Iterable[tuple[Logprobs, Logprobs]]) -> float | None:
    """The mean absolute difference, if every value is a number."""
    gaps = []
    for one, other in (each for pair in pairs for each in zip(*pair, strict=True)):
        if one is None or other is None:
            return None
        gaps.append(min(abs(one - other), MOST_A_TOKEN))
    return statistics.fmean(gaps)


def _impossible(series: Iterable[Logprobs]) -> str | None:
    """A complaint, if too many values stand for a probability of 0, or of more than 1."""
    values = [value for each in series for value in each if value is not None]
    count = sum(not IMPOSSIBLE < value <= FLOOR for value in values)
    if count > MOST_IMPOSSIBLE * len(values):
        return f"gave {count:,} impossible log-probabilities in {len(values):,}"
    return None


def _constant(series: Iterable[Logprobs]) -> str | None:
    """A complaint, if the values are all one placeholder. Two such servers would agree on any weights."""
    values = {value for each in series for value in each}
    return f"gave every token the log-probability {values.pop()}" if len(values) == 1 else None


def _row(
    what: str, pairs: list[tuple[Logprobs, Logprobs]], yardstick: float | None, stock_fault: str | None
) -> Row:
    """In each pair, the plugin's comes first."""
    tokens, drift = sum(len(plugins) for plugins, _ in pairs), _drift(pairs)
    if any(None in plugins for plugins, _ in pairs):
        return Row(what, "failed", "the plugin's server gave NaN or infinity", tokens, None, yardstick)
    if drift is None or yardstick is None:
        return Row(what, "unjudged", "the stock server gave NaN or infinity", tokens, drift, yardstick)
    if stock_fault:
        return Row(what, "unjudged", f"the stock server {stock_fault}", tokens, drift, yardstick)
    if fault := _impossible(plugins for plugins, _ in pairs):
        return Row(what, "failed", f"the plugin's server {fault}", tokens, drift, yardstick)
    if drift > FLOOR and not USABLE[0] <= yardstick <= USABLE[1]:
        exact = "the stock server repeats itself exactly, as in a batch-invariant mode; start both without it"
        why = exact if yardstick < USABLE[0] else "the stock server disagrees with itself beyond rounding"
        return Row(what, "unjudged", why, tokens, drift, yardstick)
    limit = max(FACTOR * yardstick, FLOOR)
    return Row(what, "passed" if drift <= limit else "failed", "", tokens, drift, yardstick, limit)


def rows(samples: Sequence[Sample]) -> Iterator[Row]:
    """Short and long prompts are judged apart: near ties between blocks make the long ones drift more."""
    for long in (False, True):
        group = [each for each in samples if is_long(each.prompt_tokens) == long]
        length = f"{'past' if long else 'below'} {DENSE_TOKENS:,}"
        if not group:
            so = ", so M3's choice of blocks is untested" if long else ""
            yield Row(f"prompts {length}", "skipped", f"there are none{so}")
            continue
        yardstick = _drift((each.stock_decode, each.stock_prefill) for each in group)
        stocks = [series for each in group for series in (each.stock_decode, each.stock_prefill)]
        stock_fault = _impossible(stocks) or _constant(stocks)
        prefilled = [(each.plugin_prefill, each.stock_prefill) for each in group]
        yield _row(f"prefill {length}", prefilled, yardstick, stock_fault)
        decoded = [(each.plugin_decode, each.stock_prefill_of_plugin) for each in group]
        yield _row(f"decode {length}", decoded, yardstick, stock_fault)


def verdict(judged: Iterable[Row]) -> str:
    found = {row.verdict for row in judged}
    return next((each for each in ("failed", "unjudged", "passed") if each in found), "unjudged")
