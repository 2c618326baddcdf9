"""SGLang's MoE paths that ignore SwiGLU-OAI's values, from its source. `check` asks too, so no torch here.

The probe cannot replace this list: it cannot run every kernel, and it needs hooks that may not match.
"""

from dataclasses import dataclass

from ..core.releases import older_than

SILU = "it computes plain SiLU"
MEGA_MOE_ALPHA = 1.702
"""MegaMoE is told the activation's name and the clamp, and no more."""
UNQUANTIZED, FP8, W4A8 = "UnquantizedFusedMoEMethod", "Fp8MoEMethod", "W4AFp8MoEMethod"
HUMMING, MODELOPT_NVFP4, M3_NVFP4 = "HummingMoEMethod", "ModelOptNvFp4FusedMoEMethod", "MiniMaxM3Nvfp4MoE"
WNA16_MARLIN, MXFP4_MARLIN = "CompressedTensorsWNA16MoE", "Mxfp4MarlinMoEMethod"
SILU_METHODS = (W4A8, "CompressedTensorsW4AFP8MoE", HUMMING, "Mxfp4FlashinferTrtllmMoEMethod")
SILU_ON_TRTLLM = (
    UNQUANTIZED,
    "CompressedTensorsW4A4Nvfp4MoE",
    "CompressedTensorsW8A8Fp8MoE",
    "ModelOptFp8MoEMethod",
)
SILU_ON_CUTEDSL = (MODELOPT_NVFP4, "ModelOptNvFp4OnlineFusedMoEMethod")
DROPS_VALUES = {"Mxfp4FlashinferCutlassMoEMethod": "alpha and beta", "CompressedTensorsMxInt4MoE": "beta"}
TRITON, DEEP_GEMM, MEGA_MOE, CUTEDSL = "triton", "deep_gemm", "megamoe", "flashinfer_cutedsl"
SILU_RUNNERS = ("cutlass", "humming", "flashinfer_megamoe")
TRTLLM_RUNNERS = ("flashinfer_trtllm", "flashinfer_trtllm_routed", "experimental_sgl_trtllm")
NO_FUSED_PATH = "SGLANG_CI_DISABLE_MOE_FUSED_FUNC"


@dataclass(frozen=True)
class Path:
    """How a layer's experts run, in SGLang's words."""

    version: str
    runner: str
    method: str
    all_to_all: str = "none"
    on_hopper: bool = False
    per_tensor_fp8: bool = False
    fused: bool = True
    under_lora: bool = False
    compiled: bool = False
    repaired: bool = True
    """Whether the plugin's repairs for this path are in."""


@dataclass(frozen=True)
class Fault:
    what: str
    advice: str = "{backend}"
    """`{backend}` stands for the advice to pick another backend."""
    probe_can_clear: bool = True
    """Whether the probe runs the code that has the fault, and so can show that a later release fixes it."""

    def advise(self, backend: str) -> str:
        return self.advice.format(backend=backend)


def fault(path: Path, alpha: float) -> Fault | None:
    runner, method = path.runner, path.method
    if path.under_lora:
        what = "under LoRA it takes M3's halves for interleaved, or computes plain SiLU"
        return Fault(
            what, "Pass --lora-target-modules without gate_up_proj and down_proj.", probe_can_clear=False
        )
    if path.all_to_all == MEGA_MOE:
        return _mega_moe(path, alpha)
    if runner in SILU_RUNNERS or method in SILU_METHODS:
        return Fault(SILU)
    if runner in TRTLLM_RUNNERS and method in SILU_ON_TRTLLM:
        return Fault(SILU)
    if runner in TRTLLM_RUNNERS and path.per_tensor_fp8:
        return Fault(f"for per-tensor FP8 {SILU}")
    if runner == CUTEDSL and method in SILU_ON_CUTEDSL:
        return Fault(SILU)
    if method in DROPS_VALUES:
        return Fault(f"it drops {DROPS_VALUES[method]}")
    if runner == DEEP_GEMM and method == UNQUANTIZED:
        return Fault(f"for bf16 weights {SILU}")
    if not path.repaired and (unrepaired := _without_repairs(path)):
        return Fault(unrepaired)
    if runner == TRITON and not path.fused:
        what = "outside its fused path it takes M3's halves for interleaved"
        return Fault(what, f"Pass --moe-a2a-backend none, and unset {NO_FUSED_PATH}.", probe_can_clear=False)
    return None


def _without_repairs(path: Path) -> str | None:
    if path.runner == DEEP_GEMM:
        return f"in its contiguous layout, which large batches take, {SILU}"
    if path.method == WNA16_MARLIN:
        return SILU
    if path.method == MXFP4_MARLIN:
        return "it takes M3's halves for interleaved"
    if path.method == UNQUANTIZED and path.compiled:
        return f"under torch.compile, at one token, {SILU}"
    return None


def _mega_moe(path: Path, alpha: float) -> Fault | None:
    without = "Pass --moe-a2a-backend none."
    if older_than(path.version, "0.5.23"):
        return Fault(
            "before SGLang 0.5.23, M3 does not call MegaMoE, and its fallback is plain SiLU", without
        )
    if path.on_hopper:
        return Fault("on Hopper, MegaMoE computes SiLU with a clamp", without)
    if alpha != MEGA_MOE_ALPHA:
        return Fault("MegaMoE is not given alpha", f"{without} {{backend}}", probe_can_clear=False)
    return None
