"""Install the parts in a vLLM worker while it loads its model, and report them."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch

from ...checkpoint.config import Family, family_of
from ..core import install, parts, ranks
from ..core.options import Choice
from ..core.patching import Missing, layer_of
from ..core.report import Report
from ..swiglu_guard import nvfp4_scales, rules
from . import logger, swiglu, targets
from .compat import VLLM


def adopt(worker: Any, choice: Choice, disabled: Iterable[str] = ()) -> None:
    load_model = VLLM.read(worker, "load_model")

    def load_with_plugin(*args: Any, **kwargs: Any) -> None:
        report = Report(
            VLLM, choice, family_of(VLLM.read(worker, "vllm_config.model_config.hf_config")), disabled
        )
        among_ranks = ranks.meet(report)
        _load(worker, report, partial(load_model, *args, **kwargs))
        report.publish(logger)
        if bind_caches := getattr(worker, "initialize_from_config", None):  # The base class has none.
            worker.initialize_from_config = partial(_bind, bind_caches, worker, report, among_ranks)

    worker.load_model = load_with_plugin


def _bind(
    original: Callable[..., None], worker: Any, report: Report, among_ranks: bool, *args: Any, **kwargs: Any
) -> None:
    """The attention is tested when it sees its cache. By then, too, every rank has loaded its weights."""
    worker.initialize_from_config = original
    original(*args, **kwargs)
    report.publish(logger)
    if among_ranks:
        ranks.agree(report)


def _load(worker: Any, report: Report, load_model: Callable[[], None]) -> None:
    """vLLM builds a draft model within the same call. It gets a report and installers of its own."""
    config = worker.vllm_config
    if report.wanted and (obstacle := _obstacle(config, report.family)):
        report.leave_all(config.model_config.hf_text_config.num_hidden_layers, obstacle)
    if report.wanted:
        rules.enforce(VLLM, config.model_config.hf_config)
    draft, draft_installers = report.wanted and _draft_report(config, report), {}

    def load_both() -> None:
        if draft:
            draft_installers.update(install.load(__package__, worker, draft, load_model, _building_draft))
        else:
            load_model()

    hf_config = config.model_config.hf_config
    with nvfp4_scales.repairing(targets.BUILD_ROUTED_EXPERTS, _number_and_order, hf_config, report, logger):
        installers = install.load(
            __package__, worker, report, load_both, lambda: not (draft and _building_draft())
        )
    install.finish(installers, report, _held(config) if report.wanted else ())
    if report.gave_up("swiglu") and not torch.version.hip:
        swiglu.refuse_known_faults(config, report)
    if draft:
        install.finish(draft_installers, draft, held=())


def _number_and_order(layer: Any) -> tuple[int, bool]:
    """vLLM's loader always puts gate before up."""
    return layer_of(getattr(layer, "layer_name", "")), False


def _draft_report(vllm_config: Any, target: Report) -> Report | None:
    speculation = vllm_config.speculative_config
    model = speculation and VLLM.read(speculation, "draft_model_config")
    if not model or model is vllm_config.model_config:  # N-grams need no model.
        return None
    return Report(VLLM, target.choice, family_of(model.hf_config), target=target)


def _building_draft() -> bool:
    return bool(targets.MODEL_TAG.get() != targets.TARGET_TAG)


def _held(vllm_config: Any) -> Collection[str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if parallel.pipeline_parallel_size == 1:
        return parts.PARTS
    return parts.held_by(range(*model.get_layers_start_end_indices(parallel)), model.hf_config.to_dict())


def _obstacle(vllm_config: Any, family: Family | None) -> str | None:
    """Why every part must stay with the engine, if it must."""
    try:
        VLLM.check(targets.WORKER)
        if not targets.PLATFORM.get().is_cuda():
            return "the platform is not CUDA"
        if family != "m2" and specialized_decode(vllm_config):  # M2 has no such kernels.
            return "the specialized decode kernels have their own"
        if VLLM.read(vllm_config, "model_config.using_transformers_backend")():
            return "the model runs on vLLM's transformers backend"
    except Missing as missing:
        return missing.reason
    return None


def specialized_decode(vllm_config: Any) -> bool:
    """Whether fused kernels, with their own router, indexer and activation, take over small decode steps."""
    return bool(vllm_config.additional_config.get("decode_backend", "auto") != "auto")
