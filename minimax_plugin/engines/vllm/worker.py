"""Install the parts in a vLLM worker while it loads its model, and report them."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch

from ...checkpoint.config import Family, family_of
from ..core import parts, ranks
from ..core.install import Installation
from ..core.options import Choice
from ..core.patching import Missing, layer_of
from ..core.publishing import publish
from ..core.report import Report
from ..swiglu_guard import nvfp4_scales, rules
from . import INDEXER_KEY, logger, swiglu, targets
from .compat import VLLM


def hook(worker: Any, choice: Choice, disabled: Iterable[str]) -> None:
    load_model = VLLM.read(worker, "load_model")

    def load_with_plugin(*args: Any, **kwargs: Any) -> None:
        family = family_of(VLLM.read(worker, "vllm_config.model_config.hf_config"))
        ignored_by_vllm = worker.vllm_config.additional_config.get(INDEXER_KEY, {})
        repairing = ["indexer"] if "sparse_init_block" in ignored_by_vllm else []
        report = Report(VLLM, choice, family, disabled, repairing=repairing)
        must_agree = ranks.compare_before_load(report)
        _load(worker, report, partial(load_model, *args, **kwargs))
        publish(report, logger)

        def bind_caches_and_report(*args: Any, **kwargs: Any) -> None:
            """This runs the attention's self-test. By now, every rank has also loaded its weights."""
            worker.initialize_from_config = bind_caches
            worker.initialize_from_config(*args, **kwargs)
            publish(report, logger)
            if must_agree:
                ranks.compare_after_load(report)

        if bind_caches := getattr(worker, "initialize_from_config", None):  # The base class has none.
            worker.initialize_from_config = bind_caches_and_report

    worker.load_model = load_with_plugin


def _load(worker: Any, report: Report, load_model: Callable[[], None]) -> None:
    """vLLM builds a draft model within the same call. It gets a report and installers of its own."""
    config, hf_config = worker.vllm_config, worker.vllm_config.model_config.hf_config
    if report.checks_config and (reason := _unsupported_reason(config, report.family)):
        report.all_fell_back(config.model_config.hf_text_config.num_hidden_layers, reason)
    target, draft = Installation(__package__, worker, report), None
    if report.checks_config:
        rules.enforce(VLLM, hf_config)
    if report.wanted and (draft_report := _draft_report(config, report)):
        draft = Installation(__package__, worker, draft_report, _is_building_draft)
        target.is_building, load_model = lambda: not _is_building_draft(), partial(draft.load, load_model)
    with nvfp4_scales.repairing(targets.BUILD_ROUTED_EXPERTS, _nvfp4_layer, hf_config, report, logger):
        target.load(load_model)
    target.finish(_local_parts(config) if report.wanted else ())
    if report.gave_up("swiglu") and not torch.version.hip:
        swiglu.refuse_known_faults(config, report)
    if draft:
        draft.finish(local_parts=())


def _nvfp4_layer(layer: Any) -> nvfp4_scales.Nvfp4Layer:
    """vLLM's loader always puts gate before up. Humming turns two global scales into one for each row."""
    backend = getattr(getattr(layer.quant_method, "nvfp4_backend", None), "name", None)
    return nvfp4_scales.Nvfp4Layer(layer_of(getattr(layer, "layer_name", "")), False, backend == "HUMMING")


def _draft_report(vllm_config: Any, target: Report) -> Report | None:
    speculation = vllm_config.speculative_config
    model = speculation and VLLM.read(speculation, "draft_model_config")
    if not model or model is vllm_config.model_config:  # N-gram drafts need no model.
        return None
    return Report(VLLM, target.choice, family_of(model.hf_config), target=target)


def _is_building_draft() -> bool:
    return bool(targets.MODEL_TAG.get() != targets.TARGET_TAG)


def _local_parts(vllm_config: Any) -> Collection[str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if parallel.pipeline_parallel_size == 1:
        return parts.PARTS
    return parts.local_parts(range(*model.get_layers_start_end_indices(parallel)), model.hf_config.to_dict())


def _unsupported_reason(vllm_config: Any, family: Family | None) -> str | None:
    """Why no part at all can run in this worker, or `None`."""
    try:
        VLLM.check(targets.WORKER)
        if not targets.PLATFORM.get().is_cuda():
            return "the platform is not CUDA"
        if family != "m2" and vllm_config.additional_config.get("decode_backend", "auto") != "auto":
            return "the specialized decode kernels include their own router, indexer and activation"
        if VLLM.read(vllm_config, "model_config.using_transformers_backend")():
            return "the model runs on vLLM's transformers backend"
    except Missing as missing:
        return missing.reason
    return None
