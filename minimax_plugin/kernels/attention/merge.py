"""Join each token's partial results with the one that is already in `out`, in a fixed order."""

import triton
import triton.language as tl

from ..common.device import wait_for_inputs, widen
from .tensors import DIM, Heads, cut_scratch, head_ptrs, lse_ptrs, narrow, partial_rows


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
    SLOTS: tl.constexpr,
    HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one token, `HEADS` at a time. The grid's middle axis shares those out."""
    out = Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim)
    scratch = cut_scratch(
        scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), out_ptr.dtype.element_ty
    )
    token, slot = first_token + tl.program_id(0), tl.arange(0, SLOTS)[:, None]
    wait_for_inputs(USE_PDL)
    parts = tl.load(scratch.parts_ptr + scratch.origin + token)
    if parts != 0:
        for first in range(tl.program_id(1) * HEADS, GROUP, tl.num_programs(1) * HEADS):
            head = first + tl.arange(0, HEADS)
            used = ((parts >> slot.to(tl.int64) & 1) != 0) & (head < GROUP)[None, :]
            results = head_ptrs(out, token + 0 * head, head, GROUP)
            partials = (
                partial_rows(scratch, token, slot, head[None, :], GROUP)[:, :, None]
                + tl.arange(0, DIM)[None, None, :]
            )
            own = tl.load(results, mask=(head < GROUP)[:, None], other=0.0)
            others = tl.load(partials, mask=used[:, :, None], other=0.0)
            own_lse = tl.load(lse_ptrs(scratch, token, -1, head, GROUP), mask=head < GROUP, other=0.0)
            lse = tl.load(
                lse_ptrs(scratch, token, slot, head[None, :], GROUP), mask=used, other=float("-inf")
            )

            top = tl.maximum(tl.maximum(tl.max(lse, axis=0), own_lse), -3e38)
            weights, own_weight = tl.exp2(lse - top[None, :]), tl.exp2(own_lse - top)
            total = tl.sum(weights, axis=0) + own_weight
            acc = tl.sum(widen(others) * weights[:, :, None], axis=0) + widen(own) * own_weight[:, None]
            result = acc * tl.where(total == 0, 0.0, 1 / total)[:, None]
            tl.store(results, narrow(result, own.dtype), mask=(head < GROUP)[:, None])
