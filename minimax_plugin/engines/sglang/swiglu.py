"""SwiGLU-OAI's parameters for M3 in SGLang, which reads alpha and the clamp from the model config alone."""

from typing import Any

from ...checkpoint.config import quant_config_of
from ...swiglu import SwigluParams, resolve_swiglu
from ..core import options
from ..core.install import BaseInstaller, Hooks
from ..core.patching import PluginError, layer_of
from ..core.report import Report
from ..swiglu_guard import guard, rules
from . import experts, logger, moe, targets, workarounds
from .compat import SGLANG, model_scope


class Installer(BaseInstaller):
    TARGETS = (*targets.SWIGLU, moe.SCHEDULE, moe.ASKED_RUNNER)

    def before_load(self) -> Hooks:
        self.params = configure(self.worker.model_config.hf_config, self.worker.model_config.hf_text_config)
        workarounds.before_loading()
        return {}

    def after_load(self) -> None:
        confirm(self.worker.model, self.params, self.report)

    def finish(self) -> None:
        """Only now has LoRA wrapped the layers."""
        with model_scope(self.worker):
            guard.examine(
                experts.describe(self.worker, self.params), self.report, options.allows_wrong_swiglu(), logger
            )


def configure(config: Any, text_config: Any) -> SwigluParams:
    """Settle the values, and write them where SGLang will read them as it builds the model."""
    params = resolve_swiglu(quant_config_of(config), text_config)
    for problem in (*rules.other_beta(params), *rules.saved_by_transformers(text_config)):
        raise PluginError(str(problem))
    text_config.swiglu_alpha, text_config.swiglu_limit = params.alpha, params.clamp
    return params


def confirm(model: Any, params: SwigluParams, report: Report) -> None:
    """See that every layer got the values, and repair the paths that would lose them from there."""
    for name, module in model.named_modules():
        if isinstance(module, targets.EXPERTS.get()):
            values = moe.expert_values(module)
            workarounds.repair(module)
        elif isinstance(module, targets.MLP.get()):
            values = moe.mlp_values(module)
        else:
            continue
        if values != (params.alpha, params.clamp):
            raise SGLANG.mismatch(f"{name} was built with alpha and clamp {values}, not with {params}")
        report.installed("swiglu", layer_of(name), str(params))
