"""The owner of vLLM's MoE layers: it finds them, and holds every point at which a part patches one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core import gating
from ..core.expert_sizes import Sizes
from ..core.install import BaseInstaller, Hooks, Replacement
from ..core.patching import layer_of
from . import targets
from .compat import VLLM


@dataclass
class MoeLayer:
    number: int
    runner: Any
    """vLLM's `MoERunner`, which holds the `router` and the `routed_experts`."""
    block: Any = None
    """The model's module that holds the runner and the `gate`. Set only for a part that `NEEDS_BLOCK`."""

    def replace_routing(self, compute_routing: Callable[..., Any], skip_gate: bool) -> None:
        """It is set on this layer's own objects, so any other model in the process is unaffected."""
        self.runner.router._compute_routing = compute_routing
        if skip_gate:
            self.block.gate.forward = gating.skipped_forward

    def replace_experts(self, forward_modular: Callable[..., Any]) -> None:
        self.runner.routed_experts.forward_modular = forward_modular

    def taken_over(self) -> Sizes | None:
        """The batch sizes at which our kernels run this layer's experts."""
        return getattr(self.runner.routed_experts.forward_modular, "sizes", None)


def quant_method(runner: Any) -> Any:
    return VLLM.read(runner, "routed_experts.quant_method")


class MoeInstaller(BaseInstaller):
    """A part that acts on MoE layers. Once the weights have loaded, it gives each one's `replacement`."""

    MEGA_MOE: ClassVar[str]
    """The unsupported reason for a layer that runs on MegaMoE. It has no runner, so it is not in `layers`."""
    NEEDS_BLOCK: ClassVar[bool] = False
    """This takes one more hook, whose mismatch should not drop the parts that can do without it."""

    def replacement(self, layer: MoeLayer) -> Replacement | str:
        raise NotImplementedError

    def build_experts(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Override this to change the arguments that a layer's runner is built with."""
        return original(*args, **kwargs)

    def on_mega_moe(self, layer: int) -> None:
        self.install([layer], self.MEGA_MOE)

    def before_load(self) -> Hooks:
        self.layers: list[MoeLayer] = []
        family = str(self.report.family)
        hooks: Hooks = {targets.BUILD_EXPERTS[family]: self._build_runner}
        if self.NEEDS_BLOCK:
            hooks[targets.BUILD_MOE[family]] = self._build_block
        return hooks | ({targets.BUILD_MEGA_EXPERTS: self._build_mega_moe} if family == "m3" else {})

    def after_load(self) -> None:
        for layer in self.layers:
            self.install([layer.number], self.replacement(layer))

    def _build_runner(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        number = layer_of(kwargs["prefix"])
        self.layers.append(MoeLayer(number, self.build_experts(number, original, *args, **kwargs)))
        return self.layers[-1].runner

    def _build_block(self, original: Callable[..., None], block: Any, *args: Any, **kwargs: Any) -> None:
        earlier = len(self.layers)
        original(block, *args, **kwargs)
        for layer in self.layers[earlier:]:
            layer.block = block

    def _build_mega_moe(self, original: Any, block: Any, config: Any, quant_config: Any, prefix: str) -> None:
        self.on_mega_moe(layer_of(prefix))
        original(block, config, quant_config, prefix)
