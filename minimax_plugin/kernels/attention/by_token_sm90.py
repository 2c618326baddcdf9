"""Decode for Hopper, in Gluon: a program takes some of one token's blocks, and a warp some of their keys.

Such a call is short, so it is the chain of loads that counts. The keys and values go from memory straight
into the registers that are multiplied, and the warps meet only once, at the end. A thread loads 16 bytes,
which are not the dimensions that a product expects of it. So they are renumbered, which moves no data.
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
    entry_ptr,
    find_token,
    request_tokens,
    table_row,
    visible_blocks,
)
from .sm90 import as_words, widened
from .softmax import LOWEST, to_fp16
from .tensors import DIM, Cache, Heads, cut_scratch, head_ptrs, lse_ptrs, partial_rows
from .tiles import TILE_UNSPECIALIZED

HEADS = tl.constexpr(16)
"""The rows of a product. Those past the group are idle."""


@gluon.constexpr_function
def _operand(index: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8]), 2)


@gluon.constexpr_function
def _loads(warps: int, words: int, values: bool) -> gl.DistributedLinearLayout:
    """Of `[warp, key, word]`. A product wants a key in four lanes, and two keys' values in one thread."""
    keys = [[0, 2**bit, 0] for bit in range((BLOCK.value // warps).bit_length() - 1)]
    columns = [[0, 0, 2**bit] for bit in range(words.bit_length() - 1)]
    lanes = keys[1:3] + columns[2:5] if values else columns[2:4] + keys[:3]
    registers = [each for each in columns + keys if each not in lanes]
    warp = [[2**bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, warp, [], [warps, BLOCK.value // warps, words])


@gluon.jit
def _key_numbers(LAYOUT: tl.constexpr) -> tl.tensor:
    """`[warp, key]`, for a layout of two axes."""
    KEYS: tl.constexpr = BLOCK // gl.num_warps()
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return warp[:, None] * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _load(cache: Cache, visit: tl.tuple, VALUES: tl.constexpr) -> tl.tensor:
    WORDS: tl.constexpr = DIM * cache.ptr.dtype.element_ty.primitive_bitwidth // 32
    LAYOUT: tl.constexpr = _loads(gl.num_warps(), WORDS, VALUES)
    words, key = as_words(cache), _key_numbers(gl.SliceLayout(2, LAYOUT))[:, :, None]
    word = gl.arange(0, WORDS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    ptrs = words.ptr + visit[0].to(tl.int64) * words.stride_page + key.to(tl.int64) * words.stride_slot + word
    return gl.load(ptrs, mask=key < visit[1], other=0, cache_modifier=".cg")


@gluon.jit
def _renumbered(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The last axis, seen as `[..., OUTER, INNER, RUN]`, with those first two swapped."""
    COUNT: tl.constexpr = x.numel // (OUTER * INNER * RUN)
    return x.reshape([COUNT, OUTER, INNER, RUN]).permute((0, 2, 1, 3)).reshape(x.shape)


@gluon.jit
def _locate(batch: Batch, table: BlockTable, token: tl.tensor) -> tl.tuple:
    """A token's position and its row of the table. Its request most likely has its number."""
    begin, end, to_position = request_tokens(batch, token)
    position, table_at = token + to_position, table_row(table, token, token < batch.requests, "")
    if (token < begin) | (token >= end):
        lane = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        request, position = find_token(batch, token, lane)
        table_at = table_row(table, request, position >= 0, "")
    return position, table_at


@gluon.jit
def _visit(slots: tl.tuple, turn: tl.tensor, end: tl.tensor) -> tl.tuple:
    """A slot's page, and how many of its keys the token sees. None, from `end` on."""
    slot, pages, visible = slots
    seen = gl.sum(gl.where(slot == turn, visible, 0), axis=0)
    return gl.sum(gl.where(slot == turn, pages, 0), axis=0), gl.where(turn < end, seen, 0)


@gluon.jit
def _as_operand(q: tl.tensor, qk_scale: tl.tensor, FP8: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """The query for each warp, and what turns each row's products into powers of two."""
    OPERAND: tl.constexpr = _operand(0, gl.num_warps())
    ROW: tl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, OPERAND.parent))
    scale = gl.zeros([HEADS], tl.float32, ROW) + qk_scale
    if FP8 and q.dtype == tl.bfloat16:
        in_range, inverse = to_fp16(q)
        scale *= gl.convert_layout(inverse, ROW)
    else:
        in_range = q
    each = _renumbered(in_range[None, :, :].broadcast_to([gl.num_warps(), HEADS, DIM]), 4, RUN // 2, 2)
    return gl.convert_layout(each, OPERAND), scale[None, :][:, :, None]


@gluon.jit
def _softmax_over(
    query: tl.tensor, qk_scale: tl.tensor, caches: tl.tuple, slots: tl.tuple, begin: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """Each warp's weighted values, top score and total weight."""
    WARPS: tl.constexpr = gl.num_warps()
    DTYPE: tl.constexpr = caches[0].ptr.dtype.element_ty
    RUN: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    visit = _visit(slots, begin, end)
    k, v = _load(caches[0], visit, False), _load(caches[1], visit, True)
    q, scale = _as_operand(query, qk_scale, DTYPE.primitive_bitwidth == 8, RUN)
    MMA: tl.constexpr = q.type.layout.parent
    key, acc = (
        _key_numbers(gl.SliceLayout(1, MMA))[:, None, :],
        gl.zeros([WARPS, HEADS, DIM], tl.float32, MMA),
    )
    top = gl.full([WARPS, HEADS], LOWEST, tl.float32, gl.SliceLayout(2, MMA))
    total, zeros = gl.zeros_like(top), gl.zeros([WARPS, HEADS, BLOCK // WARPS], tl.float32, MMA)
    for turn in range(begin, end):
        keys = _renumbered(widened(k, DTYPE), 4, RUN // 2, 2).permute((0, 2, 1))
        qk = mma_v2(q, gl.convert_layout(keys, _operand(1, WARPS), assert_trivial=True), zeros)
        qk = gl.where(key < visit[1], qk * scale, float("-inf"))
        visit = _visit(slots, turn + 1, end)
        k = _load(caches[0], visit, False)
        new_top = gl.maximum(top, gl.max(qk, axis=2))
        weights, shrink = gl.exp2(qk - new_top[:, :, None]), gl.exp2(top - new_top)
        top, total = new_top, total * shrink + gl.sum(weights, axis=2)
        values = _renumbered(widened(v, DTYPE), 8, RUN, 1)
        acc = mma_v2(
            gl.convert_layout(weights.to(q.dtype), _operand(0, WARPS)),
            gl.convert_layout(values, _operand(1, WARPS), assert_trivial=True),
            acc * shrink[:, :, None],
        )
        v = _load(caches[1], visit, True)
    return _renumbered(acc, RUN, 8, 1), top, total


@gluon.jit
def _join_warps(acc: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Through shared memory at one barrier, where `convert_layout` would take dozens."""
    JOINED: tl.constexpr = gl.BlockedLayout(
        [gl.num_warps(), 1, 4], [1, 4, 8], [1, 4, gl.num_warps() // 4], [2, 1, 0]
    )
    ROWS: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    accs = gl.allocate_shared_memory(tl.float32, acc.shape, gl.SwizzledSharedLayout(4, 1, 2, [2, 1, 0]), acc)
    tops = gl.allocate_shared_memory(tl.float32, top.shape, ROWS, top)
    totals = gl.allocate_shared_memory(tl.float32, total.shape, ROWS, total)
    each_top, each_total = (
        tops.load(gl.SliceLayout(2, JOINED))[:, :, None],
        totals.load(gl.SliceLayout(2, JOINED))[:, :, None],
    )
    best = gl.max(each_top, axis=0)
    shrink = gl.exp2(each_top - best[None, :, :])
    return gl.sum(accs.load(JOINED) * shrink, axis=0), best, gl.sum(each_total * shrink, axis=0)


@gluon.jit(
    do_not_specialize=[name for name in TILE_UNSPECIALIZED if name not in ("stride_handed", "most_visits")]
)
def _attend_by_token_sm90(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    query_start_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    qk_scale: tl.tensor,
    v_scale: tl.tensor,
    stride_q_token: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_head: tl.tensor,
    stride_v_page: tl.tensor,
    stride_v_head: tl.tensor,
    pages: tl.tensor,
    stride_start: tl.tensor,
    stride_len: tl.tensor,
    requests: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    stride_table_row: tl.tensor,
    stride_table_block: tl.tensor,
    stride_rows: tl.tensor,
    table_height: tl.tensor,
    lse_at: tl.tensor,
    partial_at: tl.tensor,
    slots: tl.tensor,
    stride_ids_token: tl.tensor,
    stride_ids_head: tl.tensor,
    stride_ids_slot: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    top_k: tl.tensor,
    max_blocks: tl.tensor,
    GROUP: tl.constexpr,
    PAGE_STRIDES: tl.constexpr,
    PER_PAGE: tl.constexpr,
    SLOTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid's middle axis splits a token's blocks. Each split has a slot, unless it is the only one."""
    WARPS: tl.constexpr = gl.num_warps()
    RUN: tl.constexpr = 128 // k_ptr.dtype.element_ty.primitive_bitwidth
    QUERY: tl.constexpr = gl.BlockedLayout([1, 1, RUN], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    batch = Batch(query_start_ptr, seq_lens_ptr, stride_start, stride_len, requests, first_token, end_token)
    table = BlockTable(
        table_ptr, table_rows_ptr, stride_table_row, stride_table_block, stride_rows, table_height, PER_PAGE
    )
    token, split, kv_head = first_token + gl.program_id(0), gl.program_id(1), gl.program_id(2).to(tl.int64)
    caches = (
        Cache(k_ptr + kv_head * stride_k_head, stride_k_page, PAGE_STRIDES[0], 1),
        Cache(v_ptr + kv_head * stride_v_head, stride_v_page, PAGE_STRIDES[2], 1),
    )
    queries = Heads(q_ptr, stride_q_token, stride_q_head, stride_q_dim)
    head = gl.arange(0, HEADS, gl.SliceLayout(1, gl.SliceLayout(0, QUERY)))
    dim = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(0, QUERY)))
    slot = gl.arange(0, SLOTS, gl.BlockedLayout([max(SLOTS // 32, 1)], [32], [WARPS], [0]))
    ids_ptr += kv_head * stride_ids_head + token.to(tl.int64) * stride_ids_token
    wait_for_inputs(USE_PDL)
    ids = gl.load(ids_ptr + slot * stride_ids_slot, mask=slot < top_k, other=-1)
    q = gl.load(
        head_ptrs(queries, token + 0 * head, head, dim, GROUP), mask=(head < GROUP)[:, None], other=0.0
    )
    position, table_at = _locate(batch, table, token)
    seen = (ids >= 0) & (ids < gl.minimum(visible_blocks(position), max_blocks))
    page = gl.load(entry_ptr(table, table_at, ids), mask=seen, other=0) // PER_PAGE
    page = gl.minimum(gl.maximum(page.to(tl.int32), 0), pages - 1)
    count = gl.max(gl.where(seen, slot + 1, 0), axis=0)
    turns = (split * count // gl.num_programs(1), (split + 1) * count // gl.num_programs(1))

    visible = gl.where(seen, position + 1 - ids * BLOCK, 0)
    acc, top, total = _softmax_over(q, qk_scale, caches, (slot, page, visible), turns[0], turns[1])
    acc, top, total = _join_warps(acc, top, total)
    result = (acc * gl.where(total == 0, 0.0, v_scale / total)).to(q.dtype)
    head, dim = (
        gl.arange(0, HEADS, gl.SliceLayout(1, acc.type.layout)),
        gl.arange(0, DIM, gl.SliceLayout(0, acc.type.layout)),
    )
    ours = (head < GROUP)[:, None]
    if slots > 0:
        scratch = cut_scratch(scratch_ptr, lse_at, partial_at, slots, (first_token, end_token), q.dtype)
        gl.store(partial_rows(scratch, token, split, head, GROUP)[:, None] + dim[None, :], result, mask=ours)
        gl.store(lse_ptrs(scratch, token, split, head, GROUP)[:, None], top + gl.log2(total), mask=ours)
    else:
        out = Heads(out_ptr, stride_out_token, stride_out_head, stride_out_dim)
        gl.store(head_ptrs(out, token + 0 * head, head, dim, GROUP), result, mask=ours)
