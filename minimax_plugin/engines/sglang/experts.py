"""A loaded MoE layer of SGLang, as the guard sees it."""

from collections.abc import Iterator
from typing import Any

import torch

from ...swiglu import SwigluParams
from ..core.patching import layer_of
from ..swiglu_guard import advice, guard, probe
from . import moe, workarounds


def describe(runner: Any, params: SwigluParams) -> Iterator[guard.Layer]:
    experts_format = advice.format_of(runner.model_config.hf_config)
    blackwell = runner.device == "cuda" and torch.cuda.get_device_capability()[0] == 10
    for name, block in runner.model.named_modules():
        experts, under_lora = moe.experts_of(block)
        if experts is None:
            continue
        backend = f"{moe.runner_name(experts)} ({moe.method_name(experts)})"
        other = advice.advise("sglang", experts_format, backend, blackwell)
        if fault := workarounds.fault(experts, params, under_lora):
            known = probe.Finding("wrong", fault.what)
            yield guard.Layer(layer_of(name), backend, params, fault.advise(other), known)
        else:
            yield guard.Layer(layer_of(name), backend, params, other, _local(runner, block, experts))


def _local(runner: Any, block: Any, experts: Any) -> guard.Local | probe.Finding:
    if moe.involves_other_ranks():
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    if moe.moves_weights(experts):
        return guard.unprobed("the weights are offloaded")
    if moe.loads_later(runner):
        return guard.unprobed("the weights load while the server starts")

    def run(tokens: torch.Tensor, routing: guard.Routing) -> torch.Tensor:
        output: torch.Tensor = moe.run_experts(block, tokens, routing.weights, routing.ids, routing.logits)
        return output

    shape = guard.Shape(**moe.expert_shape(experts))
    return guard.local(experts, run, shape, torch.device(runner.device))
