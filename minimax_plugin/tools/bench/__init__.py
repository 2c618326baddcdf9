"""Time the operations and every baseline that is installed. Each output is checked before it is timed."""

import contextlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from types import ModuleType
from typing import Any

import torch

from ..errors import CannotRun, first_line
from . import baselines, timing
from .attention import AttentionProblem
from .floors import measure_ceilings
from .gate import COMPARED_TOKENS, GateProblem
from .host import ADAPTERS
from .serve import PAIRS, Pair, serve
from .shapes import SUITES, Problem

Results = dict[str, Any]
NOT_INSTALLED = "not installed"
CASES: dict[str, Callable[[], Iterable[Any]]] = {**SUITES, "host": lambda: ADAPTERS, "serve": lambda: PAIRS}


def bench(suites: Sequence[str], only: Sequence[str] = ()) -> Results:
    """Run these suites, or just their shapes whose labels are in `only`. Progress goes to stderr."""
    chosen = [(suite, each) for suite in suites for each in CASES[suite]()]
    if unknown := set(only) - {each.label for _, each in chosen}:
        labels = "; ".join(each.label for _, each in chosen)
        raise CannotRun(f"no shape is labelled {sorted(unknown)[0]!r}. The labels are: {labels}")
    if not torch.cuda.is_available():
        raise CannotRun("the benchmark needs a CUDA GPU, and none is visible")
    chosen = [(suite, each) for suite, each in chosen if not only or each.label in only]
    loaded, missing = _load_baselines() if any(suite in SUITES for suite, _ in chosen) else ({}, {})
    ceilings = measure_ceilings()
    results: Results = {"card": torch.cuda.get_device_name(), "versions": _versions()}
    results |= {"ceilings": asdict(ceilings), "missing": missing}
    results |= {"rows": [], "host": [], "servers": [], "traces": []}
    pairs: dict[str, list[Pair]] = {}
    total = len(chosen)
    while chosen:
        suite, each = chosen.pop(0)  # Popped, so that its tensors are freed afterwards.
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
            with _recording_failure(missing, f"{each.label} host"):
                results["host"].extend(each.rows())
    for of_one_engine in pairs.values():
        torch.cuda.empty_cache()
        serve(of_one_engine, results)
    return results


@contextlib.contextmanager
def _recording_failure(failures: dict[str, str], name: str) -> Iterator[None]:
    """Another project's code may fail in any way, and that must not stop the other measurements."""
    try:
        yield
    except Exception as error:
        failures[name] = first_line(error)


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
        with _recording_failure(missing, name):
            loaded[name] = importlib.import_module(f"{baselines.__name__}.{name.lower()}")
    return loaded, missing


def _time(problem: Problem, loaded: dict[str, ModuleType]) -> Results:
    times, errors, changes = {}, {}, {}
    failures: dict[str, str] = {}
    for name, module in loaded.items():
        with _recording_failure(failures, name):
            for variant, calls in module.calls(problem).items():
                if problem.accepts(output := calls[0]()):
                    if isinstance(problem, AttentionProblem):
                        errors[name + variant] = problem.error(output)
                    if isinstance(problem, GateProblem) and problem.tokens == COMPARED_TOKENS:
                        changes[name + variant] = problem.changes(calls[0])
                    times[name + variant] = timing.microseconds(calls)
                else:
                    failures[name + variant] = "wrong output"
    return {"microseconds": times, "errors": errors, "changes": changes, "failures": failures}


def is_complete(results: Results) -> bool:
    """Whether ours was timed on every shape, and in every engine that is installed."""
    failed = {name for name, why in results["missing"].items() if why != NOT_INSTALLED}
    timed = all(baselines.OURS in row["microseconds"] for row in results["rows"])
    return timed and failed <= baselines.PACKAGES.keys()
