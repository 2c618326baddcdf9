"""Where a checkpoint is to be served: an engine's release, a GPU, the ranks and the cache's dtype."""

import importlib.metadata
import reprlib
from typing import NamedTuple

from ...engines.core.releases import release
from ..errors import CannotRun
from .gpus import BLACKWELL, HOPPER, Architecture, Gpu, gpu_named

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
ASSUMED_VERSIONS = {"vllm": "0.36.0", "sglang": "0.5.23"}
"""Where the engine is not installed: the releases that the whole test suite runs on."""
KV_CACHE_DTYPES = {
    "auto": "auto",
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp8": "fp8_e4m3",
    "fp8_e4m3": "fp8_e4m3",
    "fp8_e5m2": "fp8_e5m2",
    "nvfp4": "nvfp4",
}
"""From either engine's spellings to one."""


class Stack(NamedTuple):
    engine: str
    version: str
    gpu: Architecture
    memory_gib: float | None
    tp: int
    ep: int
    pp: int
    kv_cache_dtype: str


def in_question(
    engine: str | None,
    version: str | None,
    gpu: str | None,
    tp: int | None,
    ep: int,
    pp: int = 1,
    kv_cache_dtype: str = "auto",
) -> list[Stack]:
    """Every stack that the flags leave open. Without `tp`, a number of GPUs as in `8xH200` settles it."""
    if version is not None and not engine:
        raise CannotRun("--engine-version needs --engine")
    if version is not None and not release(version):
        raise CannotRun(f"--engine-version takes a release such as 0.35.0, got {reprlib.repr(version)}")
    gpus = (Gpu(HOPPER), Gpu(BLACKWELL)) if gpu is None else (gpu_named(gpu),)
    tp = tp or max(1, (gpus[0].number or 1) // pp)
    versions = {name: version or _installed(name) for name in ([engine] if engine else ENGINES)}
    cache = KV_CACHE_DTYPES[kv_cache_dtype]
    return [
        Stack(name, each.removeprefix("v"), card.architecture, card.memory_gib, tp, ep, pp, cache)
        for name, each in versions.items()
        for card in gpus
    ]


def _installed(engine: str) -> str:
    try:
        version = importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        version = ""
    return version if release(version) else ASSUMED_VERSIONS[engine]
