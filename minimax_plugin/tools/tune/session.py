"""What one run of `tune` has found so far, and the rules by which it judges timings."""

import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...ops import fused_experts, select_blocks, sparse_attention
from ...tuning.tiles import CANDIDATES, Tile
from ..errors import first_line

NOISE = 1.03
"""A ratio of two timings up to this is a tie."""
WORST_RATIO = 0.95
"""A part that serves every batch size may fall this far behind at one of them, if it wins on average."""
SEARCH_SECONDS = 240
"""For all searches of tiles together, which leaves time for the comparisons with the engine."""


class OursFailed(Exception):
    """Our kernel raised, or gave a wrong result."""


def wins_each(ratios: Sequence[float]) -> bool:
    """A ratio is the engine's time over ours."""
    return min(ratios) > NOISE


def wins_overall(ratios: Sequence[float]) -> bool:
    return statistics.geometric_mean(ratios) > NOISE and min(ratios) >= WORST_RATIO


def spread(ratios: Sequence[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}"


def run_ours(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except torch.OutOfMemoryError:  # That says nothing about our kernel.
        raise
    except Exception as error:
        raise OursFailed(first_line(error)) from error


@dataclass
class Session:
    engine: str
    family: str
    tiles: dict[str, Tile]
    """The table from which this process's kernels take their tiles."""
    found: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Entries for the tuned file, by table."""
    rows: list[tuple[str, str, str]] = field(default_factory=list)
    """What was timed, the choice, and the engine's time over ours."""
    complete: bool = True
    started: float = field(default_factory=time.monotonic)
    searched_seconds: float = 0

    def progress(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}", file=sys.stderr, flush=True)

    def record(self, table: str, key: str, value: Any) -> None:
        self.found.setdefault(table, {})[f"{self.engine} {self.family} {key}"] = value

    def attempt(self, part: str, step: Callable[[], None]) -> None:
        """The engine's code may fail in any way. That drops the part's findings, and the others go on.

        After a CUDA fault every kernel fails, ours too. So such a part counts as not timed, and not as lost.
        """
        found, rows = copy.deepcopy(self.found), self.rows.copy()
        try:
            self.record("unusable", part, None)
            gc.collect()  # The previous part may have failed with its tensors still allocated.
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        except Exception as error:
            rows.append((part, f"not timed, so left as it was: {first_line(error)}", ""))
            self.found, self.rows, self.complete = found, rows, False

    def failed(self, what: str, error: OursFailed) -> None:
        """`what` starts with the part's name."""
        self.complete = False
        self.record("unusable", what.partition(",")[0], "failed")
        self.rows.append((what, f"the engine, since ours failed: {error}", ""))

    def unsupported(self, part: str, why: str) -> None:
        self.record("unusable", part, "unsupported")
        self.rows.append((part, f"the engine: {why}", ""))

    def search(self, name: str, microseconds: Callable[[], Sequence[float]]) -> None:
        """Keep the present tile, unless another is quicker by more than the noise.

        `microseconds` times some batches, and raises if a result is wrong.
        """
        present, times = self.tiles[name], dict[Tile, float]()
        started = time.monotonic() - self.searched_seconds
        for tile in dict.fromkeys([present, *CANDIDATES[name]]):
            if time.monotonic() - started > SEARCH_SECONDS:
                self.rows.append((name, "there was no time to try all tiles; run tune again", ""))
                break
            self.use(name, tile)
            try:
                times[tile] = statistics.geometric_mean(microseconds())
                self.progress(f"{name} {list(tile)}: {times[tile]:.1f} µs")
            except Exception as error:
                self.progress(f"{name} {list(tile)} is left out: {first_line(error)}")
        self.searched_seconds = time.monotonic() - started
        best = min(times, key=lambda tile: times[tile] / (NOISE if tile == present else 1), default=present)
        self.use(name, best)
        if times:
            self.found.setdefault("tiles", {})[name] = best
            self.rows.append((name, f"{list(best)}, the best of {len(times)}", ""))

    def use(self, name: str, tile: Tile) -> None:
        self.tiles[name] = tile
        for operation in (fused_experts, select_blocks, sparse_attention):
            operation._OP.cache.clear()  # A cached launch has its tile bound.
