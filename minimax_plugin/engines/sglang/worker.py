"""Install the parts in an SGLang worker as it loads its model and builds its attention, and report them."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from ...config import family_of
from .. import guard, switch
from ..report import Report
from . import experts, indexer, logger, names, paths, router, swiglu, topk


def hook(logger: logging.Logger) -> None:
    names.SGLANG.check(names.WORKER)
    pending: dict[int, Callable[[], Report]] = {}

    def load_model(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        choice = switch.from_environment()
        other_draft = getattr(runner, "is_draft_worker", False) and not family_of(
            runner.model_config.hf_config
        )
        if choice is None or other_draft:
            original(runner, *args, **kwargs)
        else:
            pending[id(runner)] = install(runner, choice, lambda: original(runner, *args, **kwargs))

    def build_attention(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        if finish := pending.pop(id(runner), None):
            finish().publish(logger)

    names.LOAD_MODEL.wrap(load_model)
    names.BUILD_ATTENTION.wrap(build_attention)


def install(runner: Any, choice: switch.Choice, load_model: Callable[[], None]) -> Callable[[], Report]:
    """Load the model with our parts in it. Returns what remains to do once the attention backend exists."""
    config = names.SGLANG.read(runner, "model_config.hf_config")
    report = Report(names.SGLANG, choice, family_of(config))
    parts = [part for part in choice.parts if report.wants(part)]
    if obstacle := _obstacle(runner):
        for part in parts:
            for layer in range(runner.model_config.hf_text_config.num_hidden_layers):
                report.left(part, layer, obstacle)
    if obstacle or not parts:
        load_model()
        return lambda: report

    names.SGLANG.check(target for part in parts for target in names.PARTS[part])
    params = swiglu.configure(config, runner.model_config.hf_text_config) if "swiglu" in parts else None
    if params:
        paths.before_loading()
    load_model()
    if params:
        swiglu.confirm(runner.model, params, report)
    if "router" in parts:
        router.install(runner, report)
    reserved = [indexer.reserve(runner)] if "indexer" in parts else []

    def finish() -> Report:
        reserved.clear()
        if params:  # Only now has LoRA wrapped the layers.
            with names.model_scope(runner):
                guard.examine(experts.describe(runner, params), report, switch.allows_wrong_swiglu(), logger)
        if "indexer" in parts:
            indexer.install(runner, report)
        if "topk" in parts:
            topk.install(runner, report)
        report.require_layers(whole_model=names.holds_every_layer(runner))
        return report

    return finish


def _obstacle(runner: Any) -> str | None:
    """Why every part must stay with the engine, if it must."""
    if names.SGLANG.read(runner, "device") not in ("cuda", "cpu") or torch.version.hip:
        return "the platform is not CUDA"
    if names.uses_monokernel():
        return "the monokernel has its own"
    return None
