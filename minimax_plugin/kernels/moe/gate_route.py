"""`gate_route`'s two launches: the split-K router GEMM, then the routing kernel, which sums its splits."""

from typing import Any, NamedTuple

import torch
import triton

from ...common.settings import Routing
from ...runtime.launch import Launch, Values
from ...runtime.op import Program
from ..common.device import Gpu, describe
from .router_gemm import BLOCK_EXPERTS, GROUP_K, SLICE_K, _gate_gemm
from .routing import padded_experts, plan as plan_routing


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


def plan(routing: Routing, tensors: Values, early_weight: bool) -> Program:
    hidden, weight = tensors["hidden"], tensors["weight"]
    (tokens, width), experts, gpu = hidden.shape, len(weight), describe(hidden.device)
    sm90 = _takes_sm90(gpu, hidden, weight)
    config = _config_for(tokens, width, experts, sm90)
    tiles = triton.cdiv(experts, BLOCK_EXPERTS.value) * triton.cdiv(tokens, config.block_tokens)
    splits = triton.cdiv(width, config.k_per_split)
    own: dict[str, Any]
    if sm90:
        from .router_gemm_sm90 import _gate_gemm_sm90 as kernel

        own = {"STAGES": config.stages, "EARLY_WEIGHT": early_weight and config.k_per_split == SLICE_K.value}
    else:
        kernel, own = _gate_gemm, {"stride_hidden_k": hidden.stride(1), "stride_weight_k": weight.stride(1)}
    gemm = Launch(
        kernel,
        (tiles, splits),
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
        **gpu.pdl_options,
    )
    splits_per_group = min(GROUP_K.value // config.k_per_split, splits)
    launches = [gemm, plan_routing(routing, tensors, tokens, experts, splits, splits_per_group)]
    return Program(launches, {"partials": ((tokens * splits * padded_experts(experts),), torch.float32)})
