"""The product of a query tile with one page of keys. `score_sm90.py` must give the same bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import INTERPRETED, widen
from ..common.paging import BLOCK

SM90_DIM = tl.constexpr(128)
"""The only head size that `score_sm90.py` takes."""


class Queries(NamedTuple):
    ptr: tl.tensor
    stride_token: tl.tensor
    stride_head: tl.tensor
    stride_dim: tl.tensor
    heads: tl.tensor  # A constant, which the compiler folds.


class Keys(NamedTuple):
    ptr: tl.tensor
    stride_page: tl.tensor
    stride_slot: tl.tensor
    stride_dim: tl.tensor
    num_pages: tl.tensor


@triton.jit
def query_ptrs(queries: Queries, row: tl.tensor, dim: tl.tensor) -> tl.tensor:
    start = (row // queries.heads).to(tl.int64) * queries.stride_token
    start += (row % queries.heads).to(tl.int64) * queries.stride_head
    return queries.ptr + start[:, None] + dim[None, :] * queries.stride_dim


@triton.jit
def load_queries(queries: Queries, row: tl.tensor, real: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    dim = tl.arange(0, padded_dim(DIM))
    return tl.load(query_ptrs(queries, row, dim), mask=real[:, None] & (dim < DIM)[None, :], other=0.0)


@triton.constexpr_function
def padded_dim(dim: int) -> int:
    return max(32, 1 << (dim - 1).bit_length())


@triton.jit
def max_qk(
    q: tl.tensor, keys: Keys, page: tl.tensor, last_slot: tl.tensor, DIM: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tensor:
    """Each row's largest product with the page's keys. With `CAUSAL`, only up to the row's `last_slot`."""
    DIM_PAD: tl.constexpr = q.shape[1]
    dim = tl.arange(0, DIM_PAD)
    slot = tl.arange(0, BLOCK)
    offsets = slot[None, :].to(tl.int64) * keys.stride_slot + dim[:, None].to(tl.int64) * keys.stride_dim
    k_ptrs = keys.ptr + offsets
    k_ptrs += tl.minimum(tl.maximum(page, 0), keys.num_pages - 1).to(tl.int64) * keys.stride_page
    if DIM == DIM_PAD:
        k = tl.load(k_ptrs)
    else:
        k = tl.load(k_ptrs, mask=(dim < DIM)[:, None], other=0.0)
    if INTERPRETED:
        # numpy's fp32 product rounds a row differently in tiles of different sizes.
        qk = tl.dot(widen(q).to(tl.float64), widen(k).to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    else:
        qk = tl.dot(q, k.to(q.dtype))
    if CAUSAL:
        qk = tl.where(slot[None, :] <= last_slot[:, None], qk, float("nan"))
    return tl.max(qk, axis=1)  # It ignores NaNs, unless the row has nothing else.
