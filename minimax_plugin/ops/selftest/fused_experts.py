"""The experts' self-test, on small weights of its own. An engine's part tests the loaded ones instead."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ... import reference
from ...common.limits import MAX_GEMV_TOKENS
from ...formats import stacked
from ...swiglu import SwigluParams
from ..fused_experts import fused_experts
from .base import Case, Draw, Expected, SelfTest, name_of
from .route import to_device

EXPERT_MAP = (2, -1, 0, 1)
TOLERANCE = 0.005
GROUPED_TOLERANCE = 0.01
"""Larger batches also round each expert's result to 16 bits."""
QUANTIZED_TOLERANCE = 0.1
"""With activations in fp8, the usual error is 0.045."""


@dataclass(frozen=True)
class FusedExperts(SelfTest):
    weight_format: str
    weight_layout: str
    dtype: torch.dtype
    swiglu: SwigluParams | None = None

    def __str__(self) -> str:
        activation = "SwiGLU-OAI" if self.swiglu else "SiLU"
        return f"{self.weight_format} weights as {self.weight_layout}, {activation}, {name_of(self.dtype)}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        hidden, width = (
            (512, 256) if self.on_gpu else (128, 128) if self.weight_format == "fp8_block" else (64, 64)
        )
        gate, up = ((draw.around_zero(8, 3, width, hidden) / 64).to(self.dtype) for _ in range(2))
        down = (draw.around_zero(8, 3, hidden, width) / 256).to(self.dtype)
        weights = stacked.quantize(gate, up, down, self.weight_format, self.weight_layout)
        settings: dict[str, Any] = {"weight_format": self.weight_format, "weight_layout": self.weight_layout}
        settings["swiglu"] = self.swiglu

        def run(tensors: dict[str, Any]) -> list[torch.Tensor]:
            return [fused_experts(**to_device(tensors, self.device), **settings)]

        def expected(tensors: dict[str, Any], tolerance: float) -> list[Expected]:
            result = reference.fused_experts(**tensors | {"hidden": tensors["hidden"].float()}, **settings)
            return [Expected("the experts' results", result, tolerance)]

        sizes = {2: TOLERANCE}
        if self.weight_layout != "humming":
            tolerance = QUANTIZED_TOLERANCE if self.weight_format == "fp8_block" else GROUPED_TOLERANCE
            sizes[400 if self.on_gpu else MAX_GEMV_TOKENS + 1] = tolerance
        for tokens, tolerance in sizes.items():
            tensors = weights | {
                "hidden": (draw.around_zero(16, tokens, hidden) / 8).to(self.dtype),
                "topk_weights": (draw.below(4, tokens, 2) + 1).float() / 8,
                "topk_ids": torch.arange(2 * tokens, dtype=torch.int32).view(tokens, 2) % 5 - 1,
                "expert_map": torch.tensor(EXPERT_MAP, dtype=torch.int32),
            }
            yield Case(partial(run, tensors), partial(expected, tensors, tolerance))
