"""A loaded MoE layer of vLLM, as the guard sees it."""

from typing import Any

import torch

from ...swiglu import SwigluParams
from .. import cures, guard, probe
from . import names


def describe(number: int, runner: Any, params: SwigluParams, vllm_config: Any) -> guard.Layer:
    backend = names.backend_of(runner)
    cure = cures.cure("vllm", cures.format_of(vllm_config.model_config.hf_config), backend)
    return guard.Layer(number, backend, params, cure, _local(runner, vllm_config))


def _local(runner: Any, vllm_config: Any) -> guard.Local | probe.Finding:
    if names.involves_other_ranks(runner):
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    if names.uses_lora(vllm_config):
        return guard.unprobed("LoRA needs a batch's adapters")

    def run(tokens: torch.Tensor, routing: guard.Routing) -> torch.Tensor:
        with names.CURRENT_CONFIG.get()(vllm_config), names.SET_FORWARD_CONTEXT.get()(None, vllm_config):
            output = names.run_experts(runner, tokens, routing.weights, routing.ids, routing.logits)
        return output if isinstance(output, torch.Tensor) else _summed(*names.unfinished(output))

    shape = guard.Shape(**names.expert_shape(runner))
    experts = names.routed_experts(runner)
    return guard.local(
        experts, run, shape, torch.device(names.device_of(vllm_config)), names.has_static_scales(runner)
    )


def _summed(rows: torch.Tensor, weights: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Some kernels leave the sum over a token's experts to the next layer. Place -1 is on another rank."""
    weighted = rows[places.clamp(min=0).long()].float() * weights[..., None]
    return weighted.where(places[..., None] >= 0, 0).sum(1)
