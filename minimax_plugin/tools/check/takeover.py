"""Which parts `--plugin minimax` would take over on a stack, with the engine's default flags."""

from typing import NamedTuple

from ...checkpoint.config import Indexer
from ...common.limits import BLOCK_SIZE, HEAD_DIM, MAX_GROUP
from ...engines.core.indexing import unsupported_reason
from ...engines.core.parts import held_back
from ...engines.core.releases import older_than
from ...engines.swiglu_guard.sglang_paths import MEGA_MOE
from .checkpoint import Checkpoint
from .gpus import AMD, BLACKWELL, HOPPER, RTX_BLACKWELL
from .paths import TRTLLM, default_backend, default_path
from .stacks import Stack

PLUGIN, ENGINE, EITHER = "plugin", "engine", "either"
HOPPER_ONLY = "the plugin's kernel has been measured on Hopper only"
VLLM_BLACKWELL_TOP_K = 16
"""The only top-k that vLLM's indexers for Blackwell and RTX Blackwell support."""
MODELOPT_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
FLASHINFER_GROUPS = (1, 2, 4, 8, 16)
"""The numbers of query heads for a KV head that FlashInfer's indexer and attention take on RTX Blackwell."""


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
