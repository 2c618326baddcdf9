"""The plugin's router in vLLM's MoE layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.limits import MAX_EXPERTS
from ...ops import selftest
from ...ops.gate_route import GateRoutePlan
from ...ops.route import RoutePlan
from ..core.install import Replacement
from . import compat, moe, targets
from .compat import VLLM

SETTINGS = {"top_k": "top_k", "scoring_func": "scoring_func", "renormalize": "renormalize"}
"""The arguments of `route`, and the attributes of vLLM's routers that hold them."""
BIAS_ROUTER_SETTINGS = SETTINGS | {
    "scale": "routed_scaling_factor",
    "shared_experts": "num_fused_shared_experts",
    "shared_weight": "shared_expert_weight",
}


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER
    MEGA_MOE = "MegaMoE routes for itself"

    def replacement(self, layer: moe.MoeLayer) -> Replacement | str:
        if reason := unsupported_reason(layer.runner):
            return reason
        test = self_test(layer.runner, torch.device(targets.device_of(self.worker.vllm_config)))
        return Replacement(
            f"{test.routing.scoring_func}, top {test.routing.top_k}", partial(patch, layer), [test]
        )


def unsupported_reason(runner: Any) -> str | None:
    if VLLM.read(runner, "is_monolithic"):
        if VLLM.read(runner, "moe_config.dp_size") > 1:
            # If the plugin routed only those steps, two ranks could break the same tie differently.
            return "the MoE kernel routes for itself, or under DP takes vLLM's router for some steps"
        return "the MoE kernel routes for itself"
    router = VLLM.read(runner, "router")
    if type(router) not in (targets.BIAS_ROUTER.get(), targets.PLAIN_ROUTER.get()):
        return f"the layer uses {type(router).__name__}"
    if VLLM.read(router, "global_num_experts") > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    return None


def self_test(runner: Any, device: torch.device) -> selftest.Route:
    """This reads every attribute that `patch` needs, so a renamed one is found at start-up."""
    router, int64_ids = (
        runner.router,
        VLLM.read(moe.quant_method(runner), "topk_indices_dtype") == torch.int64,
    )
    routing = _plans(router, RoutePlan)[int64_ids].routing
    bias = VLLM.read(router, "e_score_correction_bias") if _has_bias(router) else None
    bias_dtype, masks_padding = None if bias is None else bias.dtype, bool(targets.SKIPS_PADDING.get())
    return selftest.Route(device, routing, router.global_num_experts, bias_dtype, masks_padding)


def patch(layer: moe.MoeLayer, gate: Any = None) -> None:
    """Given the layer's `gate`, the routing call computes the router GEMM too."""
    router, padding_mask = layer.runner.router, padding_masks()
    has_bias, by_dtype = _has_bias(router), _plans(router, RoutePlan if gate is None else GateRoutePlan)

    def compute_routing(
        hidden_states: torch.Tensor, router_logits: torch.Tensor, indices_type: Any, *, input_ids: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        plan = by_dtype[indices_type == torch.int64]
        bias = router.e_score_correction_bias if has_bias else None  # A weight update may have replaced it.
        if gate is None:
            weights, ids = plan.run(router_logits, bias=bias, padding=padding_mask(router_logits.shape[0]))
        else:
            weight, (tokens, width) = gate.weight, hidden_states.shape
            if width > weight.shape[1]:  # vLLM pads the hidden size for some MoE kernels.
                hidden_states = hidden_states[:, : weight.shape[1]]
            weights, ids = plan.run(
                hidden_states, weight, bias=bias, padding=padding_mask(tokens), early_weight=True
            )
        return weights, ids.view(torch.uint32) if indices_type == torch.uint32 else ids

    layer.replace_routing(compute_routing, skip_gate=gate is not None)


def _has_bias(router: Any) -> bool:
    return type(router) is targets.BIAS_ROUTER.get()


def _plans(router: Any, make_plan: Callable[..., Any]) -> list[Any]:
    """The plan for int32 ids, then the one for int64 ids. vLLM never changes these settings in a layer."""
    names = BIAS_ROUTER_SETTINGS if _has_bias(router) else SETTINGS
    settings = {ours: VLLM.read(router, name) for ours, name in names.items()}
    return [make_plan(**settings, ids_dtype=dtype) for dtype in (torch.int32, torch.int64)]


def padding_masks() -> Callable[[int], Any]:
    """Like vLLM's function for a step's padding mask, but without the slice if the mask already fits."""
    sliced = compat.PADDING_MASK.get()
    has_context, context = targets.HAS_FORWARD_CONTEXT.get(), targets.FORWARD_CONTEXT.get()

    def mask(tokens: int) -> Any:
        whole = context().is_padding if has_context() else None
        return whole if whole is not None and whole.shape[0] == tokens else sliced(tokens)

    return mask if targets.SKIPS_PADDING.get() else lambda _: None
