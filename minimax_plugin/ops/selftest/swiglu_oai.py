"""The activation's self-test. Only transformers runs this kernel: the engines keep their own."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ... import reference
from ...swiglu import SwigluParams
from ..swiglu_oai import swiglu_oai
from .base import Case, Draw, Expected, SelfTest, name_of


@dataclass(frozen=True)
class SwigluOai(SelfTest):
    dtype: torch.dtype
    interleaved: bool

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}, {'interleaved' if self.interleaved else 'in halves'}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        x, params = draw.around_zero(40, 5, 600) / 4, SwigluParams(1.702, 1.0, 7.0)
        exact = reference.swiglu_oai(x, params, interleaved=self.interleaved)
        yield Case(
            lambda: [swiglu_oai(x.to(self.dtype).to(self.device), params, interleaved=self.interleaved)],
            lambda: [Expected("the activations", exact, max(torch.finfo(self.dtype).eps, 1e-5))],
        )
