"""Install the parts in an SGLang worker as it loads its model and builds its attention, and report them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ...checkpoint.config import family_of
from ..core import install, options, parts, ranks
from ..core.patching import Missing
from ..core.report import Report
from ..swiglu_guard import nvfp4_scales, rules
from . import compat, experts, logger, swiglu, targets
from .compat import SGLANG, server_arg


def hook() -> None:
    SGLANG.check([targets.LOAD_MODEL])
    pending: dict[int, Callable[[], None]] = {}
    target: Report | None = None

    def load_model(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal target
        if (choice := options.from_environment()) is None:
            return original(runner, *args, **kwargs)
        serves = target if SGLANG.read(runner, "is_draft_worker") else None
        report = Report(SGLANG, choice, family_of(runner.model_config.hf_config), target=serves)
        target = serves or report
        rest = load(runner, report, partial(original, runner, *args, **kwargs))
        if targets.BUILD_ATTENTION.problem():
            rest()
        else:
            pending[id(runner)] = rest

    def build_attention(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        if rest := pending.pop(id(runner), None):
            rest()

    targets.LOAD_MODEL.wrap(load_model)
    if not targets.BUILD_ATTENTION.problem():
        targets.BUILD_ATTENTION.wrap(build_attention)


def load(runner: Any, report: Report, load_model: Callable[[], None]) -> Callable[[], None]:
    """Load the model with our parts in it. Returns what remains to do once the attention backend exists."""
    among_ranks = not (report.target or _is_elastic(runner)) and ranks.meet(report)
    if report.wanted and (obstacle := _obstacle(runner)):
        report.leave_all(runner.model_config.hf_text_config.num_hidden_layers, obstacle)
    if report.wanted and not report.target:
        rules.enforce(SGLANG, runner.model_config.hf_config)
    config = runner.model_config.hf_config
    with nvfp4_scales.repairing(targets.BUILD_EXPERTS, _number_and_order, config, report, logger):
        installers = install.load(__package__, runner, report, load_model)

    def rest() -> None:
        install.finish(installers, report, _held(runner) if report.wanted and not report.target else ())
        if report.gave_up("swiglu") and not (report.target or torch.version.hip):
            swiglu.refuse_known_faults(runner, report)
        (report.target or report).publish(logger)
        if among_ranks:
            ranks.agree(report)

    return rest


def _is_elastic(runner: Any) -> bool:
    """With elastic expert parallelism ranks come and go, so they cannot wait for each other."""
    try:
        return bool(server_arg(runner, "elastic_ep_backend"))
    except Missing:
        return False


def _number_and_order(layer: Any) -> tuple[int, bool]:
    return getattr(layer, "layer_id", -1), experts.up_first(layer)


def _held(runner: Any) -> Collection[str]:
    if server_arg(runner, "pp_size") == 1:
        return parts.PARTS
    stage = range(*(SGLANG.read(runner, f"layer_info.{end}_layer") for end in ("start", "end")))
    return parts.held_by(stage, runner.model_config.hf_config.to_dict())


def _obstacle(runner: Any) -> str | None:
    """Why every part must stay with the engine, if it must."""
    try:
        SGLANG.check([targets.BUILD_ATTENTION, compat.RESOLVED_ARGS])
        if SGLANG.read(runner, "device") not in ("cuda", "cpu") or torch.version.hip:
            return "the platform is not CUDA"
        return (fused := compat.fused_model()) and f"the {fused} has its own"
    except Missing as missing:
        return missing.reason
