"""What the `topk` part does in both engines, for indexers that select tokens (as in DeepSeek's DSA)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...common.limits import MAX_COLUMNS, MAX_K
from ...ops import selftest
from ...ops.topk import topk
from .install import BaseInstaller, Replacement

MAX_CONTEXT = MAX_COLUMNS // 2
"""So that every window fits within one of `select`'s overlapping chunks."""


@dataclass(frozen=True)
class TokenIndexer:
    layer: int
    k: int
    bf16: bool
    """Whether its scores can come in bf16. Any indexer's can come in fp32."""
    unsupported_reason: str | None
    """Why some of its top-k calls would not reach the plugin, if any would not."""


class TopkInstaller(BaseInstaller):
    def hook(self) -> None:
        """Patch the engine's top-k class. All indexers share it, so none of them can fall back alone."""
        raise NotImplementedError

    def install_all(self, indexers: Sequence[TokenIndexer], kind: str, context: int, device: Any) -> None:
        """`kind` names the engine's top-k class."""
        if not indexers:
            raise self.report.refusal(
                "topk", f"this worker holds no token indexer that is known to use {kind}"
            )
        if context > MAX_CONTEXT:
            raise self.report.refusal("topk", f"the context is {context:,} tokens, more than {MAX_CONTEXT:,}")
        for indexer in indexers:
            too_many = indexer.k > MAX_K and f"it chooses more than {MAX_K:,} tokens"
            if reason := indexer.unsupported_reason or too_many:
                raise self.report.refusal("topk", f"in layer {indexer.layer}, {reason}")
            dtypes = (torch.float32, torch.bfloat16) if indexer.bf16 else (torch.float32,)
            tests = [selftest.TopK(torch.device(device), indexer.k, dtype) for dtype in dtypes]
            detail = f"top {indexer.k} tokens, in place of {kind}"
            self.install([indexer.layer], Replacement(detail, self.hook, tests))


def select(
    scores: torch.Tensor,
    k: int,
    starts: torch.Tensor | None,
    ends: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`topk` for windows of up to `MAX_CONTEXT` columns, in rows of any length.

    In prefill a row spans the keys of all requests, which can exceed `topk`'s limit. It then runs on each
    chunk of columns, with an empty window for the rows that start elsewhere.
    """
    if starts is None or scores.shape[1] <= MAX_COLUMNS:
        return topk(scores[:, :MAX_COLUMNS], k, starts=starts, ends=ends, out=out)
    ids = scores.new_full((len(scores), k), -1, dtype=torch.int32) if out is None else out.fill_(-1)
    for first in range(0, scores.shape[1], MAX_CONTEXT):
        here = (starts >= first) & (starts < first + MAX_CONTEXT)
        chunk = scores[:, first : first + MAX_COLUMNS]
        torch.maximum(ids, topk(chunk, k, starts=starts - first, ends=(ends - first) * here), out=ids)
    return ids
