"""Join each token's partial results with the one that is already in `out`, in a fixed order."""

import triton
import triton.language as tl

from ..common.device import prefetch_to_l2, provided, wait_for_inputs, widen
from ..common.paging import LANES
from .softmax import LOWEST
from .tensors import DIM, Heads, Scratch, cut_scratch, head_ptrs, lse_ptrs, narrow, partial_rows

AT_A_TIME = tl.constexpr(8)
"""Slots whose loads are under way together."""


@triton.jit
def _merge_token(
    out: Heads, scratch: Scratch, token: tl.tensor, parts: tl.tensor, GROUP: tl.constexpr, HEADS: tl.constexpr
) -> None:
    head, dim = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIM)
    results, real = head_ptrs(out, token + 0 * head, head, dim, GROUP), head < GROUP
    own = tl.load(results, mask=real[:, None], other=0.0)
    top = tl.load(lse_ptrs(scratch, token, -1, head, GROUP), mask=real, other=0.0)
    acc, total, first = widen(own), tl.full([HEADS], 1.0, tl.float32), 0
    while parts != 0:
        partials: tl.tuple = ()
        lses: tl.tuple = ()
        new_top = tl.maximum(top, LOWEST)
        for slot in tl.static_range(AT_A_TIME):
            used, rows = (
                provided(real, parts >> slot & 1 != 0),
                partial_rows(scratch, token, first + slot, head, GROUP),
            )
            partials += (tl.load(rows[:, None] + dim[None, :], mask=used[:, None], other=0.0),)
            lses += (
                tl.load(lse_ptrs(scratch, token, first + slot, head, GROUP), mask=used, other=float("-inf")),
            )
            new_top = tl.maximum(new_top, lses[slot])
        shrink = tl.exp2(top - new_top)
        acc, total, top = acc * shrink[:, None], total * shrink, new_top
        for slot in tl.static_range(AT_A_TIME):
            weight = tl.exp2(lses[slot] - top)
            acc, total = acc + widen(partials[slot]) * weight[:, None], total + weight
        parts, first = parts >> AT_A_TIME & (2 ** (64 - AT_A_TIME) - 1), first + AT_A_TIME
    result = acc * tl.where(total == 0, 0.0, 1 / total)[:, None]
    tl.store(results, narrow(result, own.dtype), mask=real[:, None])


@triton.jit(do_not_specialize=["first_token", "end_token", "slots"])
def _attend_merge(
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    lse_at: tl.tensor,
    partial_at: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A warp takes `HEADS` heads of up to `LANES` tokens. Most often none of them has a partial result."""
    out = Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim)
    scratch = cut_scratch(
        scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), out_ptr.dtype.element_ty
    )
    tokens = first_token + tl.program_id(0) + tl.arange(0, LANES) * tl.num_programs(0)
    wait_for_inputs(USE_PDL)
    parts = tl.load(scratch.parts_ptr + scratch.origin + tokens, mask=tokens < end_token, other=0)
    token = tl.min(tl.where(parts != 0, tokens, end_token))
    while token < end_token:
        _merge_token(out, scratch, token, tl.sum(tl.where(tokens == token, parts, 0)), GROUP, HEADS)
        token = tl.min(tl.where((parts != 0) & (tokens > token), tokens, end_token))


@triton.jit(do_not_specialize=["first_token", "end_token", "slots"])
def _attend_merge_splits(
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    lse_at: tl.tensor,
    partial_at: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr,
    SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """After `by_token_sm90`, which fills every slot. A program takes a head, and waits for memory once."""
    out = Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim)
    scratch = cut_scratch(
        scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), out_ptr.dtype.element_ty
    )
    token, head = first_token + tl.program_id(0), tl.program_id(1)
    dim, one, top = tl.arange(0, DIM), tl.zeros([1], tl.int32), LOWEST
    lse, rows = lse_ptrs(scratch, token, 0, head, GROUP), partial_rows(scratch, token, 0, head, GROUP) + dim
    results = head_ptrs(out, token + one, head + one, dim, GROUP)
    partials: tl.tuple = ()
    lses: tl.tuple = ()
    if USE_PDL:  # Unless the addresses are used here, ptxas waits first and works them out afterwards.
        prefetch_to_l2(rows)
        prefetch_to_l2(lse)
        prefetch_to_l2(results)
    wait_for_inputs(USE_PDL)
    for slot in tl.static_range(SLOTS):
        partials += (tl.load(rows + slot * GROUP * DIM, mask=slot < slots, other=0.0),)
        lses += (tl.load(lse + slot * GROUP, mask=slot < slots, other=float("-inf")),)
        top = tl.maximum(top, lses[slot])
    acc, total = tl.zeros([DIM], tl.float32), 0.0
    for slot in tl.static_range(SLOTS):
        weight = tl.exp2(lses[slot] - top)
        acc, total = acc + widen(partials[slot]) * weight, total + weight
    tl.store(results, narrow(acc * tl.where(total == 0, 0.0, 1 / total), partials[0].dtype)[None, :])
