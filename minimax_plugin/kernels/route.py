"""The router: one warp scores a token's experts, chooses among them and weighs the chosen.

Nothing about the batch picks the compiled variant, so a token gets the same bits in any batch.
"""

import math

import torch
import triton
import triton.language as tl

from .. import limits
from .device import describe, provided, wait_for_inputs, widen
from .order import ABSENT, best_few, key_of

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_WEIGHT = tl.constexpr(limits.MAX_WEIGHT)
PROGRAMS_PER_PROCESSOR = 32
"""Halved up to 128 experts, where starting a program costs more than a token. Measured on an H100."""


@triton.jit
def _ptx(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _score(logit: tl.tensor, real: tl.tensor, SCORING: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if SCORING == "sigmoid" and PTX:
        # The plain form's bits, without its range checks. Quarters keep the reciprocal from underflowing.
        power = _ptx("ex2.approx.ftz.f32 $0, $1;", logit * -LOG2_E)
        score = 0.25 * _ptx("rcp.approx.ftz.f32 $0, $1;", 0.25 + 0.25 * power)
    elif SCORING == "sigmoid":
        score = 1.0 / (1.0 + tl.exp(-logit))
    elif SCORING == "softmax":
        logit = tl.where(real, logit, float("-inf"))
        power = tl.exp(logit - tl.max(logit))
        score = power / tl.sum(power)
    else:
        # log(1 + tail), kept accurate where the sum rounds most of the tail away.
        tail = tl.exp(-tl.abs(logit))
        rounded = 1.0 + tail
        log1p = tl.where(rounded == 1.0, tail, tl.log(rounded) * (tail / (rounded - 1.0)))
        score = tl.sqrt_rn(tl.where(logit > 0.0, logit + log1p, log1p))
    return score


@triton.jit(
    do_not_specialize=[
        "logits",
        "tokens",
        "token_stride",
        "bias",
        "padding",
        "padding_stride",
        "real_rows",
        "real_rows_stride",
        "rows_per_slot",
    ]
)
def _route(
    logits: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    padding: tl.tensor,
    padding_stride: tl.tensor,
    real_rows: tl.tensor,
    real_rows_stride: tl.tensor,
    rows_per_slot: tl.tensor,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SLOTS: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert = tl.arange(0, WIDTH)
    real = expert < EXPERTS
    slot = tl.arange(0, SLOTS)
    routed = slot < TOP_K
    logits += expert.to(tl.int64) * expert_stride
    wait_for_inputs(OVERLAP)
    if bias is not None:
        offset = widen(tl.load(bias + expert * bias_stride, mask=real))

    step = tl.num_programs(0)
    upcoming = tl.load(logits + tl.program_id(0).to(tl.int64) * token_stride, mask=real)
    for row in range(tl.program_id(0), tokens, step):
        token = tl.cast(row, tl.int64)
        logit = widen(upcoming)
        upcoming = tl.load(logits + (token + step) * token_stride, mask=provided(real, token + step < tokens))
        live = tl.full([], True, tl.int1)
        if padding is not None:
            live &= tl.load(padding + token * padding_stride) == 0
        if real_rows is not None:
            live &= row % rows_per_slot < tl.load(real_rows + row // rows_per_slot * real_rows_stride)

        score = _score(logit, real, SCORING, PTX)
        biased = score
        if bias is not None:
            biased += offset
        chosen = best_few(tl.where(real, key_of(biased), ABSENT), TOP_K, SLOTS)

        weight = tl.gather(score, chosen & (WIDTH - 1), 0)
        weight = tl.where(routed & (weight == weight), tl.minimum(weight, MAX_WEIGHT), 0.0)
        if RENORMALIZE:
            total = tl.sum(weight)
            weight /= tl.where(total > 0.0, total, 1.0)
        weight = tl.where(routed, weight * scale, shared_weight)
        chosen = tl.where(routed, chosen, slot + (EXPERTS - TOP_K))

        at = token * (TOP_K + SHARED) + slot
        tl.store(weights + at, tl.where(live, weight, 0.0), mask=slot < TOP_K + SHARED)
        tl.store(ids + at, tl.where(live, chosen, -1), mask=slot < TOP_K + SHARED)


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    padding: torch.Tensor | None,
    real_rows: torch.Tensor | None,
    top_k: int,
    scoring_func: str,
    renormalize: bool,
    scale: float,
    shared_weight: float,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    tokens, experts = logits.shape
    device = describe(logits.device)
    programs = PROGRAMS_PER_PROCESSOR // (1 if experts > 128 else 2) * device.processors
    _route[(min(tokens, programs),)](
        logits,
        tokens,
        *logits.stride(),
        bias,
        1 if bias is None else bias.stride(0),
        padding,
        0 if padding is None else padding.stride(0),
        real_rows,
        0 if real_rows is None else real_rows.stride(0),
        0 if real_rows is None else tokens // len(real_rows),
        scale,
        shared_weight,
        weights,
        ids,
        EXPERTS=experts,
        WIDTH=max(32, triton.next_power_of_2(experts)),
        TOP_K=top_k,
        SHARED=ids.shape[1] - top_k,
        SLOTS=triton.next_power_of_2(ids.shape[1]),
        SCORING=scoring_func,
        RENORMALIZE=renormalize,
        PTX=device.hopper_or_later,
        num_warps=1,
        **device.launch_options,
    )
