"""The SGLang plugin. SGLang calls `register` in every process, whether or not the plugin is switched on.

The choice reaches the schedulers in the environment. SGLang logs and swallows whatever goes wrong in a
plugin or in its registry of hooks, so the hooks are set here directly, and a failure exits.
"""

import argparse
import logging
import os
from collections.abc import Callable
from typing import Any

from ..core import options
from ..core.patching import PluginError
from . import targets
from .compat import SGLANG

logger = logging.getLogger("sglang.minimax_plugin")


def register() -> None:
    asked_for = True
    try:
        asked_for = options.seems_asked_for() and not options.all_disabled()
        if options.from_environment():
            _hook_workers()
        SGLANG.check([targets.ADD_ARGUMENTS])
        targets.ADD_ARGUMENTS.wrap(options.with_flag)
        SGLANG.check([targets.READ_ARGUMENTS])
        targets.READ_ARGUMENTS.wrap(_read_arguments)
    except Exception as error:
        if asked_for:
            raise SystemExit(str(error)) from error
        logger.warning("%s is not available. %s", options.FLAG, error)


def _read_arguments(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    server_args = original(cls, args)
    if choice := options.from_arguments(args) or options.from_environment():
        if getattr(args, "use_ray", False) and not options.all_disabled():
            raise PluginError(
                "SGLang's Ray workers load no plugins; start without --use-ray, or without the plugin"
            )
        for read in (options.allows_wrong_swiglu, options.disabled, options.rank_timeout):
            read()  # Raises on a bad value now, instead of after the weights have loaded.
        os.environ[options.VARIABLE] = str(choice)
        _hook_workers()  # Raises on a mismatch now, instead of in the workers.
    return server_args


def _hook_workers() -> None:
    from . import worker

    if options.all_disabled() and (problem := targets.LOAD_MODEL.problem()):
        logger.warning("minimax_plugin is off, including its check of M3's activation, because %s", problem)
    else:
        worker.hook()
