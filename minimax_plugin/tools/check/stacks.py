"""Where a checkpoint is to be served: an engine's release, a GPU, the ranks and the cache's dtype."""

import contextlib
import importlib.metadata
import reprlib
from typing import NamedTuple

from ... import tuning
from ...engines.core.releases import older_than, release
from ...engines.sglang.compat import SGLANG
from ...engines.vllm.compat import VLLM
from ..errors import CannotRun
from .gpus import BLACKWELL, HOPPER, Architecture, Gpu, gpu_named, is_same_model

ENGINES = {"vllm": VLLM, "sglang": SGLANG}
ASSUMED_VERSIONS = {"vllm": "0.36.0", "sglang": "0.5.23"}
"""Assumed if the engine is not installed. The whole test suite runs on these releases."""
KV_CACHE_ALIASES = {"bfloat16": "bf16", "fp8": "fp8_e4m3"}
KV_CACHE_DTYPES = ("auto", "bf16", "fp8_e4m3", "fp8_e5m2", "nvfp4", *KV_CACHE_ALIASES)


class Stack(NamedTuple):
    engine: str
    version: str
    """Always names a release."""
    gpu: Architecture
    memory_gib: float | None
    tp: int
    ep: int
    pp: int
    kv_cache_dtype: str
    gpu_name: str | None
    """As the user typed it."""

    @property
    def is_known(self) -> bool:
        """Whether the release lies between the first and the last that were tested."""
        tested = ENGINES[self.engine].tested
        return not (older_than(self.version, tested[0]) or older_than(tested[-1], self.version))

    def tuned(self) -> tuning.Tuning:
        """The user's file for this model of GPU, or else the shipped one."""
        for file in (*sorted(tuning.folder().glob("*.json")), *sorted(tuning.SHIPPED.glob("*.json"))):
            with contextlib.suppress(CannotRun):  # Its name is no GPU's.
                if self.gpu_name and is_same_model(self.gpu_name, file.stem):
                    return tuning.load(file.stem, self.gpu == HOPPER)
        return tuning.shipped() if self.gpu == HOPPER else tuning.shipped(tuning.OTHER, False)


def candidates(
    engine: str | None = None,
    engine_version: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    ep: int = 1,
    pp: int = 1,
    kv_cache_dtype: str = "auto",
) -> list[Stack]:
    """Every stack that matches the flags. `tp` defaults to the number of GPUs, as in `8xH200`."""
    if engine_version is not None and not engine:
        raise CannotRun("--engine-version needs --engine")
    if engine_version is not None and not release(engine_version):
        raise CannotRun(
            f"--engine-version takes a release such as 0.35.0, got {reprlib.repr(engine_version)}"
        )
    gpus = (Gpu(HOPPER), Gpu(BLACKWELL)) if gpu is None else (gpu_named(gpu),)
    tp = tp or max(1, (gpus[0].number or 1) // pp)
    versions = {name: engine_version or _installed(name) for name in ([engine] if engine else ENGINES)}
    cache = KV_CACHE_ALIASES.get(kv_cache_dtype, kv_cache_dtype)
    return [
        Stack(name, each.removeprefix("v"), card.architecture, card.memory_gib, tp, ep, pp, cache, gpu)
        for name, each in versions.items()
        for card in gpus
    ]


def _installed(engine: str) -> str:
    try:
        version = importlib.metadata.version(engine)
    except importlib.metadata.PackageNotFoundError:
        version = ""
    return version if release(version) else ASSUMED_VERSIONS[engine]
