"""Our router in one of vLLM's MoE layers.

It is set on the layer's own router object. That leaves vLLM's one global slot for routers free, and any
other model in the process untouched.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.limits import MAX_EXPERTS
from ...ops import selftest
from ...ops.route import RoutePlan
from ..core import plans
from ..core.plans import Plan
from . import compat, moe, targets
from .compat import VLLM

BIAS_ROUTER_ONLY = {
    "scale": "routed_scaling_factor",
    "shared_experts": "num_fused_shared_experts",
    "shared_weight": "shared_expert_weight",
}
"""Our settings, and vLLM's names for them."""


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


def is_biased(router: Any) -> bool:
    return type(router) is targets.BIAS_ROUTER.get()


def self_test(runner: Any, router: Any, device: torch.device) -> selftest.Route:
    """It reads all that `_compute_routing` will, so a name that has changed shows now."""
    wide = VLLM.read(moe.quant_method(runner), "topk_indices_dtype") == torch.int64
    bias = VLLM.read(router, "e_score_correction_bias") if is_biased(router) else None
    routing, padding = plans_for(router, plans.route)[wide].routing, bool(targets.SKIPS_PADDING.get())
    return selftest.Route(
        device, routing, router.global_num_experts, bias if bias is None else bias.dtype, padding
    )


def plans_for(router: Any, kind: Callable[..., Plan]) -> list[Plan]:
    """For int32 ids and for int64. vLLM fixes these settings when it builds the layer."""
    names = {"top_k": "top_k", "scoring_func": "scoring_func", "renormalize": "renormalize"}
    names |= BIAS_ROUTER_ONLY if is_biased(router) else {}
    settings = {ours: VLLM.read(router, name) for ours, name in names.items()}
    return [kind(**settings, ids_dtype=dtype) for dtype in (torch.int32, torch.int64)]


def padding_masks() -> Callable[[int], Any]:
    """As vLLM's function, less its slice where the step's mask already has that many rows."""
    sliced = compat.PADDING_MASK.get()
    in_a_step, context = targets.IN_A_STEP.get(), targets.FORWARD_CONTEXT.get()

    def mask(tokens: int) -> Any:
        whole = context().is_padding if in_a_step() else None
        return whole if whole is not None and whole.shape[0] == tokens else sliced(tokens)

    return mask if targets.SKIPS_PADDING.get() else lambda _: None


def take_over(router: Any) -> None:
    bound = (router, is_biased(router), plans_for(router, plans.route), padding_masks())
    router._compute_routing = partial(_compute_routing, *bound)


def _compute_routing(
    router: Any,
    biased: bool,
    both: list[RoutePlan],
    padding_mask: Any,
    hidden_states: torch.Tensor,
    router_logits: torch.Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The bias is read each time, since a weight update may replace it."""
    plan, bias = both[indices_type == torch.int64], router.e_score_correction_bias if biased else None
    weights, ids = plan.run(router_logits, bias=bias, padding=padding_mask(router_logits.shape[0]))
    return weights, ids.view(torch.uint32) if indices_type == torch.uint32 else ids
