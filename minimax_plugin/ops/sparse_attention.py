"""M3's attention: each token attends to the blocks that the indexer chose for it."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.batch import Requests, even_starts
from ..common.layout import BlockIds, Layout
from ..common.limits import ATTENTION_SCRATCH_BYTES, BLOCK_SIZE, HEAD_DIM, MAX_GROUP, MAX_TOP_K
from ..common.settings import Scales
from .checks import (
    check_finite,
    check_int,
    check_lengths,
    check_requests,
    check_tensor,
    check_writable,
    scratch_size,
)
from .dispatch import Plans, custom_op, fp32_scratch, requests_signature, runs_kernels, signature

QUERY_DTYPES = (torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn
MOST_SCRATCH_BYTES = 2**31 - 2**20
"""More than this goes unused, so that the kernels can count in 32 bits."""
_PLANS = Plans[tuple[Callable[..., None], int]]()


def sparse_attention(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    blocks: BlockIds,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    *,
    scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out: torch.Tensor | None = None,
    max_query_len: int | None = None,
    max_seq_len: int | None = None,
    scratch: torch.Tensor | int | None = None,
    table_rows: torch.Tensor | None = None,
    slot_table: bool = False,
) -> torch.Tensor:
    """`softmax(scale * k_scale * q · k) @ v * v_scale`, over a token's chosen blocks up to its own position.

    A padding token, or one with no visible chosen position, gets zeros. The same inputs give the same bits.

    Args:
        query: `[tokens, heads, 128]` in bf16 or fp16. Head `h` reads KV head `h // (heads / kv_heads)`.
        key_pages, value_pages: `[pages, kv_heads, 128, 128]` in the query's dtype or e4m3, with any strides.
        blocks: each token's distinct blocks for each KV head, and -1 for none.
        scale: by default `128 ** -0.5`. It and `k_scale` are above 0.
        out: like the query, to write into.
        scratch: a contiguous tensor to hold partial results, or a limit in bytes (default 640 MiB).

    The rest are as in `select_blocks`.
    """
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, bool(slot_table), max_query_len, max_seq_len
    )
    return SparseAttentionPlan(requests).run(
        query,
        key_pages,
        value_pages,
        blocks,
        scale=scale,
        k_scale=k_scale,
        v_scale=v_scale,
        out=out,
        scratch=scratch,
    )


class SparseAttentionPlan:
    """`sparse_attention` for one step's requests, on the terms of `SelectBlocksPlan`."""

    def __init__(self, requests: Requests) -> None:
        check_requests(requests)
        self.requests = requests
        self._key: Hashable = None

    def run(
        self,
        query: torch.Tensor,
        key_pages: torch.Tensor,
        value_pages: torch.Tensor,
        blocks: BlockIds,
        *,
        scale: float | None = None,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        out: torch.Tensor | None = None,
        scratch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        if not isinstance(blocks, BlockIds):
            raise TypeError(
                f"blocks must be BlockIds, which declare their layout, got {type(blocks).__name__}"
            )
        scales = Scales(HEAD_DIM**-0.5 if scale is None else scale, k_scale, v_scale)
        _check_scales(scales)
        tensors = (query, key_pages, value_pages)
        if not torch.compiler.is_compiling():
            return self._run(tensors, blocks, scales, out, scratch)
        self._check(tensors, blocks, out, scratch)
        out = query.new_empty(query.shape) if out is None else out
        room = (scratch, None) if isinstance(scratch, torch.Tensor) else (None, scratch)
        detached = (tensor.detach() for tensor in tensors)
        _attention_op(
            *detached, blocks.view(Layout.TOKEN_MAJOR), *self.requests, *map(float, scales), *room, out
        )
        return out

    def _run(
        self,
        tensors: tuple[torch.Tensor, ...],
        blocks: BlockIds,
        scales: Scales,
        out: torch.Tensor | None,
        scratch: Any,
    ) -> torch.Tensor:
        if self._key is None:
            self._key = requests_signature(self.requests)
        query, ids = tensors[0], blocks.tensor
        room = scratch if type(scratch) is int else signature(scratch)
        key = (self._key, *map(signature, (*tensors, ids, out)), blocks.layout is Layout.HEAD_MAJOR, room)
        run, words = _PLANS.get(key) or _PLANS.keep(key, self._prepare(tensors, blocks, out, scratch))
        if out is None:
            out = query.new_empty(query.shape)
        if query.is_cpu:
            check_lengths(self.requests)
        run(tensors, ids, out, self.requests, scales, fp32_scratch(query, scratch, words))
        return out

    def _prepare(
        self, tensors: tuple[torch.Tensor, ...], blocks: BlockIds, out: torch.Tensor | None, scratch: Any
    ) -> tuple[Callable[..., None], int]:
        size, (query, keys, values) = self._check(tensors, blocks, out, scratch), tensors
        if not runs_kernels(query) or len(query) == 0:
            return partial(_in_torch, blocks.layout), 0
        from ..kernels.attention.launch import plan

        out = query.new_empty(query.shape) if out is None else out
        ids = blocks.view(Layout.TOKEN_MAJOR)[: len(query)]
        return plan(query, keys, values, ids, out, self.requests, size)

    def _check(
        self, tensors: tuple[torch.Tensor, ...], blocks: BlockIds, out: torch.Tensor | None, scratch: Any
    ) -> int:
        """Returns the bytes of scratch that may be used."""
        (query, keys, values), device = tensors, self.requests.seq_lens.device
        check_tensor("query", query, QUERY_DTYPES, device, tokens=None, heads=None, dim=HEAD_DIM)
        tokens, heads, _ = query.shape
        page = {"page_size": BLOCK_SIZE, "dim": HEAD_DIM}
        check_tensor("key_pages", keys, (query.dtype, FP8), device, pages=None, kv_heads=None, **page)
        pages, kv_heads = keys.shape[:2]
        check_tensor("value_pages", values, (keys.dtype,), device, pages=pages, kv_heads=kv_heads, **page)
        if kv_heads == 0 or heads % kv_heads or not 1 <= heads // kv_heads <= MAX_GROUP:
            raise ValueError(
                f"query must have 1 to {MAX_GROUP} heads for each KV head, got {heads} for {kv_heads}"
            )
        if pages == 0 and self.requests.block_table.numel() > 0:
            raise ValueError("key_pages must have at least one page for block_table to point to, got none")
        ids = blocks.view(Layout.TOKEN_MAJOR)
        check_tensor(
            "blocks, seen token-major,",
            ids,
            (torch.int32,),
            device,
            tokens=None,
            kv_heads=kv_heads,
            top_k=None,
        )
        check_int("the number of tokens in blocks", ids.shape[0], tokens)
        check_int("the last axis of blocks", ids.shape[2], 1, MAX_TOP_K)
        if out is not None:
            check_tensor("out", out, (query.dtype,), device, tokens=tokens, heads=heads, dim=HEAD_DIM)
            check_writable("out", out)
        return min(scratch_size(scratch, device, ATTENTION_SCRATCH_BYTES), MOST_SCRATCH_BYTES)


def _check_scales(scales: Scales) -> None:
    """At every call, since each layer may have its own."""
    scale, k_scale, v_scale = scales
    check_finite("scale", scale)
    check_finite("k_scale", k_scale)
    check_finite("v_scale", v_scale)
    if not (scale > 0 and 1e-20 <= scale * k_scale <= 1e20 and abs(v_scale) <= 1e20):
        raise ValueError(
            f"scale and k_scale must be above 0, and no scale past 1e20 or its inverse, got {scales}"
        )


@torch.no_grad()
def _in_torch(
    layout: Layout,
    tensors: tuple[torch.Tensor, ...],
    ids: torch.Tensor,
    out: torch.Tensor,
    requests: Requests,
    scales: Scales,
    _: torch.Tensor,
) -> None:
    query, keys, values = tensors
    reference.sparse_attention(
        query, keys, values, BlockIds(ids, layout), out=out, **scales._asdict(), **requests._asdict()
    )


@custom_op("sparse_attention", writes=("scratch", "out"))
def _attention_op(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    ids: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    table_rows: torch.Tensor | None,
    slot_table: bool,
    max_query_len: int | None,
    max_seq_len: int | None,
    scale: float,
    k_scale: float,
    v_scale: float,
    scratch: torch.Tensor | None,
    scratch_limit: int | None,
    out: torch.Tensor,
) -> None:
    plan = SparseAttentionPlan(
        Requests(block_table, seq_lens, query_start, table_rows, slot_table, max_query_len, max_seq_len)
    )
    blocks, scales = BlockIds(ids, Layout.TOKEN_MAJOR), Scales(scale, k_scale, v_scale)
    plan._run(
        (query, key_pages, value_pages), blocks, scales, out, scratch_limit if scratch is None else scratch
    )


def attention_scratch_bytes(
    tokens: int, heads: int, kv_heads: int, top_k: int, max_seq_len: int, limit: int = ATTENTION_SCRATCH_BYTES
) -> int:
    """Enough, under `limit`, for any call within these bounds to take one pass."""
    partials = heads * (max(top_k, 16) + 1) * (2 * HEAD_DIM + 4)
    planning = kv_heads * (max_seq_len // BLOCK_SIZE + 2304)
    return min(tokens * (partials + planning) + 1024 * (kv_heads + 1), limit) // 16 * 16


def warm_sparse_attention(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    top_k: int,
    length_dtypes: Iterable[torch.dtype],
    *,
    slot_table: bool = False,
    scratch: int | None = None,
) -> None:
    """Compile every variant that a server can reach, for tokens like this one and caches like these.

    `length_dtypes` are those of a decode. A prefill's lengths are int32. A table of slots has `table_rows`.
    """
    if not query.is_cuda:
        return
    from ..kernels.attention.configs import FEW_TOKENS, LONGEST_DRAFT

    kv_heads, entries = key_pages.shape[1], 2 * MAX_TOP_K * (BLOCK_SIZE if slot_table else 1)
    decodes = itertools.product(length_dtypes, [(1, 1), (FEW_TOKENS, 2)])
    for dtype, (count, each) in (*decodes, (torch.int32, (1, LONGEST_DRAFT + 1))):
        sparse_attention(
            query.repeat(count * each, 1, 1),
            key_pages,
            value_pages,
            BlockIds(query.new_zeros((count * each, kv_heads, top_k), dtype=torch.int32), Layout.TOKEN_MAJOR),
            query.new_zeros((count, entries), dtype=torch.int32),
            query.new_zeros(count, dtype=dtype),
            even_starts(count, each, query.device),
            max_query_len=each,
            scratch=scratch,
            table_rows=query.new_zeros(count, dtype=torch.int64) if slot_table else None,
            slot_table=slot_table,
        )
