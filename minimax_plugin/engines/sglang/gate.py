"""Our gate in SGLang's MoE layers. Their own computes nothing, and `router.gate` fills in the logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ops import selftest
from ..core import gating
from ..core.install import BaseInstaller
from ..core.patching import layer_of
from . import router, targets
from .compat import SGLANG, server_arg


class Installer(BaseInstaller):
    TARGETS = targets.ROUTER

    def after_load(self) -> None:
        runner, report = self.worker, self.report
        SGLANG.check([targets.M2_FORWARD if report.family == "m2" else targets.M3_LOGITS])
        for name, block in runner.model.named_modules():
            if not isinstance(getattr(block, "topk", None), targets.ROUTER_MODULE.get()):
                continue
            layer, config, dtype = layer_of(name), block.topk.topk_config, runner.model_config.dtype
            weight = SGLANG.read(block, "gate.weight")
            if reason := gating.uncovered(report, layer, dtype, weight) or _uncovered(runner, config):
                report.left("gate", layer, reason)
                continue
            choices = router.self_tests(config, len(weight), weight.device, through_gate=True)
            tests = (selftest.GateRoute.like(choice, dtype, weight, logits=True) for choice in choices)
            if all(report.passes("gate", [layer], test) for test in tests):
                take_over(block, str(report.family))
                report.installed("gate", layer, gating.describe(weight))


def _uncovered(runner: Any, config: Any) -> str | None:
    if config.custom_routing_function is not None:
        return "the layer's routing needs the logits first"
    return gating.LORA if server_arg(runner, "enable_lora") or server_arg(runner, "lora_paths") else None


def take_over(block: Any, family: str) -> None:
    block.topk.forward = partial(_choose, block.topk.forward, block.gate)
    if family == "m2":
        block.gate.forward = lambda hidden: (gating.no_logits(hidden), None)
        block.forward_normal = partial(_m2_forward, block, block.forward_normal)
    else:
        block._compute_router_logits = gating.no_logits


def _m2_forward(block: Any, stock: Callable[..., Any], hidden_states: torch.Tensor) -> Any:
    """SGLang's own would first copy the hidden states to fp32."""
    if hidden_states.shape[0] == 0:
        return stock(hidden_states)
    return block.experts(hidden_states, block.topk(hidden_states, None)).view(hidden_states.shape)


def _choose(
    stock: Callable[..., Any], gate: Any, hidden_states: torch.Tensor, router_logits: Any, **call: Any
) -> Any:
    weight = gate.weight
    logits = hidden_states.new_empty((hidden_states.shape[0], weight.shape[0]), dtype=torch.float32)
    setattr(logits, router.OWED, weight)
    choice = stock(hidden_states, logits, **call)
    if hasattr(logits, router.OWED):
        raise SGLANG.mismatch("a layer chose its experts without our router, so the gate never ran")
    return choice
