"""The gate's product, as exact as fp32's and with the same bits in any batch.

An fp32 weight is the sum of three bf16 parts, whose products with a bf16 value are exact. The width is cut
into slices, each summed from zero by the same instructions. Slices are added in order into groups, and groups
in order into the logit. A small batch gives each slice a program, and a large one each group. Either way the
choice's kernel does the additions that remain.
"""

import triton
import triton.language as tl

from ..common.device import INTERPRETED, wait_for_inputs, widen

STEP = tl.constexpr(64)
SLICE = tl.constexpr(2 * STEP)
GROUP = tl.constexpr(12 * SLICE)
"""In columns. A change to any of the three changes the logits' bits."""
TILE_EXPERTS = tl.constexpr(64)


@triton.jit
def parts_of(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Values in bf16 that add up to `x`, the smallest first."""
    if COUNT == 1:
        return (x.to(tl.bfloat16),)
    else:
        top = (widen(x).to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        return parts_of(widen(x) - top, COUNT - 1) + (top.to(tl.bfloat16),)  # noqa: RUF005


@triton.jit
def tile_at(EXPERTS: tl.constexpr, TILE_TOKENS: tl.constexpr) -> tl.tuple:
    """This program's first expert and first token."""
    TILES: tl.constexpr = (EXPERTS + TILE_EXPERTS - 1) // TILE_EXPERTS
    return tl.program_id(0) % TILES * TILE_EXPERTS, (tl.program_id(0) // TILES).to(tl.int64) * TILE_TOKENS


@triton.jit
def store_sums(
    ptr: tl.tensor,
    sums: tl.tensor,
    expert: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Into `[tokens, slices or groups, WIDTH]`."""
    place = (token * tl.num_programs(1) + tl.program_id(1))[None, :] * WIDTH + expert[:, None]
    tl.store(ptr + place, sums, mask=(token < tokens)[None, :] & (expert < WIDTH)[:, None])


@triton.jit
def _load(rows: tl.tensor, stride: tl.tensor, first: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    column = first + tl.arange(0, STEP)[None, :]
    return tl.load(rows[:, None] + column.to(tl.int64) * stride, mask=column < HIDDEN, other=0.0)


@triton.jit
def _add_products(weight: tl.tensor, hidden: tl.tensor, acc: tl.tensor) -> tl.tensor:
    weights = parts_of(weight, 3 if weight.dtype == tl.float32 else 1)
    values = parts_of(hidden.T, 1 if hidden.dtype == tl.bfloat16 else 2)
    for i in tl.static_range(len(values)):
        for j in tl.static_range(len(weights)):
            if INTERPRETED:  # It does not multiply bf16, and numpy's order of summation follows the shapes.
                acc += tl.sum(widen(weights[j])[:, :, None] * widen(values[i])[None, :, :], axis=1)
            else:
                acc = tl.dot(weights[j], values[i], acc)
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    hidden_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: tl.tensor,
    stride_token: tl.tensor,
    stride_hidden: tl.tensor,
    stride_expert: tl.tensor,
    stride_weight: tl.tensor,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    SPAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program sums `SPAN` columns: a slice, or a group."""
    first_expert, first_token = tile_at(EXPERTS, TILE_TOKENS)
    expert, token = first_expert + tl.arange(0, TILE_EXPERTS), first_token + tl.arange(0, TILE_TOKENS)
    weight_rows = weight_ptr + tl.minimum(expert, EXPERTS - 1).to(tl.int64) * stride_expert
    hidden_rows = hidden_ptr + tl.minimum(token, tokens - 1) * stride_token
    sums, begin = tl.zeros([TILE_EXPERTS, TILE_TOKENS], tl.float32), tl.program_id(1) * SPAN
    wait_for_inputs(USE_PDL)
    for first in range(begin, tl.minimum(begin + SPAN, HIDDEN), SLICE):
        acc = tl.zeros_like(sums)
        for step in tl.static_range(0, SLICE, STEP):
            weight = _load(weight_rows, stride_weight, first + step, HIDDEN)
            acc = _add_products(weight, _load(hidden_rows, stride_hidden, first + step, HIDDEN), acc)
        sums += acc
    store_sums(sums_ptr, sums, expert, token, tokens, WIDTH)
