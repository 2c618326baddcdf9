"""The router GEMM, `hidden @ weight.T`: as accurate as fp32, and with the same bits in any batch.

It runs on bf16 tensor cores. An fp32 weight is split into three bf16 parts that add up to it, and a bf16
product is exact in fp32.

It is a split-K GEMM with a fixed order of additions. K, the hidden size, is cut into slices, and each slice
is summed from zero by the same instructions. Slices are added in order into groups, and groups in order into
the logit. A split is one slice in a small batch, and one group in a large batch. `sum_partials` adds up the
splits in that same order, at the start of the routing kernel.
"""

import triton
import triton.language as tl

from ..common.device import INTERPRETED, wait_for_inputs, widen

BLOCK_K = tl.constexpr(64)
SLICE_K = tl.constexpr(2 * BLOCK_K)
GROUP_K = tl.constexpr(12 * SLICE_K)
"""Changing any of these three changes the logits' last bits."""
BLOCK_EXPERTS = tl.constexpr(64)


@triton.jit
def split_to_bf16(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`COUNT` bf16 tensors that add up to `x`, the smallest first."""
    if COUNT == 1:
        return (x.to(tl.bfloat16),)
    else:
        high = (widen(x).to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        return split_to_bf16(widen(x) - high, COUNT - 1) + (high.to(tl.bfloat16),)  # noqa: RUF005


@triton.jit
def tile_origin(EXPERTS: tl.constexpr, BLOCK_TOKENS: tl.constexpr) -> tl.tuple:
    """This program's first expert and first token."""
    TILES: tl.constexpr = (EXPERTS + BLOCK_EXPERTS - 1) // BLOCK_EXPERTS
    return tl.program_id(0) % TILES * BLOCK_EXPERTS, (tl.program_id(0) // TILES).to(tl.int64) * BLOCK_TOKENS


@triton.jit
def store_partials(
    ptr: tl.tensor,
    sums: tl.tensor,
    expert: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    EXPERTS_PAD: tl.constexpr,
) -> None:
    """Store this program's `[experts, tokens]` tile in the `[tokens, splits, EXPERTS_PAD]` partial sums."""
    offset = (token * tl.num_programs(1) + tl.program_id(1))[None, :] * EXPERTS_PAD + expert[:, None]
    tl.store(ptr + offset, sums, mask=(token < tokens)[None, :] & (expert < EXPERTS_PAD)[:, None])


@triton.jit
def sum_partials(
    ptr: tl.tensor, token: tl.tensor, expert: tl.tensor, SPLITS: tl.constexpr, SPLITS_PER_GROUP: tl.constexpr
) -> tl.tensor:
    """One token's logits: its splits are added into groups, and the groups into the total."""
    EXPERTS_PAD: tl.constexpr = expert.shape[0]
    logit = tl.zeros([EXPERTS_PAD], tl.float32)
    for first in tl.range(0, SPLITS, SPLITS_PER_GROUP, loop_unroll_factor=4):
        group = tl.zeros([EXPERTS_PAD], tl.float32)
        for i in tl.static_range(SPLITS_PER_GROUP):
            mask = expert < tl.where(first + i < SPLITS, EXPERTS_PAD, 0)
            group += tl.load(ptr + (token * SPLITS + first + i) * EXPERTS_PAD + expert, mask=mask, other=0.0)
        logit += group
    return logit


@triton.jit
def _load(rows: tl.tensor, stride: tl.tensor, first: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    column = first + tl.arange(0, BLOCK_K)[None, :]
    return tl.load(rows[:, None] + column.to(tl.int64) * stride, mask=column < HIDDEN, other=0.0)


@triton.jit
def _dot(weight: tl.tensor, hidden: tl.tensor, acc: tl.tensor) -> tl.tensor:
    weights = split_to_bf16(weight, 3 if weight.dtype == tl.float32 else 1)
    values = split_to_bf16(hidden.T, 1 if hidden.dtype == tl.bfloat16 else 2)
    for i in tl.static_range(len(values)):
        for j in tl.static_range(len(weights)):
            if INTERPRETED:  # Its `dot` takes no bf16, and adds in an order that depends on the shapes.
                acc += tl.sum(widen(weights[j])[:, :, None] * widen(values[i])[None, :, :], axis=1)
            else:
                acc = tl.dot(weights[j], values[i], acc)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _gate_gemm(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    tokens: tl.tensor,
    stride_token: tl.tensor,
    stride_hidden_k: tl.tensor,
    stride_expert: tl.tensor,
    stride_weight_k: tl.tensor,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program computes one tile over one split of K."""
    first_expert, first_token = tile_origin(EXPERTS, BLOCK_TOKENS)
    expert, token = first_expert + tl.arange(0, BLOCK_EXPERTS), first_token + tl.arange(0, BLOCK_TOKENS)
    weight_rows = weight_ptr + tl.minimum(expert, EXPERTS - 1).to(tl.int64) * stride_expert
    hidden_rows = hidden_ptr + tl.minimum(token, tokens - 1) * stride_token
    sums, begin = tl.zeros([BLOCK_EXPERTS, BLOCK_TOKENS], tl.float32), tl.program_id(1) * K_PER_SPLIT
    wait_for_inputs(USE_PDL)
    for first in range(begin, tl.minimum(begin + K_PER_SPLIT, HIDDEN), SLICE_K):
        acc = tl.zeros_like(sums)
        for step in tl.static_range(0, SLICE_K, BLOCK_K):
            weight = _load(weight_rows, stride_weight_k, first + step, HIDDEN)
            acc = _dot(weight, _load(hidden_rows, stride_hidden_k, first + step, HIDDEN), acc)
        sums += acc
    store_partials(partials_ptr, sums, expert, token, tokens, EXPERTS_PAD)
