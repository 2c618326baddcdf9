"""The kv-major kernel for Hopper: the same scheduling, compiled as Gluon, with warp-group MMAs."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ..common.device import prefetch_to_l2
from ..common.gluon import barrier
from ..common.paging import BLOCK
from . import kv_major
from .gather import GatherJob, block_softmax, load_entries, load_queries, store_partials
from .sm90 import MEMORY, MMA, OPERAND, ROW, SHARED, mma
from .tensors import DIM, ROWS, Cache, kernel, slot_ptrs


@gluon.jit
def arange(COUNT: tl.constexpr) -> tl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([max(COUNT // 128, 1)], [32], [4], [0]))


@gluon.jit
def _prefetch(cache: Cache, page: tl.tensor) -> None:
    """Prefetch a page into L2. If one block overflowed, the next one most likely did too."""
    LINE: tl.constexpr = 1024 // cache.ptr.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = gl.BlockedLayout([1, DIM // LINE], [32, 1], [4, 1], [1, 0])
    slot = gl.arange(0, BLOCK, gl.SliceLayout(1, LINES))
    dim = gl.arange(0, DIM // LINE, gl.SliceLayout(0, LINES)) * LINE
    prefetch_to_l2(slot_ptrs(cache, page, page * 0, slot, dim).to(tl.int64))


@gluon.jit
def attend(job: GatherJob, GROUP_PAD: tl.constexpr) -> None:
    """`gather.attend`, with the queries loaded one iteration ahead, into registers.

    Triton would put them in shared memory, whose fence waits for the previous iteration's stores.
    """
    STEP: tl.constexpr = ROWS // GROUP_PAD
    DTYPE: tl.constexpr = job.queries.ptr.dtype.element_ty
    row, slot = gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY)), gl.arange(0, BLOCK, gl.SliceLayout(1, MEMORY))
    dim, acc_row = gl.arange(0, DIM, gl.SliceLayout(0, MEMORY)), gl.arange(0, ROWS, ROW)
    entry = load_entries(job, 0, row, GROUP_PAD)
    next_entry = load_entries(job, STEP, row, GROUP_PAD)
    k = gl.load(slot_ptrs(job.caches[0], job.page, job.page * 0, slot, dim))
    v = gl.load(slot_ptrs(job.caches[1], job.page, job.page * 0, slot, dim))
    next_q = load_queries(job, entry, row % GROUP_PAD, dim)
    keys = gl.allocate_shared_memory(DTYPE, [BLOCK, DIM], SHARED, k.to(DTYPE))
    values = gl.allocate_shared_memory(DTYPE, [BLOCK, DIM], SHARED, v.to(DTYPE))
    hopper.fence_async_shared()
    barrier()
    _prefetch(job.caches[0], job.next_page)
    _prefetch(job.caches[1], job.next_page)
    unset = gl.zeros([ROWS, DIM], tl.float32, MMA)
    for first in range(0, job.count, STEP):
        q = gl.convert_layout(next_q, OPERAND)
        acc_entry = load_entries(job, first, acc_row, GROUP_PAD)
        next_q = load_queries(job, next_entry, row % GROUP_PAD, dim)
        later_entry = load_entries(job, first + 2 * STEP, row, GROUP_PAD)
        qk = mma(q, keys.permute((1, 0)), unset, False)
        p, factor = block_softmax(job, qk, acc_entry, acc_row % GROUP_PAD)
        acc = mma(gl.convert_layout(p.to(DTYPE), OPERAND), values, unset, False)
        result = gl.convert_layout((acc * factor).to(DTYPE), MEMORY)
        store_partials(job, result, entry, row % GROUP_PAD, dim)
        entry, next_entry = next_entry, later_entry


KERNEL = kernel(gluon.jit)(kv_major.KERNEL.fn)
