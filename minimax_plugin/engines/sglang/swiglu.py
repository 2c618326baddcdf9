"""SwiGLU-OAI's parameters for M3 in SGLang, which reads alpha and the clamp from the model config alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...checkpoint.config import quant_config_of
from ...swiglu import SwigluParams, resolve_swiglu
from ..core import options
from ..core.install import BaseInstaller, Hooks, Replacement
from ..core.patching import PluginError, layer_of
from ..core.report import Report
from ..swiglu_guard import guard, rules
from . import logger, methods, probing, targets, workarounds
from .compat import SGLANG, model_scope


class Installer(BaseInstaller):
    TARGETS = (*targets.SWIGLU, *probing.TARGETS, *methods.TARGETS)

    def before_load(self) -> Hooks:
        self.params = configure(self.worker.model_config.hf_config, self.worker.model_config.hf_text_config)
        self.samples: dict[Any, guard.Sample] = {}
        workarounds.before_loading()
        return {targets.BUILD_EXPERTS: self._build_experts}

    def _build_experts(self, original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        self.samples[layer] = watch(layer, self.params)

    def after_load(self) -> None:
        """Check that every layer got the values, and repair the code paths that would lose them later."""
        params = self.params
        for name, module in self.worker.model.named_modules():
            if isinstance(module, targets.EXPERTS.get()):
                names = ("moe_runner_config.gemm1_alpha", "moe_runner_config.gemm1_clamp_limit")
                workarounds.repair(module, params)
            elif isinstance(module, targets.MLP.get()):
                names = ("swiglu_alpha", "swiglu_limit")
            else:
                continue
            if (values := tuple(SGLANG.read(module, each) for each in names)) != (params.alpha, params.clamp):
                raise SGLANG.mismatch(f"{name} was built with alpha and clamp {values}, not with {params}")
            self.install([layer_of(name)], Replacement(str(params)))

    def finish(self) -> None:
        """The probe runs here, because LoRA wraps the layers only after the weights have loaded."""
        with model_scope(self.worker):
            layers = probing.describe(self.worker, self.params, self.samples)
            guard.examine(layers, self.report, options.allows_wrong_swiglu(), logger)


def watch(layer: Any, params: SwigluParams) -> guard.Sample:
    dtype = SGLANG.read(layer, "moe_runner_config.params_dtype")
    return guard.watch(layer, partial(probing.layout, layer), lambda: params, dtype, logger)


def refuse_known_faults(runner: Any, report: Report) -> None:
    """For a worker in which the part could not be installed, so that no layer was repaired or probed."""
    config = runner.model_config
    params = resolve_swiglu(quant_config_of(config.hf_config), config.hf_text_config)
    stock = resolve_swiglu(None, config.hf_text_config)
    for problem in rules.other_beta(params):
        raise PluginError(str(problem))
    if (stock.alpha, stock.clamp) != (params.alpha, params.clamp):
        raise SGLANG.mismatch(f"it cannot give the layers {params}, and SGLang would use {stock}")
    guard.examine(probing.describe(runner, params, None), report, options.allows_wrong_swiglu(), logger)


def configure(config: Any, text_config: Any) -> SwigluParams:
    """Resolve the values, and write them where SGLang will read them as it builds the model."""
    params = resolve_swiglu(quant_config_of(config), text_config)
    for problem in (*rules.other_beta(params), *rules.saved_by_transformers(text_config)):
        raise PluginError(str(problem))
    text_config.swiglu_alpha, text_config.swiglu_limit = params.alpha, params.clamp
    return params
