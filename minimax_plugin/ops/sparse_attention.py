"""M3's attention: each token attends to the blocks that the indexer chose for it."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.batch import Requests
from ..common.layout import BlockIds, Layout
from ..common.limits import ATTENTION_SCRATCH_BYTES, BLOCK_SIZE, HEAD_DIM, MAX_GROUP, MAX_TOP_K
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from ..runtime.step import Phase, StepPlan, View
from .checks import (
    check_finite,
    check_int,
    check_lengths,
    check_requests,
    check_tensor,
    check_writable,
    scratch_size,
)

QUERY_DTYPES = (torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn
MAX_SCRATCH_BYTES = 2**31 - 2**20
"""More than this goes unused, so that the kernels can count in 32 bits."""
LOG2_E = math.log2(math.e)
Scratch = torch.Tensor | int | None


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
    A mistake that only the GPU can see, such as a bound that is too low, gives NaN in the tokens it affects.

    Args:
        query: `[tokens, heads, 128]` in bf16 or fp16. Head `h` reads KV head `h // (heads / kv_heads)`.
        key_pages, value_pages: `[pages, kv_heads, 128, 128]` in the query's dtype or e4m3, with any strides.
        blocks: each token's blocks for each KV head, and -1 for none. A repeated id counts once.
        scale: by default `128 ** -0.5`. It and `k_scale` are above 0.
        out: like the query, to write into. Neither it nor `scratch` may overlap another argument.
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
    """`sparse_attention` for one step's requests, checked once. Every layer of the step can share it.

    The values in the requests' tensors may change between runs, within their bounds. Their shapes may not.
    """

    __slots__ = ("__weakref__", "_requests", "_steps")

    def __init__(self, requests: Requests) -> None:
        check_requests(requests)
        self._requests = requests
        self._steps: dict[bool, StepPlan] = {}

    @property
    def requests(self) -> Requests:
        """Read-only, since the launches are fixed for them. Other requests need another plan."""
        return self._requests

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
        scale = HEAD_DIM**-0.5 if scale is None else scale
        scales = scale_arguments(scale, k_scale, v_scale)
        layer = {
            "query": query,
            "key_pages": key_pages,
            "value_pages": value_pages,
            "blocks": blocks.tensor,
            "out": out,
            "scratch": scratch,
        }
        if torch.compiler.is_compiling():
            ids = blocks.view(Layout.TOKEN_MAJOR)
            _check(self.requests, layer, ids)
            out = query.new_empty(query.shape) if out is None else out
            inputs = (query.detach(), key_pages.detach(), value_pages.detach(), ids)
            memory = (scratch, None) if isinstance(scratch, torch.Tensor) else (None, scratch)
            _attention_op(*inputs, *self.requests, float(scale), float(k_scale), float(v_scale), *memory, out)
            return out
        head_major = blocks.layout is Layout.HEAD_MAJOR  # An enum is slow to hash.
        if head_major not in self._steps:
            self._steps[head_major] = StepPlan(_OP, [Phase(self.requests, blocks.layout)])
        return self._steps[head_major].run(layer, scales)["out"]


def step_plan(
    phases: Iterable[tuple[Requests, slice]], blocks: torch.Tensor, scratch: Scratch, **views: View
) -> StepPlan:
    """For a step whose phases each have their requests and their rows of the token-major `blocks`.

    Each layer runs it with `query`, `key_pages`, `value_pages` and `out`, or with the sources of `views` of
    those names, and with its `scale_arguments`.
    """
    each = [
        Phase(requests, Layout.TOKEN_MAJOR, {"blocks": blocks[rows], "scratch": scratch}, rows)
        for requests, rows in phases
    ]
    for phase in each:
        check_requests(phase.requests)
    return StepPlan(_OP, each, per_token=("query", "out"), views=views)


def scale_arguments(scale: float, k_scale: float, v_scale: float) -> dict[str, float]:
    """A layer's scales, checked. The kernels take `qk_scale`, which is in base 2, and `v_scale`."""
    check_finite("scale", scale)
    check_finite("k_scale", k_scale)
    check_finite("v_scale", v_scale)
    if not (scale > 0 and 1e-20 <= scale * k_scale <= 1e20 and abs(v_scale) <= 1e20):
        raise ValueError(
            "scale and k_scale must be above 0, with a product from 1e-20 to 1e20, and v_scale within 1e20 "
            f"of 0, got scale={scale}, k_scale={k_scale}, v_scale={v_scale}"
        )
    return {
        "scale": scale,
        "k_scale": k_scale,
        "qk_scale": scale * k_scale * LOG2_E,
        "v_scale": float(v_scale),
    }


def _prepare(layout: Layout, requests: Requests, **tensors: Any) -> Program:
    query, out = tensors["query"], tensors["out"]
    ids = BlockIds(tensors["blocks"], layout).view(Layout.TOKEN_MAJOR)
    scratch_bytes = _check(requests, tensors, ids)
    buffers: dict[str, Any] = {"out": (query.shape, query.dtype)}
    check = (lambda call: check_lengths(call["requests"])) if query.is_cpu else None
    if not runs_kernels(query) or len(query) == 0:
        return Program(partial(_in_torch, layout), buffers, check)
    from ..kernels.attention.launch import plan

    out = query.new_empty(query.shape) if out is None else out
    launches, words = plan({**tensors, "blocks": ids[: len(query)], "out": out}, requests, scratch_bytes)
    return Program(launches, {**buffers, "scratch": ((words,), torch.float32)}, check)


_OP = Op(_prepare, writes=("out", "scratch"))


def _check(requests: Requests, tensors: Values, ids: torch.Tensor) -> int:
    """Returns the bytes of scratch that may be used. `ids` is token-major."""
    query, keys, values, out = (tensors[name] for name in ("query", "key_pages", "value_pages", "out"))
    device = requests.seq_lens.device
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
    if pages == 0 and requests.block_table.numel() > 0:
        raise ValueError("key_pages must have at least one page for block_table to point to, got none")
    axes = {"tokens": None, "kv_heads": kv_heads, "top_k": None}
    check_tensor("blocks, seen token-major,", ids, (torch.int32,), device, **axes)
    check_int("the number of tokens in blocks", ids.shape[0], tokens)
    check_int("the last axis of blocks", ids.shape[2], 1, MAX_TOP_K)
    if out is not None:
        check_tensor("out", out, (query.dtype,), device, tokens=tokens, heads=heads, dim=HEAD_DIM)
        check_writable("out", out)
    return min(scratch_size(tensors["scratch"], device, ATTENTION_SCRATCH_BYTES), MAX_SCRATCH_BYTES)


def _in_torch(layout: Layout, call: Values) -> None:
    names = ("query", "key_pages", "value_pages", "out", "scale", "k_scale", "v_scale")
    reference.sparse_attention(
        blocks=BlockIds(call["blocks"], layout),
        **{name: call[name] for name in names},
        **call["requests"]._asdict(),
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
    requests = Requests(
        block_table, seq_lens, query_start, table_rows, slot_table, max_query_len, max_seq_len
    )
    check_requests(requests)
    layer = {"query": query, "key_pages": key_pages, "value_pages": value_pages, "blocks": ids, "out": out}
    phase = Phase(requests, Layout.TOKEN_MAJOR, {"scratch": scratch_limit if scratch is None else scratch})
    StepPlan(_OP, [phase]).run(layer, scale_arguments(scale, k_scale, v_scale))


def attention_scratch_bytes(
    tokens: int, heads: int, kv_heads: int, top_k: int, max_seq_len: int, limit: int = ATTENTION_SCRATCH_BYTES
) -> int:
    """The scratch with which any call within these bounds takes one pass, or `limit` if that is less."""
    partials = heads * (max(top_k, 16) + 1) * (2 * HEAD_DIM + 4)
    planning = kv_heads * (max_seq_len // BLOCK_SIZE + 2304)
    return min(tokens * (partials + planning) + 1024 * (kv_heads + 1), limit) // 16 * 16
