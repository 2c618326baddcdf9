"""Replace the kernels of SGLang's `DSATopKBackend`: the top-k, and the mapping of its result to KV slots."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import token_topk
from . import compat, targets
from .compat import SGLANG, server_arg


class Installer(token_topk.TopkInstaller):
    TARGETS = (*targets.TOKEN_TOPK, compat.BF16_SCORES)

    def finish(self) -> None:
        runner, bf16 = self.worker, not compat.BF16_SCORES.absent and bool(compat.BF16_SCORES.get()())
        indexers = [
            token_topk.TokenIndexer(module.layer_id, module.index_topk, bf16, _unsupported(runner, module))
            for module in runner.model.modules()
            if isinstance(module, targets.TOKEN_INDEXER.get())
        ]
        context = SGLANG.read(runner, "model_config.context_len")
        self.install_all(indexers, "DSATopKBackend", context, runner.device)

    def hook(self) -> None:
        targets.TOPK.wrap(_positions)
        targets.TOPK_TRANSFORM.wrap(_slots)


def _unsupported(runner: Any, indexer: Any) -> str | None:
    if type(indexer).__name__ not in targets.TOKEN_INDEXERS:
        return f"{type(indexer).__name__} has kernels of its own"
    if not attends_sparsely(runner):
        return "the attention backend does not call the indexer; pass --attention-backend dsa"
    if server_arg(runner, "dcp_size") > 1:
        return "decode context parallelism has its own top-k kernel"
    if SGLANG.read_since("1.0", indexer, "sampled_prefill_topk", None) is not None:
        return f"prefill uses a kernel that fuses scoring and top-k; set {targets.SAMPLED_TOPK_VARIABLE}=0"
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
        return token_topk.select(score, topk, None, lengths.int())
    return token_topk.select(score, topk, row_starts.int(), (row_starts + lengths).int())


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
    """The top-k as KV slots. `packed_extend_topk` only picks among SGLang's kernels, so it is unused."""
    ids = _positions(original, backend, logits, lengths, topk, row_starts)
    if force_unfused_topk or not targets.FUSES_TOPK.get().get():
        return ids
    if topk_transform_method == targets.RAGGED.get():
        if topk_indices_offset is None:
            raise ValueError("a ragged top-k needs topk_indices_offset")
        return torch.where(ids < 0, ids, ids + topk_indices_offset[:, None]).int()
    pages, page_size = attn_metadata.real_page_table, attn_metadata.page_size
    positions = ids.clamp(min=0).long()
    if row_starts is None and batch_idx_list is None and len(pages) == len(ids):
        # Decode, whose CUDA graphs have only the page table, and no table of slots.
        slots = pages.gather(1, positions // page_size) * page_size + ids % page_size
    elif cu_seqlens_q_topk is None:
        raise ValueError("a paged top-k over several rows a request needs cu_seqlens_q_topk")
    else:
        requests = _requests(len(ids), cu_seqlens_q_topk, batch_idx_list)
        slots = attn_metadata.page_table_1[requests[:, None], positions]
    return torch.where(ids < 0, ids, slots).int()


def _requests(rows: int, starts: torch.Tensor, owners: Sequence[int] | torch.Tensor | None) -> torch.Tensor:
    """Each row's request. `starts` cuts the rows into segments, and `owners` has each one's request."""
    row = torch.arange(rows, dtype=starts.dtype, device=starts.device)
    segment = torch.searchsorted(starts[1:-1], row, right=True)
    if owners is None:
        return segment
    if not isinstance(owners, torch.Tensor):
        on_host = torch.tensor(owners, device="cpu", pin_memory=starts.is_cuda)
        owners = on_host.to(starts.device, non_blocking=True)
    return owners[segment]


def attends_sparsely(runner: Any) -> bool:
    """Whether the attention backend, or one that it wraps, hands the indexers a `DSATopKBackend`."""
    backends = [SGLANG.read(runner, "attn_backend")]
    for wrapped in ("primary", "full_attn_backend", "decode_backend", "prefill_backend"):
        backends += [getattr(backend, wrapped) for backend in backends if hasattr(backend, wrapped)]
    return any(hasattr(backend, "dsa_topk_backend") for backend in backends)
