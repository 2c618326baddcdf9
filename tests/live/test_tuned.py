"""What runs on a GPU other than Hopper: with no tuned file, with one from `tune`, and with parts named."""

from minimax_plugin import tuning

from . import cases, stand_in
from .test_servers import AT_MOST, OURS, late_kernels
from .test_start import each, running


@each(cases.ON_THE_STAND_IN)
def test_it_passes_smoke_and_is_as_close_to_transformers_as_stock(recorded, errors, case):
    record = recorded(case)
    others = {(row["verdict"], row["detail"]) for row in record["smoke"] if row["verdict"] != "passed"}
    assert others == {("skipped", "the model is not trained")}
    assert late_kernels(case, record) & OURS == set()
    for ours, stock in zip(errors(case), errors(case.stock), strict=True):
        assert ours <= AT_MOST * stock


@each(cases.UNTUNED)
def test_without_a_file_just_the_clear_winners_run(recorded, case):
    (worker,) = recorded(case)["status"]
    experts = ["experts"] if case.engine == "sglang" else []
    assert running(worker) == ["router", "swiglu", "indexer", "attention", *experts]
    assert {row["detail"] for row in worker["parts"] if row["runs"] == "engine"} == {tuning.UNTIMED}
    assert worker["tuning"]["file"] == "other.json" + tuning.SHIPPED_MARK


@each(cases.UNTUNED_AND_NAMED)
def test_named_parts_run_without_a_file(recorded, case):
    (worker,) = recorded(case)["status"]
    assert running(worker) == case.parts


@each(cases.TUNED)
def test_with_a_file_just_the_parts_that_won_run(recorded, case):
    record = recorded(case)
    (worker,), file = record["status"], record["tuned"]
    won = {key.split()[-1] for key, dtypes in file["parts"].items() if {"float32", "bfloat16"} & {*dtypes}}
    won |= {"experts" for sizes in file["experts"].values() if sizes["max_gemv_tokens"]}
    assert {*running(worker)} == {"swiglu", *won}
    assert worker["tuning"]["file"].endswith(tuning.file_name(stand_in.NAME))
    assert record["tune_exit_code"] == 0
