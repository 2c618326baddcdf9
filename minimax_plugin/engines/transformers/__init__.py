"""The same parts in transformers' reference models, with or without a GPU."""

import logging
from typing import Any

import torch

from ... import tuning
from ...checkpoint.config import family_of
from ..core import options
from ..core.install import Installation
from ..core.publishing import publish
from ..core.report import Report
from . import targets

logger = logging.getLogger("transformers.minimax_plugin")


def apply(model: torch.nn.Module, plugin: str = options.NAME) -> Any:
    """Put the plugin into a loaded MiniMax-M2 or M3, for inference, and return the model.

    `plugin` is a value of `--plugin`, such as `"minimax:router"`. Only this model object changes, and
    any other architecture is left as it is. The table of parts becomes `model.minimax_report`.
    """
    choice = options.parse(plugin)
    config: Any = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or config is None:
        raise TypeError(f"model must be a loaded transformers model, got {type(model).__name__}")
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    report = Report(
        targets.TRANSFORMERS, choice, family_of(config), tuned=None if on_gpu else tuning.shipped()
    )
    installation = Installation(__name__, model, report)
    installation.load(lambda: None)
    installation.finish()
    publish(report, logger)
    vars(model)["minimax_report"] = report
    return model
