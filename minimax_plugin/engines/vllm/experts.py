"""Our expert kernels in vLLM's MoE layers, for the batch sizes at which they are faster.

The hook lies inside vLLM's `moe_forward` custom op, which `torch.compile` does not look into. So the size is
judged on each call and each capture, and the compiled model is the same with and without this part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..core import attending, expert_layer, expert_sizes
from ..core.expert_layer import ExpertLayer
from ..core.expert_selftest import LoadedExperts
from ..core.install import Hooks, Replacement
from . import expert_weights, moe, steps, swiglu, targets
from .compat import VLLM

METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "ModelOptMxFp8FusedMoE",
    "ModelOptNvFp4FusedMoE",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW8A8Mxfp8MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
)
"""The quant methods whose `apply` only hands the layer's weights to its kernel."""
ACTIVATIONS = {"m2": "SILU", "m3": "SWIGLUOAI_UNINTERLEAVE"}


class Installer(moe.MoeInstaller):
    TARGETS = targets.EXPERTS
    MEGA_MOE = "MegaMoE is one kernel for the experts and the all-to-all"

    def before_load(self) -> Hooks:
        self._hooks: list[Forward] = []
        VLLM.read(self.worker, "compile_or_warm_up_model")
        return super().before_load()

    def replacement(self, layer: moe.MoeLayer) -> Replacement | str:
        config, family = self.worker.vllm_config, str(self.report.family)
        if reason := _unsupported_server(config) or _unsupported_layer(layer.runner, family):
            return reason
        routed, read = layer.runner.routed_experts, partial(VLLM.read, layer.runner)
        kernel = read("routed_experts.quant_method.moe_kernel.fused_experts")
        if isinstance(weights := expert_weights.find(routed, kernel), str):
            return weights
        ours = ExpertLayer(
            **weights._asdict(),
            swiglu=swiglu.resolve(config.model_config.hf_config, routed, kernel.quant_config)
            if family == "m3"
            else None,
            dtype=read("moe_config.in_dtype"),
            hidden=read("moe_config.hidden_dim"),
            slots=read("moe_config.experts_per_token"),
            expert_ranks=read("moe_config.ep_size"),
            report=self.report,
            max_tokens=VLLM.read(config, "scheduler_config.max_num_batched_tokens"),
        )
        if reason := ours.unsupported_reason():
            return reason
        hook, dummy = (
            Forward(ours, routed.forward_modular),
            VLLM.read(config, "load_config.load_format") == "dummy",
        )
        engine = partial(_outside_a_step, config, routed.forward_modular)

        def patch() -> None:
            layer.replace_experts(hook)
            self._hooks.append(hook)

        test = LoadedExperts.of(ours, type(kernel).__name__, dummy, hook, engine)
        return Replacement(ours.describe(), patch, [test])

    def finish(self) -> None:
        """The self-test and the probe are done. vLLM next measures its memory, and then warms up."""
        hooks = [hook for hook in self._hooks if hook.sizes.large]
        for hook in hooks:
            hook.use_workspace()

        def warm_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            for hook in hooks:
                hook.starting = False
            return result

        if hooks:
            self.worker.compile_or_warm_up_model = partial(warm_up, self.worker.compile_or_warm_up_model)


class Forward:
    """Takes the place of one layer's `forward_modular`."""

    def __init__(self, layer: ExpertLayer, stock: Callable[..., Any]) -> None:
        self.layer, self.sizes, self.stock = layer, layer.sizes, stock
        self.starting = False
        """Whether vLLM is still measuring its memory or warming up."""
        self._scratch: Callable[[], Any] = expert_layer.scratch_limit
        """Until `use_workspace`, the calls are the self-test's and the probe's, and allocate their own."""
        self._reserve: Callable[[], None] = lambda: None

    def use_workspace(self) -> None:
        """A large batch then shares the memory in which vLLM's kernel would have worked."""
        assert self.layer.max_tokens
        self._scratch, self.starting = steps.scratch(self.layer.scratch_bytes(self.layer.max_tokens)), True
        self._reserve = steps.in_each_micro_batch(self._scratch)

    def __call__(
        self,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> Any:
        """Only an all-to-all step runs `shared_experts` from here. Otherwise the runner has seen to them."""
        layer, sizes, tokens = self.layer, self.sizes, x.shape[0]
        if not sizes.include(tokens):
            return self.stock(x, topk_weights, topk_ids, shared_experts, shared_experts_input)
        if tokens <= sizes.small:
            return layer.run(x, topk_weights, topk_ids, **layer.tensors())
        if self.starting and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            # vLLM sizes its workspace and tunes its kernel on its largest batch alone, which is ours now. So
            # run its kernel too, on the largest batch that is left to it.
            self.stock(*(each[: sizes.large] for each in (x, topk_weights, topk_ids)))
            self._reserve()
        return layer.run(x, topk_weights, topk_ids, **layer.tensors(), scratch=self._scratch())


def _outside_a_step(vllm_config: Any, forward: Callable[..., torch.Tensor], *batch: Any) -> torch.Tensor:
    with targets.CURRENT_CONFIG.get()(vllm_config), targets.SET_FORWARD_CONTEXT.get()(None, vllm_config):
        return forward(*batch)


def _unsupported_server(vllm_config: Any) -> str | None:
    read = partial(VLLM.read, vllm_config)
    if read("lora_config") is not None:
        return expert_layer.LORA
    if targets.BATCH_INVARIANT.get():
        return attending.NOT_INVARIANT
    if read("offload_config.uva.cpu_offload_gb") or read("offload_config.prefetch.offload_group_size"):
        return expert_layer.OFFLOADED
    if expert_layer.trained_with_quantized_activations(read("model_config.hf_config")):
        return expert_sizes.QUANTIZED_ACTIVATIONS
    return None


def _unsupported_layer(runner: Any, family: str) -> str | None:
    layer, method = VLLM.read(runner, "routed_experts"), moe.quant_method(runner)
    if type(layer) is not targets.ROUTED_EXPERTS.get():
        return f"the layer uses {type(layer).__name__}"
    if VLLM.read(runner, "is_monolithic"):
        return "the MoE kernel routes for itself"
    if type(method).__name__ not in METHODS:
        return f"its weights are loaded by {type(method).__name__}, whose formats we do not read"
    parallel = [VLLM.read(runner, f"moe_config.{kind}_size") for kind in ("dp", "pcp", "sp")]
    if (
        max(parallel) > 1
        or type(VLLM.read(method, "moe_kernel.prepare_finalize")) is not targets.ON_ONE_RANK[0].get()
    ):
        return expert_layer.ALL_TO_ALL
    if VLLM.read(layer, "apply_router_weight_on_input"):
        return expert_layer.WEIGHT_ON_INPUT
    kernel = method.moe_kernel.fused_experts
    if VLLM.read(kernel, "post_gemm2_hook") is not None or getattr(kernel, "defer_finalize", False):
        return "the model sums the experts' results itself"
    activation = VLLM.read(layer, "activation.name")
    clamped_silu = family == "m2" and VLLM.read(kernel, "activation_config.clamp_limit") is not None
    if activation != ACTIVATIONS[family] or clamped_silu:
        return f"its activation is {'a clamped ' if clamped_silu else ''}{activation}"
    return None
