"""Our sparse attention in M3's layers in vLLM. It keeps the Triton attention's cache and metadata."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from ...common.limits import ATTENTION_SCRATCH_BYTES, HEAD_DIM
from ...ops import selftest
from ...ops.sparse_attention import FP8, attention_scratch_bytes, scale_arguments, step_plan
from ...runtime.step import StepPlan, StepPlans, View
from ..core import attending, options
from ..core.install import BaseInstaller, Hooks, Replacement
from ..core.patching import layer_of
from . import steps, targets
from .compat import VLLM

CACHE_DTYPES = {"fp8": FP8, "fp8_e4m3": FP8, "bfloat16": torch.bfloat16, "float16": torch.float16}
DECODE_FALLBACK = "; vLLM's faster kernel is kept for plain decode and for small batches of drafts"
_scales = lru_cache(maxsize=1024)(scale_arguments)


def _pages(cache: torch.dtype, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and the values, which vLLM keeps side by side on the last axis."""
    keys, values = kv_cache.view(cache).split_with_sizes((HEAD_DIM, HEAD_DIM), 3)
    return keys, values


def _step_plan(
    phases: steps.Phases, blocks: torch.Tensor, scratch_bytes: int, heads: int, cache: torch.dtype
) -> StepPlan:
    return step_plan(
        phases.rows(),
        blocks,
        steps.scratch(scratch_bytes)(),
        query=View("query", lambda query: query.view(-1, heads, HEAD_DIM)),
        out=View("output", lambda output: output.view(-1, heads, HEAD_DIM)),
        key_pages=View("kv_cache", lambda kv_cache: _pages(cache, kv_cache)[0]),
        value_pages=View("kv_cache", lambda kv_cache: _pages(cache, kv_cache)[1]),
    )


_PLANS = StepPlans(_step_plan)


class Installer(BaseInstaller):
    TARGETS = targets.ATTENTION

    def before_load(self) -> Hooks:
        return {targets.BUILD_ATTENTION: self._build}

    def _build(self, original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        number = layer_of(VLLM.read(layer, "layer_name"))
        self.install([number], self._replacement(number, layer))

    def _replacement(self, number: int, layer: Any) -> Replacement | str:
        config, read = self.worker.vllm_config, partial(VLLM.read, layer)
        impl, dtype = read("impl"), config.model_config.dtype
        group, named = read("impl.num_heads") // read("impl.num_kv_heads"), read("impl.kv_cache_dtype")
        cache = dtype if named == "auto" else CACHE_DTYPES.get(named, named)
        geometry = (read("impl.block_size"), read("impl.topk_blocks"), read("impl.head_size"), group)
        if type(impl) is not targets.TRITON_ATTENTION.get():
            return f"vLLM picks {type(impl).__name__} for this GPU and cache"
        if targets.BATCH_INVARIANT.get():
            return attending.NOT_INVARIANT
        if reason := attending.unsupported_reason(*geometry, dtype, cache):
            return reason
        if reason := self.report.held_back("attention", cache):
            return reason
        ours = Attention(impl, dtype, cache, config, self.report.tuned.min_draft_rows(VLLM.distribution))
        for name in ("_k_scale_float", "_v_scale_float", "topk_indices_buffer"):
            read(name)

        def patch() -> None:
            steps.reserve(layer, ours.scratch)
            impl.forward = ours.forward
            layer.bind_kv_cache = partial(self._bind, layer.bind_kv_cache, number, impl, ours)

        return Replacement(
            attending.describe(group, cache) + ("" if cache == FP8 else DECODE_FALLBACK), patch
        )

    def _bind(
        self, original: Callable[..., None], number: int, impl: Any, ours: "Attention", kv_cache: torch.Tensor
    ) -> None:
        """The cache's strides are known only now. The layer has not run yet, so it can still fall back."""
        original(kv_cache)
        pages = _pages(ours.cache, kv_cache)
        test = selftest.SparseAttention.like(
            *pages, impl.num_heads, impl.topk_blocks, ours.dtype, scratch=ours.limit
        )
        if self.report.passes("attention", [number], test):
            test.warm(*pages)
        else:
            vars(impl).pop("forward", None)


class Attention:
    def __init__(
        self, impl: Any, dtype: torch.dtype, cache: torch.dtype, config: Any, min_draft_rows: int | None
    ) -> None:
        """On a 16-bit cache, ours takes decode batches from `min_draft_rows` drafts times KV heads on."""
        self._min_draft_rows = min_draft_rows or math.inf
        self._context = targets.FORWARD_CONTEXT.get()
        self._heads, self._kv_heads, self._scale = impl.num_heads, impl.num_kv_heads, VLLM.read(impl, "scale")
        self.dtype, self.cache, self._stock = dtype, cache, impl.forward
        sizes = (
            config.scheduler_config.max_num_batched_tokens,
            impl.num_heads,
            impl.num_kv_heads,
            impl.topk_blocks,
        )
        self.limit = options.scratch_limit(ATTENTION_SCRATCH_BYTES)
        self._scratch_bytes = attention_scratch_bytes(*sizes, config.model_config.max_model_len, self.limit)
        self.scratch = steps.scratch(self._scratch_bytes)
        self._unit_scales = _scales(self._scale, 1.0, 1.0)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        output: torch.Tensor,
        query_fp8: None = None,
    ) -> torch.Tensor:
        layers = self._context().attn_metadata
        if not isinstance(layers, dict):  # A profiling run, which has no caches.
            return output
        step = layers[layer.layer_name]
        phases, scales = steps.phases(step, query), self._unit_scales
        if self.cache == FP8:
            scales = _scales(self._scale, layer._k_scale_float, layer._v_scale_float)
        elif phases.prefills is None and self._stock_is_faster(phases):
            self._stock(layer, query, kv_cache, output)
            return output
        plan = _PLANS.get(
            step, phases, layer.topk_indices_buffer, self._scratch_bytes, self._heads, self.cache
        )
        plan.run({"query": query, "kv_cache": kv_cache, "output": output}, scales)
        return output

    def _stock_is_faster(self, phases: steps.Phases) -> bool:
        one_each = phases.decodes and phases.decodes.max_query_len == 1
        return bool(one_each) or phases.num_decode_tokens * self._kv_heads < self._min_draft_rows
