"""What the parts read from one of vLLM's MoE layers."""

from collections.abc import Callable
from typing import Any

from ..core.install import BaseInstaller, Hooks
from ..core.patching import layer_of
from . import targets
from .compat import VLLM


def fuses_routing(runner: Any) -> bool:
    return bool(VLLM.read(runner, "is_monolithic"))


def quant_method(runner: Any) -> Any:
    return VLLM.read(runner, "routed_experts.quant_method")


class MoeInstaller(BaseInstaller):
    """A part that acts on each MoE layer. A layer's kernel is settled only once its weights are in."""

    def before_load(self) -> Hooks:
        self.runners: list[tuple[int, Any]] = []
        hooks: Hooks = {targets.BUILD_EXPERTS[str(self.report.family)]: self._collect}
        return hooks | ({targets.BUILD_MEGA_EXPERTS: self._mega} if self.report.family == "m3" else {})

    def build_experts(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def leave_to_mega_moe(self, layer: int) -> None:
        raise NotImplementedError

    def _collect(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer = layer_of(kwargs["prefix"])
        self.runners.append((layer, self.build_experts(layer, original, *args, **kwargs)))
        return self.runners[-1][1]

    def _mega(
        self, original: Callable[..., None], moe: Any, config: Any, quant_config: Any, prefix: str
    ) -> None:
        self.leave_to_mega_moe(layer_of(prefix))
        original(moe, config, quant_config, prefix)
