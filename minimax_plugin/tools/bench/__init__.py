"""Time the operations beside every peer that is installed. Each output is checked before it is timed."""

import contextlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from types import ModuleType
from typing import Any

import torch

from ..errors import CannotRun, first_line
from . import baselines, timing
from .attending import Attending
from .floors import measure_ceilings
from .gating import COMPARED_TOKENS, Gating
from .host import ADAPTERS
from .serve import PAIRS, Pair, serve
from .shapes import SUITES, Problem

Results = dict[str, Any]
NOT_INSTALLED = "not installed"


def bench(suites: Sequence[str], only: Sequence[str] = ()) -> Results:
    """Run these suites, or just their shapes whose labels are in `only`. Progress goes to stderr."""
    everything: dict[str, Callable[[], Iterable[Any]]] = {
        **SUITES,
        "host": lambda: ADAPTERS,
        "serve": lambda: PAIRS,
    }
    chosen = [(suite, each) for suite in suites for each in everything[suite]()]
    if unknown := set(only) - {each.label for _, each in chosen}:
        labels = "; ".join(each.label for _, each in chosen)
        raise CannotRun(f"no shape is labelled {sorted(unknown)[0]!r}. The labels are: {labels}")
    if not torch.cuda.is_available():
        raise CannotRun("the benchmark needs a CUDA GPU, and none is visible")
    chosen = [(suite, each) for suite, each in chosen if not only or each.label in only]
    loaded, missing = _load_baselines() if any(suite in SUITES for suite, _ in chosen) else ({}, {})
    ceilings = measure_ceilings()
    results: Results = {
        "card": torch.cuda.get_device_name(),
        "versions": _versions(),
        "ceilings": asdict(ceilings),
    }
    results |= {"missing": missing, "rows": [], "host": [], "servers": [], "traces": []}
    pairs: dict[str, list[Pair]] = {}
    total = len(chosen)
    while chosen:
        suite, each = chosen.pop(0)  # Its tensors go with it.
        print(f"[{total - len(chosen)}/{total}] {suite} {each.label}", file=sys.stderr, flush=True)
        if suite in SUITES:
            torch.manual_seed(0)
            row = {"suite": suite, "shape": each.label, "floor": ceilings.floor(each.work)}
            results["rows"].append(row | _time(each, loaded))
        elif importlib.util.find_spec(each.engine) is None:
            missing[each.label] = NOT_INSTALLED
        elif suite == "serve":
            pairs.setdefault(each.engine, []).append(each)
        else:
            try:
                results["host"].extend(each.rows())
            except Exception as error:  # It runs the engine's code, which may fail in any way.
                missing[f"{each.label} host"] = first_line(error)
    for of_one_engine in pairs.values():
        torch.cuda.empty_cache()
        serve(of_one_engine, results)
    return results


def _versions() -> dict[str, str]:
    versions = {}
    for name in ("torch", "triton", "vllm", "sglang", "flashinfer-python"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _load_baselines() -> tuple[dict[str, ModuleType], dict[str, str]]:
    loaded, missing = {}, {}
    for name, package in baselines.PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            missing[name] = NOT_INSTALLED
            continue
        try:
            loaded[name] = baselines.load(name)
        except Exception as error:  # A peer's import runs its own code, which may fail in any way.
            missing[name] = first_line(error)
    return loaded, missing


def _time(problem: Problem, loaded: dict[str, ModuleType]) -> Results:
    times, errors, changes, failures = {}, {}, {}, {}
    for name, module in loaded.items():
        try:
            for variant, calls in module.calls(problem).items():
                if problem.accepts(output := calls[0]()):
                    if isinstance(problem, Attending):
                        errors[name + variant] = problem.error(output)
                    if isinstance(problem, Gating) and problem.tokens == COMPARED_TOKENS:
                        changes[name + variant] = problem.changes(calls[0])
                    times[name + variant] = timing.microseconds(calls)
                else:
                    failures[name + variant] = "wrong output"
        except Exception as error:  # One contender's limit must not cost the others their figures.
            failures[name] = first_line(error)
    return {"microseconds": times, "errors": errors, "changes": changes, "failures": failures}


def is_complete(results: Results) -> bool:
    """Whether ours was timed on every shape, and in every engine that is installed."""
    failed = [name for name, why in results["missing"].items() if why != NOT_INSTALLED]
    return {*failed} <= {*baselines.PACKAGES} and all(
        baselines.OURS in row["microseconds"] for row in results["rows"]
    )
