"""Real servers that test themselves, fall back, are switched off, or have several ranks or a draft."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from . import cases
from .test_servers import AT_MOST

WORDS = {"wrong": "differ from the reference", "uncompilable": "did not compile or run"}


def each(listed):
    return pytest.mark.parametrize("case", listed, ids=lambda case: case.name)


def running(table):
    return [row["part"] for row in table["parts"] if row["runs"] == "plugin"]


def gauges(text):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        (sample.labels["part"], int(sample.labels["rank"])): sample.value
        for sample in samples
        if "part" in sample.labels
    }


@each([*cases.RANKS, cases.MTP, *cases.SPOILED, *cases.DISABLED])
def test_it_is_as_close_to_transformers_as_stock_on_one_rank(errors, case):
    for ours, stock in zip(errors(case), errors(case.stock), strict=True):
        assert ours <= AT_MOST * stock


@each([*cases.PLAIN, *cases.RANKS])
def test_every_rank_tests_and_runs_every_part_and_has_its_gauges(recorded, case):
    record, parts = recorded(case), case.parts
    assert sorted(worker["rank"] for worker in record["status"]) == list(range(case.ranks))
    for worker in record["status"]:
        print(
            f"\n{case.name}, rank {worker['rank']}:",
            {test["part"]: test["seconds"] for test in worker["self_tests"]},
        )
        assert running(worker) == parts
        assert {test["part"] for test in worker["self_tests"] if test["verdict"] == "passed"} == {*parts} - {
            "swiglu"
        }
        assert worker["gpu"].startswith("NVIDIA")
    expected = {(part, rank): part in parts for part in {*parts, "gate"} for rank in range(case.ranks)}
    assert {key: value for text in record["gauge_files"] for key, value in gauges(text).items()} == expected
    assert gauges(record["gauges_served"]) == (expected if case.engine == "sglang" else {})


@each(cases.SPOILED)
def test_kernels_that_fail_leave_the_server_on_its_own_code(recorded, case):
    record = recorded(case)
    (worker,) = record["status"]
    assert running(worker) == ["swiglu", "experts"]
    for row in (row for row in worker["parts"] if row["part"] in cases.SPOILED_PARTS):
        assert row["detail"].startswith("its self-test failed")
        assert WORDS[cases.SPOILED_PARTS[row["part"]]] in row["detail"]
        assert row["detail"] in record["log"]


@each(cases.SPOILED_AND_NAMED)
def test_a_named_part_that_fails_stops_the_start(recorded, case):
    record, part = recorded(case), case.variant.removeprefix("spoiled-")
    assert not record["started"]
    assert f"cannot install {part}, which was asked for by name" in record["log"]
    assert WORDS[cases.SPOILED_PARTS[part]] in record["log"]


@each(cases.ODD_RANK)
def test_a_rank_without_the_plugin_stops_the_start(recorded, case):
    record = recorded(case)
    assert not record["started"]
    assert "heard nothing from rank 1" in record["log"]


@each(cases.DISABLED)
def test_the_variable_alone_brings_back_stock_kernels_and_keeps_the_guard(recorded, case):
    record = recorded(case)
    (worker,) = record["status"]
    assert {
        (row["runs"], row["detail"]) for row in worker["parts"] if row["part"] not in ("swiglu", "probe")
    } == {("engine", "switched off by MINIMAX_PLUGIN_DISABLE")}
    assert gauges(*record["gauge_files"]) == {(part, 0): part == "swiglu" for part in cases.EVERY_PART}


def test_an_mtp_draft_serves_and_has_its_own_rows(recorded):
    record = recorded(cases.MTP)
    (worker,) = record["status"]
    (draft,) = worker["drafts"]
    assert running(worker) == running(draft) == cases.MTP.parts
    assert (worker["parts"][0]["layers"], draft["parts"][0]["layers"]) == ("1-2", "0")
    assert record["counters"]["spec_decode_num_draft_tokens"] > 0
