"""Which parts `--plugin minimax` would take over on a stack, with the engine's default flags."""

from typing import NamedTuple

from ...checkpoint.config import Indexer
from ...checkpoint.quantization import UNQUANTIZED
from ...common.limits import BLOCK_SIZE, HEAD_DIM, MAX_GROUP
from ...engines.core import expert_sizes
from ...engines.core.expert_sizes import FP8_BLOCK
from ...engines.core.indexing import unsupported_reason
from ...engines.core.parts import held_back
from ...engines.core.releases import older_than
from ...engines.swiglu_guard.sglang_paths import MEGA_MOE
from .checkpoint import Checkpoint
from .gpus import AMD, BLACKWELL, HOPPER, RTX_BLACKWELL
from .paths import CUTLASS, TRTLLM, default_backend, default_path
from .schemes import EXPERTS
from .stacks import Stack

PLUGIN, ENGINE, EITHER = "plugin", "engine", "either"
HOPPER_ONLY = "the plugin's kernel has been measured on Hopper only"
VLLM_BLACKWELL_TOP_K = 16
"""The only top-k that vLLM's indexers for Blackwell and RTX Blackwell support."""
MODELOPT_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
FLASHINFER_GROUPS = (1, 2, 4, 8, 16)
"""The numbers of query heads for a KV head that FlashInfer's indexer and attention take on RTX Blackwell."""
EXPERT_FORMATS = {UNQUANTIZED: "plain", "fp8": "fp8_block", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}
EXPERT_LAYOUTS = {
    "triton": "gate_up",
    CUTLASS: "up_gate",
    "flashinfer_cutedsl": "interleaved_32",
    "humming": "humming",
}
"""What `fused_experts` calls each format, and the layout that each MoE backend leaves the weights in."""
WIDTH_STEP, HUMMING_WIDTH_STEP = 32, 64


class Part(NamedTuple):
    runs: str = PLUGIN
    reason: str | None = None


def parts(checkpoint: Checkpoint, stack: Stack) -> dict[str, Part]:
    found = {"router": router(checkpoint, stack)}
    if checkpoint.settings.swiglu:
        found["swiglu"] = Part()
    if indexer := checkpoint.settings.indexer:
        found["indexer"] = _indexer(checkpoint, stack, indexer)
        found["attention"] = _attention(checkpoint, stack, indexer)
    untimed = None if stack.gpu == HOPPER else HOPPER_ONLY
    reason = untimed or held_back("gate", stack.engine, checkpoint.settings.family)
    found["gate"] = Part(ENGINE, reason) if reason else found["router"]
    found["experts"] = _experts(checkpoint, stack)
    if stack.gpu == AMD:
        return dict.fromkeys(found, Part(ENGINE, "the plugin runs on NVIDIA GPUs only"))
    if stack.is_known:
        return found
    return dict.fromkeys(found, Part(EITHER, "the plugin was not checked against this release"))


def router(checkpoint: Checkpoint, stack: Stack) -> Part:
    path = default_path(checkpoint, stack) if stack.engine == "sglang" else None
    if path and path.all_to_all == MEGA_MOE:
        return Part(EITHER, "MegaMoE may route for itself")
    if stack.gpu == BLACKWELL and default_backend(checkpoint, stack) in (None, TRTLLM):
        return Part(EITHER, "the MoE kernel may route for itself")
    return Part()


def _experts(checkpoint: Checkpoint, stack: Stack) -> Part:
    if checkpoint.has_flash_format:
        return Part(ENGINE, expert_sizes.QUANTIZED_ACTIVATIONS)
    if stack.gpu != HOPPER:
        return Part(ENGINE, HOPPER_ONLY)
    name, backend = "+".join(sorted(checkpoint.formats)) or UNQUANTIZED, default_backend(checkpoint, stack)
    groups = {checkpoint.schemes.of(layer, EXPERTS).group for layer in checkpoint.settings.routing.layers}
    weight_format = EXPERT_FORMATS.get(name)
    if weight_format is None or (weight_format == "fp8_block" and min(groups, default=1) == 1):
        return Part(ENGINE, "the plugin reads only 16-bit weights, fp8 in blocks, MXFP8 and NVFP4")
    if backend is None:
        return Part(EITHER, "that depends on the MoE kernel that the engine picks")
    if (weight_format, layout := EXPERT_LAYOUTS.get(backend, "")) not in expert_sizes.TAKEN_OVER:
        return Part(ENGINE, f"the engine picks {backend}, whose weights the plugin does not read")
    width = (checkpoint.count("intermediate_size") or 0) // max(1, stack.tp // stack.ep)
    if width % (step := HUMMING_WIDTH_STEP if layout == "humming" else WIDTH_STEP):
        return Part(ENGINE, f"a rank's experts are {width} wide, which is no multiple of {step}")
    whole_blocks = groups == {FP8_BLOCK} and width % FP8_BLOCK == 0
    slots, hidden = checkpoint.settings.routing.top_k, checkpoint.count("hidden_size") or 0
    weights = expert_sizes.weights_per_token(slots, hidden, width, stack.ep)
    sizes = expert_sizes.taken_over(weight_format, layout, stack.ep > 1, whole_blocks, weights)
    return Part(PLUGIN, f"for {sizes}") if any(sizes) else Part(ENGINE, expert_sizes.NEVER_FASTER)


def _indexer(checkpoint: Checkpoint, stack: Stack, indexer: Indexer) -> Part:
    top_k, score_type = indexer.top_k, "max" if stack.engine == "vllm" else indexer.score_type
    if reason := unsupported_reason(indexer.block_size, top_k, indexer.dim, score_type):
        return Part(ENGINE, reason)
    own = Part(ENGINE, "the engine has its own indexer for this GPU")
    if stack.engine == "vllm":
        flashinfer = (
            stack.gpu == RTX_BLACKWELL
            and not older_than(stack.version, "0.35.0")
            and stack.kv_cache_dtype != "fp8_e5m2"
            and _group(checkpoint, stack) in FLASHINFER_GROUPS
        )
        return own if top_k == VLLM_BLACKWELL_TOP_K and (stack.gpu == BLACKWELL or flashinfer) else Part()
    if stack.gpu == HOPPER:
        return Part()
    if stack.gpu != BLACKWELL:
        return Part(ENGINE, f"SGLang's default page size is 1 on this GPU; pass --page-size {BLOCK_SIZE}")
    if checkpoint.has_flash_format:
        return own
    return Part(EITHER, "SGLang uses its own if fmha_sm100 is installed")


def _attention(checkpoint: Checkpoint, stack: Stack, indexer: Indexer) -> Part:
    cache = stack.kv_cache_dtype
    if reason := unsupported_reason(indexer.block_size, indexer.top_k, HEAD_DIM, "max"):
        return Part(ENGINE, reason)
    if checkpoint.count("head_dim") not in (None, HEAD_DIM) or _group(checkpoint, stack) > MAX_GROUP:
        return Part(ENGINE, f"its heads are not {HEAD_DIM} wide, or more than {MAX_GROUP} share a KV head")
    if cache in ("fp8_e5m2", "nvfp4"):
        return Part(ENGINE, f"its KV cache is {cache}, not bf16 or fp8 e4m3")
    if stack.gpu != HOPPER:
        return Part(ENGINE, HOPPER_ONLY)
    # vLLM resolves `auto` to the cache format that a ModelOpt checkpoint names.
    named = checkpoint.method == "modelopt" and any(map(checkpoint.quant.get, MODELOPT_CACHE_KEYS))
    if stack.engine == "vllm" and (cache == "bf16" or (cache == "auto" and not named)):
        return Part(PLUGIN, "on a 16-bit KV cache, vLLM's kernel is kept for plain decode")
    return Part()


def _group(checkpoint: Checkpoint, stack: Stack) -> int:
    """A rank's query heads for each of its KV heads."""
    heads, kv_heads = (checkpoint.count(f"num_{kind}_heads") or 1 for kind in ("attention", "key_value"))
    return max(1, heads // stack.tp) // max(1, kv_heads // stack.tp)
