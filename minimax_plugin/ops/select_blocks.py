"""The indexer: which key blocks a token attends to."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.batch import Requests
from ..common.layout import BlockIds, Layout, check_layout
from ..common.limits import BLOCK_SIZE, INDEX_DTYPES, MAX_INDEX_DIM, MAX_TOP_K, SCRATCH_BYTES
from ..common.settings import Selection
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from ..runtime.step import Phase, StepPlan
from .checks import check_int, check_lengths, check_requests, check_tensor, check_writable, scratch_size

FP8 = torch.float8_e4m3fn
QUERY_DTYPES = tuple(getattr(torch, name) for name in INDEX_DTYPES)
MAX_SCRATCH_BYTES = 2**32
"""More than this goes unused, so that the kernels can index the scores in 32 bits."""
Scratch = torch.Tensor | int | None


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
        scratch: a contiguous tensor to hold the scores, or a limit in bytes (default 256 MiB). Neither it
            nor `out` may overlap another argument.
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


class SelectBlocksPlan:
    """`select_blocks` for one step's requests, checked once. Every layer of the step can share it.

    The values in the requests' tensors may change between runs, within their bounds. Their shapes may not.
    Its attributes are read-only, since the launches are fixed for them.
    """

    __slots__ = ("__weakref__", "_requests", "_settings", "_step")

    def __init__(
        self,
        requests: Requests,
        *,
        layout: Layout,
        top_k: int = 16,
        init_blocks: int = 0,
        local_blocks: int = 1,
    ) -> None:
        self._requests, self._settings = requests, (layout, Selection(top_k, init_blocks, local_blocks))
        self._step: StepPlan | None = None  # Made by the first eager run: `torch.compile` cannot trace it.
        check_layout(layout)
        check_requests(requests)
        _check_selection(self._settings[1])

    @property
    def requests(self) -> Requests:
        return self._requests

    @property
    def layout(self) -> Layout:
        return self._settings[0]

    def run(
        self,
        query: torch.Tensor,
        key_pages: torch.Tensor,
        *,
        out: torch.Tensor | None = None,
        scratch: torch.Tensor | int | None = None,
    ) -> BlockIds:
        """It checks tensors, and plans their launches, on first seeing their shapes, strides and dtypes."""
        requests, (layout, selection) = self._requests, self._settings
        layer = {"query": query, "key_pages": key_pages, "out": out, "scratch": scratch}
        if torch.compiler.is_compiling():
            shape, _ = _check(layout, selection, requests, layer)
            ids = query.new_empty(shape, dtype=torch.int32) if out is None else out
            memory = (scratch, None) if isinstance(scratch, torch.Tensor) else (None, scratch)
            token_major = BlockIds(ids, layout).view(Layout.TOKEN_MAJOR)
            _select_blocks_op(query.detach(), key_pages.detach(), *requests, *selection, *memory, token_major)
        else:
            self._step = self._step or StepPlan(_OP, [Phase(requests, self._settings)])
            ids = self._step.run(layer)["out"]
        if out is not None and out.shape[axis := _token_axis(layout)] != query.shape[0]:
            ids = out.narrow(axis, 0, query.shape[0])
        return BlockIds(ids, layout)


def step_plan(
    phases: Iterable[tuple[Requests, slice]], selection: Selection, out: torch.Tensor, scratch: Scratch
) -> StepPlan:
    """For a step whose phases each have their requests and their rows of the token-major `out`.

    Each layer runs it with its `query` and `key_pages`.
    """
    each = [
        Phase(requests, (Layout.TOKEN_MAJOR, selection), {"out": out[rows], "scratch": scratch}, rows)
        for requests, rows in phases
    ]
    _check_selection(selection)
    for phase in each:
        check_requests(phase.requests)
    return StepPlan(_OP, each, per_token=("query",))


def scratch_bytes(tokens: int, heads: int, max_seq_len: int, limit: int = SCRATCH_BYTES) -> int:
    """The most scratch that `select_blocks` uses, under `limit`, for any call within these bounds."""
    return min(tokens * heads * _row_stride(-(-max_seq_len // BLOCK_SIZE)) * 4, limit)


def _row_stride(blocks: int) -> int:
    """The width of a row of scores, padded so that every row is aligned."""
    return (max(blocks, 1) + 15) // 16 * 16


def _token_axis(layout: Layout) -> int:
    return 0 if layout is Layout.TOKEN_MAJOR else 1


def _prepare(settings: tuple[Layout, Selection], requests: Requests, **tensors: Any) -> Program:
    (layout, selection), query, out = settings, tensors["query"], tensors["out"]
    shape, tokens_per_pass = _check(layout, selection, requests, tensors)
    buffers: dict[str, Any] = {"out": (shape, torch.int32)}
    if len(query) == 0:
        return Program(lambda call: None, buffers)
    check = (lambda call: check_lengths(call["requests"])) if query.is_cpu else None
    if not runs_kernels(query):
        return Program(partial(_in_torch, layout, selection), buffers, check)
    from ..kernels.indexer.launch import plan

    out = query.new_empty(shape, dtype=torch.int32) if out is None else out
    ids, stride = BlockIds(out, layout).view(Layout.TOKEN_MAJOR), _row_stride(requests.max_blocks)
    launches = plan({**tensors, "out": ids}, requests, selection, tokens_per_pass, stride)
    buffers["scratch"] = ((tokens_per_pass * query.shape[1] * stride,), torch.float32)
    return Program(list(launches), buffers, check)


_OP = Op(_prepare, writes=("out", "scratch"))


def _check_selection(selection: Selection) -> None:
    top_k, init_blocks, local_blocks = selection
    check_int("top_k", top_k, 1, MAX_TOP_K)
    check_int("init_blocks", init_blocks, 0)
    check_int("local_blocks", local_blocks, 0)
    if init_blocks + local_blocks > top_k:
        raise ValueError(
            f"init_blocks + local_blocks must be at most top_k, got {init_blocks} + {local_blocks} > {top_k}"
        )


def _check(
    layout: Layout, selection: Selection, requests: Requests, tensors: Values
) -> tuple[tuple[int, ...], int]:
    """Returns the shape of the result, and the number of tokens whose scores fit in the scratch."""
    query, key_pages, out, scratch = (tensors[name] for name in ("query", "key_pages", "out", "scratch"))
    check_tensor("query", query, QUERY_DTYPES, requests.seq_lens.device, tokens=None, heads=None, dim=None)
    tokens, heads, dim = query.shape
    check_int("the number of heads in query", heads, 1)
    check_int("the last axis of query", dim, 1, MAX_INDEX_DIM)
    key_dtypes = (FP8,) if query.dtype == FP8 else (query.dtype, FP8)
    check_tensor("key_pages", key_pages, key_dtypes, query.device, pages=None, page_size=BLOCK_SIZE, dim=dim)
    if key_pages.shape[0] == 0 and requests.block_table.numel() > 0:
        raise ValueError("key_pages must have at least one page for block_table to point to, got none")
    top_k, token_major = selection.top_k, layout is Layout.TOKEN_MAJOR
    if out is not None:
        axes = {"tokens": None, "heads": heads} if token_major else {"heads": heads, "tokens": None}
        name = "a token-major out" if token_major else "a head-major out"
        check_tensor(name, out, (torch.int32,), query.device, **axes, top_k=top_k)
        check_writable("out", out)
        if (room := out.shape[_token_axis(layout)]) < tokens:
            raise ValueError(f"out must have room for {tokens} tokens, got room for {room}")
    size, one_token = scratch_size(scratch, query.device), heads * _row_stride(requests.max_blocks) * 4
    if size < one_token:
        raise ValueError(f"scratch must hold one token's scores, which take {one_token} bytes, got {size}")
    shape = (tokens, heads, top_k) if token_major else (heads, tokens, top_k)
    return shape, min(tokens, min(size, MAX_SCRATCH_BYTES) // one_token)


def _in_torch(layout: Layout, selection: Selection, call: Values) -> None:
    options = {**selection._asdict(), **call["requests"]._asdict()}
    reference.select_blocks(call["query"], call["key_pages"], layout=layout, out=call["out"], **options)


@custom_op("select_blocks", writes=("scratch", "out"))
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
    scratch: torch.Tensor | None,
    scratch_limit: int | None,
    out: torch.Tensor,
) -> None:
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, slot_table, max_query_len, max_seq_len
    )
    selection = Selection(top_k, init_blocks, local_blocks)
    memory = scratch_limit if scratch is None else scratch
    step_plan([(requests, slice(None))], selection, out, memory).run({"query": query, "key_pages": key_pages})
