"""Judge the plugin's drift from stock against the noise floor, which is stock's drift from itself.

The noise floor compares stock's decode with stock's prefill of the same tokens. Those use different kernels
and batches, as the plugin does. Two prefills would not do: they may give the same bits, which says nothing
about how far rounding moves this model.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .prompts import DENSE_TOKENS, is_long
from .samples import Logprobs, Sample

LIMIT_FACTOR = 4
"""The limit, as a multiple of the noise floor. The plugin also rounds the prompt's KV cache differently."""
MIN_LIMIT = 0.02
"""A drift up to this passes, whatever the noise floor."""
MIN_NOISE, MAX_NOISE = 1e-4, 0.25
"""A lower noise floor shows no rounding. A higher one is more than rounding, and would let a fault pass."""
MAX_TOKEN_DRIFT = 10.0
"""Caps each token's difference, so that a single outlier cannot decide the mean."""
MINUS_INFINITY = -9999
"""What vLLM sends for a probability of 0. No server can have sampled such a token."""
MAX_IMPOSSIBLE_SHARE = 0.01


class Row(NamedTuple):
    """One line of the table. Its fields are also the keys in the JSON output."""

    what: str
    verdict: str
    """`passed`, `failed`, `unjudged`, or `skipped` where no prompt has that length."""
    detail: str = ""
    tokens: int = 0
    drift: float | None = None
    yardstick: float | None = None
    """The noise floor."""
    limit: float | None = None


def _drift(pairs: Iterable[tuple[Logprobs, Logprobs]]) -> float | None:
    """The mean absolute difference, or `None` if any value is not a finite number."""
    gaps = []
    for one, other in (each for pair in pairs for each in zip(*pair, strict=True)):
        if one is None or other is None:
            return None
        gaps.append(min(abs(one - other), MAX_TOKEN_DRIFT))
    return statistics.fmean(gaps)


def _impossible(series: Iterable[Logprobs]) -> str | None:
    """A complaint, if too many values stand for a probability of 0, or of more than 1."""
    values = [value for each in series for value in each if value is not None]
    count = sum(not MINUS_INFINITY < value <= MIN_LIMIT for value in values)
    if count > MAX_IMPOSSIBLE_SHARE * len(values):
        return f"gave {count:,} impossible log-probabilities in {len(values):,}"
    return None


def _constant(series: Iterable[Logprobs]) -> str | None:
    """A complaint, if the values are all one placeholder. Two such servers would agree on any weights."""
    values = {value for each in series for value in each}
    return f"gave every token the log-probability {values.pop()}" if len(values) == 1 else None


def _row(
    what: str, pairs: list[tuple[Logprobs, Logprobs]], noise_floor: float | None, stock_fault: str | None
) -> Row:
    """Each pair is the plugin's log-probabilities, then stock's of the same tokens."""
    plugins, drift = [plugin for plugin, _ in pairs], _drift(pairs)
    row = partial(Row, what, tokens=sum(map(len, plugins)), drift=drift, yardstick=noise_floor)
    if any(None in each for each in plugins):
        return row("failed", "the plugin's server gave NaN or infinity")
    if drift is None or noise_floor is None:
        return row("unjudged", "the stock server gave NaN or infinity")
    if stock_fault:
        return row("unjudged", f"the stock server {stock_fault}")
    if fault := _impossible(plugins):
        return row("failed", f"the plugin's server {fault}")
    if drift > MIN_LIMIT and noise_floor < MIN_NOISE:
        why = "the stock server repeats itself exactly, as in a batch-invariant mode; start both without it"
        return row("unjudged", why)
    if drift > MIN_LIMIT and noise_floor > MAX_NOISE:
        return row("unjudged", "the stock server disagrees with itself beyond rounding")
    limit = max(LIMIT_FACTOR * noise_floor, MIN_LIMIT)
    return row("passed" if drift <= limit else "failed", limit=limit)


def rows(samples: Sequence[Sample]) -> Iterator[Row]:
    """Short and long prompts are judged separately, since near ties between blocks make long ones noisier."""
    for long in (False, True):
        group = [each for each in samples if is_long(each.prompt_tokens) == long]
        length = f"{'past' if long else 'below'} {DENSE_TOKENS:,}"
        if not group:
            so = ", so M3's choice of blocks is untested" if long else ""
            yield Row(f"prompts {length}", "skipped", f"there are none{so}")
            continue
        noise_floor = _drift((each.stock_decode, each.stock_prefill) for each in group)
        stocks = [series for each in group for series in (each.stock_decode, each.stock_prefill)]
        stock_fault = _impossible(stocks) or _constant(stocks)
        prefilled = [(each.plugin_prefill, each.stock_prefill) for each in group]
        yield _row(f"prefill {length}", prefilled, noise_floor, stock_fault)
        decoded = [(each.plugin_decode, each.stock_prefill_of_plugin) for each in group]
        yield _row(f"decode {length}", decoded, noise_floor, stock_fault)


def verdict(judged: Iterable[Row]) -> str:
    found = {row.verdict for row in judged}
    return next((each for each in ("failed", "unjudged", "passed") if each in found), "unjudged")
