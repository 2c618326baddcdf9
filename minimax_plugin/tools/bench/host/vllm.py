"""vLLM's own routers, indexers and attentions, with and without our adapter in them."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import override_forward_context
from vllm.models.minimax_m3.common import indexer as stock, sparse_attention
from vllm.v1.worker.workspace import init_workspace_manager

from ....common.limits import BLOCK_SIZE
from ....common.settings import Selection
from ....engines.vllm import attention, indexer, moe, router, targets
from ....ops.select_blocks import scratch_bytes
from ..problems import DIM, TOP_BLOCKS
from .steps import DECODES, EXPERTS, HEADS, LAYERS, PAGES, SCALE, TOP_K, WIDTH, MixedStep, Runner, key_caches

MAX_TOKENS = 8192


def runners(device: str) -> Iterator[tuple[str, Runner]]:
    yield "router", _router(device)
    yield "indexer", _indexer(device)
    yield "attention", _attention(device)
    yield "gate and router", _gate(device)


def _two_routers(device: str) -> list[Any]:
    bias = torch.zeros(EXPERTS, device=device)
    return [targets.BIAS_ROUTER.get()(TOP_K, EXPERTS, bias, True, SCALE) for _ in range(2)]


def _without_padding(step: MixedStep) -> Any:
    return override_forward_context(
        SimpleNamespace(is_padding=step.logits.new_zeros(len(step.logits), dtype=torch.bool))
    )


def _router(device: str) -> Runner:
    routers = _two_routers(device)
    router.patch(moe.MoeLayer(0, SimpleNamespace(router=routers[True])))

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        with _without_padding(step):
            yield lambda _: routers[plugin]._compute_routing(step.logits, step.logits, None)

    return runner


def _gate(device: str) -> Runner:
    def product(hidden: torch.Tensor) -> tuple[torch.Tensor, None]:
        """What `GateLinear` calls for this shape."""
        return torch.ops.vllm.fp32_router_gemm_dispatch(hidden, weight, True), None

    importlib.import_module("vllm.model_executor.layers.fused_moe.router.gate_linear")
    weight, routers = torch.randn(EXPERTS, WIDTH, device=device) / WIDTH**0.5, _two_routers(device)
    gates = [SimpleNamespace(weight=weight, forward=product) for _ in routers]
    layer = moe.MoeLayer(0, SimpleNamespace(router=routers[True]), SimpleNamespace(gate=gates[True]))
    router.patch(layer, gates[True])

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        multiply, choose = gates[plugin].forward, routers[plugin]._compute_routing
        with _without_padding(step):
            yield lambda _: choose(step.hidden, multiply(step.hidden)[0], None)

    return runner


def _indexer(device: str) -> Runner:
    init_workspace_manager(torch.device(device))
    settings = {"num_kv_heads": 1, "num_index_heads": 1, "index_head_dim": DIM, "scale": DIM**-0.5}
    settings |= {"topk_blocks": TOP_BLOCKS, "sparse_block_size": BLOCK_SIZE, "local_blocks": 1}
    buffer = torch.zeros(MAX_TOKENS, 1, TOP_BLOCKS, dtype=torch.int32, device=device)
    with set_current_vllm_config(VllmConfig()):
        build = partial(targets.TRITON_INDEXER.get(), topk_indices_buffer=buffer, **settings)
        layers = [[build(prefix=f"{side}.{n}") for n in range(LAYERS)] for side in ("engine", "ours")]
    for engines, ours, keys in zip(*layers, key_caches(device), strict=True):
        engines.index_cache.kv_cache = ours.index_cache.kv_cache = keys
        indexer.take_over(ours, Selection(TOP_BLOCKS, 0, 1), scratch_bytes(MAX_TOKENS, 1, PAGES * BLOCK_SIZE))

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        query, metadata = step.query.flatten(1), _indexer_metadata(step)
        shared = {layer.index_cache.prefix: metadata for layer in layers[plugin]}
        with override_forward_context(SimpleNamespace(attn_metadata=shared)):
            yield lambda number: layers[plugin][number].forward(query)

    return runner


def _indexer_metadata(step: MixedStep) -> Any:
    seq_lens, table = step.seq_lens[:DECODES], step.table[:DECODES]
    return stock.MiniMaxM3IndexerMetadata(
        *_whole_batch(step),
        prefill=stock.MiniMaxM3IndexerPrefillMetadata(**_prefill(step)),
        decode=stock.MiniMaxM3IndexerDecodeMetadata(seq_lens, table, step.max_seq_len, 1, 1),
    )


def _attention(device: str) -> Runner:
    impl = targets.TRITON_ATTENTION.get()(
        HEADS, DIM, DIM**-0.5, 1, topk_blocks=TOP_BLOCKS, sparse_block_size=BLOCK_SIZE
    )
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_batched_tokens=MAX_TOKENS),
        model_config=SimpleNamespace(max_model_len=PAGES * BLOCK_SIZE),
    )
    sides = (impl, attention.Attention(impl, torch.bfloat16, torch.bfloat16, config, min_draft_rows=None))
    ids = torch.arange(TOP_BLOCKS, dtype=torch.int32, device=device).repeat(MAX_TOKENS, 1, 1)
    layer = SimpleNamespace(layer_name="layer", topk_indices_buffer=ids)
    caches = [torch.cat([keys, keys], 2)[:, None] for keys in key_caches(device)]

    @contextlib.contextmanager
    def runner(step: MixedStep, plugin: bool) -> Iterator[Callable[[int], object]]:
        query, out = step.heads.flatten(1), torch.empty_like(step.heads).flatten(1)
        with override_forward_context(SimpleNamespace(attn_metadata={"layer": _attention_metadata(step)})):
            yield lambda number: sides[plugin].forward(layer, query, caches[number], out)

    return runner


def _attention_metadata(step: MixedStep) -> Any:
    prefill = {**_prefill(step), "cu_seqlens_k": None, "total_kv_blocks": PAGES}
    return sparse_attention.MiniMaxM3SparseMetadata(
        *_whole_batch(step),
        prefill=sparse_attention.MiniMaxM3SparsePrefillMetadata(**prefill),
        decode=sparse_attention.MiniMaxM3SparseDecodeMetadata(
            step.seq_lens[:DECODES], step.table[:DECODES], 1
        ),
    )


def _whole_batch(step: MixedStep) -> tuple[Any, ...]:
    return step.seq_lens, step.max_seq_len, None, len(step.query), DECODES, DECODES, 1, step.new


def _prefill(step: MixedStep) -> dict[str, Any]:
    seq_lens, starts = step.seq_lens[DECODES:], step.query_start[DECODES:] - DECODES
    lengths = {"seq_lens": seq_lens, "context_lens": seq_lens - step.new, "cu_seqlens_q": starts}
    bounds = {"max_query_len": step.new, "max_seq_len": step.max_seq_len}
    return {"block_table": step.table[DECODES:], **lengths, **bounds}
