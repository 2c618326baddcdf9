"""Our indexer in M3's sparse layers in vLLM. It keeps the Triton indexer's cache and metadata."""

from collections.abc import Callable
from typing import Any

import torch

from ...layout import BlockIds, Layout
from ...ops.select_blocks import scratch_bytes, select_blocks
from .. import indexing, switch
from ..hooks import layer_of
from ..report import Report
from . import names

LAYOUT = Layout.TOKEN_MAJOR
"""How vLLM's attention reads `topk_indices_buffer` on NVIDIA GPUs. vLLM itself declares it nowhere."""


def selector(vllm_config: Any, report: Report) -> Callable[..., Any]:
    """The hook for the function with which vLLM picks an indexer's class."""
    triton_indexer = names.TRITON_INDEXER.get()
    ours = type("MiniMaxPluginIndexer", (Indexer, triton_indexer), {})
    config = vllm_config.model_config.hf_text_config

    def select(original: Callable[..., type], **choices: Any) -> Callable[..., Any]:
        stock = original(**choices)
        on_hopper = names.PLATFORM.get().is_device_capability(90)
        if stock is triton_indexer or (stock.__name__ == names.FLASHINFER_INDEXER and on_hopper):
            geometry = (config.index_block_size, choices["topk_blocks"], config.index_head_dim)
            reason = indexing.uncovered(*geometry, "max", torch.bfloat16)
        else:
            reason = f"{stock.__name__} is built for this GPU"

        def build(**settings: Any) -> Any:
            layer = layer_of(settings["prefix"])
            if reason:
                report.left("indexer", layer, reason)
                return stock(**settings)
            indexer = ours(**settings)
            indexer.prepare(
                vllm_config.scheduler_config.max_num_batched_tokens, vllm_config.model_config.max_model_len
            )
            report.installed(
                "indexer", layer, indexing.describe(LAYOUT, indexer.topk_blocks, indexer.index_cache.dtype)
            )
            return indexer

        return build

    return select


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
        self._context = names.FORWARD_CONTEXT.get()
        self._workspace = names.WORKSPACE.get()
        self._max_seq_len = max_seq_len
        self._scratch_bytes = scratch_bytes(
            max_tokens, self.num_index_heads, max_seq_len, switch.scratch_limit()
        )
        self._choice: dict[str, Any] = {
            "top_k": self.topk_blocks,
            "init_blocks": self.init_blocks,
            "local_blocks": self.local_blocks,
        }

    def reserve_workspace(self) -> None:
        """vLLM calls this while it measures memory, before it sizes the caches and captures any graph."""
        scratch, cache = self._scratch(), self.index_cache
        shape = (self.num_index_heads, self.index_head_dim, cache.query_dtype, cache.dtype)
        indexing.warm(scratch.device, *shape, self._max_seq_len, scratch=scratch, **self._choice)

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
                starts = indexing.even_starts(len(decode.seq_lens), decode.decode_query_len, query.device)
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
