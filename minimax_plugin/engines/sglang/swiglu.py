"""SwiGLU-OAI's parameters for M3 in SGLang, which reads alpha and the clamp from the model config alone."""

from typing import Any

from ...config import quant_config_of
from ...swiglu import DEFAULT_BETA, SwigluParams, resolve_swiglu
from ..hooks import PluginError, layer_of
from ..report import Report
from . import names, paths


def configure(config: Any, text_config: Any) -> SwigluParams:
    """Settle the values, and write them where SGLang will read them as it builds the model."""
    params = resolve_swiglu(quant_config_of(config), text_config)
    if params.beta != DEFAULT_BETA:
        raise PluginError(f"the checkpoint asks for SwiGLU {params}, but SGLang's kernels fix beta at 1")
    if getattr(text_config, "hidden_act", None) != "swigluoai":
        raise PluginError(
            "this M3 config was saved by transformers, and SGLang would serve it with plain SiLU and dense "
            "attention; use the published config.json"
        )
    text_config.swiglu_alpha, text_config.swiglu_limit = params.alpha, params.clamp
    return params


def confirm(model: Any, params: SwigluParams, report: Report) -> None:
    """See that every layer got the values, and repair the paths that would lose them from there."""
    for name, module in model.named_modules():
        if isinstance(module, names.EXPERTS.get()):
            values = names.expert_values(module)
            paths.repair(module)
        elif isinstance(module, names.MLP.get()):
            values = names.mlp_values(module)
        else:
            continue
        if values != (params.alpha, params.clamp):
            raise names.SGLANG.mismatch(f"{name} was built with alpha and clamp {values}, not with {params}")
        report.installed("swiglu", layer_of(name), str(params))
