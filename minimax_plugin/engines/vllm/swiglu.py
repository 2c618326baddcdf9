"""SwiGLU-OAI's parameters for M3's routed experts, shared experts and dense layers in vLLM.

Some MoE backends read the layer's values and some only the run-time quant config, so both get them.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from ...checkpoint.config import quant_config_of
from ...checkpoint.values import as_number
from ...swiglu import MODEL_KEYS, QUANT_KEYS, SwigluParams, resolve_swiglu
from ..core import options
from ..core.install import Hooks, Replacement
from ..core.patching import PluginError, layer_of
from ..core.report import Report
from ..swiglu_guard import guard
from . import OVERRIDE_KEY, known_faults, logger, moe, probing, targets
from .compat import VLLM


class Installer(moe.MoeInstaller):
    TARGETS = targets.SWIGLU
    MEGA_MOE = "MegaMoE takes the model config's values"

    def before_load(self) -> Hooks:
        self._config = self.worker.vllm_config.model_config.hf_config
        self.params = resolve_swiglu(quant_config_of(self._config), self._config)
        self._of_experts: dict[int, SwigluParams] = {}
        self._samples: dict[int, guard.Sample] = {}
        return super().before_load() | {targets.BUILD_MLP: self._build_mlp}

    def build_experts(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values = {key: getattr(self.params, field) for field, key in MODEL_KEYS.items()}
        runner = original(*args, **{**kwargs, **values})
        method = moe.quant_method(runner)
        make_config = method.get_fused_moe_quant_config
        method.get_fused_moe_quant_config = lambda experts: self._fill(layer, make_config(experts))
        self._samples[layer] = guard.watch(
            runner.routed_experts,
            partial(probing.layout, runner),
            partial(self._params_of, layer),
            VLLM.read(runner, "moe_config.in_dtype"),
            logger,
        )
        return runner

    def replacement(self, layer: moe.MoeLayer) -> Replacement:
        """Nothing is left to patch: the layer was built with the right values."""
        return Replacement(str(self._params_of(layer.number)))

    def finish(self) -> None:
        config, layers = self.worker.vllm_config, []
        for layer in self.layers:
            params, sample = self._params_of(layer.number), self._samples[layer.number]
            described = probing.describe(layer.number, layer.runner, params, sample, config)
            layers += guard.each_backend(described, layer.taken_over())
        guard.examine(layers, self.report, _allows_wrong(config), logger)

    def _params_of(self, layer: int) -> SwigluParams:
        return self._of_experts.get(layer, self.params)

    def on_mega_moe(self, layer: int) -> None:
        """MegaMoE reads alpha and the clamp from the model config, and fixes beta at 1."""
        stock = dataclasses.replace(resolve_swiglu(None, self._config), beta=1.0, source=self.params.source)
        if stock != self.params:
            raise PluginError(f"{self.MEGA_MOE} in layer {layer}, but the checkpoint asks for {self.params}")
        super().on_mega_moe(layer)

    def _build_mlp(self, original: Callable[..., None], mlp: Any, *args: Any, **kwargs: Any) -> None:
        original(mlp, *args, **kwargs)
        activation = VLLM.read(mlp, "act_fn")
        values = {"alpha": self.params.alpha, "beta": self.params.beta, "swiglu_limit": self.params.clamp}
        for name, value in values.items():
            VLLM.read(activation, name)
            setattr(activation, name, value)
        self.install([layer_of(kwargs["prefix"])], Replacement(str(self.params)))

    def _fill(self, layer: int, run_time: Any) -> Any:
        """Complete a run-time quant config."""
        if run_time is None:
            return None
        built_with = dataclasses.asdict(self.params)
        params = self._of_experts[layer] = _with_run_time(self.params, self._config, run_time, built_with)
        for field, key in QUANT_KEYS.items():
            setattr(run_time, key, getattr(params, field))
        return run_time


def resolve(config: Any, experts: Any, run_time: Any) -> SwigluParams:
    """The values for a `RoutedExperts` with this run-time quant config, whether or not the part is on."""
    built_with = {field: VLLM.read(experts, key) for field, key in MODEL_KEYS.items()}
    return _with_run_time(resolve_swiglu(quant_config_of(config), config), config, run_time, built_with)


def _with_run_time(params: SwigluParams, config: Any, run_time: Any, layer: dict[str, Any]) -> SwigluParams:
    """A run-time quant config's own values rank between those of the checkpoint's quant and model configs.

    A value is not its own if it only echoes the one that the `layer` was built with.
    """
    quant = {}
    for field, key in QUANT_KEYS.items():
        settled, own = getattr(params, field), getattr(run_time, key)
        if params.source[field] == "quant":
            quant[key] = settled
        elif own is not None and as_number(key, own) != layer[field]:
            quant[key] = own
    return resolve_swiglu(quant, config)


def refuse_known_faults(vllm_config: Any, report: Report) -> None:
    """For a worker in which the part could not be installed, so that no layer was given values or probed."""
    guard.examine(known_faults.wrong_layers(vllm_config), report, _allows_wrong(vllm_config), logger)


def _allows_wrong(vllm_config: Any) -> bool:
    return vllm_config.additional_config.get(OVERRIDE_KEY) is True or options.allows_wrong_swiglu()
