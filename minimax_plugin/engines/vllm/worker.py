"""Install the parts in a vLLM worker while it loads its model, and report them."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from ...config import family_of
from .. import guard, switch
from ..hooks import Target, layer_of
from ..report import Report
from ..switch import Choice
from . import OVERRIDE_KEY, experts, indexer, logger, names, router, topk
from .swiglu import Swiglu


def adopt(worker: Any, choice: Choice, logger: logging.Logger) -> None:
    names.VLLM.check(names.WORKER)
    load_model = worker.load_model

    def load_with_plugin(*args: Any, **kwargs: Any) -> None:
        report = install(worker.vllm_config, choice, lambda: load_model(*args, **kwargs))
        if report.wants("topk"):
            topk.install(worker.get_model(), worker.vllm_config, report)
        report.publish(logger)

    worker.load_model = load_with_plugin


def install(vllm_config: Any, choice: Choice, load_model: Callable[[], object]) -> Report:
    config = names.VLLM.read(vllm_config, "model_config.hf_config")
    family = family_of(config)
    report = Report(names.VLLM, choice, family)
    parts = [part for part in choice.parts if report.wants(part)]
    if parts and (obstacle := _obstacle(vllm_config)):
        for part in parts:
            for layer in range(vllm_config.model_config.hf_text_config.num_hidden_layers):
                report.left(part, layer, obstacle)
        load_model()
        return report

    names.VLLM.check(target for part in parts for target in names.PARTS[part])
    if family is None:
        load_model()
        return report
    swiglu = Swiglu(config, report) if report.wants("swiglu") else None
    runners = []

    def build_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer = layer_of(kwargs["prefix"])
        runner = (
            swiglu.build_experts(layer, original, *args, **kwargs) if swiglu else original(*args, **kwargs)
        )
        runners.append((layer, runner))
        return runner

    def build_mega_experts(
        original: Callable[..., None], moe: Any, config: Any, quant_config: Any, prefix: str
    ) -> None:
        if report.wants("router"):
            report.left("router", layer_of(prefix), "MegaMoE routes for itself")
        if swiglu:
            swiglu.leave(layer_of(prefix), "MegaMoE takes the model config's values")
        original(moe, config, quant_config, prefix)

    hooks: dict[Target, Callable[..., Any]] = {names.BUILD_EXPERTS[family]: build_experts}
    if family == "m3":
        hooks[names.BUILD_MEGA_EXPERTS] = build_mega_experts
    if swiglu:
        hooks[names.BUILD_MLP] = swiglu.build_mlp
    if report.wants("indexer"):
        hooks[names.SELECT_INDEXER] = indexer.selector(vllm_config, report)
    names.VLLM.check(hooks)
    with contextlib.ExitStack() as while_loading:  # A later model in this process finds vLLM as it was.
        for target, hook in hooks.items():
            while_loading.enter_context(target.wrapped(hook))
        load_model()

    for layer, runner in runners:  # A layer's kernel is settled only once its weights are in.
        if report.wants("router"):
            router.install(layer, runner, report)
        if swiglu:
            swiglu.record(layer)
    if swiglu:
        layers = (
            experts.describe(layer, runner, swiglu.params_of(layer), vllm_config) for layer, runner in runners
        )
        override = vllm_config.additional_config.get(OVERRIDE_KEY) is True or switch.allows_wrong_swiglu()
        guard.examine(layers, report, override, logger)
    report.require_layers(whole_model=vllm_config.parallel_config.pipeline_parallel_size == 1)
    return report


def _obstacle(vllm_config: Any) -> str | None:
    """Why every part must stay with the engine, if it must."""
    if not names.PLATFORM.get().is_cuda():
        return "the platform is not CUDA"
    if names.specialized_decode(vllm_config):
        return "the specialized decode kernels have their own"
    if names.VLLM.read(vllm_config, "model_config.using_transformers_backend")():
        return "the model runs on vLLM's transformers backend"
    return None
