"""The MoE kernel that SGLang picks for a checkpoint when no flag says otherwise."""

from ...engines.swiglu_guard import sglang_paths as paths
from .checkpoint import Checkpoint
from .stacks import BLACKWELL, HOPPER, Stack


def default_path(checkpoint: Checkpoint, stack: Stack) -> paths.Path | None:
    """`None` where the config does not settle it."""
    formats, on_blackwell = checkpoint.formats, stack.gpu == BLACKWELL
    is_m3 = checkpoint.settings.family == "m3"

    def path(runner: str, method: str, all_to_all: str = "none") -> paths.Path:
        return paths.Path(stack.version, runner, method, all_to_all, on_hopper=stack.gpu == HOPPER)

    if checkpoint.method is None:
        return path(paths.TRITON, paths.UNQUANTIZED)
    if any(name.startswith(("w4a8", "w4afp8")) for name in formats):
        return path("cutlass", paths.W4A8)
    if checkpoint.method == "humming":
        return path("humming", paths.HUMMING)
    if checkpoint.has_flash_format:
        mega_moe = path(paths.DEEP_GEMM, paths.M3_NVFP4, paths.MEGA_MOE)
        return mega_moe if stack.gpu.sm >= BLACKWELL.sm else path("marlin", paths.M3_NVFP4)
    if checkpoint.method == "mxfp8" and is_m3 and on_blackwell:
        return path(paths.DEEP_GEMM, paths.FP8)
    if checkpoint.method == "fp8" and formats == {"fp8"}:
        return path(paths.TRITON, paths.FP8)
    if checkpoint.method == "modelopt" and formats == {"nvfp4"}:
        if stack.gpu.sm < BLACKWELL.sm:
            return path("marlin", paths.MODELOPT_NVFP4)
        if is_m3 and on_blackwell and checkpoint.quant.get("quantized_layers"):
            return path("flashinfer_trtllm_routed", paths.MODELOPT_NVFP4)
    return None
