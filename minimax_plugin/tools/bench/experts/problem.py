"""What `bench experts` times: one rank's routed experts, from the router's choice to the summed result."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .... import reference
from ....formats import Tensors, fp8_block, stacked
from ....formats.packing import E8M0_BIAS
from ....swiglu import SwigluParams
from ..problems import FP8, Work, short
from ..timing import MAX_CALLS

POPULARITY, NOISE, NEIGHBOURS = 0.45, 0.4, 4
"""A skewed score is the sum of three normal parts: one for each run of `NEIGHBOURS` tokens, one of size
`POPULARITY` for the expert, and one of size `NOISE` for the token.

The busiest expert then gets about six times the mean load, and neighbours share about 60% of their experts.
"""
CHECKED_TOKENS = 8
MAX_ERROR, MAX_NVFP4_ERROR = 0.1, 0.25
"""They only have to catch a wrong result, and an engine may round activations to the weights' format."""
FP8_RMS, E2M1_RMS, NVFP4_SCALE = 32, 2.93, 128
"""The typical size of a random FP8 weight, of a random NVFP4 weight, and of NVFP4's block scale."""


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    width: int
    swiglu: SwigluParams | None = None


M2 = Model("M2", 256, 8, 3072, 1536)
M3 = Model("M3", 128, 4, 6144, 3072, SwigluParams(1.702, 1.0, 7.0))


@dataclass
class Setup:
    """Rank 0 of a model in an engine."""

    engine: str
    model: Model
    weight_format: str
    layout: str | None
    """How the engine's default backend leaves the weights on Hopper. `None` if ours cannot read that."""
    others: tuple[str, ...] = ()
    """The backends that are tried beside the default, as the engine's flag names them."""
    tp: int = 1
    ep: int = 1
    shared: int = 0
    """1 if the engine runs the shared expert as one more expert, which every token chooses."""

    def __post_init__(self) -> None:
        self.experts, self.slots = self.model.experts + self.shared, self.model.top_k + self.shared
        self.local_experts, self.width = self.experts // self.ep, self.model.width // self.tp
        split = f"EP{self.ep}" if self.ep > 1 else f"TP{self.tp}"
        self.label = f"{self.engine} {self.model.name}, {self.weight_format.replace('plain', 'bf16')} {split}"

    @property
    def expert_bytes(self) -> float:
        """With the scales, where a format has one byte for each group."""
        bits, group, _ = stacked.FORMATS[self.weight_format]
        return 3 * self.model.hidden * self.width * (bits / 8 + (1 / group if group else 0))

    def weights(self, device: str) -> Tensors:
        """Random weights in a checkpoint's layout, by their names in `fused_experts`."""
        torch.manual_seed(0)
        with torch.device(device):
            w13 = self._matrices("w13", 2 * self.width, self.model.hidden)
            return w13 | self._matrices("w2", self.model.hidden, self.width)

    def _matrices(self, name: str, rows: int, columns: int) -> Tensors:
        """Each keeps the size of its input, so that the activation sees values of about 1."""
        shape, size = (self.local_experts, rows, columns), columns**-0.5
        if self.weight_format == "plain":
            return {name: torch.empty(shape, dtype=torch.bfloat16).normal_(0, size)}
        group = stacked.FORMATS[self.weight_format].group
        blocks = (rows, columns // group) if group else (rows // fp8_block.BLOCK, columns // fp8_block.BLOCK)
        scales = 0.5 + torch.rand(self.local_experts, *blocks)
        if self.weight_format == "nvfp4":
            overall = (0.5 + torch.rand(self.local_experts)) * size / (E2M1_RMS * NVFP4_SCALE)
            return {
                name: torch.randint(256, (*shape[:2], columns // 2), dtype=torch.uint8),
                f"{name}_scale": (scales * NVFP4_SCALE).to(FP8),
                f"{name}_global_scale": torch.stack([overall] * 2, 1) if name == "w13" else overall,
            }
        scales *= size / FP8_RMS
        if self.weight_format == "mxfp8":
            scales = (scales.log2().round() + E8M0_BIAS).to(torch.uint8)
        values = torch.empty(shape, dtype=torch.bfloat16).normal_(0, FP8_RMS)
        return {name: values.to(FP8), f"{name}_scale": scales}

    def options(self, device: str) -> dict[str, Any]:
        """The arguments of `fused_experts` that are neither weights nor a batch."""
        ids = torch.arange(self.experts, dtype=torch.int32, device=device)
        expert_map = ids.where(ids < self.local_experts, -1) if self.ep > 1 else None
        return {"weight_format": self.weight_format, "swiglu": self.model.swiglu, "expert_map": expert_map}


@dataclass
class ExpertsProblem:
    setup: Setup
    tokens: int
    skewed: bool
    device: str = "cuda"
    _exact: torch.Tensor | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.label = f"{self.setup.label}, {short(self.tokens)}, {'skewed' if self.skewed else 'uniform'}"
        self._checked = torch.linspace(0, self.tokens - 1, min(CHECKED_TOKENS, self.tokens)).long()

    def draw(self, generator: torch.Generator) -> torch.Tensor:
        """One batch's ids."""
        model = self.setup.model
        scores = torch.randn(self.tokens, model.experts, generator=generator)
        if self.skewed:
            of_the_run = torch.randn(math.ceil(self.tokens / NEIGHBOURS), model.experts, generator=generator)
            of_the_run += POPULARITY * torch.randn(model.experts, generator=generator)
            scores = of_the_run.repeat_interleave(NEIGHBOURS, 0)[: self.tokens] + NOISE * scores
        shared = torch.full((self.tokens, self.setup.shared), model.experts)
        return torch.cat([scores.topk(model.top_k).indices, shared], 1)

    @cached_property
    def choices(self) -> list[torch.Tensor]:
        """The ids of each call, on the CPU.

        In a model, each layer has weights of its own. So each call's experts are renumbered to those that
        have gone unused the longest, and not even a popular one is still in L2.
        """
        generator, local = torch.Generator().manual_seed(self.tokens), self.setup.local_experts
        drawn = [self.draw(generator) for _ in range(MAX_CALLS if self.tokens <= 16 else 4)]
        # The first call is the one that is checked, so with EP it must have experts on this rank.
        drawn.sort(key=lambda ids: not (ids[self._checked] < local).any())
        queue, choices = torch.randperm(local, generator=generator), []
        for ids in drawn:
            used, numbers = ids[ids < local].unique(), torch.arange(self.setup.experts)
            numbers[used] = queue[: len(used)]
            queue = queue.roll(-len(used))
            choices.append(numbers[ids].int())
        return choices

    @cached_property
    def batches(self) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each call's hidden states, routing weights and ids."""
        hidden = torch.randn(self.tokens, self.setup.model.hidden, dtype=torch.bfloat16, device=self.device)
        scores = 1 + torch.rand(self.tokens, self.setup.slots, device=self.device)
        weights = scores / scores.sum(1, keepdim=True)
        return [(hidden, weights, ids.to(self.device)) for ids in self.choices]

    @property
    def work(self) -> Work:
        """The mean over the calls. Each chosen expert is read once. Only FP8 blocks multiply in fp8."""
        setup, hidden = self.setup, self.setup.model.hidden
        pairs = [ids[ids < setup.local_experts] for ids in self.choices]
        used = sum(len(each.unique()) for each in pairs) / len(pairs)
        operations = 6 * hidden * setup.width * sum(map(len, pairs)) / len(pairs)
        dtype = FP8 if setup.weight_format == "fp8_block" else torch.bfloat16
        return Work(used * setup.expert_bytes + 4 * self.tokens * hidden, operations, dtype)

    def check(self, output: torch.Tensor, weights: Tensors) -> float:
        """The relative error of the first call's output, on a few tokens. Raises if the output is wrong."""
        if self._exact is None:
            hidden, topk_weights, topk_ids = (each[self._checked] for each in self.batches[0])
            named = {**weights, **self.setup.options(self.device)}
            self._exact = reference.fused_experts(
                hidden.float(), topk_weights=topk_weights, topk_ids=topk_ids, **named
            )
        error = float((output[self._checked] - self._exact).norm() / self._exact.norm())
        if not error < (MAX_NVFP4_ERROR if self.setup.weight_format == "nvfp4" else MAX_ERROR):
            raise ValueError(f"wrong output, with a relative error of {error:.2f}")
        return error
