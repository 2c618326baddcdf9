"""The top-k's self-test."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ... import reference
from ..topk import topk, warm_up_cases
from .base import Case, Draw, Expected, SelfTest, name_of


@dataclass(frozen=True)
class TopK(SelfTest):
    k: int
    scores: torch.dtype

    def __str__(self) -> str:
        return f"top {self.k} of {name_of(self.scores)}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        column_ranges = warm_up_cases(self.k, small=not self.on_gpu)
        length = column_ranges[0].stop
        scores = draw.around_zero(16, 3, length + 16).to(self.scores)
        scores[0, ::5] = torch.nan
        scores[1, ::7], scores[1, 3::11], scores[1, 8] = -torch.inf, -0.0, torch.inf
        windows = {
            "starts": torch.tensor([0, 3, 7], dtype=torch.int32),
            "ends": torch.tensor([length, length - 9, 7 + self.k // 2], dtype=torch.int32),
        }

        def run(columns: slice) -> list[torch.Tensor]:
            moved = {name: bound.to(self.device) for name, bound in windows.items()}
            return [topk(scores.to(self.device)[:, columns], self.k, **moved)]

        def expected(columns: slice) -> list[Expected]:
            return [Expected("the chosen indices", reference.topk(scores[:, columns], self.k, **windows))]

        for columns in column_ranges:
            yield Case(partial(run, columns), partial(expected, columns))
