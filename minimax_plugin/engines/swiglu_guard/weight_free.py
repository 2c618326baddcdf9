"""A rough test of the activation from outputs alone, for experts that the probe cannot judge.

The same few tokens go in at sizes from tiny to huge, each with both signs.

- With beta, a small input gives `beta * gate / 2`: linear and odd. Without, `gate * up / 2`: quadratic, even.
- With a clamp, the output of a large input levels off. Without, it keeps growing.

That shows whether beta and a clamp are present, so it can find a kernel wrong. It can never confirm one:
alpha and the two values cannot be told from a scale in the weights.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cache

import torch

from ...swiglu import SwigluParams
from .probe import Finding, Run

STEP = 4
SIZES = tuple(float(STEP) ** power for power in range(-7, 9))
SIZES_A_CALL = 4
"""Few sizes share a call, because some backends quantise a whole batch with one scale."""
TOKENS = SIZES_A_CALL * 4
"""In each call: two tokens at each size, with both signs."""
FLAT_STEPS = 2
PARITY_COSINE = 0.8
"""The cosine between the outputs for opposite inputs from which they count as even, or odd."""


@dataclass(frozen=True)
class SizeStep:
    """From one size of input to the next. NaN where an output is zero or not finite."""

    growth: float
    """1 is linear, 2 quadratic."""
    min_parity: float
    max_parity: float
    """Of the two sizes: 1 is even, -1 odd, and 0 comes when every gate is fully open or shut."""


@dataclass(frozen=True)
class Response:
    steps: tuple[SizeStep, ...]
    """Up to the largest size with a finite output."""
    saturated: bool
    """Whether the largest inputs were cut off on the way in, so that only their signs mattered."""


@cache
def _inputs(hidden: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`[calls, TOKENS, hidden]`. The two tokens differ in their magnitudes alone."""
    coins = torch.rand(2, hidden, generator=torch.Generator().manual_seed(0), device="cpu") < 0.5
    signs = torch.where(coins[0], 1.0, -1.0)
    tokens = torch.stack([signs, torch.where(coins[1], signs, signs / STEP**FLAT_STEPS)])
    sized = torch.stack([size * torch.stack([tokens, -tokens]) for size in SIZES])
    return (
        sized.clamp(max=torch.finfo(dtype).max, min=torch.finfo(dtype).min)
        .to(device, dtype)
        .view(-1, TOKENS, hidden)
    )


def measure(
    experts: Run, hidden: int, dtype: torch.dtype, device: torch.device, batch: int = TOKENS
) -> Response:
    """A larger `batch` is filled with copies of the tokens, which leave a whole batch's scale as it is."""
    rows = (torch.arange(max(batch, TOKENS), device=device) % TOKENS).split(batch)
    with torch.no_grad():  # A backend may return a buffer that its next call fills again, so each is copied.
        calls = [
            torch.cat([experts(tokens[each])[:TOKENS].to(torch.float64, copy=True) for each in rows])
            for tokens in _inputs(hidden, dtype, device)
        ]
    outputs = torch.stack(calls).view(len(SIZES), 2, 2, -1)
    plus, minus = outputs.flatten(2).unbind(1)
    norms = outputs.flatten(1).norm(dim=1)
    parities = (plus * minus).sum(1) / (plus.norm(dim=1) * minus.norm(dim=1))
    gaps = (outputs[:, :, 0] - outputs[:, :, 1]).flatten(1).norm(dim=1) / norms
    measured = zip(SIZES, torch.stack([norms, parities, gaps], dim=1).tolist(), strict=True)
    sizes = [row for size, row in measured if size <= torch.finfo(dtype).max]
    while sizes and not math.isfinite(sizes[-1][0]):
        sizes.pop()
    steps = tuple(_step(low[:2], high[:2]) for low, high in itertools.pairwise(sizes))
    return Response(steps, saturated=bool(sizes) and sizes[-1][2] < 0.05)


def _step(low: list[float], high: list[float]) -> SizeStep:
    if not all(map(math.isfinite, low + high)):
        return SizeStep(math.nan, math.nan, math.nan)
    return SizeStep(math.log(high[0] / low[0], STEP), min(low[1], high[1]), max(low[1], high[1]))


def judge(response: Response, params: SwigluParams, static_scales: bool) -> Finding:
    """With `static_scales` the activation's output saturates by itself, just as it does at a clamp."""
    beta, clamp = _beta(response, params), _clamp(response, params, static_scales)
    if wrong := [each.detail for each in (beta, clamp) if each.verdict == "wrong"]:
        return Finding("wrong", ", ".join(wrong))
    return Finding("inconclusive", f"{beta.detail}, {clamp.detail}")


def _beta(response: Response, params: SwigluParams) -> Finding:
    linear = _longest(
        [abs(step.growth - 1) < 0.25 and step.max_parity < -PARITY_COSINE for step in response.steps]
    )
    quadratic = _longest(
        [abs(step.growth - 2) < 0.3 and step.min_parity > PARITY_COSINE for step in response.steps]
    )
    if params.beta == 0:
        if linear >= 2:
            return Finding("wrong", "a beta is added")
        if quadratic >= 2:
            return Finding("confirmed", "no beta is added")
    elif linear >= 2:
        return Finding("confirmed", "beta is present")
    elif quadratic >= _steps_past(params.clamp / abs(params.beta)):  # Where a right `up` can outgrow beta.
        return Finding("wrong", "beta is dropped")
    return Finding("inconclusive", "it is unclear whether beta is added")


def _clamp(response: Response, params: SwigluParams, static_scales: bool) -> Finding:
    from_largest = response.steps[::-1]
    # A right output may keep growing over this ratio of input sizes: first while an open gate is below the
    # clamp, and then while `up` lies between beta and the clamp.
    ratio = (
        params.clamp * max(params.alpha, 1) * (params.clamp / min(abs(params.beta), 1) if params.beta else 1)
    )
    powers = (1, 2) if params.beta else (2,)  # Linear with one of the two clamps, quadratic with neither.
    growing = max(_leading([_grows_freely(step, power) for step in from_largest]) for power in powers)
    if growing >= max(3, _steps_past(ratio)):
        return Finding("wrong", "the clamp is dropped")
    if static_scales or response.saturated:
        return Finding("inconclusive", "the clamp is hidden by fixed activation scales")
    if _leading([abs(step.growth) < 0.1 for step in from_largest]) >= FLAT_STEPS:
        return Finding("confirmed", "a clamp is present")
    return Finding("inconclusive", "it is unclear whether there is a clamp")


def _grows_freely(step: SizeStep, power: int) -> bool:
    return abs(step.growth - power) < 0.1 and step.min_parity > -0.5 and step.max_parity < 0.5


def _steps_past(ratio: float) -> float:
    """Enough steps to span twice a ratio of sizes."""
    return max(2.0, math.log(2 * ratio, STEP))


def _longest(marks: list[bool]) -> int:
    return max((len(list(run)) for mark, run in itertools.groupby(marks) if mark), default=0)


def _leading(marks: list[bool]) -> int:
    return len(list(itertools.takewhile(bool, marks)))
