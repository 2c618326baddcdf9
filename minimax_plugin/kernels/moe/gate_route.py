"""The gate's product, then the choice: the tiles for each size of batch, and the two launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...common.settings import Routing
from ..common.device import Gpu, describe, wait_for_inputs, widen
from ..common.launcher import Launch
from .router_gemm import GROUP, SLICE, TILE_EXPERTS, _gate
from .router_gemm_sm90 import _gate_sm90
from .routing import UNSPECIALIZED, Masks, launch_of, route_token


class Tiling(NamedTuple):
    tokens: int
    columns: int
    stages: int = 1


SM90_TILINGS = {
    16: Tiling(16, SLICE.value),
    512: Tiling(64, SLICE.value),
    2048: Tiling(64, GROUP.value, stages=4),
    2**31: Tiling(128, GROUP.value, stages=3),
}
"""By the most tokens. Measured on Hopper with `minimax-plugin bench gate`."""
PLAIN_TILINGS = {128: Tiling(16, SLICE.value), 2**31: Tiling(64, GROUP.value)}
MOST_SLICE_BYTES = 2**24
"""Sums of single slices that would take more are no quicker than groups."""


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "logits_ptr", "stride_token", "stride_expert"])
def _gate_route(
    sums_ptr: tl.tensor,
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
    SUMS: tl.constexpr,
    PER_GROUP: tl.constexpr,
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
    masks = Masks(padding_ptr, real_rows_ptr, stride_padding, stride_real_rows, rows_per_slot)
    results = (weights_ptr, ids_ptr)
    wait_for_inputs(USE_PDL)
    bias = (
        None if bias_ptr is None else widen(tl.load(bias_ptr + expert * stride_bias, mask=expert < EXPERTS))
    )
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token, logit = tl.cast(row, tl.int64), tl.zeros([WIDTH], tl.float32)
        for first in tl.range(0, SUMS, PER_GROUP, loop_unroll_factor=4):
            group = tl.zeros([WIDTH], tl.float32)
            for i in tl.static_range(PER_GROUP):
                there = expert < tl.where(first + i < SUMS, WIDTH, 0)
                group += tl.load(
                    sums_ptr + (token * SUMS + first + i) * WIDTH + expert, mask=there, other=0.0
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


def _takes_sm90(gpu: Gpu, hidden: torch.Tensor, weight: torch.Tensor) -> bool:
    aligned = all(
        each.stride(1) == 1 and each.stride(0) % 16 == each.data_ptr() % 16 == 0 for each in (hidden, weight)
    )
    return gpu.has_wgmma and aligned and hidden.dtype == torch.bfloat16 and hidden.shape[1] % SLICE.value == 0


def plan(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    logits: torch.Tensor | None,
    vectors: tuple[torch.Tensor | None, ...],
    routing: Routing,
    early: bool,
) -> Callable[..., None]:
    """Returns a function of tensors like these six, then the weights and the ids."""
    (tokens, columns), experts, device = hidden.shape, len(weight), hidden.device
    gpu, width = describe(device), max(32, triton.next_power_of_2(experts))
    sm90 = _takes_sm90(gpu, hidden, weight)
    by_slice = 4 * tokens * width * triton.cdiv(columns, SLICE.value) <= MOST_SLICE_BYTES
    tilings = (SM90_TILINGS if sm90 else PLAIN_TILINGS).items()
    tiling = next(
        each for most, each in tilings if tokens <= most and (by_slice or each.columns == GROUP.value)
    )
    count = triton.cdiv(columns, tiling.columns)
    grid = (triton.cdiv(experts, TILE_EXPERTS.value) * triton.cdiv(tokens, tiling.tokens), count)
    options: dict[str, Any] = {"HIDDEN": columns, "EXPERTS": experts, "WIDTH": width, "SPAN": tiling.columns}
    options |= {"TILE_TOKENS": tiling.tokens, "enable_fp_fusion": False, "num_stages": 2, **gpu.pdl_options}
    if sm90:
        options |= {"STAGES": tiling.stages, "EARLY": early and tiling.columns == SLICE.value}
        multiply = Launch(_gate_sm90, grid, device, (tokens, hidden.stride(0), weight.stride(0)), **options)
    else:
        multiply = Launch(_gate, grid, device, (tokens, *hidden.stride(), *weight.stride()), **options)
    strides, per_group = (
        (0, 0) if logits is None else logits.stride(),
        min(GROUP.value // tiling.columns, count),
    )
    sizes = {"SUMS": count, "PER_GROUP": per_group}
    if per_group > 1 and gpu.takes_ptx:
        sizes["maxnreg"] = 255  # Or ptxas saves registers by loading the sums a few at a time.
    choose = launch_of(_gate_route, torch.Size((tokens, experts)), device, strides, vectors, routing, **sizes)

    def run(hidden: torch.Tensor, weight: torch.Tensor, *rest: torch.Tensor | None) -> None:
        sums = hidden.new_empty(tokens * count * width, dtype=torch.float32)
        multiply(hidden, weight, sums)
        choose(sums, *rest)

    return run
