"""The tiny M3's experts in each format, right and sabotaged. Run with `-s` to see the figures."""

import functools
import re

import pytest

from minimax_plugin.engines.swiglu_guard.guard import OUR_BACKEND

from . import cases

AT_MOST = {"m3_bf16": 1.5, "m3_int4": 1.5, "m3_fp8": 2.5}
"""Times the error of stock vLLM in bf16. FP8 also rounds the experts' inputs; the reference does not."""
SHARE = 0.25
BACKENDS = {"m3_bf16": "triton", "m3_fp8": "triton", "m3_int4": "marlin"}
NOISE_FLOOR = cases.Case("vllm", "m3_bf16", False)


def each(listed):
    return pytest.mark.parametrize("case", listed, ids=lambda case: case.name)


@pytest.fixture(scope="module")
def judged(recorded, activations):
    @functools.cache
    def of(case):
        record = recorded(case)
        judge = activations(case.checkpoint)
        errors, shares = judge.errors(record), judge.shares(record)
        shown = ", ".join(f"{fault} {share:.2f}" for fault, share in shares.items())
        print(f"\n{case.name}: prefill {errors[0]:.4f}, decode {errors[1]:.4f}; {shown}")
        return errors, shares

    return of


def probe_row(record):
    """That of the engine's kernel."""
    (worker,) = record["status"]
    rows = (row for row in worker["parts"] if row["part"] == "probe")
    (row,) = [row for row in rows if not row["detail"].startswith(OUR_BACKEND)]
    return row


@each(cases.GUARDED)
def test_the_probe_confirms_a_right_backend(recorded, case):
    row = probe_row(recorded(case))
    assert (row["runs"], row["layers"]) == ("confirmed", "1-2")
    assert row["detail"].lower().startswith(BACKENDS[case.checkpoint])


@each(cases.GUARDED)
def test_it_matches_the_reference(judged, case):
    errors, shares = judged(case)
    assert max(map(abs, shares.values())) < SHARE
    for ours, rounding in zip(errors, judged(NOISE_FLOOR)[0], strict=True):
        assert ours <= AT_MOST[case.checkpoint] * rounding


@each(cases.SABOTAGED)
def test_plain_silu_stops_the_start(recorded, case):
    record = recorded(case)
    assert not record["started"]
    named = rf"layer 1, on {BACKENDS[case.checkpoint]}.*its output shows plain SiLU\. .*--moe-"
    assert re.search(named, record["log"], re.IGNORECASE)


@each(cases.STATIC)
def test_static_activation_scales_do_not_hide_the_clamp(recorded, case):
    assert probe_row(recorded(case))["runs"] == "confirmed"


def test_plain_silu_is_caught_behind_fixed_scales(recorded):
    record = recorded(cases.STATIC_SABOTAGED)
    assert (record["started"], "shows plain SiLU. Pass --moe-backend" in record["log"]) == (False, True)


def test_quantised_dummy_weights_start(recorded):
    assert probe_row(recorded(cases.DUMMY))["runs"] in ("confirmed", "inconclusive")


@each(cases.OVERRIDDEN)
def test_the_override_starts_it_loudly_and_the_comparison_sees_the_fault(recorded, judged, case):
    assert probe_row(recorded(case))["runs"] == "wrong"
    assert "THIS SERVER GIVES WRONG ANSWERS" in recorded(case)["log"]
    assert judged(case)[1]["plain SiLU"] > 1 - SHARE


def test_stock_sglang_serves_int4_with_plain_silu(judged):
    assert judged(cases.Case("sglang", "m3_int4", False))[1]["plain SiLU"] > 1 - SHARE
