"""The experts of each set-up: ours, the engine's default backend, and its other backends."""

import gc
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....formats import Tensors
from ...errors import first_line
from .. import timing
from ..baselines import OURS
from ..floors import Ceilings
from .layer import DEFAULT, Layer
from .problem import M2, M3, ExpertsProblem, Setup

TOKENS = (1, 2, 4, 8, 16, 64, 300, 1500, 8192)
MAX_HUMMING_TOKENS = 64
"""We have no kernel for large batches in Humming's layout."""
SETUPS = (
    Setup("vLLM", M2, "fp8_block", "gate_up", ("humming", "marlin"), tp=4),  # Too narrow for DeepGEMM.
    Setup("vLLM", M2, "fp8_block", "up_gate", ("triton", "deep_gemm"), ep=8),
    Setup("vLLM", M3, "plain", "interleaved_32", ("triton",), tp=8),
    Setup("vLLM", M3, "plain", "interleaved_32", ("triton",), ep=8),
    Setup("vLLM", M3, "mxfp8", "humming", ("marlin",), tp=8),
    Setup("vLLM", M3, "mxfp8", "humming", ("marlin",), ep=8),
    Setup("vLLM", M3, "nvfp4", "humming", ("marlin",), tp=4),
    Setup("vLLM", M3, "nvfp4", "humming", ("marlin",), ep=4),
    Setup("SGLang", M2, "fp8_block", "gate_up", ("deep_gemm",), tp=4),
    Setup("SGLang", M2, "fp8_block", "gate_up", ("deep_gemm",), ep=8),
    Setup("SGLang", M3, "plain", "gate_up", tp=8, shared=1),
    Setup("SGLang", M3, "plain", "gate_up", ep=8),
    Setup("SGLang", M3, "nvfp4", None, tp=4),
)
"""SGLang refuses M3 in MXFP8 on Hopper."""
BACKENDS = tuple(dict.fromkeys([OURS, DEFAULT, *(name for setup in SETUPS for name in setup.others)]))
Row = dict[str, Any]


def problems() -> Iterator[ExpertsProblem]:
    for setup in SETUPS:
        yield from (ExpertsProblem(setup, tokens, skewed) for skewed in (False, True) for tokens in TOKENS)


def rows(chosen: Sequence[ExpertsProblem], backends: Sequence[str], ceilings: Ceilings) -> list[Row]:
    """For problems of one set-up. A backend that fails is named with the reason, and the others go on."""
    found: dict[str, Row] = {
        each.label: {"suite": "experts", "shape": each.label, "floor": ceilings.floor(each.work)}
        | {key: {} for key in ("microseconds", "errors", "kernels", "failures")}
        for each in chosen
    }
    weights = chosen[0].setup.weights(chosen[0].device)
    for backend, its_problems in _plan(chosen, backends):
        try:
            layer = build(chosen[0].setup, backend, weights)
        except Exception as error:
            for problem in its_problems:
                found[problem.label]["failures"][backend] = first_line(error)
            continue
        for problem in its_problems:
            row = found[problem.label]
            try:
                row["errors"][backend], row["microseconds"][backend] = check_and_time(layer, problem, weights)
            except Exception as error:
                row["failures"][backend] = first_line(error)
            row["kernels"][backend] = layer.kernel
        del layer
    return list(found.values())


def warm(chosen: Sequence[ExpertsProblem], backends: Sequence[str]) -> None:
    """Compile what `rows` will run. Tuning the largest size compiles every tactic that a smaller one has."""
    weights = chosen[0].setup.weights(chosen[0].device)
    for backend, its_problems in _plan(chosen, backends):
        try:
            layer = build(chosen[0].setup, backend, weights)
            with layer.running(), torch.no_grad():
                layer.tune(max(its_problems, key=lambda problem: problem.tokens))
                for problem in its_problems:
                    layer.calls(problem)[0]()
            del layer
        except Exception as error:  # `rows` will meet it again, and record it.
            print(f"  {backend} failed: {first_line(error)}", file=sys.stderr, flush=True)


def _plan(
    chosen: Sequence[ExpertsProblem], backends: Sequence[str]
) -> Iterator[tuple[str, list[ExpertsProblem]]]:
    """Each backend that was asked for, with the problems that it takes."""
    setup = chosen[0].setup
    limit = {None: 0, "humming": MAX_HUMMING_TOKENS}.get(setup.layout, max(TOKENS))
    for backend in (OURS, DEFAULT, *setup.others):
        its_problems = [each for each in chosen if backend != OURS or each.tokens <= limit]
        if backend in backends and its_problems:
            print(f"  {backend}", file=sys.stderr, flush=True)
            yield backend, its_problems


def build(setup: Setup, backend: str, weights: Tensors) -> Layer:
    module = importlib.import_module(f"{__name__}.{OURS if backend == OURS else setup.engine.lower()}")
    gc.collect()  # The engines' layers refer to themselves.
    layer: Layer = module.Experts(setup, backend, weights)
    torch.cuda.empty_cache()  # Other processes may be warming up.
    return layer


@torch.no_grad()
def check_and_time(layer: Layer, problem: ExpertsProblem, weights: Tensors) -> tuple[float, float]:
    """The error and the microseconds. Calls differ in their work, so every backend gets all of them."""
    with layer.running():
        layer.tune(problem)
        calls: list[Any] = layer.calls(problem)
        return problem.check(calls[0](), weights), timing.microseconds(calls, len(calls))
