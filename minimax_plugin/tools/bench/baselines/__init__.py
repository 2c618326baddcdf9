"""Each contender gives, for a problem, the calls to time: none if it has no kernel for it.

A call returns the result in the problem's own form, by views alone, so no conversion is timed.
"""

import importlib
from types import ModuleType

OURS = "ours"
PACKAGES = {
    OURS: "minimax_plugin",
    "torch": "torch",
    "vLLM": "vllm",
    "SGLang": "sglang",
    "FlashInfer": "flashinfer",
}


def load(name: str) -> ModuleType:
    return importlib.import_module(f".{name.lower()}", __name__)


def retune(module: ModuleType) -> None:
    """Make a peer's autotuners choose afresh, for the shape at hand and not for one met earlier."""
    from triton.runtime import Autotuner

    for kernel in vars(module).values():
        while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
            if isinstance(kernel, Autotuner):
                kernel.cache.clear()
                kernel.cache_results = False
            kernel = kernel.fn
