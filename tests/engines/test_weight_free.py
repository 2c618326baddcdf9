"""The rough test from outputs alone, on every kind of weight and rounding."""

import itertools
import random

import pytest
import torch

from minimax_plugin import SwigluParams
from minimax_plugin.engines.swiglu_guard import probe, weight_free

from .simulated_experts import CPU, M3, ROUNDINGS, SILU, activation, kernel, weights

INF = float("inf")


def experts(act, rounding="none", gains=(1.0, 1.0), spread=0.0, largest=(8.0, 56.0), seed=0):
    return kernel(weights(gains=gains, spread=spread, largest=largest, seed=seed), act, rounding)


def finding(run, params=M3, static=False, dtype=torch.bfloat16):
    return weight_free.judge(weight_free.measure(run, 128, dtype, CPU), params, static)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rounding", "gain"), list(itertools.product(["none", "token", "batch"], [0.5, 4.0]))
)
def test_right_shows_beta_and_a_clamp_and_silu_is_wrong(rounding, gain, dtype):
    right = finding(experts(activation(), rounding, (gain, gain)), dtype=dtype)
    if dtype == torch.bfloat16 or (rounding, gain) == ("none", 0.5):
        assert right.detail == "beta is present, a clamp is present"
    assert right.detail.startswith("beta is present")
    assert finding(experts(SILU, rounding, (gain, gain)), dtype=dtype).verdict == "wrong"


@pytest.mark.parametrize(
    ("act", "detail"),
    [
        (SILU, "beta is dropped, the clamp is dropped"),
        (activation(1.0, 0.0), "beta is dropped"),
        (activation(clamp=INF), "the clamp is dropped"),
        (activation(up_clamp=INF), "the clamp is dropped"),
    ],
)
def test_it_names_what_is_dropped(act, detail):
    assert finding(experts(act)) == probe.Finding("wrong", detail)


def test_a_beta_of_zero_is_a_value():
    params = SwigluParams(1.702, 0.0, 7.0)
    assert finding(experts(activation(beta=0.0)), params).detail == "no beta is added, a clamp is present"
    assert finding(experts(activation()), params) == probe.Finding("wrong", "a beta is added")


def test_it_claims_nothing_about_values_that_it_cannot_see():
    found = finding(experts(activation(1.0, 0.5, 3.0)))
    assert found == probe.Finding("inconclusive", "beta is present, a clamp is present")


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.parametrize("rounding", ["static fp8", "static fp4"])
def test_fixed_scales_pass_neither_for_a_clamp_nor_for_a_fault(rounding, told):
    for act in (activation(), activation(clamp=INF)):
        found = finding(experts(act, rounding), static=told)
        assert found.verdict == "inconclusive"
        assert found.detail.startswith("beta is present, the clamp is hidden by fixed activation scales")
    assert finding(experts(SILU, "static fp8"), static=told) == probe.Finding("wrong", "beta is dropped")


@pytest.mark.parametrize("fill", [0.0, 1.0, INF, float("nan")])
def test_an_output_that_ignores_the_input_confirms_nothing(fill):
    found = finding(lambda tokens: tokens.fill_(fill))
    assert found.verdict == "inconclusive"
    assert "is present" not in found.detail


def test_a_right_backend_is_never_wrong():
    draw = random.Random(0)
    for seed in range(300):
        params = SwigluParams(
            draw.choice([1, 1.702, 4]), draw.choice([1, 1, 1, 0, 0.01, -2]), draw.choice([2, 7, 100, INF])
        )
        gain, rounding = 2 ** draw.uniform(-30, 10), draw.choice(list(ROUNDINGS))
        run = experts(
            activation(params.alpha, params.beta, params.clamp),
            rounding,
            gains=(gain, gain * 2 ** draw.uniform(-6, 6)),
            spread=draw.choice([0, 1, 2]),
            largest=(2 ** draw.uniform(-4, 12), 2 ** draw.uniform(-4, 12)),
            seed=seed,
        )
        dtype = draw.choice([torch.bfloat16, torch.float16])
        assert finding(run, params, "static" in rounding, dtype).verdict != "wrong", seed
