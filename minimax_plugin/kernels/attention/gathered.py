"""One block against a list of tokens that chose it. It lies before their own, so nothing needs a mask."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..common.device import prefetch_to_l2
from ..common.gluon import barrier
from ..common.paging import BLOCK
from .sm90 import MEMORY, MMA, OPERAND, ROW, ROWS, SHARED, product
from .tensors import DIM, Cache, Heads, Scratch, dot, head_ptrs, lse_ptrs, narrow, partial_rows, slot_ptrs

SLOT_RANGE = tl.constexpr(64)
"""A listed choice is its token within the request times this, plus its slot."""


class Gathered(NamedTuple):
    list_ptr: tl.tensor
    count: tl.tensor
    begin: tl.tensor  # The request's first token.
    page: tl.tensor
    next_page: tl.tensor
    queries: Heads
    key_pages: Cache
    value_pages: Cache
    scratch: Scratch
    qk_scale: tl.tensor
    v_scale: tl.tensor


@triton.jit
def _choices(
    job: Gathered, first: tl.tensor, row: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Each row's, from this place in the list on, or -1."""
    listed = first + row // WIDTH
    return tl.load(job.list_ptr + listed, mask=(listed < job.count) & (row % WIDTH < GROUP), other=-1)


@triton.jit
def _queries(
    job: Gathered, choice: tl.tensor, head: tl.tensor, dim: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    ptrs = head_ptrs(job.queries, job.begin + choice // SLOT_RANGE, head, dim, GROUP)
    return tl.load(ptrs, mask=(choice >= 0)[:, None], other=0.0)


@triton.jit
def _softmax(
    job: Gathered, qk: tl.tensor, choice: tl.tensor, head: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """Stores each row's log-sum-exp. Returns the weights, and the factor for their weighted values."""
    top = tl.max(qk, axis=1) * job.qk_scale
    weights = tl.exp2(qk * job.qk_scale - top[:, None])
    total = tl.sum(weights, axis=1)
    lse = lse_ptrs(job.scratch, job.begin + choice // SLOT_RANGE, choice % SLOT_RANGE, head, GROUP)
    tl.store(lse, top + tl.log2(total), mask=choice >= 0)
    return weights, (job.v_scale / total)[:, None]


@triton.jit
def _store(
    job: Gathered, result: tl.tensor, choice: tl.tensor, head: tl.tensor, dim: tl.tensor, GROUP: tl.constexpr
) -> None:
    rows = partial_rows(job.scratch, job.begin + choice // SLOT_RANGE, choice % SLOT_RANGE, head, GROUP)
    tl.store(rows[:, None] + dim[None, :], result, mask=(choice >= 0)[:, None])


@triton.jit
def attend(job: Gathered, GROUP: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, slot, dim = tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, DIM)
    k = tl.load(slot_ptrs(job.key_pages, job.page, job.page * 0, slot, dim))
    v = tl.load(slot_ptrs(job.value_pages, job.page, job.page * 0, slot, dim))
    for first in range(0, job.count, ROWS // WIDTH):
        choice = _choices(job, first, row, GROUP, WIDTH)
        q = _queries(job, choice, row % WIDTH, dim, GROUP)
        weights, factor = _softmax(
            job, dot(q, k.T, tl.zeros([ROWS, BLOCK], tl.float32)), choice, row % WIDTH, GROUP
        )
        acc = dot(narrow(weights, q.dtype), v, tl.zeros([ROWS, DIM], tl.float32))
        _store(job, narrow(acc * factor, q.dtype), choice, row % WIDTH, dim, GROUP)


@gluon.jit
def _prefetch(cache: Cache, page: tl.tensor) -> None:
    """Into L2. Where one block was handed over, the next most likely was too."""
    LINE: tl.constexpr = 1024 // cache.ptr.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = gl.BlockedLayout([1, DIM // LINE], [32, 1], [4, 1], [1, 0])
    slot, dim = (
        gl.arange(0, BLOCK, gl.SliceLayout(1, LINES)),
        gl.arange(0, DIM // LINE, gl.SliceLayout(0, LINES)) * LINE,
    )
    ptrs = slot_ptrs(cache, page, page * 0, slot, dim).to(tl.int64)
    prefetch_to_l2(ptrs)


@gluon.jit
def attend_sm90(job: Gathered, GROUP: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """The queries come a turn ahead, into registers.

    Triton would put them in shared memory, whose fence waits for the last turn's stores.
    """
    STEP: tl.constexpr = ROWS // WIDTH
    DTYPE: tl.constexpr = job.queries.ptr.dtype.element_ty
    row, slot = gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY)), gl.arange(0, BLOCK, gl.SliceLayout(1, MEMORY))
    dim, summed_row = gl.arange(0, DIM, gl.SliceLayout(0, MEMORY)), gl.arange(0, ROWS, ROW)
    choice, next_choice = _choices(job, 0, row, GROUP, WIDTH), _choices(job, STEP, row, GROUP, WIDTH)
    k = gl.load(slot_ptrs(job.key_pages, job.page, job.page * 0, slot, dim))
    v = gl.load(slot_ptrs(job.value_pages, job.page, job.page * 0, slot, dim))
    upcoming = _queries(job, choice, row % WIDTH, dim, GROUP)
    keys = gl.allocate_shared_memory(DTYPE, [BLOCK, DIM], SHARED, k.to(DTYPE))
    values = gl.allocate_shared_memory(DTYPE, [BLOCK, DIM], SHARED, v.to(DTYPE))
    hopper.fence_async_shared()
    barrier()
    _prefetch(job.key_pages, job.next_page)
    _prefetch(job.value_pages, job.next_page)
    unset = gl.zeros([ROWS, DIM], tl.float32, MMA)
    for first in range(0, job.count, STEP):
        q, summed_choice = (
            gl.convert_layout(upcoming, OPERAND),
            _choices(job, first, summed_row, GROUP, WIDTH),
        )
        upcoming = _queries(job, next_choice, row % WIDTH, dim, GROUP)
        later_choice = _choices(job, first + 2 * STEP, row, GROUP, WIDTH)
        qk = product(q, keys.permute((1, 0)), unset, False)
        weights, factor = _softmax(job, qk, summed_choice, summed_row % WIDTH, GROUP)
        acc = product(gl.convert_layout(weights.to(DTYPE), OPERAND), values, unset, False)
        _store(job, gl.convert_layout((acc * factor).to(DTYPE), MEMORY), choice, row % WIDTH, dim, GROUP)
        choice, next_choice = next_choice, later_choice
