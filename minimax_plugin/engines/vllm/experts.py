"""A loaded MoE layer of vLLM, as the guard sees it."""

from typing import Any

import torch

from ...swiglu import SwigluParams
from ..swiglu_guard import advice, guard, probe
from . import moe, targets
from .compat import VLLM


def describe(number: int, runner: Any, params: SwigluParams, vllm_config: Any) -> guard.Layer:
    backend = moe.backend_of(runner)
    other = advice.advise("vllm", advice.format_of(vllm_config.model_config.hf_config), backend)
    return guard.Layer(number, backend, params, other, _local(runner, vllm_config))


def _local(runner: Any, vllm_config: Any) -> guard.Local | probe.Finding:
    if moe.involves_other_ranks(runner):
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    if VLLM.read(vllm_config, "lora_config") is not None:
        return guard.unprobed("LoRA needs a batch's adapters")

    def run(tokens: torch.Tensor, routing: guard.Routing) -> torch.Tensor:
        with targets.CURRENT_CONFIG.get()(vllm_config), targets.SET_FORWARD_CONTEXT.get()(None, vllm_config):
            output = moe.run_experts(runner, tokens, routing.weights, routing.ids, routing.logits)
        return output if isinstance(output, torch.Tensor) else _summed(output)

    max_tokens = VLLM.read(vllm_config, "scheduler_config.max_num_batched_tokens")
    shape = guard.Shape(**moe.expert_shape(runner), max_tokens=max_tokens)
    experts = moe.routed_experts(runner)
    return guard.local(
        experts, run, shape, torch.device(targets.device_of(vllm_config)), moe.has_static_scales(runner)
    )


def _summed(output: Any) -> torch.Tensor:
    """Some kernels leave the sum over a token's experts to the next layer. Place -1 is on another rank."""
    rows, weights, places = output.gemm2_permuted, output.expert_weights, output.expanded_idx_to_permuted_idx
    weighted = rows[places.clamp(min=0).long()].float() * weights[..., None]
    return weighted.where(places[..., None] >= 0, 0).sum(1)
