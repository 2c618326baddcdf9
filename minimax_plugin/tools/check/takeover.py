"""Which parts `--plugin minimax` would take over on a stack, with the engine's default flags."""

from typing import NamedTuple

from ...checkpoint.config import Indexer
from ...checkpoint.quantization import UNQUANTIZED
from ...common.limits import BLOCK_SIZE, HEAD_DIM, MAX_GROUP
from ...engines.core import expert_sizes
from ...engines.core.expert_sizes import FP8_BLOCK
from ...engines.core.indexing import unsupported_reason
from ...engines.core.releases import older_than
from ...engines.swiglu_guard.sglang_paths import MEGA_MOE
from ...tuning import UNTIMED, Tuning
from ...tuning.schema import EXPERT_KINDS, experts_key
from .checkpoint import Checkpoint
from .gpus import AMD, BLACKWELL, HOPPER, RTX_BLACKWELL
from .paths import CUTLASS, TRTLLM, default_backend, default_path
from .schemes import EXPERTS
from .stacks import Stack

PLUGIN, ENGINE, EITHER = "plugin", "engine", "either"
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
UNREAD_FORMAT = "the plugin reads only 16-bit weights, fp8 in blocks, MXFP8 and NVFP4"
OWN_INDEXER = "the engine has its own indexer for this GPU"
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
    found["gate"], tuned, family = found["router"], stack.tuned(), checkpoint.settings.family
    dtypes = {"attention": "float8_e4m3fn" if _has_fp8_cache(checkpoint, stack) else "bfloat16"}
    repairing = ["indexer"] if indexer and indexer.init_blocks and stack.engine == "vllm" else []
    for name, part in found.items():
        reason = None if name in repairing else tuned.held_back(name, stack.engine, family, dtypes.get(name))
        found[name] = Part(ENGINE, reason) if reason and part.runs != ENGINE else part
    if found["router"].runs == ENGINE != found["gate"].runs:
        found["gate"] = Part(ENGINE, "it is fused with the plugin's router, which does not run")
    found["experts"] = _experts(checkpoint, stack, tuned)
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


def expert_format(checkpoint: Checkpoint) -> str | None:
    """As `fused_experts` names it, if it reads that format."""
    weight_format = EXPERT_FORMATS.get("+".join(sorted(checkpoint.formats)) or UNQUANTIZED)
    return (
        None if weight_format == "fp8_block" and min(_groups(checkpoint), default=1) == 1 else weight_format
    )


def _groups(checkpoint: Checkpoint) -> set[int]:
    return {checkpoint.schemes.of(layer, EXPERTS).group for layer in checkpoint.settings.routing.layers}


def _experts(checkpoint: Checkpoint, stack: Stack, tuned: Tuning) -> Part:
    family, backend = checkpoint.settings.family, default_backend(checkpoint, stack)
    if checkpoint.has_flash_format:
        return Part(ENGINE, expert_sizes.QUANTIZED_ACTIVATIONS)
    if (weight_format := expert_format(checkpoint)) is None:
        return Part(ENGINE, UNREAD_FORMAT)
    layout = EXPERT_LAYOUTS.get(backend or "", "")
    if backend and (weight_format, layout) not in EXPERT_KINDS:
        return Part(ENGINE, f"the engine picks {backend}, whose weights the plugin does not read")
    if reason := tuned.held_back("experts", stack.engine, family):
        return Part(ENGINE, reason)
    if backend is None:
        return Part(EITHER, "that depends on the MoE kernel that the engine picks")
    width = (checkpoint.count("intermediate_size") or 0) // max(1, stack.tp // stack.ep)
    if width % (step := HUMMING_WIDTH_STEP if layout == "humming" else WIDTH_STEP):
        return Part(ENGINE, f"a rank's experts are {width} wide, which is no multiple of {step}")
    timed = tuned.expert_sizes(experts_key(weight_format, layout, stack.ep > 1), stack.engine, family)
    if timed is None:
        return Part(ENGINE, UNTIMED)
    whole_blocks = _groups(checkpoint) == {FP8_BLOCK} and width % FP8_BLOCK == 0
    slots, hidden = checkpoint.settings.routing.top_k, checkpoint.count("hidden_size") or 0
    params = expert_sizes.params_per_token(slots, hidden, width, stack.ep)
    sizes = expert_sizes.scaled_sizes(timed, whole_blocks, params)
    if any(sizes):
        return Part(PLUGIN, f"for {sizes}")
    return Part(ENGINE, expert_sizes.why_none(tuned, stack.engine, family))


def has_own_indexer(checkpoint: Checkpoint, stack: Stack, indexer: Indexer) -> bool:
    """If so, the engine keeps its attention too."""
    return _indexer(checkpoint, stack, indexer).reason == OWN_INDEXER


def _indexer(checkpoint: Checkpoint, stack: Stack, indexer: Indexer) -> Part:
    top_k, score_type = indexer.top_k, "max" if stack.engine == "vllm" else indexer.score_type
    if reason := unsupported_reason(indexer.block_size, top_k, indexer.dim, score_type):
        return Part(ENGINE, reason)
    own = Part(ENGINE, OWN_INDEXER)
    if stack.engine == "vllm":
        flashinfer = (
            stack.gpu == RTX_BLACKWELL
            and not older_than(stack.version, "0.35.0")
            and stack.kv_cache_dtype != "fp8_e5m2"
            and group(checkpoint, stack) in FLASHINFER_GROUPS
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
    if checkpoint.count("head_dim") not in (None, HEAD_DIM) or group(checkpoint, stack) > MAX_GROUP:
        return Part(ENGINE, f"its heads are not {HEAD_DIM} wide, or more than {MAX_GROUP} share a KV head")
    if cache in ("fp8_e5m2", "nvfp4"):
        return Part(ENGINE, f"its KV cache is {cache}, not bf16 or fp8 e4m3")
    indexing = _indexer(checkpoint, stack, indexer)
    if stack.gpu != HOPPER and indexing.runs != PLUGIN:  # The engines choose the two kernels together.
        return Part(indexing.runs, "as for the indexer")
    if stack.engine == "vllm" and not _has_fp8_cache(checkpoint, stack):
        return Part(PLUGIN, "on a 16-bit KV cache, vLLM's kernel is kept for plain decode")
    return Part()


def _has_fp8_cache(checkpoint: Checkpoint, stack: Stack) -> bool:
    """vLLM resolves `auto` to the cache format that a ModelOpt checkpoint names."""
    named = checkpoint.method == "modelopt" and any(map(checkpoint.quant.get, MODELOPT_CACHE_KEYS))
    if stack.kv_cache_dtype == "auto":
        return named and stack.engine == "vllm"
    return stack.kv_cache_dtype != "bf16"


def group(checkpoint: Checkpoint, stack: Stack) -> int:
    """A rank's query heads for each of its KV heads."""
    heads, kv_heads = (checkpoint.count(f"num_{kind}_heads") or 1 for kind in ("attention", "key_value"))
    return max(1, heads // stack.tp) // max(1, kv_heads // stack.tp)
