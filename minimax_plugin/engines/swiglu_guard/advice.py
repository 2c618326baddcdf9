"""The MoE backends that take SwiGLU-OAI's values: what to advise when another does not."""

from ...checkpoint.config import quant_config_of
from ...checkpoint.quantization import read_quantization
from ...checkpoint.values import printable

FLAGS = {"vllm": "--moe-backend", "sglang": "--moe-runner-backend"}

_VLLM = {
    "unquantized": ("triton", "flashinfer_cutlass"),
    "fp8": ("triton", "marlin"),
    "mxfp8": ("marlin", "deep_gemm"),
    "nvfp4": ("marlin", "flashinfer_cutlass"),
    "mxfp4": ("marlin",),
    "int4": ("marlin", "triton"),
    "int8": ("marlin", "triton"),
}
_SGLANG = {**_VLLM, "fp8": ("triton",), "mxfp8": (), "nvfp4": ("marlin",), "int8": ("marlin",)}
_SGLANG_ON_BLACKWELL = {
    **_SGLANG,
    "mxfp8": ("deep_gemm", "flashinfer_trtllm"),
    "nvfp4": ("flashinfer_cutlass",),
}
"""The sm_100 family only: TRT-LLM's kernels do not run on sm_110 or sm_120."""


def format_of(config: object) -> str:
    quant = quant_config_of(config)
    try:
        return read_quantization(quant).experts if quant else "unquantized"
    except (ValueError, AttributeError):  # The engine has accepted it, and only the advice depends on it.
        return "unknown"


def advise(engine: str, experts: str, failed: str, blackwell: bool = False) -> str:
    """`experts` is their format, and `failed` the name of the backend that was found wrong."""
    table = _VLLM if engine == "vllm" else _SGLANG_ON_BLACKWELL if blackwell else _SGLANG
    for backend in table.get(experts, ()):
        if backend.replace("_", "") not in failed.lower().replace("_", ""):
            return f"Pass {FLAGS[engine]} {backend}."
    other = "SGLang" if engine == "vllm" else "vLLM"
    return f"No other {FLAGS[engine]} is known to be right for {printable(experts)} experts: use {other}."
