"""Our indexer in M3's sparse layers in SGLang. It reads SGLang's table of slots in place."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from ...batch import Requests, even_starts
from ...layout import Layout
from ...limits import BLOCK_SIZE
from ...ops.select_blocks import scratch_bytes, warm_select_blocks
from ..core import indexing, options, plans
from ..core.install import BaseInstaller
from . import compat, targets
from .compat import SGLANG

LAYOUT = Layout.HEAD_MAJOR
"""How SGLang's attention reads the ids."""

RESERVED_TOKENS = 16384
"""SGLang's largest default prefill batch."""

_scratch_limit = cache(options.scratch_limit)
_rows_per_request: ContextVar[int] = ContextVar("rows_per_request", default=1)


class Installer(BaseInstaller):
    TARGETS = targets.INDEXER

    def after_load(self) -> None:
        """Hold memory while SGLang sizes its caches from what is free.

        It is let go afterwards, and each call takes its own: prefill and decode may run on two streams.
        """
        runner, limit = self.worker, options.scratch_limit()
        size = scratch_bytes(RESERVED_TOKENS, index_heads_of(runner), runner.model_config.context_len, limit)
        self._reserved: torch.Tensor | None = torch.empty(size, dtype=torch.uint8, device=runner.device)

    def finish(self) -> None:
        runner, self._reserved = self.worker, None
        backend = sparse_backend(runner)
        read = SGLANG.read
        layers = sparse_layers_of(runner)
        reason = _uncovered(backend, layers) if layers else None
        served = []
        for layer in layers:
            if reason:
                self.report.left("indexer", layer, reason)
            elif layer not in read(backend, "disable_value_layer_ids"):
                self.report.left("indexer", layer, "the layer's index has values as well as keys")
            else:
                served.append(layer)
                key_dtype = _keys(backend, layer).dtype
                self.report.installed(
                    "indexer", layer, indexing.describe(LAYOUT.value, backend.topk_blocks, key_dtype)
                )
        if served:
            hook()
            _warm(runner, backend, _keys(backend, served[0]))


def hook() -> None:
    targets.PREFILL.wrap(prefill)
    targets.DECODE.wrap(_decode)
    targets.DECODE_STEP.wrap(_decode_step)


def _keys(backend: Any, layer: int) -> Any:
    return SGLANG.read(backend, "kv_pool.get_index_k_buffer")(layer)


def _uncovered(backend: Any, layers: list[int]) -> str | None:
    read = SGLANG.read
    if type(backend).__name__ not in compat.HOOKED_BACKENDS:
        return f"{type(backend).__name__} has its own"
    if read(backend, "page_size") % BLOCK_SIZE:
        return f"the page size is {backend.page_size}; pass --page-size {BLOCK_SIZE}"
    if read(backend, "use_dense_sparse_decode"):
        return "dense sparse decode needs SGLang's page tables"
    if read(backend, "indexer_cp") is not None:
        return "its scores are spread over the ranks"
    if getattr(backend, "use_msa", False):
        return "Blackwell's attention has not been tested with ours"
    keys = _keys(backend, layers[0])
    return indexing.uncovered(
        read(backend, "block_size_k"),
        read(backend, "topk_blocks"),
        read(backend, "idx_head_dim"),
        read(backend, "score_type"),
        keys.dtype if isinstance(keys, torch.Tensor) else type(keys).__name__,
    )


def _warm(runner: Any, backend: Any, keys: torch.Tensor) -> None:
    dtype = keys.dtype if getattr(backend, "fp8_attn_gemm", False) else runner.model_config.dtype
    warm_select_blocks(
        keys.new_zeros((1, index_heads_of(runner), keys.shape[-1]), dtype=dtype),
        keys.dtype,
        backend.req_to_token.shape[1],
        (torch.int32, torch.int64),
        top_k=backend.topk_blocks,
        init_blocks=backend.init_blocks,
        local_blocks=backend.local_blocks,
        table_rows=torch.zeros(1, dtype=torch.int64, device=keys.device),
        slot_table=True,
        scratch=options.scratch_limit(),
    )


def _scores_only(call: dict[str, Any]) -> bool:
    return bool(call["disable_index_value"]) and call["sink"] is None


def prefill(original: Callable[..., Any], **call: Any) -> Any:
    if not _scores_only(call):
        return original(**call)
    batch = (call["req_to_token"], call["seq_lens"], call["cu_seqlens"], call["slot_ids"])
    return None, _select(call, Requests(*batch, True, call["max_seqlen_q"], call["max_seqlen_k"]))


def _decode_step(original: Callable[..., Any], *args: Any, **call: Any) -> Any:
    """Verification arrives as a row for each draft token. Taken together, they read the keys once."""
    token = _rows_per_request.set(call.get("packed_queries") or 1)
    try:
        return original(*args, **call)
    finally:
        _rows_per_request.reset(token)


def _decode(original: Callable[..., Any], **call: Any) -> Any:
    if not _scores_only(call):
        return original(**call)
    query, each = call["q"], _rows_per_request.get()
    rows, lengths = call["slot_ids"], call["seq_lens"]
    if each > 1:
        rows, lengths = rows[each - 1 :: each], lengths[each - 1 :: each]
    starts = even_starts(query.shape[0] // each, each, query.device)
    return None, _select(call, Requests(call["req_to_token"], lengths, starts, rows, True, each)), None


def _select(call: dict[str, Any], requests: Requests) -> torch.Tensor:
    """SGLang's scales are positive, so they change no choice."""
    slots = call["k_cache"]
    (count, _, dim), (stride_slot, _, stride_dim) = slots.shape, slots.stride()
    pages = slots.as_strided(
        (count // BLOCK_SIZE, BLOCK_SIZE, dim), (BLOCK_SIZE * stride_slot, stride_slot, stride_dim)
    )
    plan = plans.select_blocks(
        requests,
        layout=LAYOUT,
        top_k=call["topk"],
        init_blocks=call["init_blocks"],
        local_blocks=call["local_blocks"],
    )
    return plan.run(call["q"], pages, scratch=_scratch_limit()).tensor


def sparse_backend(runner: Any) -> Any:
    backend = SGLANG.read(runner, "attn_backend")
    backend = getattr(backend, "primary", backend)  # Two-batch overlap wraps it.
    return getattr(backend, "sparse", backend)


def sparse_layers_of(runner: Any) -> list[int]:
    """The sparse layers that this worker holds."""
    return list(getattr(SGLANG.read(runner, "token_to_kv_pool"), "sparse_layer_id_mapping", ()))


def index_heads_of(runner: Any) -> int:
    """This worker's share of the index heads."""
    return max((getattr(module, "num_idx_heads", 0) for module in runner.model.modules()), default=0)
