"""The router's self-test."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ... import reference
from ...common.settings import Routing
from ..route import route
from .base import Case, Draw, Expected, SelfTest, name_of

ROWS = 16
GPU_COPIES = 512
"""On a GPU the rows are repeated this often, so that each program routes several tokens."""
BIAS_STEP = 0.037
"""With multiples of this as the bias, no two unequal scores are so close that rounding could swap them."""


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

    def cases(self, draw: Draw) -> Iterator[Case]:
        logits = draw.around_zero(6, ROWS, self.experts) / 2
        logits[0], logits[1], logits[2, ::3], logits[3, 1::2] = 0.0, torch.nan, torch.nan, -torch.inf
        logits[4, -1], logits[-1] = torch.inf, torch.nan
        rows: dict[str, Any] = {"logits": logits.to(self.logits)}
        if self.padding:
            rows["padding"] = torch.arange(ROWS) % 7 == 1
        if self.real_rows:
            rows["real_rows"] = torch.tensor([ROWS - 2], dtype=self.real_rows)
        bias = (draw.around_zero(1, self.experts) * BIAS_STEP).to(self.bias) if self.bias else None
        settings, copies = self.routing._asdict(), GPU_COPIES if self.on_gpu else 1
        batch: dict[str, Any] = {name: torch.cat([each] * copies) for name, each in rows.items()}
        batch = to_device({**batch, "bias": bias}, self.device)
        yield Case(
            lambda: route(**batch, **settings)[::-1],
            lambda: expected_routing(*reference.route(**rows, bias=bias, **settings)),
        )


def to_device(tensors: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: tensor if tensor is None else tensor.to(device) for name, tensor in tensors.items()}


def expected_routing(weights: torch.Tensor, ids: torch.Tensor) -> list[Expected]:
    """The ids come first, since wrong ids are the likelier cause when both differ."""
    return [Expected("the chosen experts", ids), Expected("the experts' weights", weights, tolerance=1e-4)]
