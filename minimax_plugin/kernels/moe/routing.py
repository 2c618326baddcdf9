"""Top-k routing: one warp scores a token's experts, selects the best and computes their weights.

The compiled variant does not depend on the batch, so a token gets the same bits in any batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...common import limits
from ...common.settings import Routing
from ...runtime.launch import Launch, Values
from ..common.device import describe, provided, wait_for_inputs, widen
from ..common.order import ABSENT, best_few, key_of

LOG2_E = tl.constexpr(math.log2(math.e))
MAX_WEIGHT = tl.constexpr(limits.MAX_WEIGHT)
PROGRAMS_PER_SM = 32
"""Measured on an H100. Halved for up to 128 experts, where starting a program costs more than a token."""


@triton.jit
def _ptx(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _score(logit: tl.tensor, is_expert: tl.tensor, SCORING: tl.constexpr, USE_PTX: tl.constexpr) -> tl.tensor:
    if SCORING == "sigmoid" and USE_PTX:
        # The same bits as the next branch, without the range checks that Triton adds to exp and division.
        # The factors of 0.25 keep the reciprocal from underflowing.
        power = _ptx("ex2.approx.ftz.f32 $0, $1;", logit * -LOG2_E)
        score = 0.25 * _ptx("rcp.approx.ftz.f32 $0, $1;", 0.25 + 0.25 * power)
    elif SCORING == "sigmoid":
        score = 1.0 / (1.0 + tl.exp(-logit))
    elif SCORING == "softmax":
        logit = tl.where(is_expert, logit, float("-inf"))
        power = tl.exp(logit - tl.max(logit))
        score = power / tl.sum(power)
    else:
        # softplus(x) = max(x, 0) + log1p(tail). The quotient corrects for the rounding of 1 + tail.
        tail = tl.exp(-tl.abs(logit))
        rounded = 1.0 + tail
        log1p = tl.where(rounded == 1.0, tail, tl.log(rounded) * (tail / (rounded - 1.0)))
        score = tl.sqrt_rn(tl.where(logit > 0.0, logit + log1p, log1p))
    return score


class Masks(NamedTuple):
    """The two ways to mark padding tokens: `route`'s arguments `padding` and `real_rows`."""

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
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_SHARED: tl.constexpr,
    K_PAD: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:
    """Write one token's weights and ids. `K_PAD` is `TOP_K + NUM_SHARED`, rounded up to a power of two."""
    EXPERTS_PAD: tl.constexpr = logit.shape[0]
    token, slot = tl.cast(row, tl.int64), tl.arange(0, K_PAD)
    is_expert, routed = tl.arange(0, EXPERTS_PAD) < EXPERTS, slot < TOP_K
    is_token = tl.full([], True, tl.int1)
    if masks.padding_ptr is not None:
        is_token &= tl.load(masks.padding_ptr + token * masks.stride_padding) == 0
    if masks.real_rows_ptr is not None:
        is_token &= row % masks.rows_per_slot < tl.load(
            masks.real_rows_ptr + row // masks.rows_per_slot * masks.stride_real_rows
        )

    score = _score(logit, is_expert, SCORING, USE_PTX)
    biased = score
    if bias is not None:
        biased += bias
    ids = best_few(tl.where(is_expert, key_of(biased), ABSENT), TOP_K, K_PAD)

    weight = tl.gather(score, ids & (EXPERTS_PAD - 1), 0)
    weight = tl.where(routed & (weight == weight), tl.minimum(weight, MAX_WEIGHT), 0.0)
    if RENORMALIZE:
        total = tl.sum(weight)
        weight /= tl.where(total > 0.0, total, 1.0)
    weight = tl.where(routed, weight * scale, shared_weight)
    ids = tl.where(routed, ids, slot + (EXPERTS - TOP_K))

    offset = token * (TOP_K + NUM_SHARED) + slot
    tl.store(weights_ptr + offset, tl.where(is_token, weight, 0.0), mask=slot < TOP_K + NUM_SHARED)
    tl.store(ids_ptr + offset, tl.where(is_token, ids, -1), mask=slot < TOP_K + NUM_SHARED)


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
    EXPERTS_PAD: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_SHARED: tl.constexpr,
    K_PAD: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    USE_PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    expert = tl.arange(0, EXPERTS_PAD)
    is_expert = expert < EXPERTS
    masks = Masks(padding_ptr, real_rows_ptr, stride_padding, stride_real_rows, rows_per_slot)
    logits_ptr += expert.to(tl.int64) * stride_expert
    wait_for_inputs(USE_PDL)
    bias = None if bias_ptr is None else widen(tl.load(bias_ptr + expert * stride_bias, mask=is_expert))

    # Each iteration loads the next token's logits before it routes its own.
    step = tl.num_programs(0)
    next_logit = tl.load(logits_ptr + tl.program_id(0).to(tl.int64) * stride_token, mask=is_expert)
    for row in range(tl.program_id(0), tokens, step):
        token = tl.cast(row, tl.int64)
        logit = widen(next_logit)
        next_logit = tl.load(
            logits_ptr + (token + step) * stride_token, mask=provided(is_expert, token + step < tokens)
        )
        route_token(
            logit,
            bias,
            row,
            masks,
            weights_ptr,
            ids_ptr,
            scale,
            shared_weight,
            EXPERTS,
            TOP_K,
            NUM_SHARED,
            K_PAD,
            SCORING,
            RENORMALIZE,
            USE_PTX,
        )


ROUTING_TENSORS = ("logits", "bias", "padding", "real_rows", "weights", "ids")


def padded_experts(experts: int) -> int:
    return max(32, triton.next_power_of_2(experts))


def routing_launch(
    kernel: Any,
    per_call: Sequence[str],
    tensors: Values,
    routing: Routing,
    tokens: int,
    experts: int,
    device: torch.device,
    **fixed: Any,
) -> Launch:
    """For a kernel that calls `route_token`. It reads the logits, the bias and the masks in `tensors`."""
    gpu, logits, real_rows = describe(device), tensors["logits"], tensors["real_rows"]
    programs = PROGRAMS_PER_SM // (1 if experts > 128 else 2) * gpu.num_sms
    stride_token, stride_expert = (0, 0) if logits is None else logits.stride()
    for name in ("bias", "padding", "real_rows"):
        fixed[f"stride_{name}"] = 1 if tensors[name] is None else tensors[name].stride(0)
    return Launch(
        kernel,
        (min(tokens, programs),),
        device,
        per_call,
        tokens=tokens,
        stride_token=stride_token,
        stride_expert=stride_expert,
        rows_per_slot=0 if real_rows is None else tokens // len(real_rows),
        scale=routing.scale,
        shared_weight=routing.shared_weight,
        EXPERTS=experts,
        EXPERTS_PAD=padded_experts(experts),
        TOP_K=routing.top_k,
        NUM_SHARED=routing.shared_experts,
        K_PAD=triton.next_power_of_2(routing.top_k + routing.shared_experts),
        SCORING=routing.scoring_func,
        RENORMALIZE=routing.renormalize,
        USE_PTX=gpu.takes_ptx,
        num_warps=1,
        enable_fp_fusion=True,  # The sigmoid multiplies only by powers of two, so fusion cannot change it.
        **gpu.pdl_options,
        **fixed,
    )


def plan(routing: Routing, tensors: Values) -> Launch:
    (tokens, experts), device = tensors["logits"].shape, tensors["logits"].device
    return routing_launch(_route, ROUTING_TENSORS, tensors, routing, tokens, experts, device)
