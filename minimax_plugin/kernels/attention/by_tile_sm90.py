"""`by_tile` for Hopper, in Gluon, over the records that `_attend_plan` wrote.

A program stays on its SM and takes tiles in turn. One warp group fetches their blocks into a ring of buffers,
and widens fp8 on the way. Each of one or two others has 64 of the tile's rows, and passes over the blocks
that none of its own tokens chose. While one of them takes a softmax, the other has the tensor cores.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..common.device import wait_for_inputs
from ..common.gluon import barrier, copy_to_shared
from ..common.paging import BLOCK
from .sm90 import MEMORY, MMA, OPERAND, ROW, ROWS, SHARED, as_words, product, widened
from .softmax import LOWEST, store_result, to_fp16, weigh
from .tensors import DIM, Cache, Heads, Scratch, cut_scratch, head_ptrs, lse_ptrs
from .tiles import HEADER, RECORD

STAGES = tl.constexpr(3)
"""Blocks in the ring, each a buffer of keys and one of values."""
REGISTERS = tl.constexpr(192)
"""For each thread that attends. Those that fetch have the rest."""
FETCHERS = tl.constexpr(128)


class Work(NamedTuple):
    """One KV head's. An item is one split of one tile."""

    records_ptr: tl.tensor
    items: tl.tensor
    splits: tl.tensor
    only: tl.tensor  # The one token of each tile that is served, or -1 for all.


class Item(NamedTuple):
    visits_ptr: tl.tensor
    first: tl.tensor
    count: tl.tensor  # No tokens, if there is no such split.
    split: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Ring(NamedTuple):
    buffers: tl.tensor
    filled: tl.tensor
    freed: tl.tensor


class Results(NamedTuple):
    out: Heads
    scratch: Scratch
    qk_scale: tl.tensor
    v_scale: tl.tensor


@gluon.jit
def _item(work: Work, number: tl.tensor) -> Item:
    record, split = work.records_ptr + number // work.splits * RECORD, number % work.splits
    first, count, visits, splits = (
        gl.load(record),
        gl.load(record + 1),
        gl.load(record + 2),
        gl.load(record + 3),
    )
    count = gl.where(split < splits, count, 0)
    visits, splits = gl.where(split < splits, visits, 0), gl.maximum(splits, 1)
    return Item(
        record + HEADER, first, count, split, split * visits // splits, (split + 1) * visits // splits
    )


@gluon.jit
def _visit(work: Work, item: Item, turn: tl.tensor) -> tl.tuple:
    """Its page, and how many of its keys a token that is served may see. None, past the item's end."""
    page = gl.load(item.visits_ptr + 2 * turn, mask=turn < item.end, other=0)
    mark = gl.load(item.visits_ptr + 2 * turn + 1, mask=turn < item.end, other=0)
    return page, gl.where(
        turn < item.end, (mark >> 16) + gl.where(work.only < 0, item.count, work.only + 1), 0
    )


@gluon.jit
def _block(cache: Cache, visit: tl.tuple, COLUMNS: tl.constexpr, LOADS: tl.constexpr) -> tl.tuple:
    """Pointers to a block, and the mask of its readable keys."""
    key = gl.arange(0, BLOCK, gl.SliceLayout(1, LOADS))[:, None]
    within = key.to(tl.int64) * cache.stride_slot + gl.arange(0, COLUMNS, gl.SliceLayout(0, LOADS))[None, :]
    return cache.ptr + visit[0].to(tl.int64) * cache.stride_page + within, key < visit[1]


@gluon.jit
def _when_free(ring: Ring, step: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    buffer = step % STAGES * 2 + WHICH
    mbarrier.wait(ring.freed.index(buffer), step // STAGES & 1 ^ 1)
    return buffer


@gluon.jit
def _fetch(work: Work, ring: Ring, caches: tl.tuple) -> None:
    LOADS: tl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    step = 0
    for number in range(gl.program_id(0), work.items, gl.num_programs(0)):
        item = _item(work, number)
        for turn in range(item.begin, item.end):
            visit = _visit(work, item, turn)
            for which in gl.static_range(2):
                ptrs, readable = _block(caches[which], visit, DIM, LOADS)
                buffer = _when_free(ring, step, which)
                copy_to_shared(ring.buffers.index(buffer), ptrs, mask=readable)
                async_copy.mbarrier_arrive(ring.filled.index(buffer), increment_count=False)
            step += 1


@gluon.jit
def _load_words(cache: Cache, visit: tl.tuple) -> tl.tensor:
    """The layout spares bank conflicts."""
    ptrs, readable = _block(
        as_words(cache), visit, DIM // 4, gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    )
    return gl.load(ptrs, mask=readable, other=0, cache_modifier=".cg")


@gluon.jit
def _store_widened(ring: Ring, step: tl.tensor, words: tl.tensor, WHICH: tl.constexpr) -> None:
    buffer = _when_free(ring, step, WHICH)
    ring.buffers.index(buffer).store(widened(words, tl.float8e4nv))
    barrier()  # The readers fence. Here it would wait for the loads that are under way.
    mbarrier.arrive(ring.filled.index(buffer), count=FETCHERS)


@gluon.jit
def _fetch_fp8(work: Work, ring: Ring, caches: tl.tuple) -> None:
    step = 0
    for number in range(gl.program_id(0), work.items, gl.num_programs(0)):
        item = _item(work, number)
        visit = _visit(work, item, item.begin)
        keys, values = _load_words(caches[0], visit), _load_words(caches[1], visit)
        for turn in range(item.begin, item.end):
            visit = _visit(work, item, turn + 1)
            _store_widened(ring, step, keys, 0)
            keys = _load_words(caches[0], visit)
            _store_widened(ring, step, values, 1)
            values = _load_words(caches[1], visit)
            step += 1


@gluon.jit
def _when_filled(ring: Ring, step: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    buffer = step % STAGES * 2 + WHICH
    mbarrier.wait(ring.filled.index(buffer), step // STAGES & 1)
    return buffer


@gluon.jit
def _free(ring: Ring, buffer: tl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.freed.index(buffer), count=1)


@gluon.jit
def _rows(work: Work, item: Item, row: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Each row's token and head, and whether it is served."""
    member, head = row // WIDTH, row % WIDTH
    ours = (member < item.count) & (head < GROUP) & (member == gl.where(work.only < 0, member, work.only))
    return item.first + member, head, ours


@gluon.jit
def _attend(
    work: Work,
    ring: Ring,
    queries: Heads,
    results: Results,
    shared: tl.tuple,
    FIRST_ROW: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The queries wait in shared memory. In registers, ptxas 12.9 writes the weights over them."""
    q, poisoned = shared[0].index(FIRST_ROW // ROWS), shared[1].index(FIRST_ROW // ROWS)
    MEMBERS: tl.constexpr = (2 ** min(ROWS // WIDTH, 16) - 1) << FIRST_ROW // WIDTH
    row, key = FIRST_ROW + gl.arange(0, ROWS, ROW), gl.arange(0, BLOCK, gl.SliceLayout(0, MMA))
    stored_row = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))
    dim, member = gl.arange(0, DIM, gl.SliceLayout(0, MEMORY)), gl.minimum(row // WIDTH, 15)
    wanted = MEMBERS & gl.where(work.only < 0, -1, 1 << gl.maximum(work.only, 0))
    zeros = gl.zeros([ROWS, DIM], tl.float32, MMA)
    step, poison = 0, gl.zeros([ROWS], tl.float32, ROW)
    for number in range(gl.program_id(0), work.items, gl.num_programs(0)):
        item = _item(work, number)
        if item.count > 0:
            token, head, ours = _rows(work, item, stored_row, GROUP, WIDTH)
            loaded = gl.load(head_ptrs(queries, token, head, dim, GROUP), mask=ours[:, None], other=0.0)
            scale = gl.zeros([ROWS], tl.float32, ROW) + results.qk_scale
            barrier()  # The last result has left.
            if loaded.dtype != q.dtype:
                in_range, inverse = to_fp16(loaded)
                q.store(in_range)
                scale *= gl.convert_layout(inverse, ROW)
            else:
                q.store(loaded)
            barrier()

            acc, top, total = (
                zeros,
                gl.full([ROWS], LOWEST, tl.float32, ROW),
                gl.zeros([ROWS], tl.float32, ROW),
            )
            upcoming = gl.load(item.visits_ptr + 2 * item.begin + 1, mask=item.begin < item.end, other=0)
            for turn in range(item.begin, item.end):
                mark = upcoming
                upcoming = gl.load(item.visits_ptr + 2 * turn + 3, mask=turn + 1 < item.end, other=0)
                buffer = _when_filled(ring, step, 0)
                if mark & wanted != 0:
                    hopper.fence_async_shared()
                    qk = product(q, ring.buffers.index(buffer).permute((1, 0)), zeros, False)
                    _free(ring, buffer)
                    if mark >> 16 < BLOCK - 1:
                        # Bits 1 and 2 of a key are its lane's. The rest is constant, and takes no register.
                        last = ((mark >> 16) + member)[:, None] - (key & 6)[None, :]
                        qk = gl.where((key & ~6)[None, :] <= last, qk, float("-inf"))
                    weights, shrink, top, total = weigh(qk, scale, mark >> member & 1 != 0, top, total)
                    narrow, acc = gl.convert_layout(weights.to(q.dtype), OPERAND), acc * shrink[:, None]
                    _when_filled(ring, step, 1)
                    hopper.fence_async_shared()
                    acc = product(narrow, ring.buffers.index(buffer + 1), acc, True)
                else:
                    _free(ring, buffer)
                    _when_filled(ring, step, 1)
                _free(ring, buffer + 1)
                step += 1

            poison += gl.sum(acc * 0.0, axis=1)
            result = (acc * gl.where(total == 0, 0.0, results.v_scale / total)[:, None]).to(loaded.dtype)
            token, head, ours = _rows(work, item, stored_row, GROUP, WIDTH)
            q.store(result.to(q.dtype, bitcast=True))
            barrier()
            stored = q.load(MEMORY).to(loaded.dtype, bitcast=True)
            store_result(stored, results.out, results.scratch, item.split, (token, head, dim), ours, GROUP)
            its_token, its_head, served = _rows(work, item, row, GROUP, WIDTH)
            lse = lse_ptrs(results.scratch, its_token, item.split - 1, its_head, GROUP)
            gl.store(lse, top + gl.log2(total), mask=served)
    poisoned.store(poison)


@gluon.jit(do_not_specialize=["first_token", "end_token", "slots", "tiles", "splits"])
def _attend_by_tile_sm90(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    qk_scale: tl.tensor,
    v_scale: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_head: tl.tensor,
    stride_v_page: tl.tensor,
    stride_v_head: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    lse_at: tl.tensor,
    partial_at: tl.tensor,
    slots: tl.tensor,
    records_at: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    TOKENS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    FP8: tl.constexpr = k_ptr.dtype.element_ty == tl.float8e4nv
    TEAMS: tl.constexpr = (TOKENS * WIDTH + ROWS - 1) // ROWS
    kv_head = gl.program_id(2)
    queries = Heads(q_ptr, stride_q_token, stride_q_head, stride_q_dim)
    caches = (
        Cache(k_ptr + kv_head.to(tl.int64) * stride_k_head, stride_k_page, PAGE_STRIDES[0], 1),
        Cache(v_ptr + kv_head.to(tl.int64) * stride_v_head, stride_v_page, PAGE_STRIDES[2], 1),
    )
    results = Results(
        Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim),
        cut_scratch(
            scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), out_ptr.dtype.element_ty
        ),
        qk_scale,
        v_scale,
    )
    records_ptr = (scratch_ptr + records_at).to(tl.pointer_type(tl.int32)) + kv_head * tiles * RECORD
    ring = Ring(
        gl.allocate_shared_memory(
            tl.float16 if FP8 else k_ptr.dtype.element_ty, [2 * STAGES, BLOCK, DIM], SHARED
        ),
        gl.allocate_shared_memory(tl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(tl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout()),
    )
    poisoned = gl.allocate_shared_memory(tl.float32, [TEAMS, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = (gl.allocate_shared_memory(ring.buffers.dtype, [TEAMS, ROWS, DIM], SHARED), poisoned)
    wait_for_inputs(USE_PDL)
    only, again = gl.to_tensor(-1), gl.to_tensor(0)
    while only < again:
        for buffer in gl.static_range(2 * STAGES):
            mbarrier.init(ring.filled.index(buffer), count=FETCHERS)
            mbarrier.init(ring.freed.index(buffer), count=TEAMS)
        work = Work(records_ptr, tiles * splits, splits, only)
        if TEAMS == 1:
            gl.warp_specialize(
                [
                    (_fetch_fp8 if FP8 else _fetch, (work, ring, caches)),
                    (_attend, (work, ring, queries, results, shared, 0, GROUP, WIDTH)),
                ],
                [4],
                [REGISTERS],
            )
        else:
            gl.warp_specialize(
                [
                    (_fetch_fp8 if FP8 else _fetch, (work, ring, caches)),
                    (_attend, (work, ring, queries, results, shared, 0, GROUP, WIDTH)),
                    (_attend, (work, ring, queries, results, shared, ROWS, GROUP, WIDTH)),
                ],
                [4, 4],
                [REGISTERS, REGISTERS],
            )
        for buffer in gl.static_range(2 * STAGES):
            mbarrier.invalidate(ring.filled.index(buffer))
            mbarrier.invalidate(ring.freed.index(buffer))
        for team in gl.static_range(TEAMS if TOKENS > 1 else 0):
            poison = gl.sum(poisoned.index(team).load(gl.BlockedLayout([2], [32], [4], [0])), axis=0)
            again = gl.where(poison == poison, again, TOKENS)
        only += 1
