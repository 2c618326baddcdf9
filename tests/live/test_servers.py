"""Run with `-s` to see the figures. A server takes a minute or two; `record.py` starts many at once."""

import pytest

from . import cases

AT_MOST = 1.5
"""Times the stock engine's error."""
FAULT_AT_LEAST = 3
KERNELS = ("_route", "_block_scores", "_block_scores_sm90", "_block_select")
KERNELS += ("_attend_by_tile", "_attend_by_block", "_attend_merge", "_attend_plan", "_attend_by_tile_sm90")
KERNELS += ("_attend_by_token_sm90", "_attend_merge_splits", "_gate", "_gate_sm90", "_gate_route")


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
    assert late_kernels(record["log"]) == []


def late_kernels(log):
    """Those of ours that an engine reported compiling or loading after it was ready."""
    reports = ("during inference: {}.", "'{}' device-loaded after serving started")
    return [kernel for kernel in KERNELS if any(report.format(kernel) in log for report in reports)]


@pytest.mark.parametrize("case", cases.UNWARMED, ids=lambda case: case.name)
def test_a_late_compile_would_be_seen(recorded, case):
    assert late_kernels(recorded(case)["log"])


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
    error = judge("m3").prefill_error(logprobs)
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
