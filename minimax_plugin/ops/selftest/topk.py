"""The top-k's self-test."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ... import reference
from ..topk import topk, warm_topk
from .base import Draw, Pair, SelfTest, name_of


@dataclass(frozen=True)
class TopK(SelfTest):
    k: int
    scores: torch.dtype

    def __str__(self) -> str:
        return f"top {self.k} of {name_of(self.scores)}"

    def warm(self) -> None:
        if self.on_gpu:
            warm_topk(self.scores, self.k, self.device)

    def pairs(self, draw: Draw) -> Iterator[Pair]:
        self.warm()
        columns = 32 * max(self.k, 512) if self.on_gpu else 4 * self.k + 16
        scores = draw.around_zero(16, 3, columns + 16).to(self.scores)
        scores[0, ::5], scores[1, ::7], scores[1, 3::11], scores[1, 8] = (
            torch.nan,
            -torch.inf,
            -0.0,
            torch.inf,
        )
        starts = torch.tensor([0, 3, 7], dtype=torch.int32)
        ends = torch.tensor([columns, columns - 9, 7 + self.k // 2], dtype=torch.int32)
        windows, held = (
            {"starts": starts.to(self.device), "ends": ends.to(self.device)},
            scores.to(self.device),
        )
        for aligned_or_not in (slice(0, columns), slice(1, columns + 1)):
            expected = reference.topk(scores[:, aligned_or_not], self.k, starts=starts, ends=ends)
            yield Pair("the chosen indices", topk(held[:, aligned_or_not], self.k, **windows), expected)
