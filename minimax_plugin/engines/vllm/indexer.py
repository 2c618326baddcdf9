"""Our indexer in M3's sparse layers in vLLM. It keeps the Triton indexer's cache and metadata."""

from functools import partial
from typing import Any

import torch

from ...batch import even_starts
from ...layout import BlockIds, Layout
from ...ops.select_blocks import scratch_bytes, select_blocks, warm_select_blocks
from ..core import indexing, options
from ..core.install import BaseInstaller, Hooks
from ..core.patching import layer_of
from . import targets

LAYOUT = Layout.TOKEN_MAJOR
"""How vLLM's attention reads `topk_indices_buffer` on NVIDIA GPUs. vLLM itself declares it nowhere."""


class Installer(BaseInstaller):
    TARGETS = targets.INDEXER

    def before_load(self) -> Hooks:
        self._ours = type("MiniMaxPluginIndexer", (Indexer, targets.TRITON_INDEXER.get()), {})
        return {targets.SELECT_INDEXER: lambda original, **choices: partial(self._build, original(**choices))}

    def _build(self, stock: type, **settings: Any) -> Any:
        """Called in place of the class that vLLM picked."""
        config, layer = self.worker.vllm_config, layer_of(settings["prefix"])
        on_hopper = targets.PLATFORM.get().is_device_capability(90)
        if stock is targets.TRITON_INDEXER.get() or (
            stock.__name__ == targets.FLASHINFER_INDEXER and on_hopper
        ):
            geometry = (settings["sparse_block_size"], settings["topk_blocks"], settings["index_head_dim"])
            reason = indexing.uncovered(*geometry, "max")
        else:
            reason = f"{stock.__name__} is built for this GPU"
        if reason:
            self.report.left("indexer", layer, reason)
            return stock(**settings)
        indexer = self._ours(**settings)
        indexer.prepare(config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len)
        detail = indexing.describe(LAYOUT.value, indexer.topk_blocks, indexer.index_cache.dtype)
        self.report.installed("indexer", layer, detail)
        return indexer


class Indexer:
    """The methods that we put in front of vLLM's Triton indexer, which sets these attributes."""

    num_index_heads: int
    index_head_dim: int
    topk_blocks: int
    init_blocks: int
    local_blocks: int
    index_cache: Any
    topk_indices_buffer: torch.Tensor

    def prepare(self, max_tokens: int, max_seq_len: int) -> None:
        self._context = targets.FORWARD_CONTEXT.get()
        self._workspace = targets.WORKSPACE.get()
        self._max_seq_len = max_seq_len
        self._scratch_bytes = scratch_bytes(
            max_tokens, self.num_index_heads, max_seq_len, options.scratch_limit()
        )
        self._choice: dict[str, Any] = {
            "top_k": self.topk_blocks,
            "init_blocks": self.init_blocks,
            "local_blocks": self.local_blocks,
        }

    def reserve_workspace(self) -> None:
        """vLLM calls this while it measures memory, before it sizes the caches and captures any graph."""
        scratch, cache = self._scratch(), self.index_cache
        token = scratch.new_zeros((1, self.num_index_heads, self.index_head_dim), dtype=cache.query_dtype)
        warm_select_blocks(
            token, cache.dtype, self._max_seq_len, [torch.int32], scratch=scratch, **self._choice
        )

    def forward(self, index_query: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        layers = self._context().attn_metadata
        if not isinstance(layers, dict):  # A run without caches.
            return None, None
        step = layers[self.index_cache.prefix]
        query = index_query[: step.num_actual_tokens].view(-1, self.num_index_heads, self.index_head_dim)
        # Read at each call, because speculative decoding rebinds the buffer.
        buffer = BlockIds(self.topk_indices_buffer, LAYOUT).view(Layout.TOKEN_MAJOR)
        decoded = step.num_decode_tokens
        decode_ids = prefill_ids = None
        if (decode := step.decode) is not None:
            starts, most = decode.query_start_loc, decode.decode_query_len or None
            if starts is None:
                starts = even_starts(len(decode.seq_lens), decode.decode_query_len, query.device)
            decode_ids = self._select(query[:decoded], decode, starts, buffer, most, None)
        if (prefill := step.prefill) is not None:
            bounds = (prefill.max_query_len, prefill.max_seq_len)
            prefill_ids = self._select(
                query[decoded:], prefill, prefill.cu_seqlens_q, buffer[decoded:], *bounds
            )
        return decode_ids, prefill_ids

    def _select(
        self,
        query: torch.Tensor,
        requests: Any,
        starts: torch.Tensor,
        out: torch.Tensor,
        max_query_len: int | None,
        max_seq_len: int | None,
    ) -> torch.Tensor:
        ids = select_blocks(
            query,
            self.index_cache.kv_cache,
            requests.block_table,
            requests.seq_lens,
            starts,
            layout=Layout.TOKEN_MAJOR,
            out=out,
            max_query_len=max_query_len,
            max_seq_len=max_seq_len,
            scratch=self._scratch(),
            **self._choice,
        )
        return ids.view(Layout.HEAD_MAJOR)  # What vLLM's own indexer returns.

    def _scratch(self) -> torch.Tensor:
        scratch: torch.Tensor = self._workspace().get_simultaneous(((self._scratch_bytes,), torch.uint8))[0]
        return scratch
