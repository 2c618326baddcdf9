"""The gate's self-test. Its inputs' sums are exact, so any batch must give exactly the reference's logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ... import reference
from ..gate_route import GateRoutePlan
from .base import Case, Draw, Expected, SelfTest, name_of
from .route import BIAS_STEP, Route, expected_routing, to_device

ROWS = 64
TERMS = 6
"""The most nonzero values in a token's hidden state."""
THREE_PARTS = 1 + 2**-9 + 2**-17
"""A weight that needs all three bf16 parts. A sum of `TERMS` of them is still exact in fp32."""


@dataclass(frozen=True)
class GateRoute(SelfTest):
    route: Route
    width: int
    hidden: torch.dtype
    weight: torch.dtype
    logits: bool = False
    SAME_BITS = True

    @classmethod
    def like(
        cls, route: Route, hidden: torch.dtype, weight: torch.Tensor, logits: bool = False
    ) -> "GateRoute":
        return cls(route.device, route, weight.shape[1], hidden, weight.dtype, logits)

    def __str__(self) -> str:
        dtypes = f"{name_of(self.hidden)} times {name_of(self.weight)}"
        return f"top {self.route.routing.top_k} of {self.route.experts} experts, {self.width} {dtypes}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        from ...kernels.moe.gate_route import SM90_CONFIGS

        route, settings = self.route, self.route.routing._asdict()
        hidden = torch.zeros(ROWS, self.width, dtype=torch.float32)
        hidden.scatter_(1, draw.below(self.width, ROWS, TERMS).long(), draw.around_zero(1, ROWS, TERMS))
        hidden[1, -1] = torch.nan
        weight = (draw.around_zero(1, route.experts, self.width) * (THREE_PARTS / 2)).to(self.weight)
        bias = (draw.around_zero(1, route.experts) * BIAS_STEP).to(route.bias) if route.bias else None
        padding = torch.arange(ROWS) % 7 == 2 if route.padding else None
        logits = hidden.new_empty(ROWS, route.experts)
        weights, ids = reference.gate_route(
            hidden, weight, logits=logits, bias=bias, padding=padding, **settings
        )

        def run(tokens: int) -> list[torch.Tensor]:
            row = torch.arange(tokens) % ROWS
            tensors: dict[str, Any] = {
                "weight": weight,
                "bias": bias,
                "padding": padding if padding is None else padding[row],
                "real_rows": torch.tensor([tokens], dtype=route.real_rows) if route.real_rows else None,
                "logits": torch.zeros_like(logits[row]) if self.logits else None,
            }
            tensors = to_device(tensors, self.device)
            batch = hidden.to(self.device, self.hidden)[row.to(self.device)]
            results = GateRoutePlan(**settings).run(batch, early_weight=True, **tensors)[::-1]
            return [*results, tensors["logits"].nan_to_num()] if self.logits else [*results]

        def expected(tokens: int) -> list[Expected]:
            of_logits = [Expected("the logits", logits[:tokens].nan_to_num())] if self.logits else []
            return expected_routing(weights[:tokens], ids[:tokens]) + of_logits

        # For each config after the first, the smallest multiple of `ROWS` that takes it.
        larger = [(config.max_tokens // ROWS + 1) * ROWS for config in SM90_CONFIGS[:-1]]
        for tokens in (4, *(larger if self.on_gpu else ())):
            yield Case(partial(run, tokens), partial(expected, tokens))
