"""The indexer: which key blocks a token attends to."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import reference
from ..common.batch import Requests, even_starts
from ..common.layout import BlockIds, Layout, check_layout
from ..common.limits import BLOCK_SIZE, INDEX_DTYPES, MAX_INDEX_DIM, MAX_TOP_K, SCRATCH_BYTES
from ..common.settings import Selection
from .checks import check_int, check_lengths, check_requests, check_tensor, check_writable, scratch_size
from .dispatch import Plans, custom_op, fp32_scratch, requests_signature, runs_kernels, signature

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
        max_query_len, max_seq_len: upper bounds that hold for every replay. On a GPU, a token in a block past
            `max_seq_len` gets only -1; on the CPU that raises.
        scratch: a contiguous tensor to hold the scores, or a limit in bytes (default 256 MiB).
        table_rows: `[requests]`, each request's row of `block_table`, if not its own index.
        slot_table: `block_table` holds a slot for each position instead, in whole aligned pages.

    Returns:
        int32 ids, ascending and then -1.
    """
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, bool(slot_table), max_query_len, max_seq_len
    )
    plan = SelectBlocksPlan(
        requests, layout=layout, top_k=top_k, init_blocks=init_blocks, local_blocks=local_blocks
    )
    return plan.run(query, key_pages, out=out, scratch=scratch)


class _Prepared(NamedTuple):
    run: Callable[..., None]
    ids_shape: tuple[int, ...]
    scores: int
    """How many the scratch holds."""


_PLANS = Plans[_Prepared]()


class SelectBlocksPlan:
    """`select_blocks` for one step's requests, checked once. Every layer of the step can share it.

    The values in the requests' tensors may change between runs, within their bounds. Their shapes may not.
    """

    def __init__(
        self,
        requests: Requests,
        *,
        layout: Layout,
        top_k: int = 16,
        init_blocks: int = 0,
        local_blocks: int = 1,
    ) -> None:
        check_layout(layout)
        check_requests(requests)
        check_int("top_k", top_k, 1, MAX_TOP_K)
        check_int("init_blocks", init_blocks, 0)
        check_int("local_blocks", local_blocks, 0)
        if init_blocks + local_blocks > top_k:
            raise ValueError(
                "init_blocks + local_blocks must be at most top_k, "
                f"got {init_blocks} + {local_blocks} > {top_k}"
            )
        self.requests, self.layout = requests, layout
        self.selection = Selection(top_k, init_blocks, local_blocks)
        self._key: Hashable = None

    def run(
        self,
        query: torch.Tensor,
        key_pages: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        scratch: torch.Tensor | int | None = None,
    ) -> BlockIds:
        """Tensors are checked, and the launches fixed, when their shapes, strides or dtypes are first met."""
        if not torch.compiler.is_compiling():
            return BlockIds(self._run(query, key_pages, out, scratch), self.layout)
        ids_shape, (rows, columns) = self._check(query, key_pages, out, scratch)
        ids = BlockIds(_ids(query, out, ids_shape), self.layout)
        scores = fp32_scratch(query, scratch, rows * columns)
        _select_blocks_op(
            query.detach(),
            key_pages.detach(),
            *self.requests,
            *self.selection,
            scores,
            ids.view(Layout.TOKEN_MAJOR),
        )
        return ids

    def _run(
        self, query: torch.Tensor, key_pages: torch.Tensor, out: torch.Tensor | None, scratch: Any
    ) -> torch.Tensor:
        if self._key is None:
            self._key = (requests_signature(self.requests), self.layout.value, self.selection)
        room = scratch if type(scratch) is int else signature(scratch)
        key = (self._key, signature(query), signature(key_pages), signature(out), room)
        prepared = _PLANS.get(key) or _PLANS.keep(key, self._prepare(query, key_pages, out, scratch))
        ids = _ids(query, out, prepared.ids_shape)
        prepared.run(query, key_pages, self.requests, fp32_scratch(query, scratch, prepared.scores), ids)
        return ids

    def _prepare(
        self, query: torch.Tensor, key_pages: torch.Tensor, out: torch.Tensor | None, scratch: Any
    ) -> _Prepared:
        ids_shape, (rows, columns) = self._check(query, key_pages, out, scratch)
        run: Callable[..., None] = partial(_in_torch, self.layout, self.selection)
        if runs_kernels(query) and len(query):
            from ..kernels.indexer.launch import plan

            ids = BlockIds(_ids(query, out, ids_shape), self.layout).view(Layout.TOKEN_MAJOR)
            run = plan(query, key_pages, self.requests, self.selection, ids, (rows, columns))
        return _Prepared(partial(_within_bounds, run) if query.is_cpu else run, ids_shape, rows * columns)

    def _check(
        self, query: torch.Tensor, key_pages: torch.Tensor, out: torch.Tensor | None, scratch: Any
    ) -> tuple[tuple[int, ...], tuple[int, int]]:
        """Returns the shapes of the result and of the scores."""
        check_tensor(
            "query", query, QUERY_DTYPES, self.requests.seq_lens.device, tokens=None, heads=None, dim=None
        )
        tokens, heads, dim = query.shape
        check_int("the number of heads in query", heads, 1)
        check_int("the last axis of query", dim, 1, MAX_INDEX_DIM)
        key_dtypes = (FP8,) if query.dtype == FP8 else (query.dtype, FP8)
        check_tensor(
            "key_pages", key_pages, key_dtypes, query.device, pages=None, page_size=BLOCK_SIZE, dim=dim
        )
        if key_pages.shape[0] == 0 and self.requests.block_table.numel() > 0:
            raise ValueError("key_pages must have at least one page for block_table to point to, got none")
        top_k, token_major = self.selection.top_k, self.layout is Layout.TOKEN_MAJOR
        if out is not None:
            axes = {"tokens": None, "heads": heads} if token_major else {"heads": heads, "tokens": None}
            name = "a token-major out" if token_major else "a head-major out"
            check_tensor(name, out, (torch.int32,), query.device, **axes, top_k=top_k)
            check_writable("out", out)
            if (room := out.shape[0 if token_major else 1]) < tokens:
                raise ValueError(f"out must have room for {tokens} tokens, got room for {room}")
        columns = _columns(self.requests.max_blocks)
        size, one_token = scratch_size(scratch, query.device), heads * columns * 4
        if size < one_token:
            raise ValueError(
                f"scratch must hold one token's scores, which take {one_token} bytes, got {size}"
            )
        rows = min(tokens, min(size, MOST_SCRATCH_BYTES) // one_token) * heads
        return (tokens, heads, top_k) if token_major else (heads, tokens, top_k), (rows, columns)


def scratch_bytes(tokens: int, heads: int, max_seq_len: int, limit: int = SCRATCH_BYTES) -> int:
    """The most scratch that `select_blocks` uses, under `limit`, for any call within these bounds."""
    return min(tokens * heads * _columns(-(-max_seq_len // BLOCK_SIZE)) * 4, limit)


def _columns(blocks: int) -> int:
    """The width of a row of scores, padded so that every row is aligned."""
    return (max(blocks, 1) + 15) // 16 * 16


def _ids(query: torch.Tensor, out: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor:
    if out is None:
        return query.new_empty(shape, dtype=torch.int32)
    return out if out.shape == shape else out[: shape[0], : shape[1]]


def _within_bounds(
    run: Callable[..., None],
    query: torch.Tensor,
    key_pages: torch.Tensor,
    requests: Requests,
    *rest: torch.Tensor,
) -> None:
    if len(query):
        check_lengths(requests)
        run(query, key_pages, requests, *rest)


@torch.no_grad()
def _in_torch(
    layout: Layout,
    selection: Selection,
    query: torch.Tensor,
    key_pages: torch.Tensor,
    requests: Requests,
    _: torch.Tensor,
    out: torch.Tensor,
) -> None:
    if len(query):
        reference.select_blocks(
            query, key_pages, layout=layout, out=out, **selection._asdict(), **requests._asdict()
        )


@custom_op("select_blocks", writes=("scores", "out"))
def _select_blocks_op(
    query: torch.Tensor,
    key_pages: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor,
    table_rows: torch.Tensor | None,
    slot_table: bool,
    max_query_len: int | None,
    max_seq_len: int | None,
    top_k: int,
    init_blocks: int,
    local_blocks: int,
    scores: torch.Tensor,
    out: torch.Tensor,
) -> None:
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, slot_table, max_query_len, max_seq_len
    )
    plan = SelectBlocksPlan(
        requests, layout=Layout.TOKEN_MAJOR, top_k=top_k, init_blocks=init_blocks, local_blocks=local_blocks
    )
    if len(query):
        plan._run(query, key_pages, out, scores)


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
