"""How the attention's kernels address the queries, the caches and the workspace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...common import limits
from ..common.device import INTERPRETED, widen

DIM = tl.constexpr(limits.HEAD_DIM)
ROWS = tl.constexpr(64)
"""The query rows of one warp group's MMA. A row is one head of one token."""
ALIGNED_POINTERS = {"query_ptr", "key_pages_ptr", "value_pages_ptr", "out_ptr", "scratch_ptr"}


def kernel(jit: Callable[..., Any]) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` or `gluon.jit`, specialized only on those pointers and on the integers in tuples.

    `do_not_specialize` does not reach into a tuple. So pass an integer that varies with the batch by itself,
    or new batches will compile new variants.
    """

    def decorate(fn: Callable[..., None]) -> Any:
        flat = {name for name, kind in fn.__annotations__.items() if kind is tl.tensor}
        return jit(fn, do_not_specialize=sorted(flat - ALIGNED_POINTERS))

    return decorate


class Heads(NamedTuple):
    """The queries, or the result."""

    ptr: tl.tensor
    group: tl.tensor  # The query heads of one KV head. It is a constant, which the compiler folds.
    stride_token: tl.tensor
    stride_head: tl.tensor
    stride_dim: tl.tensor


class Cache(NamedTuple):
    """One KV head's keys, or its values."""

    ptr: tl.tensor
    stride_page: tl.tensor
    stride_slot: tl.tensor
    stride_dim: tl.tensor


class Offsets(NamedTuple):
    """The word of `scratch` at which each region of the workspace starts. `Partials.used_ptr` is at 0."""

    lse: int
    partials: int
    flags: int
    overflow: int
    token_lists: int
    records: int
    end: int


class Partials(NamedTuple):
    """The workspace. A token has `num_partials` slots for partial results, beside its result in `out`.

    The flags and the map hold the blocks that the q-major kernel leaves to the kv-major kernel.
    """

    used_ptr: tl.tensor  # For each token, a bit for each slot that holds a result.
    lse_ptr: tl.tensor
    values_ptr: tl.tensor
    flags_ptr: tl.tensor  # For each token, whether its tile overflowed.
    map_ptr: tl.tensor  # For each such tile, `[block, token]`: 1 + the block's slot among the ids, or 0.
    num_partials: tl.tensor
    group: tl.tensor
    origin: tl.tensor  # Add it to a token's index to get its place in the workspace for this KV head.


@triton.jit
def cache_views(keys: tl.tensor, values: tl.tensor, strides: tl.tuple, IN_PAGE: tl.constexpr) -> tl.tuple:
    """This program's KV head in both caches. `IN_PAGE` has each one's strides of a slot and a dimension."""
    k_page, k_head, v_page, v_head = strides
    kv_head = tl.program_id(2).to(tl.int64)
    key_cache = Cache(keys + kv_head * k_head, k_page, IN_PAGE[0], IN_PAGE[1])
    return key_cache, Cache(values + kv_head * v_head, v_page, IN_PAGE[2], IN_PAGE[3])


@triton.jit
def partials_view(
    ptr: tl.tensor, offsets: Offsets, slots: tl.tensor, first: tl.tensor, end: tl.tensor, like: Heads
) -> Partials:
    """This program's KV head, for the tokens from `first` to `end`. `like` gives the dtype and the group."""
    INT8: tl.constexpr = tl.pointer_type(tl.int8)
    origin = tl.program_id(2) * (end - first) - first
    used, values = ptr.to(tl.pointer_type(tl.int64)), (ptr + offsets.partials).to(like.ptr.dtype)
    flags, overflow_map = (ptr + offsets.flags).to(INT8), (ptr + offsets.overflow).to(INT8)
    return Partials(used, ptr + offsets.lse, values, flags, overflow_map, slots, like.group, origin)


@triton.jit
def lse_ptrs(partials: Partials, token: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the log-sum-exp, in base 2. Slot -1 is that of the result in `out`."""
    row = (partials.origin + token) * (partials.num_partials + 1) + slot + 1
    return partials.lse_ptr + row * partials.group + head


@triton.jit
def partial_rows(partials: Partials, token: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    row = (partials.origin + token) * partials.num_partials + slot
    return partials.values_ptr + (row * partials.group + head) * DIM


@triton.jit
def head_ptrs(heads: Heads, token: tl.tensor, head: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """`head` counts within this program's group. The caller makes `dim`, since Gluon needs its layout."""
    head = tl.program_id(2) * heads.group + head
    start = token.to(tl.int64) * heads.stride_token + head.to(tl.int64) * heads.stride_head
    return heads.ptr + start[:, None] + dim.to(tl.int64)[None, :] * heads.stride_dim


@triton.jit
def slot_ptrs(cache: Cache, page: tl.tensor, first: tl.tensor, slot: tl.tensor, dim: tl.tensor) -> tl.tensor:
    slot, dim = slot.to(tl.int64), dim.to(tl.int64)
    within = slot[:, None] * cache.stride_slot + dim[None, :] * cache.stride_dim
    start = page.to(tl.int64) * cache.stride_page + first.to(tl.int64) * cache.stride_slot
    return cache.ptr + start + within


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`a @ b + acc` in the dtype of `a`. The interpreter can multiply neither bf16 nor fp8."""
    if INTERPRETED:
        return tl.dot(widen(a), widen(b), acc)
    else:
        return tl.dot(a, b.to(a.dtype), acc)
