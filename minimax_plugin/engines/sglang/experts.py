"""Our expert kernels in SGLang's MoE layers, for the batch sizes at which they are faster.

They take the place of the Triton runner's fused function. Its ids are already local, with -1 for another
rank's expert and for padding, and a fused shared expert is one more slot with the weight that SGLang gave it.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...checkpoint.config import quant_config_of
from ...ops.selftest.base import Differs
from ...swiglu import resolve_swiglu
from ..core import attending, expert_layer, expert_sizes
from ..core.expert_layer import ExpertLayer, Tensors
from ..core.expert_selftest import LoadedExperts
from ..core.install import Replacement
from ..swiglu_guard import sglang_paths
from . import methods, moe, probing, targets
from .compat import SGLANG, model_scope, server_arg

FORMATS = {sglang_paths.UNQUANTIZED: "plain", sglang_paths.FP8: "fp8_block"}
"""By the name of the quant method."""
KNOWN_QUANT_FIELDS = ("w13_weight", "w2_weight", "w13_scale", "w2_scale", "use_fp8_w8a8")
BLOCK_FIELDS = {"w13": "block_shape", "w2": "w2_block_shape"}
KNOWN_CONFIG_FIELDS = (
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "hidden_size", "params_dtype"),
    *("intermediate_size_per_partition", "layer", "layer_id", "routing_method_type", "runner_backend"),
    *("inplace", "routed_scaling_factor"),
)
SWIGLU_FIELDS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gate_up_interleaved")
"""Every field of the runner's config and of its quant info that is in none of these must have its default."""


class Installer(moe.MoeInstaller):
    TARGETS = (*targets.FUSED_EXPERTS, *probing.TARGETS, *methods.TARGETS)

    def after_load(self) -> None:
        """What ours need for a large batch, beyond what SGLang's do, is held while the caches are sized."""
        self._excess: dict[torch.device, int] = {}
        with model_scope(self.worker):
            super().after_load()
        self._reserved = [
            torch.empty(size, dtype=torch.uint8, device=on) for on, size in self._excess.items()
        ]

    def finish(self) -> None:
        self._reserved = []

    def replacement(self, layer: moe.MoeLayer) -> Replacement | str:
        experts, is_m3 = SGLANG.read(layer.block, "experts"), self.report.family == "m3"
        if reason := _unsupported_server(self.worker) or _unsupported_layer(experts, is_m3):
            return reason
        model, config = self.worker.model_config, experts.quant_method.runner.config
        ours = ExpertLayer(
            lambda: _tensors(experts.quant_method.get_triton_quant_info(experts)),
            FORMATS[methods.method_name(experts)],
            "gate_up",
            resolve_swiglu(quant_config_of(model.hf_config), model.hf_text_config) if is_m3 else None,
            dtype=config.params_dtype,
            hidden=config.hidden_size,
            slots=config.top_k,
            expert_ranks=SGLANG.read(experts, "moe_ep_size"),
            report=self.report,
            scale=config.routed_scaling_factor or 1.0,
        )
        if reason := ours.unsupported_reason():
            return reason
        hook = FusedFunction(ours, experts.quant_method.runner.fused_func)
        excess = _excess_bytes(ours) if ours.sizes.large else 0

        def patch() -> None:
            layer.replace_experts(hook)
            self._excess[ours.device] = max(excess, self._excess.get(ours.device, 0))

        dummy = probing.has_dummy_weights(self.worker) or probing.loads_weights_later(self.worker)
        runs = (partial(_run_layer, layer, function) for function in (hook, hook.stock))
        return Replacement(ours.describe(), patch, [LoadedExperts.of(ours, "triton", dummy, *runs)])


class FusedFunction:
    """Takes the place of one layer's `runner.fused_func`."""

    def __init__(self, layer: ExpertLayer, stock: Callable[..., Any]) -> None:
        self.layer, self.sizes, self.stock = layer, layer.sizes, stock
        self._combine_input, self._scratch_limit = targets.COMBINE_INPUT.get(), expert_layer.scratch_limit()
        self._symmetric = targets.SYMMETRIC.get()()

    def __call__(self, dispatch_output: Any, quant_info: Any, runner_config: Any) -> Any:
        """SGLang's would overwrite the hidden states, but its callers use only what is returned."""
        hidden = dispatch_output.hidden_states
        if not self.sizes.include(hidden.shape[0]) or dispatch_output.hidden_states_pre_quant is not None:
            return self.stock(dispatch_output, quant_info, runner_config)
        weights, ids, _ = dispatch_output.topk_output
        out = _symmetric_like(hidden) if self._symmetric else None
        tensors = _tensors(quant_info)
        return self._combine_input(
            self.layer.run(hidden, weights, ids, **tensors, out=out, scratch=self._scratch_limit)
        )


def _symmetric_like(hidden: torch.Tensor) -> torch.Tensor:
    """The all-reduce that follows is faster on memory that is registered with NCCL."""
    with targets.USE_SYMMETRIC.get()(
        targets.PARALLEL.get()().tp_group, disabled=not targets.SAME_SIZE_ON_ALL_RANKS.get()()
    ):
        return torch.empty_like(hidden, memory_format=torch.contiguous_format)


def _tensors(quant_info: Any) -> Tensors:
    weights = {"w13": quant_info.w13_weight, "w2": quant_info.w2_weight}
    if quant_info.w13_scale is None:
        return weights
    return weights | {"w13_scale": quant_info.w13_scale, "w2_scale": quant_info.w2_scale}


def _excess_bytes(layer: ExpertLayer) -> int:
    """SGLang's kernel works in place, and holds at least one row of results for each slot of each token."""
    tokens = probing.max_tokens()
    row = tokens * layer.hidden * layer.dtype.itemsize
    return max(0, layer.scratch_bytes(tokens) + row - layer.slots * row)


def _run_layer(
    layer: moe.MoeLayer, function: Callable[..., Any], hidden: torch.Tensor, weights: Any, ids: Any
) -> torch.Tensor:
    """Through the layer's quant method, to show that it calls `function` as we expect."""
    experts, results = layer.block.experts, []
    stock = experts.quant_method.runner.fused_func

    def recorded(*args: Any) -> Any:
        results.append(function(*args))
        return results[-1]

    dispatched = targets.DISPATCH_OUTPUT.get()(
        hidden, None, targets.STANDARD_ROUTING.get()(weights, ids, None)
    )
    with contextlib.ExitStack() as scope:
        scope.enter_context(probing.on_one_rank(experts, large=False))
        scope.callback(layer.replace_experts, stock)
        layer.replace_experts(recorded)
        result: torch.Tensor = experts.run_moe_core(dispatch_output=dispatched).hidden_states
    if not results:
        raise Differs("the layer does not call its runner's fused function")
    return result


def _unsupported_server(runner: Any) -> str | None:
    arg = partial(server_arg, runner)
    if SGLANG.read(runner, "device") != "cuda":
        return "its weights are not on a GPU"
    if arg("enable_lora") or arg("lora_paths"):
        return expert_layer.LORA
    if arg("enable_deterministic_inference"):
        return attending.NOT_INVARIANT
    if arg("cpu_offload_gb") > 0 or arg("offload_group_size") > 0 or arg("dwdp_size") > 1:
        return expert_layer.OFFLOADED
    if arg("enable_torch_compile"):
        return "under --enable-torch-compile, SGLang chooses the experts' code itself"
    if methods.all_to_all() != "none" or probing.GATHERS.get()():
        return expert_layer.ALL_TO_ALL
    if expert_layer.trained_with_quantized_activations(runner.model_config.hf_config):
        return expert_sizes.QUANTIZED_ACTIVATIONS
    return None


def _unsupported_layer(experts: Any, is_m3: bool) -> str | None:
    if type(experts) is not targets.EXPERTS.get():
        return f"the layer uses {type(experts).__name__}"
    if (method := type(experts.quant_method).__name__) in probing.MOVE_WEIGHTS:
        return expert_layer.OFFLOADED
    if (backend := methods.runner_name(experts)) != sglang_paths.TRITON:
        return f"SGLang picks {backend}, whose weights we do not read"
    if method not in FORMATS:
        return f"its weights are loaded by {methods.method_name(experts)}, whose formats we do not read"
    if SGLANG.read(experts, "quant_method.runner.fused_func") is None:
        return "its runner has no fused function"
    config, quant = (
        experts.quant_method.runner.config,
        SGLANG.read(experts, "quant_method.get_triton_quant_info")(experts),
    )
    if config.apply_router_weight_on_input:
        return expert_layer.WEIGHT_ON_INPUT
    if quant.b13 is not None or quant.b2 is not None:
        return expert_layer.BIASES
    if method == sglang_paths.FP8 and not _in_whole_blocks(quant):
        return "its fp8 weights are not in whole blocks"
    if is_m3 and config.gate_up_interleaved:
        return "its gate and up are interleaved"
    other = _other_setting(config, (*KNOWN_CONFIG_FIELDS, *(SWIGLU_FIELDS if is_m3 else ())))
    other = other or _other_setting(quant, (*KNOWN_QUANT_FIELDS, *BLOCK_FIELDS.values()))
    return other and f"the layer sets {other}"


def _in_whole_blocks(quant_info: Any) -> bool:
    """`fused_experts` derives the blocks' size from the shapes, so no block may be cut short."""
    tensors = _tensors(quant_info)
    for name, field in BLOCK_FIELDS.items():
        block = getattr(quant_info, field, None) or quant_info.block_shape  # Only 1.0 has one for `w2`.
        counts = tensors[f"{name}_scale"].shape[1:]
        if not block or [side * count for side, count in zip(block, counts, strict=False)] != [
            *tensors[name].shape[1:]
        ]:
            return False
    return True


def _other_setting(settings: Any, known: tuple[str, ...]) -> str | None:
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name not in known and (torch.is_tensor(value) or value != field.default):
            return str(field.name)
    return None
