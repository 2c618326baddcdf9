"""SwiGLU-OAI's parameters for M3's routed experts, shared experts and dense layers in vLLM.

Some MoE backends read the layer's values and some only the run-time quant config, so both get them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from ...config import quant_config_of
from ...swiglu import MODEL_KEYS, QUANT_KEYS, SwigluParams, resolve_swiglu
from ...values import as_number
from ..hooks import PluginError, layer_of
from ..report import Report
from . import names


class Swiglu:
    def __init__(self, config: Any, report: Report) -> None:
        self._config, self._report = config, report
        self.params = resolve_swiglu(quant_config_of(config), config)
        self._of_experts: dict[int, SwigluParams] = {}

    def build_experts(self, layer: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values = {key: getattr(self.params, field) for field, key in MODEL_KEYS.items()}
        runner = original(*args, **{**kwargs, **values})
        method = names.quant_method(runner)
        make_config = method.get_fused_moe_quant_config
        method.get_fused_moe_quant_config = lambda experts: self._fill(layer, make_config(experts))
        return runner

    def params_of(self, layer: int) -> SwigluParams:
        return self._of_experts.get(layer, self.params)

    def record(self, layer: int) -> None:
        self._report.installed("swiglu", layer, str(self.params_of(layer)))

    def leave(self, layer: int, reason: str) -> None:
        """Leave a layer to code that reads the model config and fixes beta at 1, if that is right."""
        stock = dataclasses.replace(resolve_swiglu(None, self._config), beta=1.0, source=self.params.source)
        if stock != self.params:
            raise PluginError(f"{reason} in layer {layer}, but the checkpoint asks for {self.params}")
        self._report.left("swiglu", layer, reason)

    def build_mlp(self, original: Callable[..., None], mlp: Any, *args: Any, **kwargs: Any) -> None:
        original(mlp, *args, **kwargs)
        activation = names.VLLM.read(mlp, "act_fn")
        for name, value in (
            ("alpha", self.params.alpha),
            ("beta", self.params.beta),
            ("swiglu_limit", self.params.clamp),
        ):
            names.VLLM.read(activation, name)
            setattr(activation, name, value)
        self._report.installed("swiglu", layer_of(kwargs["prefix"]), str(self.params))

    def _fill(self, layer: int, run_time: Any) -> Any:
        """Complete a run-time quant config. Its own values rank between the checkpoint's and the model's."""
        if run_time is None:
            return None
        quant = {}
        for field, key in QUANT_KEYS.items():
            settled, own = getattr(self.params, field), getattr(run_time, key)
            if self.params.source[field] == "quant":
                quant[key] = settled
            elif own is not None and as_number(key, own) != settled:  # Otherwise it only echoes the layer.
                quant[key] = own
        params = self._of_experts[layer] = resolve_swiglu(quant, self._config)
        for field, key in QUANT_KEYS.items():
            setattr(run_time, key, getattr(params, field))
        return run_time
