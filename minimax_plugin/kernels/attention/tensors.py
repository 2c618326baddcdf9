"""How the attention's kernels address the queries, the caches and their scratch memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common import limits
from ..common.device import INTERPRETED, widen

DIM = tl.constexpr(limits.HEAD_DIM)
UNSPECIALIZED = (
    *("table_ptr", "table_rows_ptr", "stride_table_row", "stride_table_block", "stride_rows", "table_height"),
    *("query_start_ptr", "seq_lens_ptr", "stride_start", "stride_len", "requests", "first_token"),
    *("end_token", "pages", "slots", "stride_handed"),
)


class Heads(NamedTuple):
    """The queries, or the result."""

    ptr: tl.tensor
    stride_token: tl.tensor
    stride_head: tl.tensor
    stride_dim: tl.tensor


class Cache(NamedTuple):
    """One KV head's keys, or its values."""

    ptr: tl.tensor
    stride_page: tl.tensor
    stride_slot: tl.tensor
    stride_dim: tl.tensor


class Scratch(NamedTuple):
    """A token has up to `slots` partial results beside the one in `out`, each with its log-sum-exp."""

    parts_ptr: tl.tensor  # For each token, a bit for each slot that is in use.
    lse_ptr: tl.tensor
    partial_ptr: tl.tensor
    slots: tl.tensor
    origin: tl.tensor  # Added to a token's index, it gives the token's place for this program's KV head.


class Handed(NamedTuple):
    """The choices that tiles leave to `by_block`."""

    flags_ptr: tl.tensor  # For each token, whether its tile handed any over.
    table_ptr: tl.tensor  # For each such tile, `[block, token]`: 1 plus the slot of that choice, or 0.
    stride_token: tl.tensor


@triton.jit
def cut_handed(ptr: tl.tensor, flags_at: tl.tensor, table_at: tl.tensor, stride_token: tl.tensor) -> Handed:
    return Handed(
        (ptr + flags_at).to(tl.pointer_type(tl.int8)),
        (ptr + table_at).to(tl.pointer_type(tl.int8)),
        stride_token,
    )


@triton.jit
def cut_scratch(
    ptr: tl.tensor,
    lse_at: tl.tensor,
    partial_at: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tuple,
    dtype: tl.constexpr,
) -> Scratch:
    """Every kernel has the KV heads on the last axis of its grid."""
    origin = tl.program_id(2) * (tokens[1] - tokens[0]) - tokens[0]
    partials = (ptr + partial_at).to(tl.pointer_type(dtype))
    return Scratch(ptr.to(tl.pointer_type(tl.int64)), ptr + lse_at, partials, slots, origin)


@triton.jit
def lse_ptrs(
    scratch: Scratch, token: tl.tensor, slot: tl.tensor, head: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Slot -1 is the result in `out`."""
    return scratch.lse_ptr + ((scratch.origin + token) * (scratch.slots + 1) + slot + 1) * GROUP + head


@triton.jit
def partial_rows(
    scratch: Scratch, token: tl.tensor, slot: tl.tensor, head: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    return scratch.partial_ptr + (((scratch.origin + token) * scratch.slots + slot) * GROUP + head) * DIM


@triton.jit
def head_ptrs(
    heads: Heads, token: tl.tensor, head: tl.tensor, dim: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """`head` counts within this program's group. The caller makes `dim`, since Gluon needs its layout."""
    start = (
        token.to(tl.int64) * heads.stride_token
        + (tl.program_id(2) * GROUP + head).to(tl.int64) * heads.stride_head
    )
    return heads.ptr + start[:, None] + dim.to(tl.int64)[None, :] * heads.stride_dim


@triton.jit
def slot_ptrs(cache: Cache, page: tl.tensor, first: tl.tensor, slot: tl.tensor, dim: tl.tensor) -> tl.tensor:
    slot, dim = slot.to(tl.int64), dim.to(tl.int64)
    within = slot[:, None] * cache.stride_slot + dim[None, :] * cache.stride_dim
    return (
        cache.ptr + (page.to(tl.int64) * cache.stride_page + first.to(tl.int64) * cache.stride_slot) + within
    )


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """In the dtype of `a`. The interpreter multiplies neither bf16 nor fp8."""
    if INTERPRETED:
        return tl.dot(widen(a), widen(b), acc)
    else:
        return tl.dot(a, b.to(a.dtype), acc)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounded to the nearest. The interpreter's own conversion to bf16 cuts off."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)
