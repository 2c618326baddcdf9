"""The findings for all candidate stacks, as `--json` prints them."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from ...checkpoint.config import Indexer
from ...engines.core import options
from ...engines.core.table import ranges
from ...engines.swiglu_guard import rules
from ..errors import CannotRun
from . import memory, takeover, traps
from .checkpoint import Checkpoint, read_checkpoint
from .paths import default_backend
from .stacks import Stack

KEY_BYTES = {"bf16": 2, "fp8": 1}


def findings_for(path: str, stacks: list[Stack]) -> dict[str, Any]:
    checkpoint = read_checkpoint(path)
    settings, indexer = checkpoint.settings, checkpoint.settings.indexer
    found = {stack: list(traps.find(checkpoint, stack)) for stack in stacks}
    serving = [stack for stack in stacks if not any(trap.fatal for trap in found[stack])]
    parts = {stack: takeover.parts(checkpoint, stack) for stack in serving}

    def summary(name: str) -> dict[str, Any]:
        """Who runs the part on the first GPU that serves the model: `engine` if either engine keeps it."""
        there = [parts[stack][name] for stack in serving if stack.gpu == serving[0].gpu]
        kept = (part for part in there if part.runs == takeover.ENGINE)
        return next(kept, takeover.Part() if there else takeover.Part("nothing"))._asdict()

    return {
        "routing": {**_routing(checkpoint, stacks), "runs": summary("router")["runs"]},
        "swiglu": settings.swiglu and {**asdict(settings.swiglu), "runs": summary("swiglu")["runs"]},
        "indexer": indexer and _indexer(indexer, settings.max_context, stacks[0].tp) | summary("indexer"),
        "quantization": settings.quantization and asdict(settings.quantization),
        "warnings": _warnings(found, serving),
        "model": checkpoint.name,
        "memory": _memory(checkpoint, stacks[0]),
        "versions": {stack.engine: stack.version for stack in stacks},
        "servers": [
            {
                "engine": stack.engine,
                "gpu": stack.gpu.name,
                "moe_backend": default_backend(checkpoint, stack),
                "tuning": stack.tuned().summary(),
                "parts": {name: part._asdict() for name, part in each.items()},
            }
            for stack, each in parts.items()
        ],
    }


def _memory(checkpoint: Checkpoint, stack: Stack) -> dict[str, Any] | None:
    if (weights := memory.estimate(checkpoint)) is None:
        return None
    capacity = round(stack.memory_gib * memory.GIB) if stack.memory_gib else None
    return {
        "weight_bytes": round(sum(weights)),
        "gpus": max(stack.tp, stack.ep) * stack.pp,
        "weight_bytes_per_gpu": weights.per_gpu(stack),
        "gpu_bytes": capacity,
        "fits": capacity and weights.per_gpu(stack) <= capacity,
    }


def _routing(checkpoint: Checkpoint, stacks: list[Stack]) -> dict[str, Any]:
    """A value is `None` if the config leaves it out and an engine has no right default for it."""
    routing = checkpoint.settings.routing
    missing = {key for stack in stacks for key in rules.missing_keys(stack.engine, checkpoint.config)}
    fields = {"scoring_func": "scoring_func", "use_routing_bias": "use_bias"}
    unset = {field: None for key, field in fields.items() if key in missing}
    return {**asdict(routing), **unset, "layers": ranges(routing.layers)}


def _warnings(found: dict[Stack, list[traps.Trap]], serving: list[Stack]) -> list[dict[str, Any]]:
    """Merge the stacks' equal traps. A trap is not fatal if its engine can serve on another candidate GPU."""
    places: dict[traps.Trap, dict[Stack, str | None]] = defaultdict(dict)
    for stack, met in found.items():
        for trap in met:
            places[trap._replace(engine=None)][stack] = trap.engine
    gpus, warnings = {stack.gpu for stack in found}, []
    for trap, stacks in places.items():
        some, engines = list(dict.fromkeys(stack.gpu.name for stack in stacks)), set(stacks.values())
        fatal = trap.fatal and not any(stack.engine in engines for stack in serving)
        shown = trap._replace(engine=engines.pop() if len(engines) == 1 else None, fatal=fatal)
        warnings.append({**shown._asdict(), "gpus": some if len(some) < len(gpus) else None})
    return sorted(warnings, key=lambda warning: not warning["fatal"])


def _indexer(indexer: Indexer, max_context: int | None, tp: int) -> dict[str, Any]:
    try:
        scratch = options.scratch_limit()
    except ValueError as error:
        raise CannotRun(str(error)) from None
    return {
        **asdict(indexer),
        "layers": ranges(indexer.layers),
        "heads_per_rank": max(1, indexer.heads // tp),
        # All heads share one key for each token, so every rank holds the whole key cache.
        "key_bytes_per_token": {name: len(indexer.layers) * indexer.dim * n for name, n in KEY_BYTES.items()},
        "max_context": max_context,
        "scratch_limit_bytes": scratch,
    }
