"""What the adapters for the engines' token indexers share: the limits, the self-test and the table's row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...common.limits import MAX_COLUMNS, MAX_K
from ...ops import selftest
from ...ops.topk import topk
from .report import Report

MAX_CONTEXT = MAX_COLUMNS // 2
"""So that any window lies whole in one of `choose`'s overlapping stretches."""


@dataclass(frozen=True)
class Indexer:
    layer: int
    k: int
    bf16: bool
    """Whether its scores can come in bf16. Any indexer's can come in fp32."""
    bypass: str | None
    """How some of its choices would pass our top-k by, if they would."""


def accept(
    indexers: Sequence[Indexer], kind: str, context: int, device: torch.device, report: Report
) -> None:
    """Test and report a worker's indexers, or stop the start. `kind` names the engine's top-k."""
    if not indexers:
        raise report.refusal("topk", f"this worker holds no token indexer that is known to use {kind}")
    if context > MAX_CONTEXT:
        raise report.refusal("topk", f"the context is {context:,} tokens, more than {MAX_CONTEXT:,}")
    for indexer in indexers:
        if reason := indexer.bypass or (indexer.k > MAX_K and f"it chooses more than {MAX_K:,} tokens"):
            raise report.refusal("topk", f"in layer {indexer.layer}, {reason}")
        dtypes = (torch.float32, torch.bfloat16) if indexer.bf16 else (torch.float32,)
        if all(
            report.passes("topk", [indexer.layer], selftest.TopK(device, indexer.k, each)) for each in dtypes
        ):
            report.installed("topk", indexer.layer, f"top {indexer.k} tokens, behind {kind}")


def choose(
    scores: torch.Tensor,
    k: int,
    starts: torch.Tensor | None,
    ends: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`topk` for windows of up to `MAX_CONTEXT`. A batch's keys, end to end, can be too wide for one call."""
    if starts is None or scores.shape[1] <= MAX_COLUMNS:
        return topk(scores[:, :MAX_COLUMNS], k, starts=starts, ends=ends, out=out)
    ids = scores.new_full((len(scores), k), -1, dtype=torch.int32) if out is None else out.fill_(-1)
    for first in range(0, scores.shape[1], MAX_CONTEXT):
        here = (starts >= first) & (starts < first + MAX_CONTEXT)
        stretch = scores[:, first : first + MAX_COLUMNS]
        torch.maximum(ids, topk(stretch, k, starts=starts - first, ends=(ends - first) * here), out=ids)
    return ids
