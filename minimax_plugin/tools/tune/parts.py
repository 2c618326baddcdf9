"""Tune the router, the gate, the indexer and the attention, beside the engine's kernels that they replace."""

import importlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from ..bench import baselines, timing
from ..bench.attention import DRAFTS, AttentionProblem
from ..bench.baselines import ours
from ..bench.gate import GateProblem
from ..bench.problems import FP8, Calls, IndexerProblem, RouterProblem, short
from ..bench.shapes import K, Problem
from .session import OursFailed, Session, run_ours, spread, wins_each, wins_overall

PREFILLS = ((8 * K, 8 * K), (512, 128 * K), (8 * K, 128 * K))
"""New tokens and context. These and the other shapes are among those of `bench`."""
DRAFT_LEN = 4
DRAFT_REQUESTS = (64, 16, 4, 1)
"""For vLLM's 16-bit cache, these are tried in order, until the first at which ours does not win."""
DTYPE_NAMES = {torch.bfloat16: ["bfloat16", "float16"], FP8: ["float8_e4m3fn"]}
"""What a win in a cache's dtype counts for. float16 runs the same kernels as bfloat16."""


def router(session: Session) -> None:
    problems = (RouterProblem(session.family.upper(), tokens) for tokens in (1, 64, 512, 8 * K))
    session.record("parts", "router", ["float32"] * _judge(session, "router", problems, wins_overall))


def gate(session: Session) -> None:
    """It is fused with our router, so it must beat the engine's GEMM followed by our router, at each size."""
    if session.found.get("parts", {}).get(f"{session.engine} {session.family} router") != []:
        dtype = torch.bfloat16 if (session.engine, session.family) == ("sglang", "m3") else torch.float32
        problems = (GateProblem(session.family.upper(), size, dtype) for size in (1, 16, 256, 2 * K, 8 * K))
        session.record("parts", "gate", ["bfloat16"] * _judge(session, "gate", problems, wins_each))
    else:
        session.rows.append(("gate", "the engine: it needs our router", ""))
        session.record("parts", "gate", [])


def indexer(session: Session, heads: int, dtypes: Sequence[torch.dtype], portable: bool) -> None:
    """`portable` says that this GPU runs the kernels whose tiles can be tuned."""
    won = []
    for dtype in dtypes:
        prefills = [
            IndexerProblem(f"{heads},{short(new)},{short(context)}", dtype, heads, [(new, context)])
            for new, context in PREFILLS
        ]
        if portable:
            same_ids = partial(_time_with_same_ids, prefills, {})
            session.search("indexer fp8" if dtype == FP8 else "indexer 16_bit", same_ids)
        decodes = (
            IndexerProblem(f"{heads},{requests},{short(context)}", dtype, heads, [(1, context)] * requests)
            for requests, context in ((1, 16 * K), (1, 128 * K), (16, 16 * K))
        )
        if _judge(session, f"indexer, {DTYPE_NAMES[dtype][0]}", itertools.chain(prefills, decodes)):
            won += DTYPE_NAMES[dtype]
    session.record("parts", "indexer", won)


def attention(session: Session, group: int, dtypes: Sequence[torch.dtype], portable: bool) -> None:
    """`group` is a rank's query heads for each KV head."""

    def decode(dtype: torch.dtype, requests: int, tokens: int) -> Problem:
        batch = [(tokens, 8 * K - 40)] * requests
        return AttentionProblem(f"decode {requests}x{tokens}", dtype, group, batch, noise=DRAFTS)

    def wins_drafts(requests: int) -> bool:
        drafts = [decode(torch.bfloat16, requests, DRAFT_LEN)]
        return _judge(session, f"attention, {requests * DRAFT_LEN} drafts", drafts)

    won = []
    for dtype in dtypes:
        prefills = [
            AttentionProblem(f"{group},{short(new)},{short(context)} real", dtype, group, [(new, context)])
            for new, context in PREFILLS
        ]
        if portable and dtype != FP8:
            session.search("attention", partial(_time_all, prefills))
        keeps_decode = session.engine == "vllm" and dtype != FP8
        sizes = () if keeps_decode else ((1, 1), (16, 1), (16, DRAFT_LEN))
        problems = itertools.chain(prefills, (decode(dtype, *size) for size in sizes))
        if _judge(session, f"attention, {DTYPE_NAMES[dtype][0]}", problems):
            won += DTYPE_NAMES[dtype]
            if keeps_decode:
                requests = min(itertools.takewhile(wins_drafts, DRAFT_REQUESTS), default=None)
                session.record("min_draft_rows", "attention", requests and requests * DRAFT_LEN)
    session.record("parts", "attention", won)


def _judge(
    session: Session,
    what: str,
    problems: Iterable[Problem],
    rule: Callable[[Sequence[float]], bool] = wins_overall,
) -> bool:
    ratios = []
    try:
        for problem in problems:
            mine = run_ours(partial(time_ours, problem))
            ratios.append(time_engine(session.engine, problem) / mine)
            session.progress(f"{what}, {problem.label}: {ratios[-1]:.2f}")
    except OursFailed as error:
        session.failed(what, error)
        return False
    session.rows.append((what, "ours" if rule(ratios) else "the engine", spread(ratios)))
    return rule(ratios)


def time_ours(problem: Problem) -> float:
    return _time(problem, ours.calls(problem)[""])


def time_engine(engine: str, problem: Problem) -> float:
    """That of its quickest kernel. A decode is sized for 1M tokens, as in a server's graph."""
    variants = importlib.import_module(f"{baselines.__name__}.{engine}").calls(problem)
    if baselines.AT_MAX_CONTEXT in variants:
        return _time(problem, variants[baselines.AT_MAX_CONTEXT])
    return min(_time(problem, calls) for calls in variants.values())


def _time(problem: Any, calls: Calls) -> float:
    if not problem.accepts(calls[0]()):
        raise ValueError(f"wrong output for {problem.label}")
    return timing.microseconds(calls)


def _time_all(problems: Sequence[Problem]) -> list[float]:
    return [time_ours(each) for each in problems]


def _time_with_same_ids(problems: Sequence[Problem], first: dict[str, Any]) -> list[float]:
    """Every tile must select exactly the blocks that the first did."""
    for problem in problems:
        ids: Any = ours.calls(problem)[""][0]()
        if not torch.equal(first.setdefault(problem.label, ids), ids):
            raise ValueError(f"it selects other blocks for {problem.label}")
    return _time_all(problems)
