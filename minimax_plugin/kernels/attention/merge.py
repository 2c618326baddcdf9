"""Combine each token's partial results by their log-sum-exp, in a fixed order."""

import triton
import triton.language as tl

from ..common.device import narrow, prefetch_to_l2, provided, wait_for_inputs, widen
from ..common.paging import LANES
from .softmax import M_INIT
from .tensors import (
    DIM,
    Heads,
    Offsets,
    Partials,
    head_ptrs,
    kernel,
    lse_ptrs,
    partial_rows,
    partials_view,
)

UNROLL = tl.constexpr(8)
"""The slots whose loads are in flight together."""


@triton.jit
def _merge_token(
    out: Heads, partials: Partials, token: tl.tensor, used: tl.tensor, BLOCK_H: tl.constexpr
) -> None:
    head, dim = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, DIM)
    results, real = head_ptrs(out, token + 0 * head, head, dim), head < out.group
    own = tl.load(results, mask=real[:, None], other=0.0)
    m_i = tl.load(lse_ptrs(partials, token, -1, head), mask=real, other=0.0)
    acc, l_i, first = widen(own), tl.full([BLOCK_H], 1.0, tl.float32), 0
    while used != 0:
        partial_values: tl.tuple = ()
        lses: tl.tuple = ()
        m_new = tl.maximum(m_i, M_INIT)
        for slot in tl.static_range(UNROLL):
            slot_mask = provided(real, used >> slot & 1 != 0)
            rows = partial_rows(partials, token, first + slot, head)
            partial_values += (tl.load(rows[:, None] + dim[None, :], mask=slot_mask[:, None], other=0.0),)
            lse = lse_ptrs(partials, token, first + slot, head)
            lses += (tl.load(lse, mask=slot_mask, other=float("-inf")),)
            m_new = tl.maximum(m_new, lses[slot])
        alpha = tl.exp2(m_i - m_new)
        acc, l_i, m_i = acc * alpha[:, None], l_i * alpha, m_new
        for slot in tl.static_range(UNROLL):
            weight = tl.exp2(lses[slot] - m_i)
            acc, l_i = acc + widen(partial_values[slot]) * weight[:, None], l_i + weight
        used, first = used >> UNROLL & (2 ** (64 - UNROLL) - 1), first + UNROLL
    result = acc * tl.where(l_i == 0, 0.0, 1 / l_i)[:, None]
    tl.store(results, narrow(result, own.dtype), mask=real[:, None])


@kernel(triton.jit)
def _attend_merge(
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_strides: tl.tuple,
    first_token: tl.tensor,
    end_token: tl.tensor,
    offsets: Offsets,
    num_partials: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge the slots in use into `out`. A warp takes `BLOCK_H` heads of up to `LANES` tokens.

    Most often none of those tokens has a partial result, and the warp ends after one load.
    """
    out = Heads(out_ptr, GROUP, *out_strides)
    partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, out)
    tokens = first_token + tl.program_id(0) + tl.arange(0, LANES) * tl.num_programs(0)
    wait_for_inputs(USE_PDL)
    used = tl.load(partials.used_ptr + partials.origin + tokens, mask=tokens < end_token, other=0)
    token = tl.min(tl.where(used != 0, tokens, end_token))
    while token < end_token:
        _merge_token(out, partials, token, tl.sum(tl.where(tokens == token, used, 0)), BLOCK_H)
        token = tl.min(tl.where((used != 0) & (tokens > token), tokens, end_token))


@kernel(triton.jit)
def _attend_merge_splits(
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_strides: tl.tuple,
    first_token: tl.tensor,
    end_token: tl.tensor,
    offsets: Offsets,
    num_partials: tl.tensor,
    GROUP: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge the split-KV kernel's results. It fills every slot, so all loads can be issued at once."""
    out = Heads(out_ptr, GROUP, *out_strides)
    partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, out)
    token, head = first_token + tl.program_id(0), tl.program_id(1)
    dim, one, m_i = tl.arange(0, DIM), tl.zeros([1], tl.int32), M_INIT
    lse, rows = lse_ptrs(partials, token, 0, head), partial_rows(partials, token, 0, head) + dim
    results = head_ptrs(out, token + one, head + one, dim)
    partial_values: tl.tuple = ()
    lses: tl.tuple = ()
    if USE_PDL:  # Using the addresses here makes ptxas compute them before the wait, not after.
        prefetch_to_l2(rows)
        prefetch_to_l2(lse)
        prefetch_to_l2(results)
    wait_for_inputs(USE_PDL)
    for slot in tl.static_range(MAX_SPLITS):
        partial_values += (tl.load(rows + slot * GROUP * DIM, mask=slot < num_partials, other=0.0),)
        lses += (tl.load(lse + slot * GROUP, mask=slot < num_partials, other=float("-inf")),)
        m_i = tl.maximum(m_i, lses[slot])
    acc, l_i = tl.zeros([DIM], tl.float32), 0.0
    for slot in tl.static_range(MAX_SPLITS):
        weight = tl.exp2(lses[slot] - m_i)
        acc, l_i = acc + widen(partial_values[slot]) * weight, l_i + weight
    tl.store(results, narrow(acc * tl.where(l_i == 0, 0.0, 1 / l_i), partial_values[0].dtype)[None, :])
