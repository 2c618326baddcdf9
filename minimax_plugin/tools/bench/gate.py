"""What `bench gate` times: a layer's router GEMM and top-k together, and whether they are batch-invariant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from ...ops.route import RoutePlan
from .problems import Calls, RouterProblem, Work, short
from .timing import MAX_CALLS

Choice = tuple[torch.Tensor, torch.Tensor]
COMPARED_TOKENS = 8192


@dataclass
class GateProblem(RouterProblem):
    dtype: torch.dtype = torch.float32
    """The dtype of the gate's weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.width, rounded = 3072 if self.model == "M2" else 6144, self.dtype == torch.bfloat16
        self.label = f"{self.model}{' bf16' * rounded} gate {short(self.tokens)}"
        moved = self.width * (2 * self.tokens + self.dtype.itemsize * self.experts)
        self.work = Work(moved, (2 if rounded else 6) * self.tokens * self.width * self.experts)

    @cached_property
    def hidden(self) -> torch.Tensor:
        return torch.randn(self.tokens, self.width, device="cuda").bfloat16()

    @cached_property
    def weights(self) -> torch.Tensor:
        """One for each call, as a model's layers have, so that they are not read from L2."""
        weights = torch.randn(MAX_CALLS, self.experts, self.width, device="cuda") / self.width**0.5
        return weights.to(self.dtype)

    @cached_property
    def logits(self) -> torch.Tensor:
        return (self.hidden.double() @ self.weights[0].double().T).float()

    def calls(self, gate: Callable[[torch.Tensor, torch.Tensor], Choice]) -> Calls:
        return [partial(gate, self.hidden, weight) for weight in self.weights]

    def accepts(self, output: Choice, tolerance: float = 2e-3) -> bool:
        """The tolerance lets a GEMM in TF32 pass."""
        return super().accepts(output, tolerance)

    def changes(self, call: Any) -> dict[str, int]:
        """How many tokens get different weights, and different experts, alone and in the batch."""
        rows = [call.func(row, self.weights[0]) for row in self.hidden.split(1)]
        alone = [torch.cat(each) for each in zip(*rows, strict=True)]
        pairs = zip(("weights", "experts"), call(), alone, strict=True)
        return {what: int((a.sort().values != b.sort().values).any(1).sum()) for what, a, b in pairs}

    def with_either_router(
        self, gemm: Callable[..., torch.Tensor], stock: Callable[..., Choice]
    ) -> dict[str, Calls]:
        """An engine's router GEMM, followed by its own router and by ours."""
        ours = partial(RoutePlan(self.top_k, scale=self.scale).run, bias=self.bias)
        return {
            "": self.calls(lambda *x: stock(gemm(*x))),
            " with our router": self.calls(lambda *x: ours(gemm(*x))),
        }
