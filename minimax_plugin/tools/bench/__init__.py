"""Time the operations and every baseline that is installed. Each output is checked before it is timed."""

import contextlib
import fcntl
import gc
import importlib.metadata
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...common.card import card_of
from ..errors import CannotRun, first_line
from ..signals import Stopped
from . import baselines, experts, labels, serve, timing
from .attention import AttentionProblem
from .experts.problem import ExpertsProblem
from .floors import measure_ceilings
from .gate import COMPARED_TOKENS, GateProblem
from .host import ADAPTERS
from .shapes import SUITES, Problem

Results = dict[str, Any]
NOT_INSTALLED = "not installed"
CASES: dict[str, Callable[[], Iterable[Any]]] = {
    **SUITES,
    "experts": experts.problems,
    "host": lambda: ADAPTERS,
    "serve": serve.cases,
}


@dataclass(frozen=True)
class Options:
    only: Sequence[str] = ()
    """Labels, or their starts. Without any, every shape runs."""
    backends: Sequence[str] = experts.BACKENDS
    """Those of `experts`."""
    starts: int = serve.STARTS
    """How often `serve` starts each server."""
    engine_flags: tuple[str, ...] = ()
    """For every server that `serve` starts."""


def bench(suites: Sequence[str], options: Options, results: Results, turns: Path | None = None) -> None:
    """Fills `results` as it goes, so that the caller has the finished rows if it is stopped.

    Progress goes to stderr.

    Processes that name one file as `turns` warm the experts up side by side, and are timed one at a time.
    """
    labels.check_known(options.only, [each.label for suite in suites for each in CASES[suite]()])
    if unknown := set(options.backends) - set(experts.BACKENDS):
        raise CannotRun(f"no backend is named {min(unknown)!r}. They are: {', '.join(experts.BACKENDS)}")
    if options.engine_flags and "serve" not in suites:
        raise CannotRun("the flags after -- are for the servers of the suite serve, which was not asked for")
    if not torch.cuda.is_available():
        raise CannotRun("the benchmark needs a CUDA GPU, and none is visible")
    with _taking_turns(turns, suites, options) if turns else contextlib.nullcontext():
        try:
            _measure(suites, options, results)
        except (Exception, Stopped) as error:
            if results:
                results["missing"]["The rest"] = (
                    str(error) if isinstance(error, Stopped) else first_line(error)
                )
            raise


@contextlib.contextmanager
def _taking_turns(turns: Path, suites: Sequence[str], options: Options) -> Iterator[None]:
    with turns.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        for problems in _by_setup(options.only) if "experts" in suites else ():
            experts.warm(problems, options.backends)
        gc.collect()
        torch.cuda.empty_cache()
        print("waiting for the other processes", file=sys.stderr, flush=True)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _measure(suites: Sequence[str], options: Options, results: Results) -> None:
    only, backends = options.only, options.backends
    ceilings = measure_ceilings()
    missing: dict[str, str] = {}
    header = {"card": card_of().name, "versions": _versions(), "ceilings": asdict(ceilings)}
    results |= header | {"missing": missing, "rows": [], "host": [], "servers": [], "traces": []}
    cases = ((suite, each) for suite in suites if suite in (*SUITES, "host") for each in CASES[suite]())
    chosen = [(suite, each) for suite, each in cases if labels.is_chosen(each.label, only)]
    loaded = _load_baselines(missing) if any(suite in SUITES for suite, _ in chosen) else {}
    for problems in _by_setup(only) if "experts" in suites else ():
        wanted = backends
        if importlib.util.find_spec((engine := problems[0].setup.engine).lower()) is None:
            missing[engine], wanted = NOT_INSTALLED, [each for each in backends if each == baselines.OURS]
        results["rows"] += experts.rows(problems, wanted, ceilings)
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
        else:
            with _recording_failure(missing, f"{each.label} host"):
                results["host"].extend(each.rows())
    if "serve" in suites:
        _serve(options, results)


def _serve(options: Options, results: Results) -> None:
    torch.cuda.empty_cache()
    chosen = [case for case in serve.cases() if labels.is_chosen(case.label, options.only)]
    (free_bytes, _), pairs = torch.cuda.mem_get_info(), []
    for pair in serve.pairs_for(chosen, free_bytes):
        if importlib.util.find_spec(pair.model.engine):
            pairs.append(replace(pair, flags=options.engine_flags))
        else:
            results["missing"][pair.label] = NOT_INSTALLED
    serve.serve(pairs, results, free_bytes, options.starts)


def _by_setup(only: Sequence[str]) -> Iterator[list[ExpertsProblem]]:
    chosen = (each for each in experts.problems() if labels.is_chosen(each.label, only))
    for label, problems in itertools.groupby(chosen, lambda each: each.setup.label):
        print(f"experts {label}", file=sys.stderr, flush=True)
        yield list(problems)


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


def _load_baselines(missing: dict[str, str]) -> dict[str, ModuleType]:
    loaded = {}
    for name, package in baselines.PACKAGES.items():
        if importlib.util.find_spec(package) is None:
            missing[name] = NOT_INSTALLED
            continue
        with _recording_failure(missing, name):
            loaded[name] = importlib.import_module(f"{baselines.__name__}.{name.lower()}")
    return loaded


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
    """Whether ours was timed on every shape that it was tried on, and in every engine that is installed."""
    failed = {name for name, why in results["missing"].items() if why != NOT_INSTALLED}
    timed = all(
        baselines.OURS not in row["failures"] if "kernels" in row else baselines.OURS in row["microseconds"]
        for row in results["rows"]
    )
    return timed and failed <= baselines.PACKAGES.keys()
