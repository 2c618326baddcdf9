"""`gate_route`'s two launches: the router GEMM, and a kernel that sums its splits and routes each token."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...common.settings import Routing
from ...runtime.launch import Launch, Values
from ...runtime.op import Program
from ..common.device import Gpu, describe, wait_for_inputs, widen
from .router_gemm import BLOCK_EXPERTS, GROUP_K, SLICE_K, _gate_gemm
from .routing import ROUTING_TENSORS, UNSPECIALIZED, Masks, padded_experts, route_token, routing_launch


class Config(NamedTuple):
    max_tokens: int
    block_tokens: int
    k_per_split: int
    stages: int = 1


# A batch takes the first config that fits it. Measured on Hopper with `minimax-plugin bench gate`.
SM90_CONFIGS = (
    Config(16, 16, SLICE_K.value),
    Config(512, 64, SLICE_K.value),
    Config(2048, 64, GROUP_K.value, stages=4),
    Config(2**31, 128, GROUP_K.value, stages=3),
)
TRITON_CONFIGS = (Config(128, 16, SLICE_K.value), Config(2**31, 64, GROUP_K.value))
MAX_PARTIAL_BYTES = 2**24
"""If splitting by slice would write more partial sums than this, splitting by group is as quick."""


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "logits_ptr", "stride_token", "stride_expert"])
def _gate_route(
    partials_ptr: tl.tensor,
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
    """Adds the splits in `router_gemm`'s fixed order: slices into groups, and groups into the logit."""
    expert = tl.arange(0, EXPERTS_PAD)
    masks = Masks(padding_ptr, real_rows_ptr, stride_padding, stride_real_rows, rows_per_slot)
    wait_for_inputs(USE_PDL)
    bias = (
        None if bias_ptr is None else widen(tl.load(bias_ptr + expert * stride_bias, mask=expert < EXPERTS))
    )
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token, logit = tl.cast(row, tl.int64), tl.zeros([EXPERTS_PAD], tl.float32)
        for first in tl.range(0, SPLITS, SPLITS_PER_GROUP, loop_unroll_factor=4):
            group = tl.zeros([EXPERTS_PAD], tl.float32)
            for i in tl.static_range(SPLITS_PER_GROUP):
                mask = expert < tl.where(first + i < SPLITS, EXPERTS_PAD, 0)
                group += tl.load(
                    partials_ptr + (token * SPLITS + first + i) * EXPERTS_PAD + expert, mask=mask, other=0.0
                )
            logit += group
        if logits_ptr is not None:
            tl.store(
                logits_ptr + token * stride_token + expert.to(tl.int64) * stride_expert,
                logit,
                mask=expert < EXPERTS,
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


def _takes_sm90(gpu: Gpu, hidden: torch.Tensor, weight: torch.Tensor) -> bool:
    aligned = all(
        each.stride(1) == 1 and each.stride(0) % 16 == each.data_ptr() % 16 == 0 for each in (hidden, weight)
    )
    whole_slices = hidden.shape[1] % SLICE_K.value == 0
    return gpu.takes_sm90 and aligned and whole_slices and hidden.dtype == torch.bfloat16


def _config_for(tokens: int, width: int, experts: int, sm90: bool) -> Config:
    slices_fit = 4 * tokens * padded_experts(experts) * triton.cdiv(width, SLICE_K.value) <= MAX_PARTIAL_BYTES
    return next(
        config
        for config in (SM90_CONFIGS if sm90 else TRITON_CONFIGS)
        if tokens <= config.max_tokens and (slices_fit or config.k_per_split == GROUP_K.value)
    )


def _gemm_launch(
    hidden: torch.Tensor, weight: torch.Tensor, config: Config, sm90: bool, early_weight: bool
) -> Launch:
    (tokens, width), experts = hidden.shape, len(weight)
    tiles = triton.cdiv(experts, BLOCK_EXPERTS.value) * triton.cdiv(tokens, config.block_tokens)
    own: dict[str, Any]
    if sm90:
        from .router_gemm_sm90 import _gate_gemm_sm90 as kernel

        own = {"STAGES": config.stages, "EARLY_WEIGHT": early_weight and config.k_per_split == SLICE_K.value}
    else:
        kernel, own = _gate_gemm, {"stride_hidden_k": hidden.stride(1), "stride_weight_k": weight.stride(1)}
    return Launch(
        kernel,
        (tiles, triton.cdiv(width, config.k_per_split)),
        hidden.device,
        ("hidden", "weight", "partials"),
        tokens=tokens,
        stride_token=hidden.stride(0),
        stride_expert=weight.stride(0),
        HIDDEN=width,
        EXPERTS=experts,
        EXPERTS_PAD=padded_experts(experts),
        BLOCK_TOKENS=config.block_tokens,
        K_PER_SPLIT=config.k_per_split,
        num_stages=2,
        enable_fp_fusion=False,
        **own,
        **describe(hidden.device).pdl_options,
    )


def plan(routing: Routing, early_weight: bool, tensors: Values) -> Program:
    hidden, weight = tensors["hidden"], tensors["weight"]
    (tokens, width), experts, gpu = hidden.shape, len(weight), describe(hidden.device)
    sm90 = _takes_sm90(gpu, hidden, weight)
    config = _config_for(tokens, width, experts, sm90)
    splits = triton.cdiv(width, config.k_per_split)
    own = {"SPLITS": splits, "SPLITS_PER_GROUP": min(GROUP_K.value // config.k_per_split, splits)}
    if own["SPLITS_PER_GROUP"] > 1 and gpu.takes_ptx:
        own["maxnreg"] = 255  # Otherwise ptxas saves registers by loading the partial sums a few at a time.
    per_call = ("partials", *ROUTING_TENSORS)
    launches = [
        _gemm_launch(hidden, weight, config, sm90, early_weight),
        routing_launch(_gate_route, per_call, tensors, routing, tokens, experts, hidden.device, **own),
    ]
    return Program(launches, {"partials": ((tokens * splits * padded_experts(experts),), torch.float32)})
