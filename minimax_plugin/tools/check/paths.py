"""The MoE kernel that an engine picks for a checkpoint when no flag says otherwise."""

from ...engines.core.releases import older_than
from ...engines.swiglu_guard import sglang_paths as paths
from .checkpoint import Checkpoint
from .gpus import AMD, BLACKWELL, HOPPER, RTX_BLACKWELL
from .schemes import EXPERTS
from .stacks import Stack

TRTLLM, CUTLASS = "flashinfer_trtllm", "flashinfer_cutlass"
VLLM_BACKENDS = {
    "bf16": {HOPPER: "flashinfer_cutedsl", BLACKWELL: TRTLLM, RTX_BLACKWELL: CUTLASS},
    "fp8 blocks": {HOPPER: "triton", BLACKWELL: TRTLLM},
    "mxfp8": {HOPPER: "humming", BLACKWELL: TRTLLM, RTX_BLACKWELL: "marlin"},
    "nvfp4": {HOPPER: "humming", BLACKWELL: TRTLLM, RTX_BLACKWELL: CUTLASS},
    "int4": {HOPPER: "humming", RTX_BLACKWELL: "marlin"},
}


def default_backend(checkpoint: Checkpoint, stack: Stack) -> str | None:
    """As the engine's MoE backend flag spells it. `None` if the config and the GPU do not determine it."""
    if stack.engine == "vllm":
        return _vllm_backend(checkpoint, stack)
    path = default_path(checkpoint, stack)
    return path.runner if path else None


def _vllm_backend(checkpoint: Checkpoint, stack: Stack) -> str | None:
    name, is_m3 = "+".join(checkpoint.formats) or "bf16", checkpoint.settings.family == "m3"
    if _cuts_a_group(checkpoint, stack):
        return "triton" if stack.gpu == HOPPER and name == "fp8" else None
    if checkpoint.has_flash_format:
        if stack.gpu not in (HOPPER, RTX_BLACKWELL):
            return None
        if not older_than(stack.version, "0.36.0"):
            return "emulation"
        return "humming" if stack.gpu == HOPPER else None
    if name == "fp8" and checkpoint.quant.get("weight_block_size"):
        name = "fp8 blocks"
        if stack.gpu == HOPPER and stack.ep > 1:
            return None if is_m3 else CUTLASS
    if name == "bf16" and stack.gpu == HOPPER and older_than(stack.version, "0.35.0"):
        return "triton"
    if name == "bf16" and stack.gpu == BLACKWELL and is_m3:  # TRT-LLM's bf16 kernel has no SwiGLU-OAI.
        return CUTLASS
    return VLLM_BACKENDS.get(name, {}).get(stack.gpu)


def _cuts_a_group(checkpoint: Checkpoint, stack: Stack) -> bool:
    """If so, the engine refines the groups, and falls back to a kernel that takes any group size."""
    columns = (checkpoint.count("intermediate_size") or 0) // max(1, stack.tp // stack.ep)
    layers = checkpoint.settings.routing.layers
    return any(columns % checkpoint.schemes.of(layer, EXPERTS).group for layer in layers)


def default_path(checkpoint: Checkpoint, stack: Stack) -> paths.Path | None:
    """SGLang's default kernel for the experts. `None` if the config does not determine it."""
    formats, on_blackwell = checkpoint.formats, stack.gpu == BLACKWELL
    is_m3 = checkpoint.settings.family == "m3"

    def path(runner: str, method: str, all_to_all: str = "none") -> paths.Path:
        return paths.Path(stack.version, runner, method, all_to_all, on_hopper=stack.gpu == HOPPER)

    if stack.gpu == AMD:
        return None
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
        mixed = bool(checkpoint.quant.get("quantized_layers"))
        if on_blackwell and mixed == is_m3:  # Each model's override names one of ModelOpt's two loaders.
            return path("flashinfer_trtllm_routed", paths.MODELOPT_NVFP4)
        if stack.gpu == RTX_BLACKWELL and not mixed:
            return path(CUTLASS, paths.MODELOPT_NVFP4)
    if checkpoint.method == "awq" and not _cuts_a_group(checkpoint, stack):
        return path("marlin", "AWQMoEMethod")
    return None
