"""One module for each implementation. Its `calls(problem)` maps each variant's suffix to the calls to time.

It is empty if there is no kernel for the problem. A call only takes views of its result, so no copy is timed.
"""

from types import ModuleType

OURS = "ours"
AT_MAX_CONTEXT = " at 1M"
"""The suffix of a decode that is sized for the longest context, as in a server's graph."""
PACKAGES = {
    OURS: "minimax_plugin",
    "torch": "torch",
    "vLLM": "vllm",
    "SGLang": "sglang",
    "FlashInfer": "flashinfer",
}


def retune(module: ModuleType) -> None:
    """Clear the autotuners in an engine's module, so that they tune for this shape and not an earlier one."""
    from triton.runtime import Autotuner

    for kernel in vars(module).values():
        while type(kernel).__module__.startswith("triton.") and hasattr(kernel, "fn"):
            if isinstance(kernel, Autotuner):
                kernel.cache.clear()
                kernel.cache_results = False
            kernel = kernel.fn
