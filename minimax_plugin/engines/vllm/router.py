"""Our router in one of vLLM's MoE layers.

It is set on the layer's own router object. That leaves vLLM's one global slot for routers free, and any
other model in the process untouched.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from ...limits import MAX_EXPERTS
from ...ops import selftest
from ..core import plans
from . import compat, moe, targets
from .compat import VLLM

BIAS_ROUTER_ONLY = (
    "e_score_correction_bias",
    "routed_scaling_factor",
    "num_fused_shared_experts",
    "shared_expert_weight",
)
_bias_router_only = attrgetter(*BIAS_ROUTER_ONLY)


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER

    def leave_to_mega_moe(self, layer: int) -> None:
        self.report.left("router", layer, "MegaMoE routes for itself")

    def after_load(self) -> None:
        device = torch.device(targets.device_of(self.worker.vllm_config))
        for layer, runner in self.runners:
            router = VLLM.read(runner, "router")
            if reason := _uncovered(runner, router):
                self.report.left("router", layer, reason)
            elif self.report.passes("router", [layer], self_test(runner, router, device)):
                take_over(router)
                self.report.installed("router", layer, f"{router.scoring_func}, top {router.top_k}")


def _uncovered(runner: Any, router: Any) -> str | None:
    if moe.fuses_routing(runner):
        # Were ours to take only those steps, one tie could go two ways on two ranks.
        but = (
            ", or under DP takes vLLM's router for some steps"
            if VLLM.read(runner, "moe_config.dp_size") > 1
            else ""
        )
        return f"the MoE kernel routes for itself{but}"
    if type(router) not in (targets.BIAS_ROUTER.get(), targets.PLAIN_ROUTER.get()):
        return f"the layer uses {type(router).__name__}"
    return (
        f"it has more than {MAX_EXPERTS} experts"
        if VLLM.read(router, "global_num_experts") > MAX_EXPERTS
        else None
    )


def self_test(runner: Any, router: Any, device: torch.device) -> selftest.Route:
    """It reads all that `_compute_routing` will, so a name that has changed shows now."""
    biased = type(router) is targets.BIAS_ROUTER.get()
    for name in ("top_k", "scoring_func", "renormalize", *(BIAS_ROUTER_ONLY if biased else ())):
        VLLM.read(router, name)
    plan, bias = plan_for(router, biased, VLLM.read(moe.quant_method(runner), "topk_indices_dtype"))
    bias_dtype = bias if bias is None else bias.dtype
    padding = bool(targets.SKIPS_PADDING.get())
    return selftest.Route(device, plan.routing, router.global_num_experts, bias_dtype, padding)


def take_over(router: Any) -> None:
    biased = type(router) is targets.BIAS_ROUTER.get()
    router._compute_routing = partial(_compute_routing, router, biased, compat.PADDING_MASK.get())


def plan_for(
    router: Any, biased: bool, indices_type: torch.dtype | None, kind: Callable[..., Any] = plans.route
) -> tuple[Any, Any]:
    """And the bias, which a weight update may replace."""
    bias, scale, shared_experts, shared_weight = _bias_router_only(router) if biased else (None, 1.0, 0, 1.0)
    plan = kind(
        router.top_k,
        scoring_func=router.scoring_func,
        renormalize=router.renormalize,
        ids_dtype=torch.int64 if indices_type == torch.int64 else torch.int32,
        scale=scale,
        shared_experts=shared_experts,
        shared_weight=shared_weight,
    )
    return plan, bias


def _compute_routing(
    router: Any,
    biased: bool,
    padding_mask: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    plan, bias = plan_for(router, biased, indices_type)
    weights, ids = plan.run(router_logits, bias=bias, padding=padding_mask(router_logits.shape[0]))
    return weights, ids.view(torch.uint32) if indices_type == torch.uint32 else ids
