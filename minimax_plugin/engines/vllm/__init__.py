"""The vLLM plugin. vLLM calls `register` in every process, whether or not the plugin is switched on.

The choice travels in `additional_config`, which reaches every worker and keys the compile cache.
Until a worker finds it there, only the argument parser and the worker's constructor are wrapped.
"""

import argparse
import logging
from collections.abc import Callable
from typing import Any

from ..core import options
from ..core.patching import PluginError
from . import targets
from .compat import VLLM

CONFIG_KEY = "minimax_plugin"
OVERRIDE_KEY = "minimax_plugin_allow_wrong_swiglu"
logger = logging.getLogger("vllm.minimax_plugin")  # vLLM shows only the loggers under its own.


def register() -> None:
    try:
        VLLM.check(targets.SWITCH)
    except PluginError as error:
        if options.seems_asked_for():
            raise
        logger.warning("%s is not available. %s", options.FLAG, error)
        return
    targets.ADD_ARGUMENTS.wrap(options.with_flag)
    targets.READ_ARGUMENTS.wrap(_read_arguments)
    targets.CREATE_CONFIG.wrap(_create_config)
    targets.CREATE_WORKER.wrap(_create_worker)


def _read_arguments(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    engine_args = original(cls, args)
    if choice := options.from_arguments(args):
        engine_args.additional_config = {**engine_args.additional_config, CONFIG_KEY: str(choice)}
    return engine_args


def _create_config(original: Callable[..., Any], engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    if choice := options.from_environment():
        engine_args.additional_config = {CONFIG_KEY: str(choice), **engine_args.additional_config}
    if choice_in(engine_args) and options.allows_wrong_swiglu():  # Ray would not pass the variable on.
        engine_args.additional_config = {**engine_args.additional_config, OVERRIDE_KEY: True}
    return original(engine_args, *args, **kwargs)


def _create_worker(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    original(worker, *args, **kwargs)
    if choice := choice_in(getattr(worker, "vllm_config", None) or kwargs.get("vllm_config")):
        from .worker import adopt

        adopt(worker, choice)


def choice_in(vllm_config: Any) -> options.Choice | None:
    extra = getattr(vllm_config, "additional_config", None)
    return options.parse(extra[CONFIG_KEY]) if isinstance(extra, dict) and CONFIG_KEY in extra else None
