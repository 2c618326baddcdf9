"""The router's self-test."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import reference
from ...common.settings import Routing
from ..route import route
from .base import Draw, Pair, SelfTest, name_of

ROWS = 16
GPU_COPIES = 512
"""Of those rows, so that each program takes several tokens."""
BIAS_STEP = 0.037
"""No two scores then come so near that rounding could order them."""


@dataclass(frozen=True)
class Route(SelfTest):
    routing: Routing
    experts: int
    bias: torch.dtype | None = torch.float32
    padding: bool = False
    real_rows: torch.dtype | None = None
    logits: torch.dtype = torch.float32
    SAME_BITS = True

    def __str__(self) -> str:
        scores = f"{self.routing.scoring_func} of {name_of(self.logits)}"
        return f"top {self.routing.top_k} of {self.experts} experts, {scores}"

    def pairs(self, draw: Draw) -> Iterator[Pair]:
        logits = draw.around_zero(6, ROWS, self.experts) / 2
        logits[0], logits[1], logits[2, ::3], logits[3, 1::2] = 0.0, torch.nan, torch.nan, -torch.inf
        logits[4, -1], logits[-1] = torch.inf, torch.nan
        rows: dict[str, Any] = {"logits": logits.to(self.logits)}
        if self.padding:
            rows["padding"] = torch.arange(ROWS) % 7 == 1
        if self.real_rows:
            rows["real_rows"] = torch.tensor([ROWS - 2], dtype=self.real_rows)
        bias = (draw.around_zero(1, self.experts) * BIAS_STEP).to(self.bias) if self.bias else None
        expected = reference.route(**rows, bias=bias, **self.routing._asdict())

        copies = GPU_COPIES if self.on_gpu else 1
        batch: dict[str, Any] = {
            name: torch.cat([each] * copies).to(self.device) for name, each in rows.items()
        }
        bias = bias if bias is None else bias.to(self.device)
        weights, ids = route(**batch, bias=bias, **self.routing._asdict())
        yield Pair("the chosen experts", ids, expected[1])
        yield Pair("the experts' weights", weights, expected[0], tolerance=1e-4)
