"""Compare what a layer's experts compute with what one expert's dequantised weights give.

A kernel's rounding can be as large as a wrong alpha, so the size of the error says little. But each fault
moves the output in a direction of its own, and rounding follows none of them. So the error is projected on
each fault's direction. That "share" is 0 for a right kernel, and 1 for a kernel with that fault.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch

from ...formats import nvfp4
from ...formats.packing import E4M3_MAX, divide, to_e4m3
from ...swiglu import SwigluParams

TOKENS = 64
SMALL_BATCH = 16
LARGE_BATCH = 1024
"""Past every change of kernels: vLLM takes DeepGEMM from 128 tokens, SGLang on sm_120 from 1,024."""
COLUMNS = 512
"""Only this many output columns are compared, since every layer's reference is kept while the model loads."""

SHARE_LIMIT = 0.3
"""A share above this, plus what rounding may add, is a fault."""
VISIBLE_BELOW = 0.75
"""Where rounding raises the limit past this, a kernel with the fault could pass. Then it is not visible."""
STANDARD_ERRORS = 4
SMALLEST_CHANGE = 0.02
"""A fault that changes the output by less is not visible: approximate sigmoids differ by nearly as much."""
LEAST_NOISE = 0.05
"""The relative error that any token is expected to have, however well it survives rounding."""
RELATED_COSINE = 0.7
"""Most tokens must point this nearly along the right output or a fault's, relative to how rounded ones do."""
WRONG_SCALE, WRONG_CLAMP, WRONG_BETA = 1.3, 10 / 7, 0.5
"""The smallest faults that must be found, as factors on the right values."""
OUTPUT_SCALE = "a wrong scale on the output"

Verdict = Literal["confirmed", "wrong", "inconclusive"]
Run = Callable[[torch.Tensor], torch.Tensor]
"""From `[tokens, hidden]`, which it may overwrite, to the output of the probed expert."""
Activation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str


class Expert(NamedTuple):
    """One rank's share of an expert, in fp32."""

    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    largest_input: float = math.inf
    largest_activation: float = math.inf
    """Where static activation scales saturate, in front of the first GEMM and of the second."""


@dataclass(frozen=True)
class Reference:
    """The probe's tokens and the outputs that they could give. It is small, and lies on the CPU."""

    tokens: torch.Tensor
    columns: torch.Tensor
    column_norms: torch.Tensor
    """Outputs are divided by these, so that no outlier channel drowns the others."""
    faults: tuple[str, ...]
    outputs: torch.Tensor
    """`[2 + faults, TOKENS, columns]`: the right one, the same with NVFP4 activations, and each fault's."""


def swiglu(gate: torch.Tensor, up: torch.Tensor, alpha: float, beta: float, clamp: float) -> torch.Tensor:
    gate = gate.clamp(max=clamp)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-clamp, clamp) + beta)


def _faults(params: SwigluParams) -> dict[str, Activation]:
    right = partial(swiglu, alpha=params.alpha, beta=params.beta, clamp=params.clamp)

    def interleaved(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        both = torch.cat([gate, up], dim=1)
        return right(both[:, ::2], both[:, 1::2])

    faults: dict[str, Activation] = {
        "plain SiLU": partial(swiglu, alpha=1.0, beta=0.0, clamp=math.inf),
        "a wrong alpha": partial(right, alpha=1.0 if params.alpha > 1.5 else params.alpha * 1.702),
        "a wrong beta": partial(right, beta=params.beta + WRONG_BETA * max(abs(params.beta), 1)),
        "a wrong or missing clamp": partial(
            right, clamp=params.clamp * WRONG_CLAMP if params.clamp < math.inf else 7.0
        ),
        "a wrong scale on gate": lambda gate, up: right(gate * WRONG_SCALE, up),
        "a wrong scale on up": lambda gate, up: right(gate, up * WRONG_SCALE),
        "gate and up swapped": lambda gate, up: right(up, gate),
        "gate and up taken for interleaved": interleaved,
    }
    if (params.alpha, params.beta, params.clamp) == (1, 0, math.inf):
        del faults["plain SiLU"]
    return faults


@torch.no_grad()
def reference(expert: Expert, params: SwigluParams, dtype: torch.dtype) -> Reference:
    """`dtype` is that of the layer's input."""
    right = partial(swiglu, alpha=params.alpha, beta=params.beta, clamp=params.clamp)
    tokens = _within_limits(_tokens(expert, params.clamp), expert, right, dtype).to(dtype)
    gate, up = tokens.float() @ expert.gate.T, tokens.float() @ expert.up.T
    coarse = _coarsely_rounded(tokens.float(), expert.largest_input)
    rounded = _coarsely_rounded(
        right(coarse @ expert.gate.T, coarse @ expert.up.T), expert.largest_activation
    )
    faults = _faults(params)
    activations = torch.stack([right(gate, up), rounded, *(fault(gate, up) for fault in faults.values())])
    hidden = len(expert.down)
    columns = torch.randperm(hidden, generator=_seeded(), device="cpu")[:COLUMNS]
    down = expert.down[columns.to(gate.device)]
    norms = down.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    outputs = activations @ (down / norms[:, None]).T
    return Reference(tokens.cpu(), columns, norms.cpu(), tuple(faults), outputs.cpu())


def _seeded() -> torch.Generator:
    """The engine's own random state must stay as it is."""
    return torch.Generator().manual_seed(0)


def _tokens(expert: Expert, clamp: float) -> torch.Tensor:
    """Half of the tokens are random, with gates of about 1, where alpha and beta matter most.

    The others lie along a few of the weights' own rows, which they drive to twice the clamp: half of them
    gates, and half ups. Random tokens that large would saturate a static input scale.
    """
    (width, hidden), device = expert.gate.shape, expert.gate.device
    generator, quarter = _seeded(), TOKENS // 4
    random = torch.randn(2 * quarter, hidden, generator=generator, dtype=torch.float32, device="cpu")
    gate_norms, up_norms = expert.gate.norm(dim=1), expert.up.norm(dim=1)
    # A row of small weights would need a huge token, and padding rows are zeros.
    strong = (gate_norms * up_norms).argsort(descending=True, stable=True)[: max(width // 4, 1)]
    per_token = max(hidden // 256, 1)  # With this many, the other rows get inputs of about 1.
    picks = torch.randint(len(strong), (2 * quarter, per_token), generator=generator, device="cpu")
    rows = strong[picks.to(device)]
    unit_gate = (expert.gate[rows] / gate_norms[rows, None] ** 2).sum(1)
    unit_up = (expert.up[rows] / up_norms[rows, None] ** 2).sum(1)
    past_clamp = 2 * clamp if clamp < math.inf else 14.0
    signs = 1 - 2 * (torch.arange(quarter, device=device)[:, None] % 2)
    return torch.cat(
        [
            random.to(device) / gate_norms[strong].mean(),
            past_clamp * unit_gate[:quarter],
            past_clamp * signs * unit_up[quarter:] + 2 * unit_gate[quarter:],
        ]
    ).nan_to_num(0, 0, 0)


def _within_limits(
    tokens: torch.Tensor, expert: Expert, right: Activation, dtype: torch.dtype
) -> torch.Tensor:
    """Each token, shrunk as little as it takes for a right kernel neither to saturate nor to overflow."""
    largest = torch.finfo(dtype).max / 4
    factors = 0.8 ** torch.arange(32, dtype=torch.float32, device=tokens.device)[:, None, None]
    gate, up = factors * (tokens @ expert.gate.T), factors * (tokens @ expert.up.T)
    activation = right(gate, up).abs().amax(2)
    peaks = factors[..., 0] * tokens.abs().amax(1)
    fits = peaks <= min(expert.largest_input, largest)
    fits &= activation <= expert.largest_activation / 2  # A missing clamp needs room above the right values.
    fits &= torch.maximum(gate.abs(), up.abs()).amax(2) <= largest
    fits &= activation * expert.down.abs().sum(1).max() <= largest
    return tokens * (factors[..., 0] * fits).amax(0)[:, None]


def _coarsely_rounded(values: torch.Tensor, largest: float) -> torch.Tensor:
    """The worst that a right kernel does to activations: NVFP4's precision, in per-tensor FP8's range."""
    limit = torch.tensor(largest).to(values) if largest < math.inf else values.abs().max()
    values = to_e4m3(divide(values, limit / E4M3_MAX)).float() * (limit / E4M3_MAX)
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % nvfp4.GROUP))
    return nvfp4.dequantize(nvfp4.quantize(padded, limit))[:, : values.shape[1]]


@torch.no_grad()
def measure(run: Run, known: Reference, device: torch.device, batch: int) -> torch.Tensor:
    """The kernel's outputs in the reference's terms. A batch above `TOKENS` is filled up with copies."""
    tokens, columns = known.tokens.to(device), known.columns.to(device)
    rows = torch.arange(max(batch, TOKENS), device=device) % TOKENS
    # Indexing copies, which matters: a kernel may write to its input, and reuse its output's buffer.
    outputs = [run(tokens[each])[:TOKENS, columns].float() for each in rows.split(batch)]
    return torch.cat(outputs) / known.column_norms.to(device)


@torch.no_grad()
def judge(known: Reference, measured: torch.Tensor, exact_route: bool) -> Finding:
    """`exact_route` says that the tokens surely reached the expert that was read, with a weight of 1.

    Without it, neither the output's scale nor an output that is unrelated to the weights counts as a fault.
    """
    outputs = known.outputs.to(measured.device)
    # Each token counts by how exact it can be expected to be.
    noise = (outputs[1] - outputs[0]).norm(dim=1) + LEAST_NOISE * outputs[0].norm(dim=1)
    if not (outputs.isfinite().all() and noise.isfinite().all() and noise.any()):
        return Finding("inconclusive", "the weights give no finite output other than zero")
    measured, outputs = (each[..., noise > 0, :] / noise[noise > 0, None] for each in (measured, outputs))
    cosines = torch.cosine_similarity(outputs, measured[None], dim=2).nan_to_num().median(dim=1).values
    rounded_cosine = torch.cosine_similarity(outputs[0], outputs[1], dim=1).median()
    if not (measured.isfinite().all() and cosines.max() > RELATED_COSINE * rounded_cosine.clamp(min=0.5)):
        # Under static scales that do not suit the weights, even a right kernel's activations underflow.
        verdict: Verdict = "wrong" if exact_route and rounded_cosine > RELATED_COSINE else "inconclusive"
        return Finding(verdict, "its output is unrelated to the weights that the probe read")

    # The output's scale is judged by itself, so it is taken out of the error and of the other directions.
    right, rounded, faulty = outputs[0], outputs[1], outputs[2:]
    changes = faulty - _shares(faulty, right[None])[..., None] * right
    error = measured / _shares(measured, right[None]) - right
    directions = torch.cat([changes, (WRONG_SCALE - 1) * right[None]])
    errors = torch.cat([error.expand_as(changes), (measured - right)[None]])
    shares, limits = _shares_and_limits(errors, directions, rounded - right)
    sizes = directions.flatten(1).norm(dim=1)
    matters = sizes > SMALLEST_CHANGE * right.norm()
    visible = (matters & (limits < VISIBLE_BELOW)).tolist()
    # Where rounding is that large, its estimate is uncertain too, and a fault must show twice as clearly.
    found = (matters & (shares.abs() > limits.where(limits < VISIBLE_BELOW, 2 * limits))).tolist()

    if any(found[:-1]):  # The directions overlap, so name the one that explains most of the error.
        best = int((shares.abs() * sizes * matters)[:-1].nan_to_num().argmax())
        return Finding("wrong", f"its output shows {known.faults[best]}")
    if exact_route and found[-1]:
        return Finding("wrong", f"its output shows {OUTPUT_SCALE}")
    names = [*known.faults, OUTPUT_SCALE] if exact_route else known.faults
    if hidden := [name for name, is_visible in zip(names, visible, strict=False) if not is_visible]:
        return Finding("inconclusive", f"these weights could not show {', or '.join(hidden)}")
    return Finding("confirmed", "it matches the dequantised weights")


def _shares(errors: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """The least-squares coefficient of each direction in its error, as `[directions, 1]`."""
    return ((errors * directions).sum((-2, -1)) / directions.square().sum((-2, -1)))[:, None]


def _shares_and_limits(
    errors: torch.Tensor, directions: torch.Tensor, rounding: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each direction's share of its error, and the largest share that rounding could give it.

    Rounding adds a random part, which is estimated from how much the tokens disagree. It also adds a bias,
    which is that of `rounding`, NVFP4's error, scaled down for a kernel that is more exact.
    """
    shares = _shares(errors, directions)
    residuals = errors - shares[..., None] * directions
    standard_errors = (residuals * directions).sum(2).norm(dim=1) / directions.square().sum((1, 2))
    coarseness = (errors.flatten(1).norm(dim=1) / rounding.norm()).nan_to_num(1).clamp(max=1)
    bias = _shares(rounding, directions)[:, 0].abs() * coarseness
    return shares[:, 0], SHARE_LIMIT + bias + STANDARD_ERRORS * standard_errors
