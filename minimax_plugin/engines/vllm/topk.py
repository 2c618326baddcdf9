"""Our top-k behind vLLM's `SparseIndexerTopk`, which every token indexer in a process shares."""

from collections.abc import Callable
from typing import Any

import torch

from .. import token_topk
from ..hooks import layer_of
from ..report import Report
from . import names


def install(model: torch.nn.Module, vllm_config: Any, report: Report) -> None:
    indexers = [
        token_topk.Indexer(layer_of(name), k, names.scores_in_bf16(module), _bypass(module, k, vllm_config))
        for name, module in model.named_modules()
        if (k := names.tokens_chosen_by(module, vllm_config)) is not None
    ]
    context = names.VLLM.read(vllm_config, "model_config.max_model_len")
    device = torch.device(names.device_of(vllm_config))
    token_topk.accept(indexers, "SparseIndexerTopk", context, device, report)
    names.TOPK_DECODE.wrap(_decode)
    names.TOPK_PREFILL.wrap(_prefill)
    names.TOPK_PASSES_BY.wrap(lambda *_, **__: False)


def _bypass(indexer: Any, k: int, vllm_config: Any) -> str | None:
    if type(indexer).__name__ not in names.TOKEN_INDEXERS:
        return f"{type(indexer).__name__} has kernels of its own"
    if names.splits_context(vllm_config):
        return "decode context parallelism merges the ranks' choices with its own kernel"
    if names.fuses_prefill_topk(indexer, k):
        return f"a fused kernel scores and chooses in prefill; set {names.FUSED_TOPK_VARIABLE}=0"
    return None


def _decode(
    original: Callable[..., None],
    selector: Any,
    logits: torch.Tensor,
    seq_lens: torch.Tensor,
    next_n: int,
    topk_indices: torch.Tensor,
    topk_tokens: int,
    max_seq_len: int,
) -> None:
    """`max_seq_len` is of no use as a bound: a graph keeps the one that it was captured with."""
    ends = names.ROW_ENDS.get()(seq_lens, next_n, len(logits))
    _prefill(original, selector, logits, None, ends, topk_indices, topk_tokens)


def _prefill(
    original: Callable[..., None],
    selector: Any,
    logits: torch.Tensor,
    row_starts: torch.Tensor | None,
    row_ends: torch.Tensor,
    topk_indices: torch.Tensor,
    topk_tokens: int,
) -> None:
    rows = len(logits)
    token_topk.choose(logits, topk_tokens, row_starts, row_ends[:rows], topk_indices[:rows, :topk_tokens])
