"""Install the parts in an SGLang worker as it loads its model and builds its attention, and report them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ...checkpoint.config import family_of
from ..core import options, parts, ranks
from ..core.install import Installation
from ..core.patching import Missing
from ..core.publishing import publish
from ..core.report import Report
from ..swiglu_guard import nvfp4_scales, rules
from . import compat, logger, probing, swiglu, targets
from .compat import SGLANG, server_arg


def hook() -> None:
    SGLANG.check([targets.LOAD_MODEL])
    pending: dict[int, Callable[[], None]] = {}
    target: Report | None = None

    def load_model(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal target
        if (choice := options.from_environment()) is None:
            return original(runner, *args, **kwargs)
        drafts_for = target if SGLANG.read(runner, "is_draft_worker") else None
        report = Report(SGLANG, choice, family_of(runner.model_config.hf_config), target=drafts_for)
        target = drafts_for or report
        finish = load(runner, report, partial(original, runner, *args, **kwargs))
        if targets.BUILD_ATTENTION.problem():
            finish()
        else:
            pending[id(runner)] = finish

    def build_attention(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        if finish := pending.pop(id(runner), None):
            finish()

    targets.LOAD_MODEL.wrap(load_model)
    if not targets.BUILD_ATTENTION.problem():
        targets.BUILD_ATTENTION.wrap(build_attention)


def load(runner: Any, report: Report, load_model: Callable[[], None]) -> Callable[[], None]:
    """Load the model with the parts in it. Returns the function to call once the attention backend exists."""
    must_agree = not (report.target or _is_elastic(runner)) and ranks.compare_before_load(report)
    if report.checks_config and (reason := _unsupported_reason(runner)):
        report.all_fell_back(runner.model_config.hf_text_config.num_hidden_layers, reason)
    config, installation = runner.model_config.hf_config, Installation(__package__, runner, report)
    if report.checks_config and not report.target:
        rules.enforce(SGLANG, config)
    with nvfp4_scales.repairing(targets.BUILD_EXPERTS, _nvfp4_layer, config, report, logger):
        installation.load(load_model)

    def finish() -> None:
        installation.finish(_local_parts(runner) if report.wanted and not report.target else ())
        if report.gave_up("swiglu") and not (report.target or torch.version.hip):
            swiglu.refuse_known_faults(runner, report)
        publish(report.target or report, logger)
        if must_agree:
            ranks.compare_after_load(report)

    return finish


def _is_elastic(runner: Any) -> bool:
    """With elastic expert parallelism ranks come and go, so they cannot wait for each other."""
    try:
        return bool(server_arg(runner, "elastic_ep_backend"))
    except Missing:
        return False


def _nvfp4_layer(layer: Any) -> nvfp4_scales.Nvfp4Layer:
    return nvfp4_scales.Nvfp4Layer(getattr(layer, "layer_id", -1), probing.up_first(layer), keeps_both=False)


def _local_parts(runner: Any) -> Collection[str]:
    if server_arg(runner, "pp_size") == 1:
        return parts.PARTS
    stage = range(*(SGLANG.read(runner, f"layer_info.{end}_layer") for end in ("start", "end")))
    return parts.local_parts(stage, runner.model_config.hf_config.to_dict())


def _unsupported_reason(runner: Any) -> str | None:
    """Why no part at all can run in this worker, or `None`."""
    try:
        SGLANG.check([targets.BUILD_ATTENTION, compat.RESOLVED_ARGS])
        if SGLANG.read(runner, "device") not in ("cuda", "cpu") or torch.version.hip:
            return "the platform is not CUDA"
        return (fused := compat.fused_model()) and f"the {fused} has its own router, indexer and activation"
    except Missing as missing:
        return missing.reason
