"""What the parts read from one of vLLM's MoE layers, and how the probe runs it."""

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


def routed_experts(runner: Any) -> Any:
    return VLLM.read(runner, "routed_experts")


def backend_of(runner: Any) -> str:
    kernel = VLLM.read(quant_method(runner), "moe_kernel")
    name = type(quant_method(runner) if kernel is None else kernel.fused_experts).__name__
    return "FlashInferCutlassExperts" if name == "FlashInferExperts" else name  # As its flag calls it.


def involves_other_ranks(runner: Any) -> bool:
    kernel = VLLM.read(quant_method(runner), "moe_kernel")
    return kernel is not None and type(kernel.prepare_finalize) not in [
        kind.get() for kind in targets.ON_ONE_RANK
    ]


def expert_shape(runner: Any) -> dict[str, Any]:
    config, places = VLLM.read(runner, "moe_config"), VLLM.read(runner, "routed_experts._expert_map")
    experts = VLLM.read(config, "num_experts")
    return {
        "hidden": VLLM.read(
            config, "hidden_dim_unpadded" if quant_method(runner).skip_forward_padding else "hidden_dim"
        ),
        "dtype": VLLM.read(config, "in_dtype"),
        "experts": experts,
        "top_k": VLLM.read(config, "experts_per_token"),
        "held": range(experts) if places is None else (places[:experts] >= 0).nonzero().flatten().tolist(),
    }


def has_static_scales(runner: Any) -> bool:
    config = VLLM.read(quant_method(runner), "moe_quant_config")
    scales = ("a1_scale", "a2_scale", "a1_gscale", "a2_gscale")
    return config is not None and any(VLLM.read(config, name) is not None for name in scales)


def run_experts(runner: Any, tokens: Any, weights: Any, ids: Any, logits: Any) -> Any:
    """The routed experts alone: no gate, no shared expert, and no sum over the ranks."""
    experts = routed_experts(runner)
    experts._ensure_moe_quant_config_init()
    if fuses_routing(runner):
        return experts.forward_monolithic(
            x=tokens, router_logits=runner.router.prepare_monolithic_logits(logits)
        )
    return experts.forward_modular(x=tokens, topk_weights=weights, topk_ids=ids)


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
