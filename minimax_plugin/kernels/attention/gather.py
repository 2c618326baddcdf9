"""Attend one KV block against a list of tokens that chose it.

The block lies wholly before those tokens, so no causal mask is needed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.device import narrow
from ..common.paging import BLOCK
from .tensors import DIM, ROWS, Heads, Partials, dot, head_ptrs, lse_ptrs, partial_rows, slot_ptrs

SLOT_RANGE = tl.constexpr(64)
"""A list entry is the token's index within its request times this, plus the block's slot in its ids."""


class GatherJob(NamedTuple):
    list_ptr: tl.tensor
    count: tl.tensor
    begin: tl.tensor  # The request's first token.
    page: tl.tensor
    next_page: tl.tensor
    queries: Heads
    caches: tl.tuple  # The keys and the values.
    partials: Partials
    qk_scale: tl.tensor
    v_scale: tl.tensor


@triton.jit
def load_entries(job: GatherJob, first: tl.tensor, row: tl.tensor, GROUP_PAD: tl.constexpr) -> tl.tensor:
    """Each row's list entry, starting at entry `first`, or -1 for an unused row."""
    listed = first + row // GROUP_PAD
    used = (listed < job.count) & (row % GROUP_PAD < job.queries.group)
    return tl.load(job.list_ptr + listed, mask=used, other=-1)


@triton.jit
def load_queries(job: GatherJob, entry: tl.tensor, head: tl.tensor, dim: tl.tensor) -> tl.tensor:
    ptrs = head_ptrs(job.queries, job.begin + entry // SLOT_RANGE, head, dim)
    return tl.load(ptrs, mask=(entry >= 0)[:, None], other=0.0)


@triton.jit
def block_softmax(job: GatherJob, qk: tl.tensor, entry: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Stores each row's log-sum-exp. Returns the weights `p`, and the factor that normalizes `p @ v`."""
    m_i = tl.max(qk, axis=1) * job.qk_scale
    p = tl.exp2(qk * job.qk_scale - m_i[:, None])
    l_i = tl.sum(p, axis=1)
    lse = lse_ptrs(job.partials, job.begin + entry // SLOT_RANGE, entry % SLOT_RANGE, head)
    tl.store(lse, m_i + tl.log2(l_i), mask=entry >= 0)
    return p, (job.v_scale / l_i)[:, None]


@triton.jit
def store_partials(
    job: GatherJob, result: tl.tensor, entry: tl.tensor, head: tl.tensor, dim: tl.tensor
) -> None:
    rows = partial_rows(job.partials, job.begin + entry // SLOT_RANGE, entry % SLOT_RANGE, head)
    tl.store(rows[:, None] + dim[None, :], result, mask=(entry >= 0)[:, None])


@triton.jit
def attend(job: GatherJob, GROUP_PAD: tl.constexpr) -> None:
    row, slot, dim = tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, DIM)
    k = tl.load(slot_ptrs(job.caches[0], job.page, job.page * 0, slot, dim))
    v = tl.load(slot_ptrs(job.caches[1], job.page, job.page * 0, slot, dim))
    for first in range(0, job.count, ROWS // GROUP_PAD):
        entry = load_entries(job, first, row, GROUP_PAD)
        q = load_queries(job, entry, row % GROUP_PAD, dim)
        qk = dot(q, k.T, tl.zeros([ROWS, BLOCK], tl.float32))
        p, factor = block_softmax(job, qk, entry, row % GROUP_PAD)
        acc = dot(narrow(p, q.dtype), v, tl.zeros([ROWS, DIM], tl.float32))
        store_partials(job, narrow(acc * factor, q.dtype), entry, row % GROUP_PAD, dim)
