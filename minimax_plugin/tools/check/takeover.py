"""Which parts the plain flag would take over on a stack, with the engine's default flags."""

from typing import NamedTuple

from ...common.limits import HEAD_DIM, MAX_GROUP
from ...engines.core.indexing import uncovered
from ...engines.core.parts import held_back
from ...engines.swiglu_guard.sglang_paths import MEGA_MOE
from ...engines.swiglu_guard.versions import READ, within
from .checkpoint import Checkpoint
from .paths import default_path
from .stacks import BLACKWELL, HOPPER, Stack

PLUGIN, ENGINE, EITHER = "plugin", "engine", "either"
VLLM_BLACKWELL_TOP_K = 16
"""The one number of blocks that vLLM's indexer for Blackwell chooses."""


class Part(NamedTuple):
    runs: str = PLUGIN
    reason: str | None = None


def parts(checkpoint: Checkpoint, stack: Stack) -> dict[str, Part]:
    found = {"router": router(checkpoint, stack)}
    if checkpoint.settings.swiglu:
        found["swiglu"] = Part()
    if indexer := checkpoint.settings.indexer:
        score_type = "max" if stack.engine == "vllm" else indexer.score_type
        reason = uncovered(indexer.block_size, indexer.top_k, indexer.dim, score_type)
        found["indexer"] = Part(ENGINE, reason) if reason else _indexer(checkpoint, stack, indexer.top_k)
        reason = uncovered(indexer.block_size, indexer.top_k, HEAD_DIM, "max") or _attention(
            checkpoint, stack
        )
        found["attention"] = Part(ENGINE, reason) if reason else Part()
    untimed = None if stack.gpu == HOPPER else "ours has been timed on Hopper only"
    reason = untimed or held_back("gate", stack.engine, checkpoint.settings.family)
    found["gate"] = Part(ENGINE, reason) if reason else found["router"]
    if within(stack.version, *READ[stack.engine]):
        return found
    return dict.fromkeys(found, Part(EITHER, "this release's hooks may not match"))


def router(checkpoint: Checkpoint, stack: Stack) -> Part:
    path = default_path(checkpoint, stack) if stack.engine == "sglang" else None
    if path and path.all_to_all == MEGA_MOE:
        return Part(EITHER, "MegaMoE may route for itself")
    return (
        Part(EITHER, "the MoE kernel may route for itself") if stack.gpu == BLACKWELL and not path else Part()
    )


def _indexer(checkpoint: Checkpoint, stack: Stack, top_k: int) -> Part:
    if stack.gpu != BLACKWELL:
        return Part()
    own = Part(ENGINE, "the engine has its own for this GPU")
    if stack.engine == "vllm":
        return own if top_k == VLLM_BLACKWELL_TOP_K else Part()
    return (
        own if checkpoint.has_flash_format else Part(EITHER, "SGLang has its own if fmha_sm100 is installed")
    )


def _attention(checkpoint: Checkpoint, stack: Stack) -> str | None:
    heads, kv_heads = (checkpoint.count(f"num_{kind}_heads") or 1 for kind in ("attention", "key_value"))
    group = max(1, heads // stack.tp) // max(1, kv_heads // stack.tp)
    if checkpoint.count("head_dim") not in (None, HEAD_DIM) or group > MAX_GROUP:
        return f"its heads are not {HEAD_DIM} wide, or more than {MAX_GROUP} share a KV head"
    return None if stack.gpu == HOPPER else "ours has been measured on Hopper only"
