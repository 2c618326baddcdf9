"""A loaded MoE layer of SGLang, as the guard sees it."""

from collections.abc import Iterator
from typing import Any

import torch

from ...swiglu import SwigluParams
from .. import cures, guard, probe
from ..hooks import layer_of
from . import names, paths


def describe(runner: Any, params: SwigluParams) -> Iterator[guard.Layer]:
    experts_format = cures.format_of(runner.model_config.hf_config)
    blackwell = runner.device == "cuda" and torch.cuda.get_device_capability()[0] == 10
    for name, block in runner.model.named_modules():
        experts, under_lora = names.experts_of(block)
        if experts is None:
            continue
        backend = f"{names.runner_name(experts)} ({names.method_name(experts)})"
        cure = cures.cure("sglang", experts_format, backend, blackwell)
        if fault := paths.fault(experts, params, under_lora):
            known = probe.Finding("wrong", fault.what)
            yield guard.Layer(layer_of(name), backend, params, fault.cure(cure), known)
        else:
            yield guard.Layer(layer_of(name), backend, params, cure, _local(runner, block, experts))


def _local(runner: Any, block: Any, experts: Any) -> guard.Local | probe.Finding:
    if names.involves_other_ranks():
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    if names.moves_weights(experts):
        return guard.unprobed("the weights are offloaded")
    if names.loads_later(runner):
        return guard.unprobed("the weights load while the server starts")

    def run(tokens: torch.Tensor, routing: guard.Routing) -> torch.Tensor:
        output: torch.Tensor = names.run_experts(block, tokens, routing.weights, routing.ids, routing.logits)
        return output

    shape = guard.Shape(**names.expert_shape(experts))
    return guard.local(experts, run, shape, torch.device(runner.device))
