"""Install the parts in an SGLang worker as it loads its model and builds its attention, and report them."""

from collections.abc import Callable
from typing import Any

import torch

from ...config import family_of
from ..core import options
from ..core.install import finish, load
from ..core.report import Report
from . import compat, logger, targets
from .compat import SGLANG


def hook() -> None:
    SGLANG.check(targets.WORKER)
    pending: dict[int, Callable[[], Report]] = {}

    def load_model(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        choice = options.from_environment()
        other_draft = getattr(runner, "is_draft_worker", False) and not family_of(
            runner.model_config.hf_config
        )
        if choice is None or other_draft:
            original(runner, *args, **kwargs)
        else:
            pending[id(runner)] = install(runner, choice, lambda: original(runner, *args, **kwargs))

    def build_attention(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        if rest := pending.pop(id(runner), None):
            rest().publish(logger)

    targets.LOAD_MODEL.wrap(load_model)
    targets.BUILD_ATTENTION.wrap(build_attention)


def install(runner: Any, choice: options.Choice, load_model: Callable[[], None]) -> Callable[[], Report]:
    """Load the model with our parts in it. Returns what remains to do once the attention backend exists."""
    config = SGLANG.read(runner, "model_config.hf_config")
    report = Report(SGLANG, choice, family_of(config))
    if obstacle := _obstacle(runner):
        report.leave_all(runner.model_config.hf_text_config.num_hidden_layers, obstacle)
    installers = load(__package__, runner, report, load_model)
    return lambda: finish(installers, report, whole_model=SGLANG.read(runner, "server_args.pp_size") == 1)


def _obstacle(runner: Any) -> str | None:
    """Why every part must stay with the engine, if it must."""
    if SGLANG.read(runner, "device") not in ("cuda", "cpu") or torch.version.hip:
        return "the platform is not CUDA"
    if compat.uses_monokernel():
        return "the monokernel has its own"
    return None
