"""The gate's self-test. Its sums are exact, so every size of batch must give the twin's very logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ... import reference
from ..gate_route import GateRoutePlan
from .base import Draw, Pair, SelfTest, name_of
from .route import BIAS_STEP, Route

ROWS, TERMS = 64, 6
THREE_PARTS = 1 + 2**-9 + 2**-17
"""It takes three values in bf16 to add up to this, and `TERMS` times it still fits in fp32."""


@dataclass(frozen=True)
class GateRoute(SelfTest):
    choice: Route
    width: int
    hidden: torch.dtype
    weight: torch.dtype
    logits: bool = False
    SAME_BITS = True

    @classmethod
    def like(
        cls, choice: Route, hidden: torch.dtype, weight: torch.Tensor, logits: bool = False
    ) -> "GateRoute":
        return cls(choice.device, choice, weight.shape[1], hidden, weight.dtype, logits)

    def __str__(self) -> str:
        dtypes = f"{name_of(self.hidden)} times {name_of(self.weight)}"
        return f"top {self.choice.routing.top_k} of {self.choice.experts} experts, {self.width} {dtypes}"

    def pairs(self, draw: Draw) -> Iterator[Pair]:
        from ...kernels.moe.gate_route import SM90_TILINGS

        choice, routing = self.choice, self.choice.routing._asdict()
        hidden = torch.zeros(ROWS, self.width, dtype=torch.float32)
        hidden.scatter_(1, draw.below(self.width, ROWS, TERMS).long(), draw.around_zero(1, ROWS, TERMS))
        hidden[1, -1] = torch.nan
        weight = (draw.around_zero(1, choice.experts, self.width) * (THREE_PARTS / 2)).to(self.weight)
        bias = (draw.around_zero(1, choice.experts) * BIAS_STEP).to(choice.bias) if choice.bias else None
        padding = torch.arange(ROWS) % 7 == 2 if choice.padding else None
        exact = hidden.new_empty(ROWS, choice.experts)
        expected = reference.gate_route(hidden, weight, logits=exact, bias=bias, padding=padding, **routing)

        plan, hidden, weight = (
            GateRoutePlan(**routing),
            hidden.to(self.device, self.hidden),
            weight.to(self.device),
        )
        larger = [-(-(most + 1) // ROWS) * ROWS for most in list(SM90_TILINGS)[:-1]]
        for tokens in (4, *(larger if self.on_gpu else ())):
            row = torch.arange(tokens) % ROWS
            given = {"bias": bias, "padding": padding if padding is None else padding[row]}
            given["real_rows"] = torch.tensor([tokens], dtype=choice.real_rows) if choice.real_rows else None
            given["logits"] = torch.zeros_like(exact[row]) if self.logits else None
            given = {name: each if each is None else each.to(self.device) for name, each in given.items()}
            weights, ids = plan.run(hidden[row.to(self.device)], weight, early_weight=True, **given)
            yield Pair("the chosen experts", ids, expected[1][:tokens])
            yield Pair("the experts' weights", weights, expected[0][:tokens], tolerance=1e-4)
            if (logits := given["logits"]) is not None:
                yield Pair("the logits", logits.nan_to_num(), exact[:tokens].nan_to_num())
