"""Our router in SGLang's MoE layers.

On a GPU it stands in for SGLang's gate kernel, so that scale, shared column and padding take no extra
launch. Other models share that function, so a layer is known by its bias. Where SGLang would not call
the kernel (on a CPU, for softmax, under `torch.compile`), ours is the layer's custom routing function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...common.limits import MAX_EXPERTS
from ...common.settings import Routing
from ...ops import selftest
from ...ops.route import route
from ..core import plans
from ..core.install import BaseInstaller
from ..core.patching import layer_of
from . import targets
from .compat import SGLANG, SHARED_SLOTS, server_arg

MARK = "routed_by_minimax_plugin"
OWED = "minimax_plugin_gate_weight"
"""Set on logits that are yet to be computed, to the weight that gives them."""


class Installer(BaseInstaller):
    TARGETS = targets.ROUTER

    def after_load(self) -> None:
        runner = self.worker
        compiles = server_arg(runner, "enable_torch_compile")
        for name, block in runner.model.named_modules():
            if not isinstance(getattr(block, "topk", None), targets.ROUTER_MODULE.get()):
                continue
            config = SGLANG.read(block, "topk.topk_config")
            experts = SGLANG.read(runner, "model_config.hf_text_config.num_local_experts")
            if reason := _uncovered(block, config, experts):
                self.report.left("router", layer_of(name), reason)
                continue
            through_gate = (
                runner.device == "cuda" and config.scoring_func in targets.GATE_SCORING_FUNCS and not compiles
            )
            tests = self_tests(config, experts, torch.device(runner.device), through_gate)
            if not all(self.report.passes("router", [layer_of(name)], test) for test in tests):
                continue
            if through_gate:
                if config.correction_bias is None:
                    config.correction_bias = torch.zeros(experts, dtype=torch.float32, device=runner.device)
                setattr(config.correction_bias, MARK, True)
                targets.GATE.wrap(gate)
            else:
                config.custom_routing_function = partial(_custom_routing, config)
            top_k = tests[0].routing.top_k
            shared = ", shared expert fused" if tests[0].routing.shared_experts else ""
            self.report.installed("router", layer_of(name), f"{config.scoring_func}, top {top_k}{shared}")


def self_tests(config: Any, experts: int, device: torch.device, through_gate: bool) -> list[selftest.Route]:
    """Scales are a kernel's arguments, so any will do."""
    shared, bias = SGLANG.read(config, SHARED_SLOTS), config.correction_bias
    routing = Routing(
        config.top_k - shared, config.scoring_func, config.renormalize, 2.0, shared, 0.5, torch.int32
    )
    dtype = bias.dtype if bias is not None else torch.float32 if through_gate else None
    padded = through_gate and targets.DP_ATTENTION.get()()
    return [
        selftest.Route(device, routing, experts, dtype, real_rows=rows)
        for rows in (None, torch.int64)[: 1 + padded]
    ]


def _uncovered(block: Any, config: Any, experts: int) -> str | None:
    standard = (
        config.output_format in (None, targets.STANDARD_OUTPUT.get()) and not config.fused_gate_packed_ids
    )
    m3 = type(block).__name__ == targets.M3_MOE
    if not standard or (m3 and SGLANG.read_since("1.0", block, "mega_moe_fused_routing", False) is not False):
        return "the MoE kernel routes for itself"
    if config.use_grouped_topk or config.custom_routing_function is not None:
        return "the layer has a routing function of its own"
    return f"it has more than {MAX_EXPERTS} experts" if experts > MAX_EXPERTS else None


def gate(original: Callable[..., Any], *args: Any, **call: Any) -> Any:
    if not getattr(call.get("correction_bias"), MARK, False):
        return original(*args, **call)
    shared = call["num_fused_shared_experts"]
    scale = call["routed_scaling_factor"] or 1.0
    scaled_here = call["apply_routed_scaling_factor_on_output"]
    # Data-parallel padding is ours to mask, and a graph's padding too unless SGLang does it after sigmoid.
    real_rows = call.get("dp_real_rows")
    count = call["num_token_non_padded"] if call["scoring_func"] != "sigmoid" else None
    logits = call["gating_output"]
    weight = vars(logits).pop(OWED, None)
    plan: Any = (plans.route if weight is None else plans.gate_route)(
        call["topk"] - shared,
        scoring_func=call["scoring_func"],
        renormalize=call["renormalize"],
        scale=scale if scaled_here else 1.0,
        shared_experts=shared,
        shared_weight=1.0 if scaled_here else 1.0 / scale,
    )
    padding = None if count is None else torch.arange(len(logits), device=logits.device) >= count
    given = {"bias": call["correction_bias"], "padding": padding, "real_rows": real_rows}
    if weight is None:
        return plan.run(logits, **given)
    return plan.run(call["hidden_states"], weight, logits=logits, early_weight=True, **given)


def _custom_routing(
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
