"""Install the parts in a vLLM worker while it loads its model, and report them."""

from functools import partial
from typing import Any

from ...config import family_of
from ..core import install
from ..core.options import Choice
from ..core.report import Report
from . import logger, targets
from .compat import VLLM


def adopt(worker: Any, choice: Choice) -> None:
    VLLM.check(targets.WORKER)
    load_model = worker.load_model

    def load_with_plugin(*args: Any, **kwargs: Any) -> None:
        config = worker.vllm_config
        report = Report(VLLM, choice, family_of(VLLM.read(config, "model_config.hf_config")))
        if report.wanted and (obstacle := _obstacle(config)):
            report.leave_all(config.model_config.hf_text_config.num_hidden_layers, obstacle)
        installers = install.load(__package__, worker, report, partial(load_model, *args, **kwargs))
        install.finish(installers, report, config.parallel_config.pipeline_parallel_size == 1).publish(logger)

    worker.load_model = load_with_plugin


def _obstacle(vllm_config: Any) -> str | None:
    """Why every part must stay with the engine, if it must."""
    if not targets.PLATFORM.get().is_cuda():
        return "the platform is not CUDA"
    if specialized_decode(vllm_config):
        return "the specialized decode kernels have their own"
    if VLLM.read(vllm_config, "model_config.using_transformers_backend")():
        return "the model runs on vLLM's transformers backend"
    return None


def specialized_decode(vllm_config: Any) -> bool:
    """Whether fused kernels, with their own router, indexer and activation, take over small decode steps."""
    return bool(vllm_config.additional_config.get("decode_backend", "auto") != "auto")
