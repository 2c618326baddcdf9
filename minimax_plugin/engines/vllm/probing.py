"""How the guard reads and runs one of vLLM's MoE layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ...formats import UnknownFormat
from ...swiglu import SwigluParams
from ..core.patching import Target
from ..swiglu_guard import advice, guard
from ..swiglu_guard.loaded_weights import ExpertLayout
from ..swiglu_guard.probe import Finding
from . import targets
from .compat import VLLM

PRE_PROCESSED = Target("vllm.model_executor.utils:is_weights_pre_processed")
PURE_DISPATCHERS = (
    "MoEPrepareAndFinalizeNaiveDPEP",
    "AllToAllBatched",
    "DeepEP",
    "FlashInferNVLink",
    "MooncakeEP",
    "NixlEP",
)
"""Class-name prefixes of the dispatchers that only move tokens, so that the experts can run without them.

Behind any other, such as `PassThroughPrepareAndFinalize`, the experts' own kernel may talk to other ranks.
"""


def layout(runner: Any) -> ExpertLayout:
    if not PRE_PROCESSED.problem() and PRE_PROCESSED.get()():
        raise UnknownFormat("they arrive already repacked")
    config = VLLM.read(runner, "moe_config")
    hidden = VLLM.read(config, "hidden_dim_unpadded") or VLLM.read(config, "hidden_dim")
    return ExpertLayout(hidden, local_ids(runner))


def local_ids(runner: Any) -> list[int]:
    count = VLLM.read(runner, "moe_config.num_experts")
    expert_map = VLLM.read(runner, "routed_experts._expert_map")
    indices = range(count) if expert_map is None else expert_map[:count].tolist()
    return [expert for index, expert in sorted(zip(indices, range(count), strict=True)) if index >= 0]


def backend_name(method: Any) -> str:
    kernel = getattr(method, "moe_kernel", None)
    name = type(getattr(kernel, "fused_experts", method)).__name__
    return "FlashInferCutlassExperts" if name == "FlashInferExperts" else name  # As its flag calls it.


def describe(
    number: int, runner: Any, params: SwigluParams, sample: guard.Sample, vllm_config: Any
) -> guard.Layer:
    backend = backend_name(VLLM.read(runner, "routed_experts.quant_method"))
    other = advice.advise("vllm", advice.format_of(vllm_config.model_config.hf_config), backend)
    return guard.Layer(number, backend, params, other, _kernel(runner, sample, vllm_config))


def _kernel(runner: Any, sample: guard.Sample, vllm_config: Any) -> guard.Kernel | Finding:
    if VLLM.read(vllm_config, "lora_config") is not None:
        return guard.unprobed("LoRA needs a batch's adapters")
    layer, config = runner.routed_experts, VLLM.read(runner, "moe_config")
    method, ids = layer.quant_method, local_ids(runner)
    dispatcher = _dispatcher(method)
    if dispatcher and not type(dispatcher).__name__.startswith(PURE_DISPATCHERS):
        return guard.unprobed("the kernel exchanges tokens with other ranks")
    routes_itself = VLLM.read(runner, "is_monolithic")
    batched = dispatcher and dispatcher.activation_format.name == "BatchedExperts"

    def run(tokens: torch.Tensor, choice: guard.ProbeRouting) -> torch.Tensor:
        with (
            targets.CURRENT_CONFIG.get()(vllm_config),
            targets.SET_FORWARD_CONTEXT.get()(None, vllm_config),
            _on_one_rank(method, len(ids), routes_itself, batched)
            if dispatcher
            else contextlib.nullcontext(),
        ):
            layer._ensure_moe_quant_config_init()
            if routes_itself:
                logits = runner.router.prepare_monolithic_logits(choice.logits)
                output = layer.forward_monolithic(x=tokens, router_logits=logits)
            else:
                chosen = layer._expert_map[choice.ids] if batched and len(ids) < shape.experts else choice.ids
                output = layer.forward_modular(x=tokens, topk_weights=choice.weights, topk_ids=chosen)
        return output if isinstance(output, torch.Tensor) else _summed(output)

    max_tokens = VLLM.read(vllm_config, "scheduler_config.max_num_batched_tokens")
    shape = guard.Shape(
        VLLM.read(config, "hidden_dim_unpadded" if method.skip_forward_padding else "hidden_dim"),
        VLLM.read(config, "in_dtype"),
        VLLM.read(config, "num_experts"),
        VLLM.read(config, "experts_per_token"),
        ids,
        min(max_tokens, dispatcher.max_num_tokens_per_rank()) if batched else max_tokens,
    )
    dummy = VLLM.read(vllm_config, "load_config.load_format") == "dummy"  # Their scales may be anything.
    exact_route = not (routes_itself or dispatcher or dummy)
    device = torch.device(targets.device_of(vllm_config))
    return guard.kernel(layer, run, shape, device, sample, _has_static_scales(method), exact_route)


def _dispatcher(method: Any) -> Any:
    """What sends the layer's tokens to other ranks and back, if anything does."""
    kernel = VLLM.read(method, "moe_kernel")
    local = kernel is None or type(kernel.prepare_finalize) in [kind.get() for kind in targets.ON_ONE_RANK]
    return None if local else kernel.prepare_finalize


@contextlib.contextmanager
def _on_one_rank(method: Any, experts: int, routes_itself: bool, batched: bool) -> Iterator[None]:
    """Put vLLM's own single-rank step in the dispatcher's place, so that no rank waits for another.

    The batched one is told that it is rank 0, so it takes local ids.
    """
    kernel = method.moe_kernel.impl
    dispatcher = kernel.prepare_finalize
    if batched:
        kernel.prepare_finalize = targets.BATCHED_ON_ONE_RANK.get()(
            dispatcher.max_num_tokens_per_rank(), num_local_experts=experts, num_dispatchers=1, rank=0
        )
    else:
        kernel.prepare_finalize = targets.ON_ONE_RANK[bool(routes_itself)].get()()
    try:
        yield
    finally:
        kernel.prepare_finalize = dispatcher


def _has_static_scales(method: Any) -> bool:
    config = VLLM.read(method, "moe_quant_config")
    scales = ("a1_scale", "a2_scale", "a1_gscale", "a2_gscale")
    return config is not None and any(VLLM.read(config, name) is not None for name in scales)


def _summed(output: Any) -> torch.Tensor:
    """Some kernels leave the sum over a token's experts to the next layer. Index -1 is on another rank."""
    rows, weights, indices = output.gemm2_permuted, output.expert_weights, output.expanded_idx_to_permuted_idx
    weighted = rows[indices.clamp(min=0).long()].float() * weights[..., None]
    return weighted.where(indices[..., None] >= 0, 0).sum(1)
