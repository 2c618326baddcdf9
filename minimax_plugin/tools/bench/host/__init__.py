"""The CPU time for each part of one layer in a mixed step, with the engine's code and with our adapter."""

import importlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...intervals import paired_change
from .steps import LAYERS, Runner, mixed_step

STEPS = 30


@dataclass(frozen=True)
class Adapter:
    label: str
    engine: str

    def rows(self, device: str = "cuda") -> Iterator[dict[str, Any]]:
        for part, runner in importlib.import_module(f"{__name__}.{self.engine}").runners(device):
            off, on = _microseconds(runner, device)
            medians = {"off": statistics.median(off), "on": statistics.median(on)}
            yield {"engine": self.label, "part": part, **medians, **paired_change(off, on)._asdict()}


@torch.inference_mode()
def _microseconds(runner: Runner, device: str) -> tuple[list[float], list[float]]:
    """Each step has a size that neither side has seen, so planning is inside the timing."""
    times: tuple[list[float], list[float]] = ([], [])
    for turn in range(-STEPS, STEPS):  # The first half lets the engine compile and tune.
        step = mixed_step(turn, device)
        for plugin in (False, True) if turn % 2 else (True, False):
            with runner(step, plugin) as layer:
                torch.cuda.synchronize()
                start = time.perf_counter()
                for number in range(LAYERS):
                    layer(number)
                times[plugin].append((time.perf_counter() - start) / LAYERS * 1e6)
    return times[0][STEPS:], times[1][STEPS:]


ADAPTERS = (Adapter("vLLM", "vllm"), Adapter("SGLang", "sglang"))
