"""Replace the kernels of vLLM's `SparseIndexerTopk`, which every token indexer in a process shares."""

from collections.abc import Callable
from typing import Any

import torch

from ..core import token_topk
from ..core.patching import layer_of
from . import compat, targets
from .compat import VLLM


class Installer(token_topk.TopkInstaller):
    TARGETS = targets.TOKEN_TOPK

    def finish(self) -> None:
        config = self.worker.vllm_config
        model = VLLM.read(self.worker, "get_draft_model" if self.report.target else "get_model")()
        indexers = [
            token_topk.TokenIndexer(
                layer_of(name), k, scores_in_bf16(module), _unsupported(module, k, config)
            )
            for name, module in (model.named_modules() if model is not None else ())
            if (k := tokens_chosen_by(module, config)) is not None
        ]
        context = VLLM.read(config, "model_config.max_model_len")
        self.install_all(indexers, "SparseIndexerTopk", context, targets.device_of(config))

    def hook(self) -> None:
        targets.TOPK_DECODE.wrap(_decode)
        targets.TOPK_PREFILL.wrap(_prefill if compat.SELECTOR_DOES_PREFILL else _per_row)
        compat.BYPASSES_SELECTOR.wrap(lambda *_, **__: False)


def _unsupported(indexer: Any, k: int, vllm_config: Any) -> str | None:
    if type(indexer).__name__ not in targets.TOKEN_INDEXERS:
        return f"{type(indexer).__name__} has kernels of its own"
    if not compat.SELECTOR_DOES_PREFILL and type(indexer).__name__ != targets.TOKEN_INDEXERS[0]:
        return f"before vLLM 0.35, {type(indexer).__name__} calls a kernel directly in prefill"
    if VLLM.read(vllm_config, "parallel_config.decode_context_parallel_size") > 1:
        return "decode context parallelism merges the ranks' top-k with its own kernel"
    if fuses_prefill_topk(indexer, k):
        return f"prefill uses a kernel that fuses scoring and top-k; set {targets.FUSED_TOPK_VARIABLE}=0"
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
    """`max_seq_len` is ignored, because a CUDA graph would keep its value from the time of capture."""
    ends = targets.ROW_ENDS.get()(seq_lens, next_n, len(logits))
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
    token_topk.select(logits, topk_tokens, row_starts, row_ends[:rows], topk_indices[:rows, :topk_tokens])


def _per_row(
    original: Callable[..., None],
    logits: torch.Tensor,
    cu_seqlen_ks: torch.Tensor,
    cu_seqlen_ke: torch.Tensor,
    raw_topk_indices: torch.Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Replaces the prefill top-k of versions before 0.35."""
    starts, ends = cu_seqlen_ks[:num_rows], cu_seqlen_ke
    _prefill(original, None, logits[:num_rows], starts, ends, raw_topk_indices, topk_tokens)


def tokens_chosen_by(module: Any, vllm_config: Any) -> int | None:
    """The `k` of a token indexer, or of a subclass of one. `None` for any other module."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    plain, pooled, compressed = (name in kinds for name in targets.TOKEN_INDEXERS)
    if compressed:
        return int(VLLM.read(module, "group_budget"))
    pool = VLLM.read(vllm_config, "model_config.hf_text_config.index_kpool") if pooled else 1
    return int(VLLM.read(module, "topk_tokens") // pool) if plain or pooled else None


def scores_in_bf16(indexer: Any) -> bool:
    """Only the plain indexer must have `logits_dtype`. One without it scores in fp32."""
    if type(indexer).__name__ == targets.TOKEN_INDEXERS[0]:
        return bool(VLLM.read_since("0.34", indexer, "logits_dtype", None) == torch.bfloat16)
    return getattr(indexer, "logits_dtype", None) == torch.bfloat16


def fuses_prefill_topk(indexer: Any, k: int) -> bool:
    """Whether vLLM may fuse it. The indexer does not store its number of heads, so assume the worst."""
    if targets.USES_FUSED_TOPK.absent:
        return False
    shape, fp4 = tuple(size.get() for size in targets.FUSED_QUERY), getattr(indexer, "use_fp4_cache", True)
    return bool(targets.USES_FUSED_TOPK.get()(query_shape=shape, topk=k, fp4_cache=fp4, full_context=True))
