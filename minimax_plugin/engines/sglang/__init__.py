"""The SGLang plugin. SGLang calls `register` in every process, whether or not the plugin is switched on.

The choice reaches the schedulers in the environment. SGLang logs and swallows whatever goes wrong in a
plugin or in its registry of hooks, so the hooks are set here directly, and a failure exits.
"""

import argparse
import logging
import os
from collections.abc import Callable
from typing import Any

from .. import switch
from ..hooks import PluginError
from . import names

logger = logging.getLogger("sglang.minimax_plugin")


def register() -> None:
    asked_for = True
    try:
        asked_for = switch.seems_asked_for()
        if switch.from_environment():
            _hook_workers()
        names.SGLANG.check(names.SWITCH)
        names.ADD_ARGUMENTS.wrap(_add_arguments)
        names.READ_ARGUMENTS.wrap(_read_arguments)
    except Exception as error:
        if asked_for:
            raise SystemExit(str(error)) from error
        logger.warning("%s is not available. %s", switch.FLAG, error)


def _add_arguments(
    original: Callable[..., Any], parser: argparse.ArgumentParser, *args: Any, **kwargs: Any
) -> Any:
    switch.add_flag(parser)
    return original(parser, *args, **kwargs)


def _read_arguments(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    server_args = original(cls, args)
    if choice := switch.from_arguments(args) or switch.from_environment():
        if names.uses_ray(args):
            raise PluginError(
                "SGLang's Ray workers load no plugins; start without --use-ray, or without the plugin"
            )
        switch.allows_wrong_swiglu()  # A typing mistake shows now, and not after the weights have loaded.
        os.environ[switch.VARIABLE] = str(choice)
        _hook_workers()  # A mismatch shows now, and not after the workers have started.
    return server_args


def _hook_workers() -> None:
    from . import worker

    worker.hook(logger)
