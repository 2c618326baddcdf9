"""The router: one warp scores a token's experts, chooses among them and weighs the chosen.

Nothing about the batch picks the compiled variant, so a token gets the same bits in any batch.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...common import limits
from ...common.settings import Routing
from ..common.device import describe, provided, wait_for_inputs, widen
from ..common.launcher import Launch
from ..common.order import ABSENT, best_few, key_of

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_WEIGHT = tl.constexpr(limits.MAX_WEIGHT)
PROGRAMS_PER_SM = 32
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


class Masks(NamedTuple):
    padding_ptr: tl.tensor | None
    real_rows_ptr: tl.tensor | None
    stride_padding: tl.tensor
    stride_real_rows: tl.tensor
    rows_per_slot: tl.tensor


@triton.jit
def route_token(
    logit: tl.tensor,
    bias: tl.tensor | None,
    row: tl.tensor,
    masks: Masks,
    results: tl.tuple,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SLOTS: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = logit.shape[0]
    weights_ptr, ids_ptr = results
    token, slot = tl.cast(row, tl.int64), tl.arange(0, SLOTS)
    real, routed = tl.arange(0, WIDTH) < EXPERTS, slot < TOP_K
    live = tl.full([], True, tl.int1)
    if masks.padding_ptr is not None:
        live &= tl.load(masks.padding_ptr + token * masks.stride_padding) == 0
    if masks.real_rows_ptr is not None:
        live &= row % masks.rows_per_slot < tl.load(
            masks.real_rows_ptr + row // masks.rows_per_slot * masks.stride_real_rows
        )

    score = _score(logit, real, SCORING, PTX)
    biased = score
    if bias is not None:
        biased += bias
    chosen = best_few(tl.where(real, key_of(biased), ABSENT), TOP_K, SLOTS)

    weight = tl.gather(score, chosen & (WIDTH - 1), 0)
    weight = tl.where(routed & (weight == weight), tl.minimum(weight, MAX_WEIGHT), 0.0)
    if RENORMALIZE:
        total = tl.sum(weight)
        weight /= tl.where(total > 0.0, total, 1.0)
    weight = tl.where(routed, weight * scale, shared_weight)
    chosen = tl.where(routed, chosen, slot + (EXPERTS - TOP_K))

    at = token * (TOP_K + SHARED) + slot
    tl.store(weights_ptr + at, tl.where(live, weight, 0.0), mask=slot < TOP_K + SHARED)
    tl.store(ids_ptr + at, tl.where(live, chosen, -1), mask=slot < TOP_K + SHARED)


UNSPECIALIZED = (
    "bias_ptr",
    "padding_ptr",
    "real_rows_ptr",
    "tokens",
    "stride_padding",
    "stride_real_rows",
    "rows_per_slot",
)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "logits_ptr", "stride_token"])
def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    padding_ptr: tl.tensor,
    real_rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    tokens: tl.tensor,
    stride_token: tl.tensor,
    stride_expert: tl.tensor,
    stride_bias: tl.tensor,
    stride_padding: tl.tensor,
    stride_real_rows: tl.tensor,
    rows_per_slot: tl.tensor,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SLOTS: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    expert = tl.arange(0, WIDTH)
    real = expert < EXPERTS
    masks = Masks(padding_ptr, real_rows_ptr, stride_padding, stride_real_rows, rows_per_slot)
    results = (weights_ptr, ids_ptr)
    logits_ptr += expert.to(tl.int64) * stride_expert
    wait_for_inputs(USE_PDL)
    bias = None if bias_ptr is None else widen(tl.load(bias_ptr + expert * stride_bias, mask=real))

    step = tl.num_programs(0)
    upcoming = tl.load(logits_ptr + tl.program_id(0).to(tl.int64) * stride_token, mask=real)
    for row in range(tl.program_id(0), tokens, step):
        token = tl.cast(row, tl.int64)
        logit = widen(upcoming)
        upcoming = tl.load(
            logits_ptr + (token + step) * stride_token, mask=provided(real, token + step < tokens)
        )
        route_token(
            logit,
            bias,
            row,
            masks,
            results,
            scale,
            shared_weight,
            EXPERTS,
            TOP_K,
            SHARED,
            SLOTS,
            SCORING,
            RENORMALIZE,
            PTX,
        )


def launch_of(
    kernel: Any,
    shape: torch.Size,
    device: torch.device,
    strides: tuple[int, ...],
    vectors: tuple[torch.Tensor | None, ...],
    routing: Routing,
    **options: Any,
) -> Launch:
    """For a kernel that calls `route_token` on logits of this shape. `vectors` are the bias and the masks."""
    (tokens, experts), gpu, real_rows = shape, describe(device), vectors[2]
    programs = PROGRAMS_PER_SM // (1 if experts > 128 else 2) * gpu.num_sms
    strides += tuple(1 if vector is None else vector.stride(0) for vector in vectors)
    rows_per_slot = 0 if real_rows is None else tokens // len(real_rows)
    return Launch(
        kernel,
        (min(tokens, programs),),
        device,
        (tokens, *strides, rows_per_slot, routing.scale, routing.shared_weight),
        EXPERTS=experts,
        WIDTH=max(32, triton.next_power_of_2(experts)),
        TOP_K=routing.top_k,
        SHARED=routing.shared_experts,
        SLOTS=triton.next_power_of_2(routing.top_k + routing.shared_experts),
        SCORING=routing.scoring_func,
        RENORMALIZE=routing.renormalize,
        PTX=gpu.takes_ptx,
        num_warps=1,
        enable_fp_fusion=True,  # Sigmoid's products are by powers of two, so they round alike either way.
        **gpu.pdl_options,
        **options,
    )


def plan(logits: torch.Tensor, vectors: tuple[torch.Tensor | None, ...], routing: Routing) -> Launch:
    """Its pointers are tensors like these four, then the weights and the ids."""
    return launch_of(_route, logits.shape, logits.device, logits.stride(), vectors, routing)
