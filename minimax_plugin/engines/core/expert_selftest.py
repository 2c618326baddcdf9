"""The self-test of the `experts` part, on a layer's loaded weights. It is also the part's warm-up.

The reference reads the weights as our kernels do, so those two must agree closely. The engine's own kernel is
compared too, since only it can show that a release has changed the layout or moved a scale.
"""

import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from ... import reference
from ...formats import stacked
from ...ops.selftest.base import LONGEST_REASON, Case, Draw, Expected, Outcome, SelfTest
from .expert_layer import ExpertLayer, Tensors

TOKENS = 32
"""The distinct test tokens. The engine's kernel serves a batch of this size."""
SMALL_TOLERANCE = 0.01
"""For each token. Where one neuron dominates, as in some trained experts, two bf16 roundings reach 0.008."""
LARGE_TOLERANCE = 0.15
"""For `TOKENS` tokens together. Quantised activations err by 0.045, and by over 0.07 with such a neuron."""
ENGINE_TOLERANCE = 0.05
QUANTIZING_ENGINE_TOLERANCE = 0.15
"""Also for all tokens together. A wrong layout, swapped halves or a lost scale give 0.5 or more."""
PLAUSIBLE_RANGE = 2.0**20
"""Dummy weights are compared only if the tokens and the results lie within this factor of 1."""

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From the hidden states, which it may overwrite, the router's weights and its ids, to the result."""


class Batch(NamedTuple):
    hidden: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor

    def of_size(self, tokens: int) -> "Batch":
        """A copy with the first tokens, or with all of them over and over."""
        rows = torch.arange(tokens, device=self.ids.device) % len(self.ids)
        return Batch(*(each[rows] for each in self))


@dataclass(frozen=True)
class LoadedExperts(SelfTest):
    signature: Hashable
    """Layers that agree in this run the same compiled kernels, so only the first of them is tested."""
    dummy: bool
    """Whether the weights are the engine's placeholders, which need not be fit for any kernel."""
    layer: ExpertLayer = field(compare=False)
    ours: Run = field(compare=False)
    engine: Run = field(compare=False)

    @classmethod
    def of(cls, layer: ExpertLayer, backend: str, dummy: bool, ours: Run, engine: Run) -> "LoadedExperts":
        tensors = [(name, each.dtype, each.shape, each.stride()) for name, each in layer.tensors().items()]
        signature = (backend, layer.dtype, layer.slots, layer.sizes, *layer.settings().values(), *tensors)
        return cls(layer.device, signature, dummy, layer, ours, engine)

    def __str__(self) -> str:
        return f"{'dummy ' if self.dummy else ''}{self.layer}"

    def cases(self, draw: Draw) -> Iterator[Case]:
        small, large = self.layer.sizes
        for tokens in range(1, small + 1):
            yield self._case(tokens, f"in a batch of {tokens}, the results", 1, SMALL_TOLERANCE)
        if large:
            tokens = -(-large // TOKENS) * TOKENS
            yield self._case(tokens, f"in a batch of {tokens:,}, the results", TOKENS, LARGE_TOLERANCE)

    def _case(self, tokens: int, what: str, together: int, tolerance: float) -> Case:
        def run() -> list[torch.Tensor]:
            result = self.ours(*self._batch.of_size(tokens))
            return [result.view(tokens // together, -1)] if self._comparable else []

        def expected() -> list[Expected]:
            rows = self._expected[:tokens].view(-1, together * self.layer.hidden)
            return [Expected(what, rows, tolerance)] if self._comparable else []

        return Case(run, expected)

    def run(self) -> Outcome:
        start, outcome = time.monotonic(), super().run()
        if outcome.failure or not self._comparable:
            return outcome
        try:
            outcome = outcome._replace(failure=self._compare_with_engine())
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:LONGEST_REASON]}"
            outcome = Outcome(0, f"the engine's own kernel did not run ({cause})", traceback.format_exc())
        return outcome._replace(seconds=time.monotonic() - start)

    @torch.no_grad()
    def _compare_with_engine(self) -> str:
        """By now ours are known to give the reference's result, which is the more exact of the two."""
        tokens = min(TOKENS, self.layer.max_tokens or TOKENS)
        result, expected = self.engine(*self._batch.of_size(tokens)).cpu().double(), self._expected[:tokens]
        tolerance = (
            QUANTIZING_ENGINE_TOLERANCE if self.layer.weight_format == "fp8_block" else ENGINE_TOLERANCE
        )
        error, size = (result - expected).norm(), expected.double().norm()
        if error <= tolerance * size:
            return ""
        return f"the engine's own kernel differs from ours by {error / size:.0%} on the loaded weights"

    @cached_property
    def _experts(self) -> tuple[list[int], list[int]]:
        """The ids that the tokens choose from, and the local indices of those that are on this rank.

        There is one more id than slots. This rank's experts are spread from its first to its last.
        """
        tensors, slots = self.layer.tensors(), self.layer.slots
        count = len(tensors["w13"])
        expert_map = tensors["expert_map"].tolist() if "expert_map" in tensors else list(range(count))
        remote_ids = [number for number, index in enumerate(expert_map) if index < 0] or [-1] * slots
        wanted = min(count, slots if self.layer.expert_parallel else slots + 1)
        local = [step * (count - 1) // max(wanted - 1, 1) for step in range(wanted)]
        ids = [expert_map.index(index) for index in local]
        return [*ids, *(remote_ids if self.layer.expert_parallel else ())][: slots + 1], local

    @cached_property
    def _batch(self) -> Batch:
        """The gates are about 1, where alpha and beta matter most. Each token counts about equally."""
        layer, draw, (ids, local) = self.layer, Draw(), self._experts
        gain = max(self._gain(layer.tensors(), index) for index in local)
        hidden = draw.around_zero(1000, TOKENS, layer.hidden) / (500 * (gain if gain > 0 else 1))
        weights = (8 + draw.below(9, TOKENS, layer.slots).float()) / (12 * layer.slots)
        chosen = [[ids[(token + slot) % len(ids)] for slot in range(layer.slots)] for token in range(TOKENS)]
        return Batch(
            hidden.to(self.device, layer.dtype),
            weights.to(self.device),
            torch.tensor(chosen, dtype=torch.int32, device=self.device),
        )

    def _gain(self, tensors: Tensors, index: int) -> float:
        """The size of an expert's gates and ups for inputs of size 1."""
        scales, global_scales = tensors.get("w13_scale"), tensors.get("w13_global_scale")
        kind = (self.layer.weight_format, self.layer.weight_layout)
        matrix = stacked.dequantize(*kind, tensors["w13"][index], None if scales is None else scales[index])
        factor = 1.0 if global_scales is None else float(global_scales[index].abs().max())
        return factor * float(matrix.norm()) / len(matrix) ** 0.5

    @cached_property
    def _expected(self) -> torch.Tensor:
        hidden, weights, ids = self._batch
        arguments = {**self.layer.tensors(), **self.layer.settings()}
        return reference.fused_experts(hidden.float(), topk_weights=weights, topk_ids=ids, **arguments).cpu()

    @cached_property
    def _comparable(self) -> bool:
        """Kernels need not agree near a dtype's limits, or on a negative scale, which no quantiser writes."""
        if not self.dummy:
            return True
        scales = [each for name, each in self.layer.tensors().items() if name.endswith("scale")]
        if not all((each[index].float() >= 0).all() for each in scales for index in self._experts[1]):
            return False
        limit = min(PLAUSIBLE_RANGE, torch.finfo(self.layer.dtype).max ** 0.5)
        sizes = (float(each.float().abs().mean()) for each in (self._batch.hidden, self._expected))
        return all(1 / limit < size < limit for size in sizes)
