"""What every adapter's `experts` part shares: one layer's experts as `fused_experts` takes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ... import tuning
from ...checkpoint.config import quant_config_of
from ...checkpoint.values import lookup
from ...common.limits import EXPERTS_SCRATCH_BYTES
from ...formats import stacked
from ...ops.fused_experts import fused_experts
from ...runtime.op import runs_kernels
from ...swiglu import SwigluParams
from ...tuning.schema import ExpertSizes, experts_key
from . import expert_sizes, options
from .expert_sizes import FP8_BLOCK, Sizes
from .report import Report

ALL_TO_ALL = "its tokens travel between ranks, through an all-to-all kernel"
BIASES = "its experts have biases"
LORA = "a LoRA adapter could change the experts"
OFFLOADED = "weights are offloaded"
WEIGHT_ON_INPUT = "it applies the router's weight to the experts' input"

Tensors = dict[str, torch.Tensor]
"""The weights, their scales and the expert map, under the names of `fused_experts`' arguments."""


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    tensors: Callable[[], Tensors]
    """Reads them from the engine's layer, which may have been given new ones since the last call."""
    weight_format: str
    weight_layout: str
    swiglu: SwigluParams | None
    dtype: torch.dtype
    hidden: int
    slots: int
    expert_ranks: int
    """The ranks among which the experts are divided. 1 without expert parallelism."""
    report: Report
    """Says whose sizes to look up in the tuned file."""
    scale: float = 1.0
    max_tokens: int | None = None
    """The largest batch, if the engine has a limit."""

    def settings(self) -> dict[str, Any]:
        """The arguments that `fused_experts` and its reference take, besides tensors."""
        names = ("weight_format", "weight_layout", "swiglu", "scale")
        return {name: getattr(self, name) for name in names}

    def run(
        self, hidden: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, **tensors: Any
    ) -> torch.Tensor:
        """`tensors` are the layer's, and `out` and `scratch` if there are any."""
        return fused_experts(hidden, topk_weights=weights, topk_ids=ids, **self.settings(), **tensors)

    @property
    def expert_parallel(self) -> bool:
        return self.expert_ranks > 1

    @cached_property
    def device(self) -> torch.device:
        return self.tensors()["w13"].device

    @cached_property
    def tuned_sizes(self) -> ExpertSizes | None:
        """If the part was named, and has won at no size on this GPU, it takes the H100's sizes."""
        report = self.report
        key = experts_key(self.weight_format, self.weight_layout, self.expert_parallel)
        where = (key, report.engine.distribution, report.family)
        tuned = report.tuned.expert_sizes(*where)
        if "experts" in report.choice.named and not (tuned and tuned.any_win):
            return tuning.shipped().expert_sizes(*where)
        return tuned

    @cached_property
    def sizes(self) -> Sizes:
        if self.tuned_sizes is None:
            return Sizes(0)
        tensors = self.tensors()
        whole_blocks = self.weight_format == "fp8_block" and all(
            tensors[name].shape[1:]
            == tuple(FP8_BLOCK * count for count in tensors[f"{name}_scale"].shape[1:])
            for name in ("w13", "w2")
        )
        kind = (self.weight_format, self.weight_layout)
        width = stacked.width_of(tensors["w2"], *kind)
        params = expert_sizes.params_per_token(self.slots, self.hidden, width, self.expert_ranks)
        sizes = expert_sizes.scaled_sizes(self.tuned_sizes, whole_blocks, params)
        return sizes if self.max_tokens is None else sizes.within(self.max_tokens)

    def scratch_bytes(self, tokens: int) -> int:
        """For a large batch. Beyond the operator's limit, it is done in several passes."""
        from ...kernels.moe.experts.workspace import Shape, scratch_bytes  # It imports Triton.

        experts, hidden, width = self.tensors()["w2"].shape
        return min(scratch_bytes(Shape(self.slots, experts, hidden, width), tokens), scratch_limit())

    def unsupported_reason(self) -> str | None:
        if not runs_kernels(self.tensors()["w13"]):
            return "its weights are not on a GPU"
        if self.tuned_sizes is None:
            return tuning.UNTIMED
        axes = ((self.hidden, self.dtype), (self.slots, torch.float32), (self.slots, torch.int32))
        no_tokens = (torch.empty(0, size, dtype=dtype, device=self.device) for size, dtype in axes)
        try:
            self.run(*no_tokens, **self.tensors())
        except (TypeError, ValueError) as error:
            return f"fused_experts does not take its weights: {error}"
        if any(self.sizes):
            return None
        return expert_sizes.why_none(self.report.tuned, self.report.engine.distribution, self.report.family)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.") if self.weight_format == "plain" else self.weight_format
        return f"{name} weights in the {self.weight_layout} layout"

    def describe(self) -> str:
        return f"{self}, for {self.sizes}"


def scratch_limit() -> int:
    return options.scratch_limit(EXPERTS_SCRATCH_BYTES)


def trained_with_quantized_activations(config: object) -> bool:
    """M3.1-Flash was. Its config does not say so, but it alone gives its experts a format of their own."""
    return bool(lookup(quant_config_of(config), "moe_quant_algo"))
