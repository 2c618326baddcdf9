"""Our indexer in M3's sparse layers in vLLM. It keeps the Triton indexer's cache and metadata."""

from functools import cache, lru_cache, partial
from typing import Any

import torch

from ...batch import Requests
from ...layout import Layout
from ...ops.select_blocks import SelectBlocksPlan, scratch_bytes, warm_select_blocks
from ...settings import Selection
from ..core import indexing, options, plans
from ..core.install import BaseInstaller, Hooks
from ..core.patching import layer_of
from . import steps, targets


class Installer(BaseInstaller):
    TARGETS = targets.INDEXER

    def before_load(self) -> Hooks:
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
        indexer = indexer_class()(**settings)
        indexer.prepare(config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len)
        detail = indexing.describe(steps.LAYOUT.value, indexer.topk_blocks, indexer.index_cache.dtype)
        self.report.installed("indexer", layer, detail)
        return indexer


@cache
def indexer_class() -> type:
    return type("MiniMaxPluginIndexer", (Indexer, targets.TRITON_INDEXER.get()), {})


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
        self._max_seq_len = max_seq_len
        self._scratch = steps.scratch(
            scratch_bytes(max_tokens, self.num_index_heads, max_seq_len, options.scratch_limit())
        )
        self._selection = Selection(self.topk_blocks, self.init_blocks, self.local_blocks)

    def reserve_workspace(self) -> None:
        """vLLM calls this while it measures memory, before it sizes the caches and captures any graph."""
        scratch, cache = self._scratch(), self.index_cache
        token = scratch.new_zeros((1, self.num_index_heads, self.index_head_dim), dtype=cache.query_dtype)
        warm_select_blocks(
            token, cache.dtype, self._max_seq_len, [torch.int32], scratch=scratch, **self._selection._asdict()
        )

    def forward(self, index_query: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        layers = self._context().attn_metadata
        if not isinstance(layers, dict):  # A run without caches.
            return None, None
        cache = self.index_cache
        step = layers[cache.prefix]
        decodes, prefills, sizes = steps.phases(step, index_query)
        # The buffer is read at each call, because speculative decoding rebinds it.
        phases, results = _plan(decodes, prefills, self.topk_indices_buffer, sizes[:2], self._selection)
        queries = index_query.view(-1, self.num_index_heads, self.index_head_dim).split_with_sizes(sizes)
        keys, scratch = cache.kv_cache, self._scratch()
        for phase, plan, out in phases:
            plan.run(queries[phase], keys, out=out, scratch=scratch)
        return results


@lru_cache(maxsize=plans.STEPS)
def _plan(
    decodes: Requests | None,
    prefills: Requests | None,
    buffer: torch.Tensor,
    sizes: tuple[int, int],
    selection: Selection,
) -> tuple[list[tuple[int, SelectBlocksPlan, torch.Tensor]], Any]:
    """Each phase's plan and rows of the buffer, and those rows as vLLM's own indexer returns them."""
    phases = []
    results: list[torch.Tensor | None] = [None, None]
    for phase, requests, rows in steps.with_ids(decodes, prefills, buffer, sizes):
        phases.append(
            (phase, SelectBlocksPlan(requests, layout=Layout.TOKEN_MAJOR, **selection._asdict()), rows)
        )
        results[phase] = rows.transpose(0, 1)
    return phases, tuple(results)
