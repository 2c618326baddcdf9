"""Split-KV decode for Hopper, in Gluon.

A program takes some of one token's blocks, and each warp a slice of each block's keys. The kernel is short,
so the latency of its dependent loads sets its time. Keys and values go from global memory straight into the
MMA's registers, and the warps synchronize only once, at the end. A thread loads 16 contiguous bytes, which
are not the dimensions that the MMA expects that thread to hold. So the head dimension is permuted to match,
which moves no data.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..common.device import wait_for_inputs
from ..common.paging import (
    BLOCK,
    LANES,
    Batch,
    BlockTable,
    TableRows,
    Vector,
    checked_row,
    find_token,
    load_pages,
    request_tokens,
    visible_blocks,
)
from .block_list import is_repeat
from .sm90 import as_words, widened
from .softmax import M_INIT, initial_sum, to_fp16
from .tensors import (
    DIM,
    Cache,
    Heads,
    Offsets,
    cache_views,
    head_ptrs,
    kernel,
    lse_ptrs,
    partial_rows,
    partials_view,
)

BLOCK_M = tl.constexpr(16)
"""The rows of an MMA. Those past the group's heads are unused."""


@gluon.constexpr_function
def _operand(index: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8]), 2)


@gluon.constexpr_function
def _loads(warps: int, words: int, values: bool) -> gl.DistributedLinearLayout:
    """The layout of a `[warp, key, word]` load.

    The MMA wants a key across four lanes, and two keys' values in one thread.
    """
    keys = [[0, 2**bit, 0] for bit in range((BLOCK.value // warps).bit_length() - 1)]
    columns = [[0, 0, 2**bit] for bit in range(words.bit_length() - 1)]
    lanes = keys[1:3] + columns[2:5] if values else columns[2:4] + keys[:3]
    registers = [each for each in columns + keys if each not in lanes]
    warp = [[2**bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, warp, [], [warps, BLOCK.value // warps, words])


@gluon.jit
def _key_numbers(LAYOUT: tl.constexpr) -> tl.tensor:
    """Each key's index within its block, as `[warp, key]`."""
    WARP_KEYS: tl.constexpr = BLOCK // gl.num_warps()
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return warp[:, None] * WARP_KEYS + gl.arange(0, WARP_KEYS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _load(cache: Cache, entry: tl.tuple, VALUES: tl.constexpr) -> tl.tensor:
    WORDS: tl.constexpr = DIM * cache.ptr.dtype.element_ty.primitive_bitwidth // 32
    LAYOUT: tl.constexpr = _loads(gl.num_warps(), WORDS, VALUES)
    words, key = as_words(cache), _key_numbers(gl.SliceLayout(2, LAYOUT))[:, :, None]
    word = gl.arange(0, WORDS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    ptrs = words.ptr + entry[0].to(tl.int64) * words.stride_page + key.to(tl.int64) * words.stride_slot + word
    return gl.load(ptrs, mask=key < entry[1], other=0, cache_modifier=".cg")


@gluon.jit
def _renumbered(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The last axis, seen as `[..., OUTER, INNER, RUN]`, with those first two swapped."""
    COUNT: tl.constexpr = x.numel // (OUTER * INNER * RUN)
    return x.reshape([COUNT, OUTER, INNER, RUN]).permute((0, 2, 1, 3)).reshape(x.shape)


@gluon.jit
def _locate(batch: Batch, table_rows: TableRows, token: tl.tensor) -> tl.tuple:
    """A token's position and its row of the block table. In plain decode, token `i` is request `i`."""
    begin, end, position_offset = request_tokens(batch, token)
    position, row_index = token + position_offset, checked_row(table_rows, token, token < batch.requests)
    if (token < begin) | (token >= end):
        lane = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        request, position = find_token(batch, token, lane)
        row_index = checked_row(table_rows, request, position >= 0)
    return position, row_index


@gluon.jit
def _list_entry(selected: tl.tuple, index: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The page of the token's block `index`, and how many of its keys the token sees: none from `end` on."""
    slot, page, visible = selected
    seen = gl.sum(gl.where(slot == index, visible, 0), axis=0)
    return gl.sum(gl.where(slot == index, page, 0), axis=0), gl.where(index < end, seen, 0)


@gluon.jit
def _as_operand(q: tl.tensor, qk_scale: tl.tensor, FP8: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The query as each warp's MMA operand, and each row's softmax scale in base 2."""
    OPERAND: tl.constexpr = _operand(0, gl.num_warps())
    ROW: tl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, OPERAND.parent))
    scale = gl.zeros([BLOCK_M], tl.float32, ROW) + qk_scale
    if FP8 and q.dtype == tl.bfloat16:
        in_range, inverse = to_fp16(q)
        scale *= gl.convert_layout(inverse, ROW)
    else:
        in_range = q
    each = _renumbered(in_range[None, :, :].broadcast_to([gl.num_warps(), BLOCK_M, DIM]), 4, RUN // 2, 2)
    return gl.convert_layout(each, OPERAND), scale[None, :][:, :, None]


@gluon.jit
def _attend_blocks(
    query: tl.tensor,
    qk_scale: tl.tensor,
    caches: tl.tuple,
    selected: tl.tuple,
    invalid: tl.tensor,
    list_range: tl.tuple,
) -> tl.tuple:
    """Each warp's `acc`, `m_i` and `l_i`. If any slot is `invalid`, the result will be NaN."""
    WARPS: tl.constexpr = gl.num_warps()
    DTYPE: tl.constexpr = caches[0].ptr.dtype.element_ty
    RUN: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    begin, end = list_range
    entry = _list_entry(selected, begin, end)
    k, v = _load(caches[0], entry, False), _load(caches[1], entry, True)
    q, scale = _as_operand(query, qk_scale, DTYPE.primitive_bitwidth == 8, RUN)
    MMA: tl.constexpr = q.type.layout.parent
    key = _key_numbers(gl.SliceLayout(1, MMA))[:, None, :]
    acc = gl.zeros([WARPS, BLOCK_M, DIM], tl.float32, MMA)
    m_i = gl.full([WARPS, BLOCK_M], M_INIT, tl.float32, gl.SliceLayout(2, MMA))
    # This reduction comes after the first loads, so that they do not wait for it.
    l_i = gl.zeros_like(m_i) + initial_sum(gl.max(invalid.to(tl.int32), axis=0) != 0)
    zeros = gl.zeros([WARPS, BLOCK_M, BLOCK // WARPS], tl.float32, MMA)
    for index in range(begin, end):
        keys = _renumbered(widened(k, DTYPE), 4, RUN // 2, 2).permute((0, 2, 1))
        qk = mma_v2(q, gl.convert_layout(keys, _operand(1, WARPS), assert_trivial=True), zeros)
        qk = gl.where(key < entry[1], qk * scale, float("-inf"))
        entry = _list_entry(selected, index + 1, end)
        k = _load(caches[0], entry, False)
        m_new = gl.maximum(m_i, gl.max(qk, axis=2))
        p, alpha = gl.exp2(qk - m_new[:, :, None]), gl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + gl.sum(p, axis=2)
        values = _renumbered(widened(v, DTYPE), 8, RUN, 1)
        acc = mma_v2(
            gl.convert_layout(p.to(q.dtype), _operand(0, WARPS)),
            gl.convert_layout(values, _operand(1, WARPS), assert_trivial=True),
            acc * alpha[:, :, None],
        )
        v = _load(caches[1], entry, True)
    return _renumbered(acc, RUN, 8, 1), m_i, l_i


@gluon.jit
def _reduce_warps(acc: tl.tensor, m_i: tl.tensor, l_i: tl.tensor) -> tl.tuple:
    """Combine the warps' results in shared memory. This takes one barrier, and `convert_layout` dozens."""
    JOINED: tl.constexpr = gl.BlockedLayout(
        [gl.num_warps(), 1, 4], [1, 4, 8], [1, 4, gl.num_warps() // 4], [2, 1, 0]
    )
    ROWS: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    acc_shared = gl.allocate_shared_memory(
        tl.float32, acc.shape, gl.SwizzledSharedLayout(4, 1, 2, [2, 1, 0]), acc
    )
    m_shared = gl.allocate_shared_memory(tl.float32, m_i.shape, ROWS, m_i)
    l_shared = gl.allocate_shared_memory(tl.float32, l_i.shape, ROWS, l_i)
    warp_m = m_shared.load(gl.SliceLayout(2, JOINED))[:, :, None]
    warp_l = l_shared.load(gl.SliceLayout(2, JOINED))[:, :, None]
    m_max = gl.max(warp_m, axis=0)
    alpha = gl.exp2(warp_m - m_max[None, :, :])
    return gl.sum(acc_shared.load(JOINED) * alpha, axis=0), m_max, gl.sum(warp_l * alpha, axis=0)


@kernel(gluon.jit)
def _attend_split_kv_sm90(
    query_ptr: tl.tensor,
    key_pages_ptr: tl.tensor,
    value_pages_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    qk_scale: tl.tensor,
    v_scale: tl.tensor,
    q_strides: tl.tuple,
    cache_strides: tl.tuple,
    num_pages: tl.tensor,
    stride_query_start: tl.tensor,
    stride_seq_lens: tl.tensor,
    num_requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_table_rows: tl.tensor,
    table_height: tl.tensor,
    offsets: Offsets,
    num_partials: tl.tensor,
    stride_blocks_token: tl.tensor,
    stride_blocks_head: tl.tensor,
    stride_blocks_slot: tl.tensor,
    out_strides: tl.tuple,
    top_k: tl.tensor,
    max_blocks: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    ENTRIES_PER_PAGE: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (tokens, splits, KV heads). A lone split writes to `out`, and several each to a slot."""
    WARPS: tl.constexpr = gl.num_warps()
    RUN: tl.constexpr = 128 // key_pages_ptr.dtype.element_ty.primitive_bitwidth
    QUERY: tl.constexpr = gl.BlockedLayout([1, 1, RUN], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    starts, lengths = Vector(query_start_ptr, stride_query_start), Vector(seq_lens_ptr, stride_seq_lens)
    batch = Batch(starts, lengths, num_requests, first_token, end_token)
    table_rows = TableRows(table_rows_ptr, stride_table_rows, table_height)
    table = BlockTable(block_table_ptr, stride_table_row, stride_table_block, ENTRIES_PER_PAGE, table_rows)
    token, split, kv_head = first_token + gl.program_id(0), gl.program_id(1), gl.program_id(2).to(tl.int64)
    caches = cache_views(key_pages_ptr, value_pages_ptr, cache_strides, PAGE_STRIDES)
    queries = Heads(query_ptr, GROUP, *q_strides)
    head = gl.arange(0, BLOCK_M, gl.SliceLayout(1, gl.SliceLayout(0, QUERY)))
    dim = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(0, QUERY)))
    slot = gl.arange(0, TOP_K_PAD, gl.BlockedLayout([max(TOP_K_PAD // 32, 1)], [32], [WARPS], [0]))
    blocks_ptr += kv_head * stride_blocks_head + token.to(tl.int64) * stride_blocks_token
    wait_for_inputs(USE_PDL)
    ids = gl.load(blocks_ptr + slot * stride_blocks_slot, mask=slot < top_k, other=-1)
    q = gl.load(head_ptrs(queries, token + 0 * head, head, dim), mask=(head < GROUP)[:, None], other=0.0)
    position, row_index = _locate(batch, table_rows, token)
    seen = (ids >= 0) & (ids < gl.minimum(visible_blocks(position), max_blocks))
    page, no_page = load_pages(table, row_index, ids, seen, num_pages)
    count = gl.max(gl.where(seen, slot + 1, 0), axis=0)
    list_range = (split * count // gl.num_programs(1), (split + 1) * count // gl.num_programs(1))

    visible = gl.where(seen & ~is_repeat(ids, slot), position + 1 - ids * BLOCK, 0)
    invalid = no_page | (visible_blocks(position) > max_blocks)
    acc, m_i, l_i = _attend_blocks(q, qk_scale, caches, (slot, page, visible), invalid, list_range)
    acc, m_i, l_i = _reduce_warps(acc, m_i, l_i)
    result = (acc * gl.where(l_i == 0, 0.0, v_scale / l_i)).to(q.dtype)
    head = gl.arange(0, BLOCK_M, gl.SliceLayout(1, acc.type.layout))
    dim = gl.arange(0, DIM, gl.SliceLayout(0, acc.type.layout))
    store_mask = (head < GROUP)[:, None]
    if num_partials > 0:
        partials = partials_view(scratch_ptr, offsets, num_partials, first_token, end_token, queries)
        gl.store(partial_rows(partials, token, split, head)[:, None] + dim[None, :], result, mask=store_mask)
        gl.store(lse_ptrs(partials, token, split, head)[:, None], m_i + gl.log2(l_i), mask=store_mask)
    else:
        out = Heads(out_ptr, GROUP, *out_strides)
        gl.store(head_ptrs(out, token + 0 * head, head, dim), result, mask=store_mask)
