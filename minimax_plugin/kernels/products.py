"""A tile of queries against one page of keys. `hopper_prefill.py` must give the same bits.

`query_source` and `key_source` are bundles of the scorer's arguments: a pointer and its strides.
"""

import triton
import triton.language as tl

from .device import INTERPRETED, widen
from .shares import BLOCK


@triton.jit
def load_queries(
    query_source: tl.tuple,
    row: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    query, token_stride, head_stride, dim_stride = query_source
    dim = tl.arange(0, DEPTH)
    query += ((row // HEADS).to(tl.int64) * token_stride + (row % HEADS).to(tl.int64) * head_stride)[:, None]
    return tl.load(query + dim[None, :] * dim_stride, mask=real[:, None] & (dim < DIM)[None, :], other=0.0)


@triton.jit
def best_products(
    queries: tl.tensor,
    key_source: tl.tuple,
    page: tl.tensor,
    last_seen: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Each query's largest product with the page's keys: with `CAUSAL`, those up to its slot `last_seen`."""
    DEPTH: tl.constexpr = queries.shape[1]
    keys, page_stride, slot_stride, dim_stride, pages = key_source
    dim = tl.arange(0, DEPTH)
    slot = tl.arange(0, BLOCK)
    keys += slot[None, :].to(tl.int64) * slot_stride + dim[:, None].to(tl.int64) * dim_stride
    keys += tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64) * page_stride
    if DIM == DEPTH:
        page_keys = tl.load(keys)
    else:
        page_keys = tl.load(keys, mask=(dim < DIM)[:, None], other=0.0)
    if INTERPRETED:
        # numpy's fp32 product rounds a row differently in tiles of different sizes.
        exact = tl.dot(widen(queries).to(tl.float64), widen(page_keys).to(tl.float64), out_dtype=tl.float64)
        products = exact.to(tl.float32)
    else:
        products = tl.dot(queries, page_keys.to(queries.dtype))
    if CAUSAL:
        products = tl.where(slot[None, :] <= last_seen[:, None], products, float("nan"))
    return tl.max(products, axis=1)  # Passes over NaNs, unless there is nothing else.
