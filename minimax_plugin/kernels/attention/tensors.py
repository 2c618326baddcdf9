"""How the attention's kernels address the queries, the caches and the workspace."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common import limits
from ..common.device import INTERPRETED, widen

DIM = tl.constexpr(limits.HEAD_DIM)
ROWS = tl.constexpr(64)
"""The query rows of one warp group's MMA. A row is one head of one token."""
UNSPECIALIZED = (
    *(
        "block_table_ptr",
        "table_rows_ptr",
        "stride_table_row",
        "stride_table_block",
        "stride_table_rows",
        "table_height",
    ),
    *(
        "query_start_ptr",
        "seq_lens_ptr",
        "stride_query_start",
        "stride_seq_lens",
        "num_requests",
        "first_token",
    ),
    *("end_token", "num_pages", "num_partials", "stride_overflow"),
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


class Partials(NamedTuple):
    """The partial results in the workspace. A token has `num_partials` slots beside its result in `out`."""

    used_ptr: tl.tensor  # For each token, a bit for each slot that holds a result.
    lse_ptr: tl.tensor
    values_ptr: tl.tensor
    num_partials: tl.tensor
    origin: tl.tensor  # Add it to a token's index to get its place in the workspace for this KV head.


class Overflow(NamedTuple):
    """The blocks that the q-major kernel leaves to the kv-major kernel."""

    flags_ptr: tl.tensor  # For each token, whether its tile overflowed.
    map_ptr: (
        tl.tensor
    )  # For each such tile, `[block, token]`: 1 plus the block's slot in the token's ids, or 0.
    stride_token: tl.tensor


@triton.jit
def overflow_view(
    ptr: tl.tensor, flags_offset: tl.tensor, map_offset: tl.tensor, stride_token: tl.tensor
) -> Overflow:
    return Overflow(
        (ptr + flags_offset).to(tl.pointer_type(tl.int8)),
        (ptr + map_offset).to(tl.pointer_type(tl.int8)),
        stride_token,
    )


@triton.jit
def partials_view(
    ptr: tl.tensor,
    lse_offset: tl.tensor,
    partials_offset: tl.tensor,
    num_partials: tl.tensor,
    tokens: tl.tuple,
    dtype: tl.constexpr,
) -> Partials:
    """The view for this program's KV head, which is the last axis of every kernel's grid."""
    origin = tl.program_id(2) * (tokens[1] - tokens[0]) - tokens[0]
    partial_values = (ptr + partials_offset).to(tl.pointer_type(dtype))
    return Partials(ptr.to(tl.pointer_type(tl.int64)), ptr + lse_offset, partial_values, num_partials, origin)


@triton.jit
def lse_ptrs(
    partials: Partials, token: tl.tensor, slot: tl.tensor, head: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Pointers to the log-sum-exp, in base 2. Slot -1 is that of the result in `out`."""
    return (
        partials.lse_ptr + ((partials.origin + token) * (partials.num_partials + 1) + slot + 1) * GROUP + head
    )


@triton.jit
def partial_rows(
    partials: Partials, token: tl.tensor, slot: tl.tensor, head: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    return (
        partials.values_ptr
        + (((partials.origin + token) * partials.num_partials + slot) * GROUP + head) * DIM
    )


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
    """`a @ b + acc` in the dtype of `a`. The interpreter can multiply neither bf16 nor fp8."""
    if INTERPRETED:
        return tl.dot(widen(a), widen(b), acc)
    else:
        return tl.dot(a, b.to(a.dtype), acc)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` rounded to the nearest `dtype`. The interpreter's own conversion to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)
