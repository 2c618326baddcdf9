"""Top-k routing: one warp scores a token's experts, selects the best and computes their weights.

The compiled variant does not depend on the batch, so a token gets the same bits in any batch.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ...common import limits
from ...common.settings import Routing
from ...runtime.launch import Launch, Values
from ..common.device import describe, provided, wait_for_inputs, widen
from ..common.order import ABSENT, best_few, key_of
from .router_gemm import sum_partials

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


@triton.jit
def _routed_weights(
    score: tl.tensor, ids: tl.tensor, routed: tl.tensor, RENORMALIZE: tl.constexpr
) -> tl.tensor:
    """The selected experts' scores, made finite: NaN becomes 0, and infinity `MAX_WEIGHT`."""
    weight = tl.gather(score, ids & (score.shape[0] - 1), 0)
    weight = tl.where(routed & (weight == weight), tl.minimum(weight, MAX_WEIGHT), 0.0)
    if RENORMALIZE:
        total = tl.sum(weight)
        weight /= tl.where(total > 0.0, total, 1.0)
    return weight


def _route(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    padding_ptr: tl.tensor,
    real_rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    stride_token: tl.tensor,
    stride_expert: tl.tensor,
    stride_bias: tl.tensor,
    stride_padding: tl.tensor,
    stride_real_rows: tl.tensor,
    rows_per_slot: tl.tensor,
    scale: tl.tensor,
    shared_weight: tl.tensor,
    SPLITS: tl.constexpr,
    SPLITS_PER_GROUP: tl.constexpr,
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
    """With `partials_ptr`, the logits are summed from the GEMM's splits, and `logits_ptr` gets a copy."""
    expert, slot, step = tl.arange(0, EXPERTS_PAD), tl.arange(0, K_PAD), tl.num_programs(0)
    is_expert = expert < EXPERTS
    if partials_ptr is None:
        logits_ptr += expert.to(tl.int64) * stride_expert
    wait_for_inputs(USE_PDL)
    bias = None if bias_ptr is None else widen(tl.load(bias_ptr + expert * stride_bias, mask=is_expert))
    if partials_ptr is None:
        next_logit = tl.load(logits_ptr + tl.program_id(0).to(tl.int64) * stride_token, mask=is_expert)

    for row in range(tl.program_id(0), tokens, step):
        token = tl.cast(row, tl.int64)
        if partials_ptr is None:  # The next token's logits load while this one is routed.
            logit, has_next = widen(next_logit), provided(is_expert, token + step < tokens)
            next_logit = tl.load(logits_ptr + (token + step) * stride_token, mask=has_next)
        else:
            logit = sum_partials(partials_ptr, token, expert, SPLITS, SPLITS_PER_GROUP)
            if logits_ptr is not None:
                row_ptr = logits_ptr + token * stride_token
                tl.store(row_ptr + expert.to(tl.int64) * stride_expert, logit, mask=is_expert)

        is_token = tl.full([], True, tl.int1)
        if padding_ptr is not None:
            is_token &= tl.load(padding_ptr + token * stride_padding) == 0
        if real_rows_ptr is not None:
            is_token &= row % rows_per_slot < tl.load(real_rows_ptr + row // rows_per_slot * stride_real_rows)

        score = _score(logit, is_expert, SCORING, USE_PTX)
        biased = score if bias is None else score + bias
        ids = best_few(tl.where(is_expert, key_of(biased), ABSENT), TOP_K, K_PAD)
        weight = _routed_weights(score, ids, slot < TOP_K, RENORMALIZE)

        # The shared experts follow the routed ones.
        weight = tl.where(slot < TOP_K, weight * scale, shared_weight)
        ids = tl.where(slot < TOP_K, ids, slot + (EXPERTS - TOP_K))
        offset = token * (TOP_K + NUM_SHARED) + slot
        tl.store(weights_ptr + offset, tl.where(is_token, weight, 0.0), mask=slot < TOP_K + NUM_SHARED)
        tl.store(ids_ptr + offset, tl.where(is_token, ids, -1), mask=slot < TOP_K + NUM_SHARED)


_UNSPECIALIZED = ["logits_ptr", "bias_ptr", "padding_ptr", "real_rows_ptr", "tokens", "rows_per_slot"]
_UNSPECIALIZED += ["stride_token", "stride_padding", "stride_real_rows"]
_FROM_LOGITS = triton.jit(_route, do_not_specialize=_UNSPECIALIZED)
_FROM_PARTIALS = triton.jit(_route, do_not_specialize=[*_UNSPECIALIZED, "stride_expert"])


def padded_experts(experts: int) -> int:
    return max(32, triton.next_power_of_2(experts))


def plan(
    routing: Routing, tensors: Values, tokens: int, experts: int, splits: int = 0, splits_per_group: int = 0
) -> Launch:
    """With `splits`, the launch follows the router GEMM of `tensors["hidden"]`, and reads its `partials`."""
    device = tensors["hidden" if splits else "logits"].device
    gpu, logits, real_rows = describe(device), tensors["logits"], tensors["real_rows"]
    programs = PROGRAMS_PER_SM // (1 if experts > 128 else 2) * gpu.num_sms
    stride_token, stride_expert = (0, 0) if logits is None else logits.stride()
    per_call = ["logits", "bias", "padding", "real_rows", "weights", "ids"]
    fixed: dict[str, Any] = gpu.pdl_options
    for name in ("bias", "padding", "real_rows"):
        fixed[f"stride_{name}"] = 1 if tensors[name] is None else tensors[name].stride(0)
    if splits:
        per_call.append("partials")
    else:
        fixed["partials_ptr"] = None
    if splits_per_group > 1 and gpu.takes_ptx:
        fixed["maxnreg"] = 255  # Otherwise ptxas saves registers by loading the partial sums a few at a time.
    return Launch(
        _FROM_PARTIALS if splits else _FROM_LOGITS,
        (min(tokens, programs),),
        device,
        per_call,
        tokens=tokens,
        stride_token=stride_token,
        stride_expert=stride_expert,
        rows_per_slot=0 if real_rows is None else tokens // len(real_rows),
        scale=routing.scale,
        shared_weight=routing.shared_weight,
        SPLITS=splits,
        SPLITS_PER_GROUP=splits_per_group,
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
        **fixed,
    )
