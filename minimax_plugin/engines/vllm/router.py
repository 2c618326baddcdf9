"""Our router in one of vLLM's MoE layers.

It is set on the layer's own router object. That leaves vLLM's one global slot for routers free, and any
other model in the process, such as a draft model, untouched.
"""

from functools import partial
from typing import Any

import torch

from ...limits import MAX_EXPERTS
from ..core import plans
from ..core.report import Report
from . import moe, targets
from .compat import VLLM


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER

    def leave_to_mega_moe(self, layer: int) -> None:
        self.report.left("router", layer, "MegaMoE routes for itself")

    def after_load(self) -> None:
        for layer, runner in self.runners:
            _install(layer, runner, self.report)


def _install(layer: int, runner: Any, report: Report) -> None:
    router = VLLM.read(runner, "router")
    if moe.fuses_routing(runner):
        report.left("router", layer, "the MoE kernel routes for itself")
    elif type(router) not in (targets.BIAS_ROUTER.get(), targets.PLAIN_ROUTER.get()):
        report.left("router", layer, f"the layer uses {type(router).__name__}")
    elif router.global_num_experts > MAX_EXPERTS:
        report.left("router", layer, f"it has more than {MAX_EXPERTS} experts")
    else:
        take_over(router)
        report.installed("router", layer, f"{router.scoring_func}, top {router.top_k}")


def take_over(router: Any) -> None:
    router._compute_routing = partial(_compute_routing, router, targets.PADDING_MASK.get())


def _compute_routing(
    router: Any,
    padding_mask: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    plan = plans.route(
        router.top_k,
        scoring_func=router.scoring_func,
        renormalize=router.renormalize,
        ids_dtype=torch.int64 if indices_type == torch.int64 else torch.int32,
        # The router without a bias has none of these.
        scale=getattr(router, "routed_scaling_factor", 1.0),
        shared_experts=getattr(router, "num_fused_shared_experts", 0),
        shared_weight=getattr(router, "shared_expert_weight", 1.0),
    )
    bias = getattr(router, "e_score_correction_bias", None)
    weights, ids = plan.run(router_logits, bias=bias, padding=padding_mask(router_logits.shape[0]))
    return weights, ids.view(torch.uint32) if indices_type == torch.uint32 else ids
