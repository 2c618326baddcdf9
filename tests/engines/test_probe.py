"""The probe and the guard, on experts written in torch with every kind of weight and rounding."""

import itertools
import logging
import random

import pytest
import torch

from minimax_plugin import SwigluParams
from minimax_plugin.engines.core import options
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.swiglu_guard import advice, guard, probe

M3, HIDDEN, WIDTH, CPU = SwigluParams(1.702, 1.0, 7.0), 128, 256, torch.device("cpu")
INF = float("inf")


def activation(alpha=1.702, beta=1.0, clamp=7.0, up_clamp=None):
    def act(gate, up):
        gate, limit = gate.clamp(max=clamp), up_clamp or clamp
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)

    return act


SILU = activation(1.0, 0.0, INF)


def fp8(x, scale):
    scale = torch.as_tensor(scale).clamp(min=1e-12)
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def fp4(x, scale):
    """NVFP4: an fp8 scale for each 16 values, under one fixed scale."""
    groups, levels = x.unflatten(1, (-1, 16)), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = fp8(groups.abs().amax(2, keepdim=True) / 6, scale)
    nearest = torch.bucketize((groups / scales).nan_to_num().abs(), (levels[1:] + levels[:-1]) / 2)
    return (levels[nearest] * groups.sign() * scales).flatten(1)


ROUNDINGS = {
    "none": lambda x, largest: x,
    "token": lambda x, largest: fp8(x, x.abs().amax(1, keepdim=True) / 448),
    "batch": lambda x, largest: fp8(x, x.abs().amax() / 448),
    "static fp8": lambda x, largest: fp8(x, largest / 448),
    "static fp4": lambda x, largest: fp4(x, largest / 448 / 6),
}


def experts(act, rounding="none", gains=(1.0, 1.0), spread=0.0, largest=(8.0, 56.0), seed=0):
    generator, rounded = torch.Generator().manual_seed(seed), ROUNDINGS[rounding]
    gate, up, down = torch.randn(3, WIDTH, HIDDEN, generator=generator) / HIDDEN**0.5
    uneven = (spread * torch.randn(2, WIDTH, 1, generator=generator)).exp()
    gate, up = gate * gains[0] * uneven[0], up * gains[1] * uneven[1]

    def run(tokens):
        x, dtype = rounded(tokens.float(), largest[0]), tokens.dtype
        inner = act((x @ gate.T).to(dtype).float(), (x @ up.T).to(dtype).float()).to(dtype)
        return tokens.copy_(rounded(inner.float(), largest[1]) @ down)

    return run


def finding(run, params=M3, static=False, dtype=torch.bfloat16):
    return probe.judge(probe.measure(run, HIDDEN, dtype, CPU), params, static)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("rounding", "gain"), list(itertools.product(["none", "token", "batch"], [0.5, 4.0]))
)
def test_right_is_confirmed_and_silu_is_wrong(rounding, gain, dtype):
    right = finding(experts(activation(), rounding, (gain, gain)), dtype=dtype)
    if dtype == torch.bfloat16 or (rounding, gain) == ("none", 0.5):
        assert right.verdict == "confirmed"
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
    assert finding(experts(activation(beta=0.0)), params).verdict == "confirmed"
    assert finding(experts(activation()), params) == probe.Finding("wrong", "a beta is added")


def test_it_claims_nothing_about_values_that_it_cannot_see():
    found = finding(experts(activation(1.0, 0.5, 3.0)))
    assert found.detail == "beta is present, a clamp is present; alpha and the exact values are unseen"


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


def layer(number, run):
    return guard.Layer(
        number, "Some", M3, "Pass --this.", guard.Local(run, HIDDEN, torch.bfloat16, CPU, False)
    )


def examine(*layers, override=False):
    report = Report(Engine("Pytest", "pytest", ()), options.Choice(), "m3")
    guard.examine(layers, report, override, logging.getLogger("test"))
    return [(row.runs, row.layers, row.detail) for row in report.rows() if row.part == "probe"]


def test_one_wrong_layer_stops_the_start():
    words = r"layer 4, on Some, .* beta is dropped.* Pass --this\. .* MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU=1"
    with pytest.raises(PluginError, match=words):
        examine(layer(3, experts(activation())), layer(4, experts(SILU)))


def by_batch(small, large, first_large=128):
    return lambda tokens: (large if len(tokens) >= first_large else small)(tokens)


@pytest.mark.parametrize("first_large", [17, 128, 1024])
def test_a_kernel_that_only_large_batches_take_is_probed(first_large):
    with pytest.raises(
        PluginError, match="in a batch of 1,024 tokens, beta is dropped, the clamp is dropped"
    ):
        examine(layer(3, by_batch(experts(activation()), experts(SILU), first_large)))


def test_either_batch_can_spoil_the_verdict():
    right, wrong, raising = experts(activation()), experts(SILU), lambda tokens: tokens @ tokens[0, :3]
    pairs = ((wrong, right), (raising, wrong), (raising, right), (right, raising))
    rows = examine(*(layer(at, by_batch(*pair)) for at, pair in enumerate(pairs)), override=True)
    assert [(verdict, "1,024" in detail) for verdict, _, detail in rows] == [
        ("wrong", False),
        ("wrong", True),
        ("inconclusive", False),
        ("inconclusive", True),
    ]


@pytest.mark.parametrize(("limit", "batches"), [(8192, {16, 1024}), (200, {16, 200}), (16, {16})])
def test_no_batch_is_larger_than_the_engine_allows(limit, batches):
    seen, right = set(), experts(activation(), "batch")

    def run(tokens, routing):
        seen.add(len(tokens))
        return right(tokens)

    local = guard.local(torch.nn.Module(), run, guard.Shape(HIDDEN, torch.bfloat16, 2, 1, [0], limit), CPU)
    assert examine(guard.Layer(3, "Some", M3, "", local))[0][0] == "confirmed"
    assert seen == batches


def test_the_override_is_loud_and_stays_in_the_table(caplog):
    rows = examine(
        layer(3, experts(activation())), layer(4, experts(SILU)), layer(5, experts(SILU)), override=True
    )
    assert [row[:2] for row in rows] == [("confirmed", "3"), ("wrong", "4-5")]
    (loud,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "GIVES WRONG ANSWERS" in loud.message


def test_the_override_takes_no_typing_mistake(monkeypatch):
    assert not options.allows_wrong_swiglu()
    monkeypatch.setenv(options.OVERRIDE_VARIABLE, "ja")
    with pytest.raises(ValueError, match="must be 1 or 0"):
        options.allows_wrong_swiglu()


def test_a_backend_that_raises_is_not_refused(caplog):
    rows = examine(layer(3, lambda tokens: tokens @ tokens))
    assert rows == [("inconclusive", "3", "Some: not probed, because the backend raised RuntimeError")]
    assert "Traceback" in caplog.text


def test_layers_past_the_time_limit_are_said_to_be_unprobed(monkeypatch):
    monkeypatch.setattr(guard, "SECONDS", 0)
    rows = examine(*(layer(number, experts(activation())) for number in range(4)))
    assert [row[:2] for row in rows] == [("confirmed", "0-1"), ("inconclusive", "2-3")]


@pytest.mark.parametrize(
    ("held", "chosen"), [(range(9), [6, 7, 8]), ([2, 3, 4, 5], [3, 4, 5]), ([0], [7, 8, 0])]
)
def test_tokens_go_to_experts_on_this_rank(held, chosen):
    shape = guard.Shape(HIDDEN, torch.bfloat16, 9, 3, held)
    routing = guard.local(torch.nn.Module(), lambda _, routing: routing, shape, CPU).run(torch.ones(40, 1))
    assert routing.ids.tolist() == [chosen] * 40
    assert (routing.weights.shape, routing.logits.shape) == ((40, 3), (40, 9))
    assert (routing.logits[0] > 0).nonzero().flatten().tolist() == sorted(chosen)


def test_offloaded_weights_and_input_scales_are_noticed():
    module, shape = torch.nn.Module(), guard.Shape(HIDDEN, torch.bfloat16, 2, 1, range(2))
    module.w2_input_scale = None
    assert not guard.local(module, None, shape, CPU).static_scales
    module.w2_input_scale = torch.nn.Parameter(torch.ones(2))
    assert guard.local(module, None, shape, CPU).static_scales
    module.w2_weight = torch.nn.Parameter(torch.ones(2, 2, 2, device="meta"))
    assert guard.local(module, None, shape, CPU) == guard.unprobed("the weights are offloaded")


def test_the_advice_is_never_the_backend_that_failed():
    assert advice.advise("vllm", "fp8", "DeepGemmExperts") == "Pass --moe-backend triton."
    assert advice.advise("vllm", "fp8", "TritonExperts") == "Pass --moe-backend marlin."
    assert (
        advice.advise("sglang", "mxfp8", "deep_gemm", blackwell=True)
        == "Pass --moe-runner-backend flashinfer_trtllm."
    )
    assert "use vLLM" in advice.advise("sglang", "w4a8", "cutlass")
