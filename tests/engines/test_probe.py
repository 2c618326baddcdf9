"""The probe against an expert's weights: every fault stops the start, and a right kernel never does."""

import logging
import math
import random

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from minimax_plugin import SwigluParams
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.swiglu_guard import guard, probe

from .simulated_experts import CPU, FAULTS, M3, RIGHT, ROUNDINGS, activation, kernel, weights

FORMATS = {
    "bf16": ("none", (math.inf, math.inf)),
    "fp8": ("group", (math.inf, math.inf)),
    "nvfp4, calibrated": ("static fp4", (30.0, 56.0)),
    "nvfp4, scales of 1": ("static fp4", (2688.0, 2688.0)),
}
"""How the activations are rounded, and where static scales saturate."""
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start(expert, run, params=M3, dtype=torch.bfloat16):
    """The probe's row of the table, after a worker's start with this one layer."""
    sample = guard.Sample(probe.reference(expert, params, dtype))
    static = expert.largest_input < math.inf
    experts = guard.Kernel(run, len(expert.down), dtype, CPU, sample, static, large_batch=probe.TOKENS)
    report = Report(Engine("Pytest", "pytest", ()), Choice(), "m3")
    guard.examine([guard.Layer(3, "Some", params, "", experts)], report, False, logging.getLogger("test"))
    return report.rows()[-1]


def in_format(expert, name):
    rounding, (largest_input, largest_activation) = FORMATS[name]
    return expert._replace(largest_input=largest_input, largest_activation=largest_activation), rounding


def with_outliers(expert, seed):
    """A few input channels, output channels and single weights are tens of times the others."""
    generator = torch.Generator().manual_seed(seed)

    def factors(shape, share, size):
        return torch.where(torch.rand(shape, generator=generator) < share, size, 1.0)

    inputs, outputs = factors(len(expert.down), 0.01, 20.0), factors((len(expert.down), 1), 0.01, 50.0)
    gate, up, down = (each * factors(each.shape, 0.001, 30.0) for each in expert[:3])
    return expert._replace(gate=gate * inputs, up=up * inputs, down=down * outputs)


@pytest.fixture(scope="module")
def trained():
    """The MLP of a layer of a trained model, as one of four ranks would hold it."""
    file = safe_open(hf_hub_download(TRAINED, "model.safetensors"), "pt")

    def mlp(layer):
        gate, up, down = (
            file.get_tensor(f"model.layers.{layer}.mlp.{name}_proj.weight").float()
            for name in ("gate", "up", "down")
        )
        return probe.Expert(gate[:384], up[:384], down[:, :384])

    return mlp


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", FORMATS)
def test_each_fault_stops_the_start(name, fault):
    expert, rounding = in_format(weights(2048, 384), name)
    with pytest.raises(PluginError, match="its output shows"):
        start(expert, kernel(expert, FAULTS[fault], rounding))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("plain SiLU", "plain SiLU"),
        ("alpha of 1", "a wrong alpha"),
        ("clamp of 10", "a wrong or missing clamp"),
        ("beta of 0.5", "a wrong beta"),
        ("up times 1.3", "a wrong scale on up"),
        ("interleaved", "gate and up taken for interleaved"),
        ("swapped", "gate and up swapped"),
    ],
)
def test_the_error_names_the_fault(fault, words):
    expert = weights(512, 256)
    with pytest.raises(PluginError, match=f"its output shows {words}"):
        start(expert, kernel(expert, FAULTS[fault]))


@pytest.mark.parametrize("factor", [0.5, 1.3, -1.0])
def test_a_wrong_scale_on_the_output_stops_the_start(factor):
    expert = weights(512, 256)
    with pytest.raises(PluginError, match=r"a wrong scale on the output|unrelated"):
        start(expert, kernel(expert._replace(down=factor * expert.down), RIGHT))


@pytest.mark.parametrize("name", FORMATS)
def test_a_right_kernel_is_confirmed_for_many_seeds(name):
    for seed in range(25):
        expert, rounding = in_format(weights(512, 384, seed=seed), name)
        assert start(expert, kernel(expert, RIGHT, rounding)).runs == "confirmed", seed


@pytest.mark.parametrize("name", FORMATS)
def test_weights_with_outliers(name):
    for seed in range(8):
        expert, rounding = in_format(with_outliers(weights(1024, 384, spread=0.5, seed=seed), seed), name)
        assert start(expert, kernel(expert, RIGHT, rounding)).runs != "wrong", seed
        for fault in ("plain SiLU", "alpha of 1", "swapped"):
            with pytest.raises(PluginError):
                start(expert, kernel(expert, FAULTS[fault], rounding))


@pytest.mark.network
@pytest.mark.parametrize("name", FORMATS)
def test_a_trained_models_weights(trained, name):
    for layer in range(30):
        expert, rounding = in_format(trained(layer), name)
        assert start(expert, kernel(expert, RIGHT, rounding)).runs == "confirmed", layer
        for fault in FAULTS.values() if layer in (0, 11, 29) else ():
            with pytest.raises(PluginError):
                start(expert, kernel(expert, fault, rounding))


def test_a_right_kernel_is_never_stopped_whatever_its_values_weights_and_scales():
    draw = random.Random(0)
    for seed in range(200):
        values = (
            draw.choice([1, 1.702, 4]),
            draw.choice([1, 1, 0, 0.01, -2]),
            draw.choice([2, 7, 100, math.inf]),
        )
        gain, rounding = 2 ** draw.uniform(-12, 6), draw.choice(list(ROUNDINGS))
        limits = (2 ** draw.uniform(0, 12), 2 ** draw.uniform(0, 12))
        expert = weights(
            gains=(gain, gain * 2 ** draw.uniform(-4, 4)),
            spread=draw.choice([0, 1, 2]),
            largest=limits if "static" in rounding else (math.inf, math.inf),
            seed=seed,
        )
        dtype = draw.choice([torch.bfloat16, torch.float16])
        row = start(expert, kernel(expert, activation(*values), rounding), SwigluParams(*values), dtype)
        assert row.runs != "wrong", seed


@pytest.mark.parametrize("fill", [0.0, float("nan")])
def test_weights_that_can_show_nothing_are_inconclusive(fill):
    expert = probe.Expert(*(each.fill_(fill) for each in weights()[:3]))
    row = start(expert, kernel(expert, RIGHT))
    assert (row.runs, "no finite output other than zero" in row.detail) == ("inconclusive", True)


def test_an_unrelated_output_is_a_fault_only_if_the_tokens_surely_reached_the_expert():
    known = probe.reference(weights(), M3, torch.bfloat16)
    measured = probe.measure(kernel(weights(seed=1), RIGHT), known, CPU, probe.SMALL_BATCH)
    assert [probe.judge(known, measured, sure).verdict for sure in (True, False)] == ["wrong", "inconclusive"]


def test_the_engines_random_state_is_left_alone():
    expert, before = weights(), torch.get_rng_state()
    start(expert, kernel(expert, RIGHT))
    assert torch.equal(torch.get_rng_state(), before)
