"""Q-major attention for Hopper, in Gluon, over the records that `_attend_plan_tiles` wrote.

The kernel is persistent and warp-specialized. A producer warp group loads KV blocks into a ring of
shared-memory buffers, and widens fp8 on the way. One or two consumer warp groups each own 64 of the tile's
rows, and skip the blocks that none of their tokens chose. While one consumer computes a softmax, the other
uses the tensor cores. As in `q_major`, a NaN makes the program repeat its tiles one token at a time.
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
from .sm90 import MEMORY, MMA, OPERAND, ROW, SHARED, as_words, mma, widened
from .softmax import M_INIT, initial_sum, online_softmax, store_result, to_fp16
from .tensors import (
    DIM,
    ROWS,
    Cache,
    Heads,
    Offsets,
    Partials,
    cache_views,
    head_ptrs,
    kernel,
    lse_ptrs,
    partials_view,
)
from .tiles import HEADER, RECORD

STAGES = tl.constexpr(3)
"""Blocks in the ring, each a buffer of keys and one of values."""
CONSUMER_REGISTERS = tl.constexpr(192)
"""For each consumer thread. The producer gets the rest."""
PRODUCER_THREADS = tl.constexpr(128)


class Work(NamedTuple):
    """One KV head's work. An item is one split of one tile."""

    records_ptr: tl.tensor
    items: tl.tensor
    splits: tl.tensor
    only_token: tl.tensor  # The one token of each tile to compute, or -1 for all.


class Item(NamedTuple):
    list_ptr: tl.tensor
    first: tl.tensor
    count: tl.tensor  # The tile's tokens, or 0 if it has no such split.
    split: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    invalid: tl.tensor  # A bit for each token whose result must be NaN.


class Ring(NamedTuple):
    buffers: tl.tensor
    full: tl.tensor
    empty: tl.tensor


class Layer(NamedTuple):
    """What a consumer reads and writes in global memory, and the scales."""

    queries: Heads
    out: Heads
    partials: Partials
    qk_scale: tl.tensor
    v_scale: tl.tensor


@gluon.jit
def _item(work: Work, number: tl.tensor) -> Item:
    record, split = work.records_ptr + number // work.splits * RECORD, number % work.splits
    first = gl.load(record)
    count = gl.load(record + 1)
    list_len = gl.load(record + 2)
    splits = gl.load(record + 3)
    count = gl.where(split < splits, count, 0)
    list_len, splits = gl.where(split < splits, list_len, 0), gl.maximum(splits, 1)
    begin, end = split * list_len // splits, (split + 1) * list_len // splits
    return Item(record + HEADER, first, count, split, begin, end, gl.load(record + 4))


@gluon.jit
def _list_entry(work: Work, item: Item, index: tl.tensor) -> tl.tuple:
    """The entry's page, and how many of its keys to load: none past the item's end."""
    page = gl.load(item.list_ptr + 2 * index, mask=index < item.end, other=0)
    packed = gl.load(item.list_ptr + 2 * index + 1, mask=index < item.end, other=0)
    tokens = gl.where(work.only_token < 0, item.count, work.only_token + 1)
    return page, gl.where(index < item.end, (packed >> 16) + tokens, 0)


@gluon.jit
def _block_ptrs(cache: Cache, entry: tl.tuple, COLUMNS: tl.constexpr, LOADS: tl.constexpr) -> tl.tuple:
    """Pointers to a block, and the mask of its readable keys."""
    key = gl.arange(0, BLOCK, gl.SliceLayout(1, LOADS))[:, None]
    within = key.to(tl.int64) * cache.stride_slot + gl.arange(0, COLUMNS, gl.SliceLayout(0, LOADS))[None, :]
    return cache.ptr + entry[0].to(tl.int64) * cache.stride_page + within, key < entry[1]


@gluon.jit
def _wait_empty(ring: Ring, step: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    buffer = step % STAGES * 2 + WHICH
    mbarrier.wait(ring.empty.index(buffer), step // STAGES & 1 ^ 1)
    return buffer


@gluon.jit
def _produce(work: Work, ring: Ring, caches: tl.tuple) -> None:
    LOADS: tl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    step = 0
    for number in range(gl.program_id(0), work.items, gl.num_programs(0)):
        item = _item(work, number)
        for index in range(item.begin, item.end):
            entry = _list_entry(work, item, index)
            for which in gl.static_range(2):
                ptrs, readable = _block_ptrs(caches[which], entry, DIM, LOADS)
                buffer = _wait_empty(ring, step, which)
                copy_to_shared(ring.buffers.index(buffer), ptrs, mask=readable)
                async_copy.mbarrier_arrive(ring.full.index(buffer), increment_count=False)
            step += 1


@gluon.jit
def _load_words(cache: Cache, entry: tl.tuple) -> tl.tensor:
    """Load an fp8 block as packed int32 words, in a layout that avoids bank conflicts."""
    LOADS: tl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    ptrs, readable = _block_ptrs(as_words(cache), entry, DIM // 4, LOADS)
    return gl.load(ptrs, mask=readable, other=0, cache_modifier=".cg")


@gluon.jit
def _store_widened(ring: Ring, step: tl.tensor, words: tl.tensor, WHICH: tl.constexpr) -> None:
    buffer = _wait_empty(ring, step, WHICH)
    ring.buffers.index(buffer).store(widened(words, tl.float8e4nv))
    barrier()  # The consumers do the fence. Here it would wait for the loads in flight.
    mbarrier.arrive(ring.full.index(buffer), count=PRODUCER_THREADS)


@gluon.jit
def _produce_fp8(work: Work, ring: Ring, caches: tl.tuple) -> None:
    step = 0
    for number in range(gl.program_id(0), work.items, gl.num_programs(0)):
        item = _item(work, number)
        entry = _list_entry(work, item, item.begin)
        keys, values = _load_words(caches[0], entry), _load_words(caches[1], entry)
        for index in range(item.begin, item.end):
            entry = _list_entry(work, item, index + 1)
            _store_widened(ring, step, keys, 0)
            keys = _load_words(caches[0], entry)
            _store_widened(ring, step, values, 1)
            values = _load_words(caches[1], entry)
            step += 1


@gluon.jit
def _wait_full(ring: Ring, step: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    buffer = step % STAGES * 2 + WHICH
    mbarrier.wait(ring.full.index(buffer), step // STAGES & 1)
    return buffer


@gluon.jit
def _release(ring: Ring, buffer: tl.tensor) -> None:
    barrier()
    mbarrier.arrive(ring.empty.index(buffer), count=1)


@gluon.jit
def _rows(work: Work, layer: Layer, item: Item, row: tl.tensor, GROUP_PAD: tl.constexpr) -> tl.tuple:
    """Each row's token and head, and whether its result is wanted."""
    tile_token, head = row // GROUP_PAD, row % GROUP_PAD
    wanted = tile_token == gl.where(work.only_token < 0, tile_token, work.only_token)
    return item.first + tile_token, head, (tile_token < item.count) & (head < layer.out.group) & wanted


@gluon.jit
def _load_queries(layer: Layer, rows: tl.tuple, dim: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Fill the shared buffer `q`. Returns each row's softmax scale in base 2."""
    token, head, mask = rows
    loaded = gl.load(head_ptrs(layer.queries, token, head, dim), mask=mask[:, None], other=0.0)
    scale = gl.zeros([ROWS], tl.float32, ROW) + layer.qk_scale
    barrier()  # The last item's result has been read out of `q`.
    if loaded.dtype != q.dtype:
        in_range, inverse = to_fp16(loaded)
        q.store(in_range)
        scale *= gl.convert_layout(inverse, ROW)
    else:
        q.store(loaded)
    barrier()
    return scale


@gluon.jit
def _attend_blocks(ring: Ring, step: tl.tensor, item: Item, rows: tl.tuple) -> tl.tuple:
    """Take the item's blocks from the ring. Returns each row's `acc`, `m_i` and `l_i`, and the next step.

    `rows` has the queries' buffer, each row's scale and token in the tile, and the mask of the wanted tokens.
    """
    q, scale, tile_token, wanted = rows
    key, zeros = gl.arange(0, BLOCK, gl.SliceLayout(0, MMA)), gl.zeros([ROWS, DIM], tl.float32, MMA)
    acc, m_i = zeros, gl.full([ROWS], M_INIT, tl.float32, ROW)
    l_i = initial_sum(item.invalid >> tile_token & 1 != 0)
    next_packed = gl.load(item.list_ptr + 2 * item.begin + 1, mask=item.begin < item.end, other=0)
    for index in range(item.begin, item.end):
        packed = next_packed
        next_packed = gl.load(item.list_ptr + 2 * index + 3, mask=index + 1 < item.end, other=0)
        buffer = _wait_full(ring, step, 0)
        if packed & wanted != 0:
            hopper.fence_async_shared()
            qk = mma(q, ring.buffers.index(buffer).permute((1, 0)), zeros, False)
            _release(ring, buffer)
            if packed >> 16 < BLOCK - 1:
                # Only bits 1 and 2 of `key` vary by lane. The rest need no register.
                last = ((packed >> 16) + tile_token)[:, None] - (key & 6)[None, :]
                qk = gl.where((key & ~6)[None, :] <= last, qk, float("-inf"))
            p, alpha, m_i, l_i = online_softmax(qk, scale, packed >> tile_token & 1 != 0, m_i, l_i)
            p_operand, acc = gl.convert_layout(p.to(q.dtype), OPERAND), acc * alpha[:, None]
            _wait_full(ring, step, 1)
            hopper.fence_async_shared()
            acc = mma(p_operand, ring.buffers.index(buffer + 1), acc, True)
        else:
            _release(ring, buffer)
            _wait_full(ring, step, 1)
        _release(ring, buffer + 1)
        step += 1
    return acc, m_i, l_i, step


@gluon.jit
def _in_memory_layout(result: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Convert the result's layout through the queries' buffer, which is free by now."""
    q.store(result.to(q.dtype, bitcast=True))
    barrier()
    return q.load(MEMORY).to(result.dtype, bitcast=True)


@gluon.jit
def _consume(
    work: Work, ring: Ring, layer: Layer, shared: tl.tuple, FIRST_ROW: tl.constexpr, GROUP_PAD: tl.constexpr
) -> None:
    """The queries stay in shared memory. In registers, ptxas 12.9 wrongly overwrites them with `p`."""
    q, nan_probes = shared[0].index(FIRST_ROW // ROWS), shared[1].index(FIRST_ROW // ROWS)
    OWN_TOKENS: tl.constexpr = (2 ** min(ROWS // GROUP_PAD, 16) - 1) << FIRST_ROW // GROUP_PAD
    DTYPE: tl.constexpr = layer.queries.ptr.dtype.element_ty
    row = FIRST_ROW + gl.arange(0, ROWS, ROW)
    stored_row = FIRST_ROW + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))
    dim, tile_token = gl.arange(0, DIM, gl.SliceLayout(0, MEMORY)), gl.minimum(row // GROUP_PAD, 15)
    wanted = OWN_TOKENS & gl.where(work.only_token < 0, -1, 1 << gl.maximum(work.only_token, 0))
    step, nan_probe = 0, gl.zeros([ROWS], tl.float32, ROW)
    for number in range(gl.program_id(0), work.items, gl.num_programs(0)):
        item = _item(work, number)
        if item.count > 0:
            scale = _load_queries(layer, _rows(work, layer, item, stored_row, GROUP_PAD), dim, q)
            acc, m_i, l_i, step = _attend_blocks(ring, step, item, (q, scale, tile_token, wanted))
            nan_probe += gl.sum(acc * 0.0, axis=1)
            result = (acc * gl.where(l_i == 0, 0.0, layer.v_scale / l_i)[:, None]).to(DTYPE)
            token, head, mask = _rows(work, layer, item, stored_row, GROUP_PAD)
            stored = _in_memory_layout(result, q)
            store_result(stored, layer.out, layer.partials, item.split, (token, head, dim), mask)
            lse_token, lse_head, lse_mask = _rows(work, layer, item, row, GROUP_PAD)
            lse = lse_ptrs(layer.partials, lse_token, item.split - 1, lse_head)
            gl.store(lse, m_i + gl.log2(l_i), mask=lse_mask)
    nan_probes.store(nan_probe)


@kernel(gluon.jit)
def _attend_q_major_sm90(
    query_ptr: tl.tensor,
    key_pages_ptr: tl.tensor,
    value_pages_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    qk_scale: tl.tensor,
    v_scale: tl.tensor,
    q_strides: tl.tuple,
    cache_strides: tl.tuple,
    out_strides: tl.tuple,
    first_token: tl.tensor,
    end_token: tl.tensor,
    offsets: Offsets,
    num_partials: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    FP8: tl.constexpr = key_pages_ptr.dtype.element_ty == tl.float8e4nv
    DTYPE: tl.constexpr = tl.float16 if FP8 else key_pages_ptr.dtype.element_ty
    CONSUMERS: tl.constexpr = (BLOCK_Q * GROUP_PAD + ROWS - 1) // ROWS
    kv_head = gl.program_id(2)
    queries, out = Heads(query_ptr, GROUP, *q_strides), Heads(out_ptr, GROUP, *out_strides)
    caches = cache_views(key_pages_ptr, value_pages_ptr, cache_strides, PAGE_STRIDES)
    partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, out)
    layer = Layer(queries, out, partials, qk_scale, v_scale)
    records_ptr = (scratch_ptr + offsets.records).to(tl.pointer_type(tl.int32)) + kv_head * tiles * RECORD
    ring = Ring(
        gl.allocate_shared_memory(DTYPE, [2 * STAGES, BLOCK, DIM], SHARED),
        gl.allocate_shared_memory(tl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(tl.int64, [2 * STAGES, 1], mbarrier.MBarrierLayout()),
    )
    nan_probes = gl.allocate_shared_memory(
        tl.float32, [CONSUMERS, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    shared = (gl.allocate_shared_memory(DTYPE, [CONSUMERS, ROWS, DIM], SHARED), nan_probes)
    wait_for_inputs(USE_PDL)
    only_token, retry_tokens = gl.to_tensor(-1), gl.to_tensor(0)
    while only_token < retry_tokens:
        for buffer in gl.static_range(2 * STAGES):
            mbarrier.init(ring.full.index(buffer), count=PRODUCER_THREADS)
            mbarrier.init(ring.empty.index(buffer), count=CONSUMERS)
        work = Work(records_ptr, tiles * splits, splits, only_token)
        gl.warp_specialize(
            [
                (_produce_fp8 if FP8 else _produce, (work, ring, caches)),
                (_consume, (work, ring, layer, shared, 0, GROUP_PAD)),
                (_consume, (work, ring, layer, shared, ROWS, GROUP_PAD)),
            ][: 1 + CONSUMERS],
            [4, 4][:CONSUMERS],
            [CONSUMER_REGISTERS, CONSUMER_REGISTERS][:CONSUMERS],
        )
        for buffer in gl.static_range(2 * STAGES):
            mbarrier.invalidate(ring.full.index(buffer))
            mbarrier.invalidate(ring.empty.index(buffer))
        for consumer in gl.static_range(CONSUMERS if BLOCK_Q > 1 else 0):
            nan_probe = gl.sum(nan_probes.index(consumer).load(gl.BlockedLayout([2], [32], [4], [0])), axis=0)
            retry_tokens = gl.where(nan_probe == nan_probe, retry_tokens, BLOCK_Q)
        only_token += 1
