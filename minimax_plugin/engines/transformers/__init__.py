"""The same router, indexer and activation in transformers' reference models, with or without a GPU."""

import logging
from functools import partial
from typing import Any

import torch

from ...config import family_of, quant_config_of
from ...ops.route import route
from ...ops.swiglu_oai import swiglu_oai
from ...swiglu import SwigluParams, resolve_swiglu
from .. import switch
from ..hooks import layer_of
from ..report import Report
from . import indexer, names

logger = logging.getLogger("transformers.minimax_plugin")


def apply(model: torch.nn.Module, plugin: str = switch.NAME) -> Any:
    """Put the plugin into a loaded MiniMax-M2 or M3, for inference, and return the model.

    `plugin` is a value of `--plugin`, such as `"minimax:router"`. Only this model object changes, and
    one of another kind does not. The table of what was installed becomes `model.minimax_report`.
    """
    choice = switch.parse(plugin)
    config: Any = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or config is None:
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    report = Report(names.TRANSFORMERS, choice, family_of(config))
    text = config.get_text_config()
    params = resolve_swiglu(quant_config_of(config), text) if report.wants("swiglu") else None
    for name, module in model.named_modules():
        kind, layer = type(module).__name__, layer_of(name)
        if kind in names.ROUTERS and report.wants("router"):
            scoring_func = str(getattr(text, "scoring_func", None) or "sigmoid").lower()
            _replace(module, "forward", partial(_route, module, scoring_func))
            report.installed("router", layer, f"{scoring_func}, top {text.num_experts_per_tok}")
        elif kind == names.INDEXER and report.wants("indexer"):
            if forward := indexer.forward_for(module, layer, report):
                _replace(module, "forward", forward)
        elif kind == names.MLP and params:
            _replace(module, "forward", partial(_mlp, module, params))
            report.installed("swiglu", layer, str(params))
        elif kind == names.EXPERTS and params:
            _replace(module, names.EXPERT_ACTIVATION, partial(swiglu_oai, params=params))
            report.installed("swiglu", layer, str(params))
    report.require_layers(whole_model=True)
    report.publish(logger)
    vars(model)["minimax_report"] = report
    return model


def _replace(module: torch.nn.Module, name: str, function: object) -> None:
    names.TRANSFORMERS.read(module, name)
    if name == "forward" and hasattr(module, "_old_forward"):  # accelerate has wrapped it to move tensors.
        name = "_old_forward"
    vars(module)[name] = function


def _route(
    router: Any,
    scoring_func: str,
    hidden_states: torch.Tensor,
    e_score_correction_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """M2's block passes the bias in, M3's router holds it, and M3's block applies the scale."""
    bias = router.e_score_correction_bias if e_score_correction_bias is None else e_score_correction_bias
    logits = hidden_states.flatten(0, -2).to(router.weight.dtype) @ router.weight.T
    return logits, *route(logits, router.top_k, scoring_func=scoring_func, bias=bias, ids_dtype=torch.int64)


def _mlp(mlp: Any, params: SwigluParams, hidden_states: torch.Tensor) -> Any:
    return mlp.down_proj(swiglu_oai(mlp.gate_up_proj(hidden_states), params))
