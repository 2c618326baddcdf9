"""The owner of SGLang's MoE layers: it finds them, and holds every point at which a part patches one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ..core import gating
from ..core.expert_sizes import Sizes
from ..core.install import BaseInstaller, Replacement
from ..core.patching import layer_of
from . import methods, targets
from .compat import SGLANG

ROUTING_STATE = "minimax_plugin_routing"
"""The attribute of a layer's correction bias that holds its `RoutingState`.

SGLang's routing kernel is one function for every layer of every model in the process. The bias is the only
argument that tells which layer is calling.
"""


@dataclass(eq=False)
class RoutingState:
    deferred_gate: Any = None
    """The gate whose GEMM the current routing call must compute. The call resets this to `None`."""


@dataclass(frozen=True)
class MoeLayer:
    number: int
    block: Any
    """The model's module that holds `gate`, `topk` and `experts`."""

    @property
    def topk_config(self) -> Any:
        return SGLANG.read(self.block, "topk.topk_config")

    def replace_routing_kernel(self, hook: Callable[..., Any], experts: int, device: torch.device) -> None:
        """`hook` sees the calls of all layers. It knows this one's by the `ROUTING_STATE` on their bias."""
        config = self.topk_config
        if config.correction_bias is None:
            config.correction_bias = torch.zeros(experts, dtype=torch.float32, device=device)
        setattr(config.correction_bias, ROUTING_STATE, RoutingState())
        targets.ROUTING_KERNEL.wrap(hook)

    def replace_routing_function(self, function: Callable[..., Any]) -> None:
        self.topk_config.custom_routing_function = function

    def replace_experts(self, fused_function: Callable[..., Any]) -> None:
        self.block.experts.quant_method.runner.fused_func = fused_function

    def taken_over(self) -> Sizes | None:
        """The batch sizes at which our kernels run this layer's experts."""
        runner = methods.runner_of(methods.experts_of(self.block)[0])
        return getattr(getattr(runner, "fused_func", None), "sizes", None)

    def defer_gate(self, family: str | None) -> None:
        """Skip the gate's GEMM, and have the hook of `replace_routing_kernel` fill in the logits."""
        block, state = self.block, SGLANG.read(self.topk_config.correction_bias, ROUTING_STATE)
        stock_topk, gate = block.topk.forward, block.gate

        def topk(hidden_states: torch.Tensor, router_logits: Any, **call: Any) -> Any:
            logits = hidden_states.new_empty(
                (hidden_states.shape[0], gate.weight.shape[0]), dtype=torch.float32
            )
            state.deferred_gate = gate
            routing = stock_topk(hidden_states, logits, **call)
            if state.deferred_gate is not None:
                raise SGLANG.mismatch("a layer chose its experts without our router, so the gate never ran")
            return routing

        block.topk.forward = topk
        if family == "m2":
            block.gate.forward = gating.skipped_forward
            block.forward_normal = partial(_m2_forward, block, block.forward_normal)
        else:
            block._compute_router_logits = gating.no_logits


class MoeInstaller(BaseInstaller):
    """A part that acts on MoE layers. Once the weights have loaded, it gives each one's `replacement`."""

    def replacement(self, layer: MoeLayer) -> Replacement | str:
        raise NotImplementedError

    def after_load(self) -> None:
        for layer in layers_of(self.worker.model):
            self.install([layer.number], self.replacement(layer))


def layers_of(model: torch.nn.Module) -> list[MoeLayer]:
    return [
        MoeLayer(layer_of(name), block) for name, block in model.named_modules() if hasattr(block, "experts")
    ]


def _m2_forward(block: Any, stock: Callable[..., Any], hidden_states: torch.Tensor) -> Any:
    """SGLang's own `forward_normal` would first copy the hidden states to fp32, for the skipped gate."""
    if hidden_states.shape[0] == 0:
        return stock(hidden_states)
    return block.experts(hidden_states, block.topk(hidden_states, None)).view(hidden_states.shape)
