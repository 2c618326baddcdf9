"""Time the operations beside every peer that is installed. Each output is checked before it is timed."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import asdict
from types import ModuleType
from typing import Any

import torch

from ..errors import CannotRun
from . import contenders, timing
from .floors import measure_ceilings
from .problems import Problem
from .shapes import SUITES

Results = dict[str, Any]


def bench(suites: Sequence[str], only: Sequence[str] = ()) -> Results:
    """Run these suites, or just their shapes whose labels are in `only`. Progress goes to stderr."""
    chosen = [(suite, p) for suite in suites for p in SUITES[suite]() if not only or p.label in only]
    if unknown := set(only) - {problem.label for _, problem in chosen}:
        labels = "; ".join(problem.label for suite in suites for problem in SUITES[suite]())
        raise CannotRun(f"no shape is labelled {sorted(unknown)[0]!r}. The labels are: {labels}")
    if not torch.cuda.is_available():
        raise CannotRun("the benchmark needs a CUDA GPU, and none is visible")
    loaded, missing = _load_contenders()
    ceilings = measure_ceilings()
    rows: list[Results] = []
    total = len(chosen)
    while chosen:
        suite, problem = chosen.pop(0)  # Its tensors go with it.
        print(f"[{len(rows) + 1}/{total}] {suite} {problem.label}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        rows.append(
            {"suite": suite, "shape": problem.label, "floor": ceilings.floor(problem.work)}
            | _time(problem, loaded)
        )
    versions = {name: str(module.__version__) for name, module in sys.modules.items() if name in _VERSIONED}
    card = {"card": torch.cuda.get_device_name(), "versions": versions, "ceilings": asdict(ceilings)}
    return {**card, "missing": missing, "rows": rows}


_VERSIONED = ("torch", "triton", "vllm", "sglang", "flashinfer")


def _load_contenders() -> tuple[dict[str, ModuleType], dict[str, str]]:
    loaded, missing = {}, {}
    for name, package in contenders.PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            missing[name] = "not installed"
            continue
        try:
            loaded[name] = contenders.load(name)
        except Exception as error:  # A peer's import runs its own code, which may fail in any way.
            missing[name] = _brief(error)
    return loaded, missing


def _time(problem: Problem, loaded: dict[str, ModuleType]) -> Results:
    times, failures = {}, {}
    for name, module in loaded.items():
        try:
            for variant, calls in module.calls(problem).items():
                if problem.accepts(calls[0]()):
                    times[name + variant] = timing.microseconds(calls)
                else:
                    failures[name + variant] = "wrong output"
        except Exception as error:  # One contender's limit must not cost the others their figures.
            failures[name] = _brief(error)
    return {"microseconds": times, "failures": failures}


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
