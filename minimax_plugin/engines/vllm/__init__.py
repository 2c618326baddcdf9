"""The vLLM plugin. vLLM calls `register` in every process, whether or not the plugin is switched on.

The choice travels in `additional_config`, which reaches every worker and keys the compile cache.
Unless a worker finds it there, only the argument parser and the worker's constructor are wrapped.
"""

import argparse
import logging
from collections.abc import Callable
from typing import Any

from ...checkpoint.config import family_of, text_keys
from ..core import options
from ..core.patching import PluginError
from . import targets
from .compat import VLLM

CONFIG_KEY = "minimax_plugin"
OVERRIDE_KEY = "minimax_plugin_allow_wrong_swiglu"
DISABLE_KEY = "minimax_plugin_disable"
GATE_KEY = "minimax_plugin_gate"
INDEXER_KEY = "minimax_plugin_indexer"
INDEXER_DEFAULTS = {"sparse_init_block": 0, "sparse_score_type": "max"}
logger = logging.getLogger("vllm.minimax_plugin")  # vLLM shows only the loggers under its own.


def register() -> None:
    try:
        VLLM.check(targets.SWITCH)
    except PluginError as error:
        if options.seems_asked_for():
            if not options.all_disabled():
                raise
            targets.ADD_ARGUMENTS.wrap(options.with_flag)  # So that the same command line still starts.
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
    if not choice_in(engine_args):
        return original(engine_args, *args, **kwargs)
    options.rank_timeout()  # Raises on a bad value now, instead of in each worker.
    # These go into the config, because Ray does not pass the variables on to its workers.
    variables = {OVERRIDE_KEY: options.allows_wrong_swiglu(), DISABLE_KEY: list(options.disabled())}
    engine_args.additional_config = {
        **engine_args.additional_config,
        **{key: value for key, value in variables.items() if value},
    }
    config = original(engine_args, *args, **kwargs)
    if "indexer" not in options.disabled() and (asked := _indexer_keys(config.model_config)):
        config.additional_config[INDEXER_KEY] = asked
    return config


def _indexer_keys(model_config: Any) -> dict[str, Any]:
    """Indexer settings in `config.json` that vLLM's config drops. A worker may not have that file."""
    if family_of(model_config.hf_config) != "m3" or targets.READ_FILE.problem():
        return {}
    keys = getattr(model_config.hf_text_config, "sparse_attention_config", None)  # If kept or overridden.
    if keys is None:
        place = model_config.hf_config_path or model_config.model
        stored = targets.READ_FILE.get()("config.json", place, model_config.revision)
        keys = text_keys(stored or {}).get("sparse_attention_config") or {}
    return {key: keys[key] for key, usual in INDEXER_DEFAULTS.items() if keys.get(key) not in (None, usual)}


def _create_worker(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    original(worker, *args, **kwargs)
    config: Any = getattr(worker, "vllm_config", None) or kwargs.get("vllm_config")
    if choice := choice_in(config):
        from .worker import hook

        hook(worker, choice, config.additional_config.get(DISABLE_KEY, ()))


def choice_in(vllm_config: Any) -> options.Choice | None:
    extra = getattr(vllm_config, "additional_config", None)
    return options.parse(extra[CONFIG_KEY]) if isinstance(extra, dict) and CONFIG_KEY in extra else None
