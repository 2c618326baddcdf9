"""Run with `-s` to see the figures. A server takes a minute or two; `record.py` starts many at once."""

import re
from pathlib import Path

import pytest

import minimax_plugin

from . import cases

AT_MOST = 1.5
"""Times the stock engine's error."""
FAULT_AT_LEAST = 3
LATE = {"vllm": r"during inference: (\w+)\.", "sglang": r"'(\w+)' device-loaded after serving started"}
"""How each engine reports a kernel that it compiled or loaded after it was ready."""
SOURCES = Path(minimax_plugin.__file__).with_name("kernels").rglob("*.py")
OURS = {name for file in SOURCES for name in re.findall(r"(?m)^def (\w+)", file.read_text())}


each_case = pytest.mark.parametrize("case", cases.COMPARED, ids=lambda case: case.name)


@each_case
def test_it_serves_with_every_part_in_place(recorded, case):
    record = recorded(case)
    others = {
        (check["verdict"], check["detail"]) for check in record["smoke"] if check["verdict"] != "passed"
    }
    assert others == {("skipped", "the model is not trained")}
    (worker,) = record["status"]
    running = [row["part"] for row in worker["parts"] if row["runs"] == "plugin"]
    assert running == [part for part in case.parts if (case, part) != (cases.FLASHINFER, "attention")]
    assert "minimax_plugin in" in record["log"]
    assert ("Capturing CUDA graphs" if case.engine == "vllm" else "cuda graph: True") in record["log"]
    counters = record["counters"]
    assert counters.get("prefix_cache_hits", counters.get("cached_tokens")) > 16_384
    if case.variant == "ngram":
        assert counters["spec_decode_num_draft_tokens"] > 0
    assert late_kernels(case, record) & OURS == set()


def late_kernels(case, record):
    return set(re.findall(LATE[case.engine], record["log"]))


@pytest.mark.parametrize("case", cases.PLAIN, ids=lambda case: case.name)
def test_a_late_compile_would_be_seen(recorded, case):
    """Neither engine warms every variant of its own kernel for the experts."""
    assert "fused_moe_kernel" in late_kernels(case, recorded(case))
    assert {"_route", "_block_select", "_attend_q_major_sm90", "_gate_gemm_sm90"} < OURS


@each_case
def test_it_is_as_close_to_transformers_as_stock(errors, recorded, case):
    for ours, stock in zip(errors(case), errors(case.stock), strict=True):
        assert ours <= AT_MOST * stock
    assert recorded(case.stock)["status"] == []


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (cases.FAULTY, "swapped_layout"),
        (cases.FAULTY, "wrong_blocks"),
        (cases.FAULTY, "lost_blocks"),
        (cases.NO_BETA, "text"),
    ],
)
def test_the_comparison_can_fail(recorded, judge, errors, case, fault):
    logprobs = recorded(case)[fault]
    error = judge("m3").prefill_errors(logprobs).mean().item()
    print(f"\n{case.name} {fault}: prefill {error:.4f}")
    assert error >= FAULT_AT_LEAST * errors(cases.FAULTY.stock)[0]


@pytest.mark.parametrize("engine", cases.ENGINES)
def test_tied_scores_give_the_same_answers_and_the_lowest_blocks(recorded, errors, engine):
    starts = [cases.Case(engine, "m3_tied", True, start) for start in "ab"]
    first, second = ([said["tokens"] for said in recorded(start)["tied"]] for start in starts)
    assert len(first) == cases.TIE_PROMPTS
    assert first == second
    for ours, rounding in zip(errors(starts[0]), errors(cases.Case(engine, "m3", False)), strict=True):
        assert ours <= AT_MOST * rounding
