"""Our indexer in M3's sparse layers in vLLM. It keeps the Triton indexer's cache and metadata."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...checkpoint.values import as_int
from ...common.limits import MAX_TOP_K
from ...common.settings import Selection
from ...ops import selftest
from ...ops.select_blocks import scratch_bytes, step_plan
from ...runtime.step import StepPlan, StepPlans
from ..core import indexing, options
from ..core.install import BaseInstaller, Hooks, Replacement
from ..core.patching import PluginError, layer_of
from . import INDEXER_KEY, steps, targets
from .compat import VLLM

NEW_SPARSE_TYPE = "indexed_attention"
"""A sparse layer's entry in `layer_types`, as transformers 5.27 saves it. vLLM knows it from 0.36."""

Results = tuple[torch.Tensor | None, torch.Tensor | None]
"""The decodes' and the prefills' rows of the buffer, head-major, as vLLM's own indexer returns them."""


class Installer(BaseInstaller):
    TARGETS = targets.INDEXER

    def before_load(self) -> Hooks:
        self._layers: list[Any] = []
        self._supported: set[int] = set()
        self._asked = self.worker.vllm_config.additional_config.get(INDEXER_KEY, {})
        return {
            targets.SELECT_INDEXER: lambda original, **choices: partial(self._build, original(**choices)),
            targets.BUILD_ATTENTION: self._collect,
        }

    def _build(self, stock: type, **settings: Any) -> Any:
        """Build vLLM's Triton indexer in place of the class `stock`, if `finish` can then take it over."""
        layer, on_hopper = layer_of(settings["prefix"]), targets.PLATFORM.get().is_device_capability(90)
        geometry = (settings["sparse_block_size"], settings["topk_blocks"], settings["index_head_dim"])
        if stock is not targets.TRITON_INDEXER.get() and not (
            stock.__name__ == targets.FLASHINFER_INDEXER and on_hopper
        ):
            reason: str | None = f"{stock.__name__} is built for this GPU"
        elif "sparse_score_type" in self._asked:
            reason = (
                f"the checkpoint asks for {self._asked['sparse_score_type']!r} scores; vLLM takes the max"
            )
        else:
            reason = indexing.unsupported_reason(*geometry, "max")
        if reason:
            self.install([layer], reason)
            return stock(**settings)
        self._supported.add(layer)
        return targets.TRITON_INDEXER.get()(**settings)

    def _collect(self, original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        self._layers.append(layer)

    def finish(self) -> None:
        """The self-tests run here, since vLLM would count memory taken during the load as weights."""
        config = self.worker.vllm_config
        if not self._layers and not self.report.target and _built_dense(config):
            raise PluginError(
                f"this M3 config calls its sparse layers {NEW_SPARSE_TYPE!r}, and vLLM built them with dense "
                "attention; use the published config.json"
            )
        for layer in self._layers:
            if (number := layer_of(VLLM.read(layer, "layer_name"))) in self._supported:
                self.install([number], self._replacement(layer, config))

    def _replacement(self, layer: Any, config: Any) -> Replacement | str:
        indexer, max_seq_len = VLLM.read(layer, "indexer.impl"), config.model_config.max_model_len
        read = partial(VLLM.read, indexer)
        initial = as_int(
            "sparse_init_block", self._asked.get("sparse_init_block", read("init_blocks")), 0, MAX_TOP_K
        )
        selection = Selection(read("topk_blocks"), initial, read("local_blocks"))
        keys = read("index_cache.dtype")
        if reason := self.report.held_back("indexer", keys):
            return reason
        dtypes = (VLLM.read_since("0.34", indexer.index_cache, "query_dtype", keys), keys)
        shape = (read("num_index_heads"), read("index_head_dim"))
        device = torch.device(targets.device_of(config))
        test = selftest.SelectBlocks(
            device, selection, *shape, *dtypes, max_seq_len, scratch=options.scratch_limit()
        )
        detail = indexing.describe(steps.LAYOUT.value, selection.top_k, test.keys)
        if initial != indexer.init_blocks:
            detail += f"; the first {initial} always, as the checkpoint asks and vLLM would not"
        tokens = config.scheduler_config.max_num_batched_tokens
        size = scratch_bytes(tokens, test.heads, max_seq_len, test.scratch)

        def patch() -> None:
            steps.reserve(layer, steps.scratch(size))
            take_over(indexer, selection, size)

        return Replacement(detail, patch, [test])


def _built_dense(vllm_config: Any) -> bool:
    """Whether this worker built a sparse layer without an index cache. Other stages' layers are not built."""
    kinds = getattr(vllm_config.model_config.hf_text_config, "layer_types", None) or []
    names = VLLM.read(vllm_config, "compilation_config.static_forward_context")
    dense = set(map(layer_of, names)) - {layer_of(name) for name in names if "index" in name}
    return any(kind == NEW_SPARSE_TYPE and layer in dense for layer, kind in enumerate(kinds))


def take_over(impl: Any, selection: Selection, scratch_size: int) -> None:
    """Replace the `forward` of vLLM's Triton indexer `impl`."""
    context, cache = targets.FORWARD_CONTEXT.get(), impl.index_cache

    def forward(index_query: torch.Tensor) -> Results:
        layers = context().attn_metadata
        if not isinstance(layers, dict):  # vLLM's profiling run, which has no caches.
            return None, None
        step = layers[cache.prefix]
        # The buffer is read at each call, because speculative decoding rebinds it.
        phases, buffer = steps.phases(step, index_query), impl.topk_indices_buffer
        plan, results = _PLANS.get(step, phases, buffer, selection, scratch_size)
        query = index_query.view(-1, impl.num_index_heads, impl.index_head_dim)
        plan.run({"query": query, "key_pages": cache.kv_cache})
        return results

    impl.forward = forward


def _plan(
    phases: steps.Phases, buffer: torch.Tensor, selection: Selection, size: int
) -> tuple[StepPlan, Results]:
    """What all of a step's layers share: the plan, with `size` bytes of scratch, and what they return."""
    head_major = buffer.transpose(0, 1)
    decodes = head_major[:, : phases.num_decode_tokens] if phases.decodes else None
    prefills = head_major[:, phases.num_decode_tokens : phases.num_actual_tokens] if phases.prefills else None
    return step_plan(phases.rows(), selection, buffer, steps.scratch(size)()), (decodes, prefills)


_PLANS = StepPlans(_plan)
