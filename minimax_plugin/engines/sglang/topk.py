"""Our top-k behind SGLang's `DSATopKBackend`, with its step from a row's positions to the cache's slots."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import token_topk
from ..core.install import BaseInstaller
from . import compat, targets
from .compat import SGLANG, server_arg


class Installer(BaseInstaller):
    TARGETS = (*targets.TOKEN_TOPK, compat.BF16_SCORES)

    def finish(self) -> None:
        runner = self.worker
        indexers = [
            token_topk.Indexer(
                module.layer_id, module.index_topk, compat.scores_in_bf16(), _bypass(runner, module)
            )
            for module in runner.model.modules()
            if isinstance(module, targets.TOKEN_INDEXER.get())
        ]
        context = SGLANG.read(runner, "model_config.context_len")
        token_topk.accept(indexers, "DSATopKBackend", context, torch.device(runner.device), self.report)
        targets.TOPK.wrap(_positions)
        targets.TOPK_TRANSFORM.wrap(_slots)


def _bypass(runner: Any, indexer: Any) -> str | None:
    if type(indexer).__name__ not in targets.TOKEN_INDEXERS:
        return f"{type(indexer).__name__} has kernels of its own"
    if not attends_sparsely(runner):
        return "the attention backend does not call the indexer; pass --attention-backend dsa"
    if server_arg(runner, "dcp_size") > 1:
        return "decode context parallelism chooses with its own kernel"
    if SGLANG.read_since("1.0", indexer, "sampled_prefill_topk", None) is not None:
        return f"a fused kernel scores and chooses in prefill; set {targets.SAMPLED_TOPK_VARIABLE}=0"
    return None


def _positions(
    original: Callable[..., Any],
    backend: Any,
    score: torch.Tensor,
    lengths: torch.Tensor,
    topk: int,
    row_starts: torch.Tensor | None = None,
) -> torch.Tensor:
    if row_starts is None:
        return token_topk.choose(score, topk, None, lengths.int())
    return token_topk.choose(score, topk, row_starts.int(), (row_starts + lengths).int())


def _slots(
    original: Callable[..., Any],
    backend: Any,
    logits: torch.Tensor,
    lengths: torch.Tensor,
    topk: int,
    topk_transform_method: Any,
    attn_metadata: Any,
    cu_seqlens_q_topk: torch.Tensor | None = None,
    topk_indices_offset: torch.Tensor | None = None,
    row_starts: torch.Tensor | None = None,
    batch_idx_list: Sequence[int] | torch.Tensor | None = None,
    force_unfused_topk: bool = False,
    packed_extend_topk: bool = False,
) -> torch.Tensor:
    """`packed_extend_topk` only picks among SGLang's kernels."""
    ids = _positions(original, backend, logits, lengths, topk, row_starts)
    if force_unfused_topk or not targets.FUSES_TOPK.get().get():
        return ids
    if topk_transform_method == targets.RAGGED.get():
        if topk_indices_offset is None:
            raise ValueError("a ragged top-k needs topk_indices_offset")
        return torch.where(ids < 0, ids, ids + topk_indices_offset[:, None]).int()
    pages, page_size, slots = (
        attn_metadata.real_page_table,
        attn_metadata.page_size,
        attn_metadata.page_table_1,
    )
    places = ids.clamp(min=0).long()
    if row_starts is None and batch_idx_list is None and len(pages) == len(ids):
        # Decode. Its graphs hold no table of single slots.
        found = pages.gather(1, places // page_size) * page_size + ids % page_size
    elif cu_seqlens_q_topk is None:
        raise ValueError("a paged top-k over several rows a request needs cu_seqlens_q_topk")
    else:
        found = slots[_requests(len(ids), cu_seqlens_q_topk, batch_idx_list)[:, None], places]
    return torch.where(ids < 0, ids, found).int()


def _requests(rows: int, starts: torch.Tensor, chosen: Sequence[int] | torch.Tensor | None) -> torch.Tensor:
    """Each row's request. `starts` cuts the rows into runs, and `chosen` names each run's request."""
    counting = torch.arange(rows, dtype=starts.dtype, device=starts.device)
    runs = torch.searchsorted(starts[1:-1], counting, right=True)
    if chosen is None:
        return runs
    if not isinstance(chosen, torch.Tensor):
        chosen = torch.tensor(chosen, device="cpu", pin_memory=starts.is_cuda).to(
            starts.device, non_blocking=True
        )
    return chosen[runs]


def attends_sparsely(runner: Any) -> bool:
    """Whether the attention backend, or one that it wraps, hands the indexers a `DSATopKBackend`."""
    backends = [SGLANG.read(runner, "attn_backend")]
    for wrapped in ("primary", "full_attn_backend", "decode_backend", "prefill_backend"):
        backends += [getattr(backend, wrapped) for backend in backends if hasattr(backend, wrapped)]
    return any(hasattr(backend, "dsa_topk_backend") for backend in backends)
