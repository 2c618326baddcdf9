"""What the indexer and the attention share: SGLang's sparse backend, and a step's requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...common.batch import Requests, even_starts
from ...common.layout import Layout
from ...common.limits import BLOCK_SIZE
from ..core.install import BaseInstaller
from . import compat, targets
from .compat import SGLANG, server_arg

LAYOUT = Layout.HEAD_MAJOR
"""How SGLang's attention reads the ids."""

TABLE: dict[str, Any] = {"layout": LAYOUT, "length_dtypes": (torch.int32, torch.int64), "slot_table": True}
"""How SGLang lays out a step's tensors, for the self-tests."""

RESERVED_TOKENS = 16384
"""SGLang's largest default prefill batch."""


@dataclass
class _Worker:
    """Plain attributes, which `torch.compile` can trace. A worker runs its layers in one thread."""

    rows_per_request: int = 1
    speculates: bool = False
    """If so, SGLang's lengths on the host can lag behind those on the GPU, so they are no upper bound."""


_worker = _Worker()


class SparseInstaller(BaseInstaller):
    """A part that replaces kernels of SGLang's sparse attention backend."""

    def scratch_bytes(self) -> int:
        raise NotImplementedError

    def install_in(self, backend: Any, layers: list[int]) -> None:
        raise NotImplementedError

    def after_load(self) -> None:
        """Reserve the scratch memory while SGLang sizes its caches from what is free.

        `finish` frees it. Each call then allocates its own, since prefill and decode may run on two streams.
        """
        self._reserved: Any = torch.empty(self.scratch_bytes(), dtype=torch.uint8, device=self.worker.device)

    def finish(self) -> None:
        runner, self._reserved = self.worker, None
        backend = SGLANG.read(runner, "attn_backend")
        backend = getattr(backend, "primary", backend)  # Two-batch overlap wraps it.
        backend = getattr(backend, "sparse", backend)
        if not (
            layers := list(getattr(SGLANG.read(runner, "token_to_kv_pool"), "sparse_layer_id_mapping", ()))
        ):
            return
        if self.report.target and not self.report.target.runs(self.part):
            self.install(
                layers, "this is a draft model, and the hook would also replace the target model's kernel"
            )
        elif reason := _unsupported_reason(backend):
            self.install(layers, reason)
        else:
            _worker.speculates = server_arg(runner, "speculative_algorithm") is not None
            self.install_in(backend, layers)


def heads_of(runner: Any, kind: str) -> int:
    """This worker's share of `num_idx_heads`, `num_heads` or `num_kv_heads` in a sparse layer."""
    layers = (module for module in runner.model.modules() if hasattr(module, "num_idx_heads"))
    return max((SGLANG.read(layer, kind) for layer in layers), default=0)


def _unsupported_reason(backend: Any) -> str | None:
    read = SGLANG.read
    if type(backend).__name__ not in compat.HOOKED_BACKENDS:
        return f"{type(backend).__name__} has its own kernels"
    if read(backend, "page_size") % BLOCK_SIZE:
        return f"the page size is {backend.page_size}; pass --page-size {BLOCK_SIZE}"
    if read(backend, "use_dense_sparse_decode"):
        return "dense sparse decode needs SGLang's page tables"
    if read(backend, "use_msa"):
        return "Blackwell's attention has not been tested with ours"
    return None


def pages(slots: torch.Tensor, heads: bool = True) -> torch.Tensor:
    """`[slots, heads, dim]` as `[pages, heads, 128, dim]`, or without `heads` as its first head."""
    (count, width, dim), (stride_slot, stride_head, stride_dim) = slots.shape, slots.stride()
    shape, strides = ((width,), (stride_head,)) if heads else ((), ())
    return slots.as_strided(
        (count // BLOCK_SIZE, *shape, BLOCK_SIZE, dim),
        (BLOCK_SIZE * stride_slot, *strides, stride_slot, stride_dim),
    )


def hook() -> None:
    targets.DECODE_STEP.wrap(_decode_step)


def _decode_step(original: Callable[..., Any], *args: Any, **call: Any) -> Any:
    """Verification arrives as a row for each draft token. Taken together, they read the keys once."""
    _worker.rows_per_request = call.get("packed_queries") or 1
    try:
        return original(*args, **call)
    finally:
        _worker.rows_per_request = 1


def decodes(call: dict[str, Any]) -> Requests:
    query, each = call["q"], _worker.rows_per_request
    rows, lengths = call["slot_ids"], call["seq_lens"]
    if each > 1:
        rows, lengths = rows[each - 1 :: each], lengths[each - 1 :: each]
    starts = even_starts(query.shape[0] // each, each, query.device)
    return Requests(call["req_to_token"], lengths, starts, rows, slot_table=True, max_query_len=each)


def prefills(call: dict[str, Any]) -> Requests:
    batch = (call["req_to_token"], call["seq_lens"], call["cu_seqlens"], call["slot_ids"])
    max_seq_len = None if _worker.speculates else call.get("max_seqlen_k")
    return Requests(*batch, slot_table=True, max_query_len=call["max_seqlen_q"], max_seq_len=max_seq_len)
