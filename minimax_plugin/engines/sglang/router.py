"""The plugin's router in SGLang's MoE layers.

On a GPU it replaces SGLang's routing kernel, so that the scale, the shared expert's column and the padding
need no extra launch. Where SGLang would not call that kernel (on a CPU, for softmax, under `torch.compile`),
it becomes the layer's custom routing function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.limits import MAX_EXPERTS
from ...common.settings import Routing
from ...ops import selftest
from ...ops.gate_route import GateRoutePlan
from ...ops.route import RoutePlan, route
from ...runtime.step import StepPlans
from ..core.install import Replacement
from . import moe, targets
from .compat import SGLANG, SHARED_SLOTS, server_arg


class Installer(moe.MoeInstaller):
    TARGETS = targets.ROUTER

    def replacement(self, layer: moe.MoeLayer) -> Replacement | str:
        experts = SGLANG.read(self.worker, "model_config.hf_text_config.num_local_experts")
        if reason := _unsupported_reason(layer.block, experts):
            return reason
        config, device = layer.topk_config, torch.device(self.worker.device)
        replaces_kernel = (
            device.type == "cuda"
            and config.scoring_func in targets.KERNEL_SCORING_FUNCS
            and not server_arg(self.worker, "enable_torch_compile")
        )
        if replaces_kernel:
            patch = partial(layer.replace_routing_kernel, routing_kernel, experts, device)
        else:
            patch = partial(layer.replace_routing_function, partial(_routing_function, config))
        tests = self_tests(config, experts, device, replaces_kernel)
        shared = ", shared expert fused" if tests[0].routing.shared_experts else ""
        return Replacement(f"{config.scoring_func}, top {tests[0].routing.top_k}{shared}", patch, tests)


def _unsupported_reason(block: Any, experts: int) -> str | None:
    if not isinstance(topk := SGLANG.read(block, "topk"), targets.ROUTER_MODULE.get()):
        return f"the layer uses {type(topk).__name__}"
    config, is_m3 = SGLANG.read(topk, "topk_config"), type(block).__name__ == targets.M3_MOE
    mega_moe = is_m3 and SGLANG.read_since("1.0", block, "mega_moe_fused_routing", False) is not False
    if (
        mega_moe
        or config.fused_gate_packed_ids
        or config.output_format not in (None, targets.STANDARD_OUTPUT.get())
    ):
        return "the MoE kernel routes for itself"
    if config.use_grouped_topk or config.custom_routing_function is not None:
        return "the layer has a routing function of its own"
    return f"it has more than {MAX_EXPERTS} experts" if experts > MAX_EXPERTS else None


def self_tests(
    config: Any, experts: int, device: torch.device, replaces_kernel: bool
) -> list[selftest.Route]:
    """The two scales are run-time arguments of the kernel, so any values test the same compiled code."""
    shared, bias = SGLANG.read(config, SHARED_SLOTS), config.correction_bias
    routing = Routing(
        config.top_k - shared, config.scoring_func, config.renormalize, 2.0, shared, 0.5, torch.int32
    )
    bias_dtype = bias.dtype if bias is not None else torch.float32 if replaces_kernel else None
    tests = [selftest.Route(device, routing, experts, bias_dtype)]
    if replaces_kernel and targets.DP_ATTENTION.get()():
        tests.append(selftest.Route(device, routing, experts, bias_dtype, real_rows=torch.int64))
    return tests


def _make_plan(
    with_gate: bool, slots: int, shared: int, scoring_func: str, renormalize: bool, scale: float, scaled: bool
) -> Any:
    """Unless the weights are `scaled` here, SGLang scales their sum, which includes the shared expert."""
    return (GateRoutePlan if with_gate else RoutePlan)(
        slots - shared,
        scoring_func=scoring_func,
        renormalize=renormalize,
        scale=scale if scaled else 1.0,
        shared_experts=shared,
        shared_weight=1.0 if scaled else 1.0 / scale,
    )


_PLANS = StepPlans(_make_plan)


def routing_kernel(original: Callable[..., Any], *args: Any, **call: Any) -> Any:
    state = getattr(call.get("correction_bias"), moe.ROUTING_STATE, None)
    if state is None:  # A layer of another model, or one that fell back.
        return original(*args, **call)
    gate, state.deferred_gate = state.deferred_gate, None
    plan = _PLANS.get(
        None,
        gate is not None,
        call["topk"],
        call["num_fused_shared_experts"],
        call["scoring_func"],
        call["renormalize"],
        call["routed_scaling_factor"] or 1.0,
        call["apply_routed_scaling_factor_on_output"],
    )
    logits = call["gating_output"]
    # Mask data-parallel padding here. Also mask a CUDA graph's, except for sigmoid, where SGLang does so.
    count = call["num_token_non_padded"] if call["scoring_func"] != "sigmoid" else None
    padding = None if count is None else torch.arange(len(logits), device=logits.device) >= count
    bias, real_rows = call["correction_bias"], call.get("dp_real_rows")
    if gate is None:
        return plan.run(logits, bias=bias, padding=padding, real_rows=real_rows)
    inputs = call["hidden_states"], gate.weight
    return plan.run(
        *inputs, bias=bias, padding=padding, real_rows=real_rows, logits=logits, early_weight=True
    )


def _routing_function(
    config: Any, hidden_states: torch.Tensor, gating_output: torch.Tensor, topk: int, renormalize: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """SGLang applies the scale and masks the padding after this."""
    top_k = config.top_k - getattr(config, SHARED_SLOTS)
    scale_comes_later = not config.apply_routed_scaling_factor_on_output
    return route(
        gating_output,
        top_k,
        scoring_func=config.scoring_func,
        bias=config.correction_bias,
        renormalize=renormalize,
        shared_experts=topk - top_k,
        shared_weight=1.0 / (config.routed_scaling_factor or 1.0) if scale_comes_later else 1.0,
    )
