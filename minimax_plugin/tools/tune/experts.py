"""Tune the experts: the GEMVs' tiles, then the sizes at which ours beat the engine's default backend."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...common.limits import MAX_GEMV_TOKENS
from ...engines.core import expert_sizes
from ...engines.core.expert_sizes import FP8_BLOCK, Sizes
from ...formats import Tensors
from ...tuning.schema import EXPERT_KINDS, ExpertSizes, experts_key
from ...tuning.tiles import gemv_name
from ..bench import experts as bench
from ..bench.baselines import OURS
from ..bench.experts.layer import DEFAULT, Layer
from ..bench.experts.problem import ExpertsProblem, Model, Setup
from ..check import takeover
from ..check.checkpoint import Checkpoint
from ..check.stacks import ENGINES
from .session import OursFailed, Session, run_ours, spread, wins_each

SMALL, LARGE = (1, 2, 4, 8), (8192, 2048, 1024, 300)
"""Each list of batch sizes is tried in order, until the first size at which ours do not win."""
SEARCHED = (1, 4)
MAX_GEMV_ERROR = 0.005
"""What `docs/api.md` promises for small batches."""


def setup_for(checkpoint: Checkpoint, engine: str, tp: int, ep: int) -> Setup | str:
    """One rank of the server, or why the experts stay with the engine whatever the timings."""
    if checkpoint.has_flash_format:
        return expert_sizes.QUANTIZED_ACTIVATIONS
    if (weight_format := takeover.expert_format(checkpoint)) is None:
        return takeover.UNREAD_FORMAT
    settings, routing = checkpoint.settings, checkpoint.settings.routing
    hidden, width = (checkpoint.count(f"{kind}_size") or 0 for kind in ("hidden", "intermediate"))
    model = Model(settings.family.upper(), routing.experts, routing.top_k, hidden, width, settings.swiglu)
    shared = int(engine == "sglang" and weight_format == "plain" and ep == 1 and routing.shared_experts == 1)
    return Setup(ENGINES[engine].name, model, weight_format, None, tp=max(1, tp // ep), ep=ep, shared=shared)


def tune(session: Session, setup: Setup, device: str) -> None:
    session.progress(f"experts of {setup.label}: building the engine's layer")
    weights = setup.weights(device)
    theirs = bench.build(setup, DEFAULT, weights)
    layout = _layout(session.engine, theirs.kernel) or ""
    if (setup.weight_format, layout) not in EXPERT_KINDS:
        session.unsupported("experts", f"we do not read the weights of {theirs.kernel}")
        return
    setup = replace(setup, layout=layout)
    key = experts_key(setup.weight_format, layout, setup.ep > 1)
    try:
        sizes, ratios = _sizes(session, setup, theirs, weights, device)
        choice = f"ours for {sizes}" if any(sizes) else "the engine"
        session.rows.append((f"experts, {key}", f"{choice}, beside {theirs.kernel}", spread(ratios)))
    except OursFailed as error:
        sizes = Sizes(0)
        session.failed(f"experts, {key}", error)
    params = expert_sizes.params_per_token(setup.slots, setup.model.hidden, setup.width, setup.ep)
    found = ExpertSizes(max_gemv_tokens=sizes.small, min_gemm_tokens=sizes.large, params_per_token=params)
    session.record("experts", key, found)


def _layout(engine: str, kernel: str) -> str | None:
    if engine == "sglang":
        return "gate_up" if kernel == "triton" else None
    from ...engines.vllm.expert_weights import LAYOUTS

    return LAYOUTS.get(kernel)


def _sizes(
    session: Session, setup: Setup, theirs: Layer, weights: Tensors, device: str
) -> tuple[Sizes, list[float]]:
    """The sizes at which ours win with uniform choices and with skewed ones, and every ratio."""
    ours, ratios = run_ours(partial(bench.build, setup, OURS, weights)), list[float]()

    def problems(*sizes: int) -> list[ExpertsProblem]:
        return [ExpertsProblem(setup, size, skewed, device) for size in sizes for skewed in (False, True)]

    def time_ours(chosen: Sequence[ExpertsProblem]) -> list[float]:
        results = [bench.check_and_time(ours, each, weights) for each in chosen]
        if chosen[0].tokens <= MAX_GEMV_TOKENS and (error := max(results)[0]) >= MAX_GEMV_ERROR:
            raise ValueError(f"a relative error of {error:.4f}")
        return [microseconds for _, microseconds in results]

    def wins(size: int) -> bool:
        both = problems(size)
        times = zip(both, run_ours(partial(time_ours, both)), strict=True)
        ratios.extend(bench.check_and_time(theirs, each, weights)[1] / time for each, time in times)
        session.progress(f"experts, a batch of {size}: {ratios[-2]:.2f} uniform, {ratios[-1]:.2f} skewed")
        return wins_each(ratios[-2:])

    searched = partial(time_ours, problems(*SEARCHED))
    for kernel in ("up", "down"):
        session.search(
            gemv_name(kernel, setup.weight_format, setup.layout == "humming", setup.width), searched
        )
    whole_blocks = setup.weight_format == "fp8_block" and setup.width % FP8_BLOCK == 0
    small = max(itertools.takewhile(wins, SMALL), default=0)
    return Sizes(small, min(itertools.takewhile(wins, LARGE if whole_blocks else ()), default=None)), ratios
