"""The activation's self-test. Only transformers runs this kernel: the engines keep their own."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ... import reference
from ...swiglu import SwigluParams
from ..swiglu_oai import swiglu_oai
from .base import Draw, Pair, SelfTest, name_of


@dataclass(frozen=True)
class SwigluOai(SelfTest):
    dtype: torch.dtype
    interleaved: bool

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}, {'interleaved' if self.interleaved else 'in halves'}"

    def pairs(self, draw: Draw) -> Iterator[Pair]:
        x, params = draw.around_zero(40, 5, 600) / 4, SwigluParams(1.702, 1.0, 7.0)
        result = swiglu_oai(x.to(self.dtype).to(self.device), params, interleaved=self.interleaved)
        expected = reference.swiglu_oai(x, params, interleaved=self.interleaved)
        yield Pair("the activations", result, expected, max(torch.finfo(self.dtype).eps, 1e-5))
