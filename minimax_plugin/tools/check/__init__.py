"""`minimax-plugin check`: what a checkpoint asks for, and what would go wrong. It imports no torch."""

import warnings
from dataclasses import asdict
from typing import Any

from ...config import Indexer, ModelSettings, load_config
from ...engines.core import options
from ...engines.core.indexing import uncovered
from ...engines.core.report import ranges
from ...swiglu import SwigluConflictWarning
from ..errors import CannotRun
from . import traps
from .locate import locate

Findings = dict[str, Any]
KEY_BYTES = {"bf16": 2, "fp8": 1}


def check(path: str, engine: str | None, tp: int) -> tuple[Findings, list[str]]:
    """The findings, and the engines (of `engine`, or else of both) that would serve the model rightly."""
    file = locate(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SwigluConflictWarning)
        settings = load_config(file)
    engines = (engine,) if engine else traps.ENGINES
    found = [trap for trap in traps.find(file, settings, tp) if trap.engine in (None, *engines)]
    found += [traps.Trap(None, str(each.message), "Take the wrong value out.") for each in caught]
    stopped = {name for trap in found if trap.fatal for name in engines if trap.engine in (None, name)}
    findings = {
        "routing": {**asdict(settings.routing), "layers": ranges(settings.routing.layers), "runs": "plugin"},
        "swiglu": settings.swiglu and {**asdict(settings.swiglu), "runs": "plugin"},
        "indexer": settings.indexer and _indexer(settings, settings.indexer, tp),
        "quantization": settings.quantization and asdict(settings.quantization),
        "warnings": list(map(asdict, found)),
    }
    return findings, [name for name in engines if name not in stopped]


def _indexer(settings: ModelSettings, indexer: Indexer, tp: int) -> Findings:
    reason = uncovered(indexer.block_size, indexer.top_k, indexer.dim, indexer.score_type)
    try:
        scratch = options.scratch_limit()
    except ValueError as error:
        raise CannotRun(str(error)) from None
    return {
        **asdict(indexer),
        "layers": ranges(indexer.layers),
        "heads_per_rank": max(1, indexer.heads // tp),
        # All heads share one key, so every rank holds all of them.
        "key_bytes_per_token": {name: len(indexer.layers) * indexer.dim * n for name, n in KEY_BYTES.items()},
        "max_context": settings.max_context,
        "scratch_limit_bytes": scratch,
        "runs": "engine" if reason else "plugin",
        "reason": reason,
    }
