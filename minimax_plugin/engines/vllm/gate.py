"""Our gate in one of vLLM's MoE layers. The model's gate computes nothing, and the router does both jobs."""

from functools import partial
from typing import Any

import torch

from ...ops import selftest
from ...ops.gate_route import GateRoutePlan
from ..core import gating, plans
from ..core.install import Hooks
from . import GATE_KEY, moe, router, targets
from .compat import VLLM


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER

    def before_load(self) -> Hooks:
        self.blocks: list[Any] = []
        return {**super().before_load(), targets.BUILD_MOE[str(self.report.family)]: self._build}

    def _build(self, original: Any, block: Any, *args: Any, **kwargs: Any) -> None:
        original(block, *args, **kwargs)
        self.blocks.append(block)

    def leave_to_mega_moe(self, layer: int) -> None:
        self.report.left("gate", layer, "MegaMoE needs the logits")

    def after_load(self) -> None:
        config = self.worker.vllm_config
        gates = {id(VLLM.read(block, "experts")): VLLM.read(block, "gate") for block in self.blocks}
        for layer, runner in self.runners:
            gate, dtype = gates[id(runner)], config.model_config.dtype
            weight = VLLM.read(gate, "weight")
            if reason := gating.uncovered(self.report, layer, dtype, weight) or _uncovered(config, runner):
                self.report.left("gate", layer, reason)
                continue
            choice = router.self_test(runner, runner.router, weight.device)
            if self.report.passes("gate", [layer], selftest.GateRoute.like(choice, dtype, weight)):
                take_over(gate, runner.router)
                # The compiled model differs, so its key in vLLM's cache must.
                config.additional_config.setdefault(GATE_KEY, []).append(layer)
                self.report.installed("gate", layer, gating.describe(weight))


def _uncovered(config: Any, runner: Any) -> str | None:
    if VLLM.read(config, "lora_config"):
        return gating.LORA
    if VLLM.read(runner, "do_naive_dispatch_combine") or VLLM.read(runner, "moe_config.pcp_size") > 1:
        return "the ranks gather each other's logits"
    return None


def take_over(gate: Any, its_router: Any) -> None:
    bound = (its_router, router.is_biased(its_router), router.plans_for(its_router, plans.gate_route))
    gate.forward = _skip
    its_router._compute_routing = partial(_compute_routing, gate, *bound, router.padding_masks())


def _skip(hidden: torch.Tensor) -> tuple[torch.Tensor, None]:
    return gating.no_logits(hidden), None


def _compute_routing(
    gate: Any,
    its_router: Any,
    biased: bool,
    both: list[GateRoutePlan],
    padding_mask: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    plan, bias = both[indices_type == torch.int64], its_router.e_score_correction_bias if biased else None
    weight, (tokens, width) = gate.weight, hidden_states.shape
    if width > weight.shape[1]:  # Some MoE kernels have it padded.
        hidden_states = hidden_states[:, : weight.shape[1]]
    weights, ids = plan.run(hidden_states, weight, bias=bias, padding=padding_mask(tokens), early_weight=True)
    return weights, ids.view(torch.uint32) if indices_type == torch.uint32 else ids
