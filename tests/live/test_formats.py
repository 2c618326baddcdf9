"""The published formats on the kernels that users get. Run with `-s` to see the figures."""

import re

from . import cases
from .test_activation import SHARE, each, probe_row

STANDARD_ERRORS = 3
RUN = 16
"""Neighbouring tokens' errors are correlated, so the standard error comes from means over this many."""


def runs_of(errors):
    return errors[: len(errors) // RUN * RUN].view(-1, RUN).mean(1)


@each(cases.PUBLISHED)
def test_it_passes_smoke_with_every_part_in_place(recorded, case):
    record = recorded(case)
    others = {
        (check["verdict"], check["detail"]) for check in record["smoke"] if check["verdict"] != "passed"
    }
    assert others == {("skipped", "the model is not trained")}
    (worker,) = record["status"]
    assert [row["part"] for row in worker["parts"] if row["runs"] == "plugin"] == case.parts


@each([case for case, backend in cases.PUBLISHED.items() if backend])
def test_the_probe_confirms_the_kernel_and_the_answers_show_no_fault(recorded, activations, case):
    row, shares = probe_row(recorded(case)), activations(case.checkpoint).shares(recorded(case))
    print(f"\n{case.name}: {row['detail']}; largest share of a fault {max(map(abs, shares.values())):.2f}")
    assert (row["runs"], row["layers"]) == ("confirmed", "1-2")
    assert row["detail"].lower().startswith(cases.PUBLISHED[case])
    assert max(map(abs, shares.values())) < SHARE


@each(cases.PUBLISHED)
def test_it_is_as_close_to_transformers_as_stock(recorded, judge, case):
    """Our mean error may exceed stock's only by what chance explains."""
    records, against = (recorded(case), recorded(case.stock)), judge(case.checkpoint)
    assert records[1]["status"] == []
    for name, errors_of in {
        "short prefill": against.short_errors,
        "long prefill": lambda record: against.prefill_errors(record["text"]),
        "decode": lambda record: against.decode_errors(record["continuations"]),
    }.items():
        ours, stock = (runs_of(errors_of(record)) for record in records)
        chance = (ours - stock).std() / len(ours) ** 0.5
        print(f"\n{case.name}, {name}: {ours.mean():.4f}, stock {stock.mean():.4f} (+-{chance:.4f})", end="")
        assert ours.mean() <= stock.mean() + STANDARD_ERRORS * chance


def test_nvfp4_on_a_marlin_that_loses_alpha_and_beta(recorded, activations):
    stock, ours = (activations("m3_nvfp4").shares(record) for record in map(recorded, cases.LOST))
    print(f"\nshare of the fault: {ours['no alpha or beta']:.2f}, stock {stock['no alpha or beta']:.2f}")
    assert stock["no alpha or beta"] > 1 - SHARE
    assert max(map(abs, ours.values())) < SHARE
    assert probe_row(recorded(cases.LOST[1]))["runs"] == "confirmed"


@each(cases.NVFP4_SABOTAGED)
def test_a_wrong_activation_stops_an_nvfp4_server(recorded, case):
    record = recorded(case)
    assert not record["started"]
    assert re.search(f"layer 1, on .*its output shows {cases.NVFP4_SABOTAGED[case]}", record["log"])


def test_m2_with_two_global_scales_is_repaired(recorded, judge):
    records = [recorded(case) for case in cases.UNEQUAL_SCALES]
    stock, ours = (judge("m2_nvfp4_unequal").short_errors(record).mean() for record in records)
    print(f"\nerror with two global scales: {ours:.4f}, stock {stock:.4f}")
    assert ours < stock / 2
    assert "now share one" in recorded(cases.UNEQUAL_SCALES[1])["log"]
