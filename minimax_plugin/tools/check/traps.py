"""Known ways for a checkpoint to be served wrongly, or without the plugin, and the cure for each.

Traps that stop a worker come from the guard's rules. What an engine refuses was read from its source.
"""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...engines.core import options
from ...engines.core.releases import older_than
from ...engines.swiglu_guard import advice, rules, sglang_paths
from ...engines.swiglu_guard.rules import Problem
from . import global_scales, memory, ranks, storage, takeover
from .checkpoint import FLASH, Checkpoint
from .gpus import AMD, BLACKWELL, HOPPER
from .methods import METHODS
from .paths import default_path
from .stacks import ENGINES, Stack

PLUGIN_LISTS = {"vllm": "VLLM_PLUGINS", "sglang": "SGLANG_PLUGINS"}
FLASH_FROM = {"vllm": "0.34.0", "sglang": "0.5.23"}


class Trap(NamedTuple):
    engine: str | None
    """`None` if it applies to both."""
    problem: str
    cure: str
    fatal: bool = False
    """With its default flags the engine would serve the model wrongly, or not at all."""


def find(checkpoint: Checkpoint, stack: Stack) -> Iterator[Trap]:
    engine, tested = stack.engine, ENGINES[stack.engine].tested
    yield from _fatal(None, ranks.heads(checkpoint, stack.tp))
    yield from _fatal(engine, ranks.experts(checkpoint, stack))
    yield from _fatal(engine, rules.misreadings(engine, stack.version, checkpoint.config))
    yield from (Trap(None, *problem, fatal=fatal) for problem, fatal in memory.shortage(checkpoint, stack))
    if refused := _unloadable(checkpoint, stack):
        yield Trap(engine, *refused, fatal=True)
    elif stack.gpu == AMD:
        problem = "the plugin's kernels do not run on AMD, and the engine's own there were not checked"
        yield Trap(None, problem, "See the engine's manual for the formats that its AMD kernels take.")
    elif engine == "sglang":
        yield from _activation_on_sglang(checkpoint, stack)
    if engine == "vllm":
        yield from _ignored_by_vllm(checkpoint)
    yield from (Trap(engine, *mismatch) for mismatch in storage.mismatches(checkpoint, engine))
    yield from (Trap(None, *each) for each in global_scales.mismatches(checkpoint.header.global_scales))
    if reason := checkpoint.header.unreadable:
        yield Trap(None, f"the weights were not checked: {reason}", "Download that file again.")
    yield from (Trap(None, conflict, "Remove the wrong value.") for conflict in checkpoint.conflicts)
    for dtype in sorted(checkpoint.header.bias_dtypes - {"F32", "F64"}):
        problem = f"the router's bias is stored in {dtype}, which is too coarse to tell close experts apart"
        yield Trap(None, problem, "Copy e_score_correction_bias in fp32 from the original checkpoint.")
    if checkpoint.formats and not refused and takeover.router(checkpoint, stack).runs == takeover.EITHER:
        problem = "the default MoE kernel may route for itself, and then the plugin's router does not run"
        yield Trap(engine, problem, f"That is harmless. To use ours, pick another {advice.FLAGS[engine]}.")
    if _leaves_us_out(engine):
        problem = f"{PLUGIN_LISTS[engine]} leaves the plugin out, so it would never load"
        yield Trap(engine, problem, f"Add {options.NAME} to that list, or unset it.")
    if not stack.is_known:
        problem = (
            f"these findings come from {tested[0]} to {tested[-1]}, and may not hold for {stack.version}"
        )
        yield Trap(engine, problem, "Read the table that each worker logs as it starts.")


def _fatal(engine: str | None, problems: Iterable[Problem]) -> Iterator[Trap]:
    return (Trap(engine, *problem, fatal=True) for problem in problems)


def _leaves_us_out(engine: str) -> bool:
    """An empty list means no plugins to vLLM, and all to SGLang. Only SGLang strips spaces from names."""
    listed = os.environ.get(PLUGIN_LISTS[engine])
    if engine == "vllm":
        return listed is not None and options.NAME not in listed.split(",")
    return bool(listed) and options.NAME not in map(str.strip, str(listed).split(","))


def _unloadable(checkpoint: Checkpoint, stack: Stack) -> Problem | None:
    engine, gpu, cache = stack.engine, stack.gpu, stack.kv_cache_dtype
    if checkpoint.method and checkpoint.method not in METHODS[engine]:
        what = f"there is no built-in loader for quant_method {checkpoint.method}"
        return Problem(what, "Install another plugin that adds this method, or use another format.")
    if checkpoint.has_flash_format and older_than(stack.version, FLASH_FROM[engine]):
        what = f"this release cannot load the NVFP4 experts of {FLASH}"
        return Problem(what, f"Use {ENGINES[engine].name} {FLASH_FROM[engine]} or later.")
    if gpu == AMD:
        return None
    if engine == "vllm":
        if checkpoint.settings.indexer and cache == "nvfp4" and gpu != BLACKWELL:
            return Problem("M3 takes an NVFP4 KV cache only on Blackwell", "Use --kv-cache-dtype fp8.")
    elif checkpoint.has_flash_format:
        if gpu not in (HOPPER, BLACKWELL):
            return Problem(f"it has no default kernels for {FLASH} on this GPU", "Use Hopper or Blackwell.")
        if gpu == BLACKWELL and cache not in ("auto", "fp8_e4m3"):
            return Problem(f"{FLASH} needs an fp8 KV cache on Blackwell", "Use --kv-cache-dtype fp8_e4m3.")
    elif checkpoint.method == "mxfp8" and gpu.sm < BLACKWELL.sm:
        return Problem("it loads MXFP8 only on Blackwell", "Use vLLM, or the bf16 checkpoint.")
    return None


def _activation_on_sglang(checkpoint: Checkpoint, stack: Stack) -> Iterator[Trap]:
    params = checkpoint.settings.swiglu
    if params is None:
        return
    yield from _fatal("sglang", rules.other_beta(params))
    path = default_path(checkpoint, stack)
    if path is None:
        problem = "some of its CUTLASS, Humming and TRT-LLM kernels drop SwiGLU's values"
        yield Trap("sglang", problem, "On those the plugin stops the start, and names a flag that works.")
    elif fault := sglang_paths.fault(path, params.alpha):
        problem = f"on its default kernel for these experts the plugin stops the start: {fault.what}"
        yield Trap("sglang", problem, "Use vLLM, or another format.", fatal=True)


def _ignored_by_vllm(checkpoint: Checkpoint) -> Iterator[Trap]:
    """vLLM has M3's published values hard-coded."""
    settings, indexer = checkpoint.settings, checkpoint.settings.indexer
    differs = {
        "scoring_func": settings.routing.scoring_func != "sigmoid",
        "use_routing_bias": not settings.routing.use_bias,
        "sparse_init_block": indexer and indexer.init_blocks,
        "sparse_score_type": indexer and indexer.score_type != "max",
    }
    if settings.family == "m3" and (keys := [key for key, value in differs.items() if value]):
        problem = f"it ignores this config's {', '.join(keys)}, and computes what the published M3 does"
        yield Trap("vllm", problem, "If the checkpoint was trained otherwise, use SGLang.")
