"""Time the operations beside every peer that is installed. Each output is checked before it is timed."""

import contextlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import asdict
from types import ModuleType
from typing import Any

import torch

from ..errors import CannotRun, first_line
from . import contenders, timing
from .floors import measure_ceilings
from .problems import Problem
from .serve import PAIRS, Pair
from .shapes import SUITES

Results = dict[str, Any]
NOT_INSTALLED = "not installed"


def bench(suites: Sequence[str], only: Sequence[str] = ()) -> Results:
    """Run these suites, or just their shapes whose labels are in `only`. Progress goes to stderr."""
    offered = [(suite, each) for suite in suites for each in (PAIRS if suite == "serve" else SUITES[suite]())]
    if unknown := set(only) - {each.label for _, each in offered}:
        labels = "; ".join(each.label for _, each in offered)
        raise CannotRun(f"no shape is labelled {sorted(unknown)[0]!r}. The labels are: {labels}")
    if not torch.cuda.is_available():
        raise CannotRun("the benchmark needs a CUDA GPU, and none is visible")
    chosen = [(suite, each) for suite, each in offered if not only or each.label in only]
    del offered
    loaded, missing = _load_contenders() if any(suite != "serve" for suite, _ in chosen) else ({}, {})
    ceilings = measure_ceilings()
    rows: list[Results] = []
    servers: list[Results] = []
    total = len(chosen)
    while chosen:
        suite, each = chosen.pop(0)  # Its tensors go with it.
        print(f"[{total - len(chosen)}/{total}] {suite} {each.label}", file=sys.stderr, flush=True)
        if isinstance(each, Pair):
            servers += _serve(each, missing)
        else:
            torch.manual_seed(0)
            row = {"suite": suite, "shape": each.label, "floor": ceilings.floor(each.work)}
            rows.append(row | _time(each, loaded))
    card = {"card": torch.cuda.get_device_name(), "versions": _versions(), "ceilings": asdict(ceilings)}
    return {**card, "missing": missing, "rows": rows, "servers": servers}


def _versions() -> dict[str, str]:
    versions = {}
    for name in ("torch", "triton", "vllm", "sglang", "flashinfer-python"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _serve(pair: Pair, missing: dict[str, str]) -> list[Results]:
    if importlib.util.find_spec(pair.engine) is None:
        missing[pair.label] = NOT_INSTALLED
        return []
    torch.cuda.empty_cache()
    try:
        with pair.serving() as sides:
            return pair.rows(sides)
    except (CannotRun, OSError) as error:
        missing[pair.label] = str(error)
        return []


def _load_contenders() -> tuple[dict[str, ModuleType], dict[str, str]]:
    loaded, missing = {}, {}
    for name, package in contenders.PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            missing[name] = NOT_INSTALLED
            continue
        try:
            loaded[name] = contenders.load(name)
        except Exception as error:  # A peer's import runs its own code, which may fail in any way.
            missing[name] = first_line(error)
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
            failures[name] = first_line(error)
    return {"microseconds": times, "failures": failures}


def is_complete(results: Results) -> bool:
    """Whether ours was timed on every shape, and every server that is installed was measured."""
    served = all(results["missing"].get(pair.label, NOT_INSTALLED) == NOT_INSTALLED for pair in PAIRS)
    return served and all(contenders.OURS in row["microseconds"] for row in results["rows"])
