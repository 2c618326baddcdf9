"""The indexer: which key blocks a token attends to."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from .. import reference
from ..batch import Requests, even_starts
from ..layout import BlockIds, Layout, check_layout
from ..limits import BLOCK_SIZE, INDEX_DTYPES, MAX_INDEX_DIM, MAX_TOP_K, SCRATCH_BYTES
from .checks import check_int, check_requests, check_tensor, check_writable
from .dispatch import custom_op, runs_kernels

FP8 = torch.float8_e4m3fn
QUERY_DTYPES = tuple(getattr(torch, name) for name in INDEX_DTYPES)
MOST_SCRATCH_BYTES = 2**32
"""More than this goes unused, so that the kernels can count scores in 32 bits."""


def select_blocks(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    *,
    layout: Layout,
    top_k: int = 16,
    init_blocks: int = 0,
    local_blocks: int = 1,
    out: torch.Tensor | None = None,
    max_query_len: int | None = None,
    max_seq_len: int | None = None,
    scratch: torch.Tensor | int | None = None,
    table_rows: torch.Tensor | None = None,
    slot_table: bool = False,
) -> BlockIds:
    """For each token and head, the `top_k` blocks that hold its best-matching keys.

    A token at position `p` sees blocks `0 .. p // 128`, and a block scores the largest `query · key` of
    its positions up to `p`. Of equal scores, the lower id is better. A token gets the same ids in any
    batch and any chunking. One at or past `query_start[-1]`, or at a negative position, gets only -1.

    Args:
        query: `[tokens, heads, dim]` in bf16, fp16 or fp8 e4m3: all requests' tokens, end to end.
        key_pages: `[pages, 128, dim]` in the query's dtype or e4m3, with any strides.
        block_table: `[requests, max_blocks]`, the page of each block.
        seq_lens: `[requests]`, the keys so far, these tokens included. 0 marks a padding request.
        query_start: `[requests + 1]`, where each request's tokens begin. They are its last positions.
        layout: the layout of the result, and of `out`.
        top_k: at most 64.
        init_blocks, local_blocks: the first and last visible blocks that are always chosen.
        out: int32, to write into. It may have room for more tokens, which is left alone.
        max_query_len, max_seq_len: upper bounds that hold for every replay. They change only the speed.
        scratch: a contiguous tensor to hold the scores, or a limit in bytes (default 256 MiB).
        table_rows: `[requests]`, each request's row of `block_table`, if not its own index.
        slot_table: `block_table` holds a slot for each position instead, in whole aligned pages.

    Returns:
        int32 ids, ascending and then -1.
    """
    check_layout(layout)
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, bool(slot_table), max_query_len, max_seq_len
    )
    _check_tensors(query, key_pages, requests)
    check_int("top_k", top_k, 1, MAX_TOP_K)
    check_int("init_blocks", init_blocks, 0)
    check_int("local_blocks", local_blocks, 0)
    if init_blocks + local_blocks > top_k:
        raise ValueError(
            f"init_blocks + local_blocks must be at most top_k, got {init_blocks} + {local_blocks} > {top_k}"
        )
    tokens, heads, _ = query.shape
    ids = _output(out, layout, query, top_k)
    scores = _scores(scratch, tokens, heads, requests.max_blocks, query.device)
    _select_blocks(
        query.detach(),
        key_pages.detach(),
        *requests,
        init_blocks,
        local_blocks,
        scores,
        ids.view(Layout.TOKEN_MAJOR),
    )
    return ids


def scratch_bytes(tokens: int, heads: int, max_seq_len: int, limit: int = SCRATCH_BYTES) -> int:
    """The most scratch that `select_blocks` uses, under `limit`, for any call within these bounds."""
    return min(tokens * heads * _columns(-(-max_seq_len // BLOCK_SIZE)) * 4, limit)


def _columns(blocks: int) -> int:
    """The width of a row of scores, padded so that every row is aligned."""
    return (max(blocks, 1) + 15) // 16 * 16


def _check_tensors(query: torch.Tensor, key_pages: torch.Tensor, requests: Requests) -> None:
    check_tensor("query", query, QUERY_DTYPES, tokens=None, heads=None, dim=None)
    _, heads, dim = query.shape
    check_int("the number of heads in query", heads, 1)
    check_int("the last axis of query", dim, 1, MAX_INDEX_DIM)
    device = query.device
    key_dtypes = (FP8,) if query.dtype == FP8 else (query.dtype, FP8)
    check_tensor("key_pages", key_pages, key_dtypes, device, pages=None, page_size=BLOCK_SIZE, dim=dim)
    check_requests(requests, device)
    if key_pages.shape[0] == 0 and requests.block_table.numel() > 0:
        raise ValueError("key_pages must have at least one page for block_table to point to, got none")


def _output(out: torch.Tensor | None, layout: Layout, query: torch.Tensor, top_k: int) -> BlockIds:
    tokens, heads, _ = query.shape
    token_major = layout is Layout.TOKEN_MAJOR
    if out is None:
        shape = (tokens, heads, top_k) if token_major else (heads, tokens, top_k)
        return BlockIds(query.new_empty(shape, dtype=torch.int32), layout)
    if token_major:
        check_tensor(
            "a token-major out", out, (torch.int32,), query.device, tokens=None, heads=heads, top_k=top_k
        )
    else:
        check_tensor(
            "a head-major out", out, (torch.int32,), query.device, heads=heads, tokens=None, top_k=top_k
        )
    check_writable("out", out)
    axis = 0 if token_major else 1
    if out.shape[axis] < tokens:
        raise ValueError(f"out must have room for {tokens} tokens, got room for {out.shape[axis]}")
    return BlockIds(out.narrow(axis, 0, tokens), layout)


def _scores(
    scratch: torch.Tensor | int | None, tokens: int, heads: int, max_blocks: int, device: torch.device
) -> torch.Tensor:
    """fp32 rows of block scores, for as many whole tokens as fit."""
    if isinstance(scratch, torch.Tensor):
        if scratch.device != device or not scratch.is_contiguous():
            raise ValueError(f"scratch must be a contiguous tensor on {device}")
        scratch = scratch.view(-1).view(torch.uint8)
        if not torch.compiler.is_compiling() and scratch.data_ptr() % 16:
            raise ValueError("scratch must start on a multiple of 16 bytes")
        size = scratch.shape[0]
    else:
        size = SCRATCH_BYTES if scratch is None else scratch
        check_int("scratch, if it is no tensor,", size, 0)
    columns = _columns(max_blocks)
    one_token = heads * columns * 4
    if size < one_token:
        raise ValueError(f"scratch must hold one token's scores, which take {one_token} bytes, got {size}")
    rows = min(tokens, min(size, MOST_SCRATCH_BYTES) // one_token) * heads
    if isinstance(scratch, torch.Tensor):
        return scratch[: rows * columns * 4].view(torch.float32).view(rows, columns)
    return torch.empty((rows, columns), dtype=torch.float32, device=device)


@custom_op("select_blocks", writes=("scores", "out"))
def _select_blocks(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    table_rows: torch.Tensor | None,
    slot_table: bool,
    max_query_len: int | None,
    max_seq_len: int | None,
    init_blocks: int,
    local_blocks: int,
    scores: torch.Tensor,
    out: torch.Tensor,
) -> None:
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, slot_table, max_query_len, max_seq_len
    )
    if len(query) == 0:
        return
    if seq_lens.is_cpu and len(seq_lens) and int(seq_lens.max()) > requests.max_blocks * BLOCK_SIZE:
        raise ValueError(
            "seq_lens must be within max_seq_len and the width of block_table "
            f"({requests.max_blocks} blocks), got {int(seq_lens.max())}"
        )
    if runs_kernels(query):
        from ..kernels.indexer.launch import select_blocks as kernels

        kernels(query, key_pages, requests, (init_blocks, local_blocks), scores, out)
    else:
        choice: dict[str, Any] = {
            "top_k": out.shape[2],
            "init_blocks": init_blocks,
            "local_blocks": local_blocks,
        }
        reference.select_blocks(
            query, key_pages, layout=Layout.TOKEN_MAJOR, out=out, **choice, **requests._asdict()
        )


def warm_select_blocks(
    query: torch.Tensor,
    key_dtype: torch.dtype,
    max_seq_len: int,
    length_dtypes: Iterable[torch.dtype],
    **options: Any,
) -> None:
    """Compile every variant that a server can reach, for tokens like this one. `options` are the call's."""
    if not query.is_cuda:
        return
    from ..kernels.common.device import describe
    from ..kernels.topk.row import many_rows_from

    keys = query.new_zeros((1, BLOCK_SIZE, query.shape[2]), dtype=key_dtype)
    entries = max_seq_len if options.get("slot_table") else -(-max_seq_len // BLOCK_SIZE)
    table = query.new_zeros((1, entries), dtype=torch.int32)
    for dtype, tokens in itertools.product(length_dtypes, (1, many_rows_from(describe(query.device)))):
        batch = (
            query.repeat(tokens, 1, 1),
            keys,
            table,
            query.new_zeros(1, dtype=dtype),
            even_starts(1, tokens, query.device),
        )
        for bound in (1, max_seq_len):  # Short and long rows of scores have different variants.
            select_blocks(*batch, layout=Layout.TOKEN_MAJOR, max_seq_len=bound, **options)
