"""What the guard makes of the probe: which batches it runs, what stops a start, and what the table says."""

import logging

import pytest
import torch

from minimax_plugin.engines.core import options
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.swiglu_guard import advice, guard, probe

from .simulated_experts import CPU, M3, RIGHT, SILU, kernel, weights

HIDDEN, EXPERT = 128, weights()
SAMPLE = guard.Sample(probe.reference(EXPERT, M3, torch.bfloat16), fingerprint=[])


def experts(act, rounding="none"):
    return kernel(EXPERT, act, rounding)


def layer(number, run, sample=SAMPLE):
    return guard.Layer(
        number, "Some", M3, "Pass --this.", guard.Kernel(run, HIDDEN, torch.bfloat16, CPU, sample)
    )


def examine(*layers, override=False):
    report = Report(Engine("Pytest", "pytest", ()), options.Choice(), "m3")
    guard.examine(layers, report, override, logging.getLogger("test"))
    return [(row.runs, row.layers, row.detail) for row in report.rows() if row.part == "probe"]


def test_one_wrong_layer_stops_the_start():
    words = r"layer 4, on Some, .* plain SiLU.* Pass --this\. .* MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU=1"
    with pytest.raises(PluginError, match=words):
        examine(layer(3, experts(RIGHT)), layer(4, experts(SILU)))


def by_batch(small, large, first_large=128):
    return lambda tokens: (large if len(tokens) >= first_large else small)(tokens)


@pytest.mark.parametrize("first_large", [17, 128, 1024])
def test_a_kernel_that_only_large_batches_take_is_probed(first_large):
    with pytest.raises(PluginError, match="in a batch of 1,024 tokens, its output shows plain SiLU"):
        examine(layer(3, by_batch(experts(RIGHT), experts(SILU), first_large)))


def test_either_batch_can_spoil_the_verdict():
    right, wrong, raising = experts(RIGHT), experts(SILU), lambda tokens: tokens @ tokens[0, :3]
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
    seen, right = set(), experts(RIGHT, "batch")

    def run(tokens, routing):
        seen.add(len(tokens))
        return right(tokens)

    shape = guard.Shape(HIDDEN, torch.bfloat16, 2, 1, [0], limit)
    local = guard.kernel(torch.nn.Module(), run, shape, CPU, SAMPLE)
    assert examine(guard.Layer(3, "Some", M3, "", local))[0][0] == "confirmed"
    assert seen == batches


def test_the_override_is_loud_and_stays_in_the_table(caplog):
    rows = examine(layer(3, experts(RIGHT)), layer(4, experts(SILU)), layer(5, experts(SILU)), override=True)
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


def test_every_layer_is_probed_and_the_time_is_logged(caplog):
    with caplog.at_level(logging.INFO):
        rows = examine(*(layer(number, experts(RIGHT)) for number in range(3, 60)))
    assert [row[:2] for row in rows] == [("confirmed", "3-59")]
    assert "s for the other layers" in caplog.text


def test_unreadable_weights_leave_the_rough_test():
    unread = guard.Sample(why_not="the weights cannot be read")
    ((verdict, _, detail),) = examine(layer(3, experts(RIGHT), unread))
    assert verdict == "inconclusive"
    assert detail == "Some: the weights cannot be read; beta is present, a clamp is present"
    with pytest.raises(PluginError, match="beta is dropped, the clamp is dropped"):
        examine(layer(3, experts(SILU), unread))


@pytest.mark.parametrize(
    ("local_ids", "sampled", "chosen"),
    [(range(9), 4, [4, 0, 1]), ([2, 3, 4, 5], None, [2, 3, 4]), ([8], 8, [8, 0, 1])],
)
def test_tokens_go_wholly_to_one_expert_of_this_rank(local_ids, sampled, chosen):
    shape, sample = guard.Shape(HIDDEN, torch.bfloat16, 9, 3, local_ids), guard.Sample(expert_id=sampled)
    choice = guard.kernel(torch.nn.Module(), lambda _, choice: choice, shape, CPU, sample).run(
        torch.ones(40, 1)
    )
    assert (choice.ids.tolist(), choice.weights.tolist()) == ([chosen] * 40, [[1, 0, 0]] * 40)
    assert choice.logits.shape == (40, 9)
    assert (choice.logits[0] > 0).nonzero().flatten().tolist() == chosen[:1]


def test_offloaded_weights_and_input_scales_are_noticed():
    module, shape = torch.nn.Module(), guard.Shape(HIDDEN, torch.bfloat16, 2, 1, range(2))
    module.w2_input_scale = None
    assert not guard.kernel(module, None, shape, CPU, SAMPLE).static_scales
    module.w2_input_scale = torch.nn.Parameter(torch.ones(2))
    assert guard.kernel(module, None, shape, CPU, SAMPLE).static_scales
    module.w2_weight = torch.nn.Parameter(torch.ones(2, 2, 2, device="meta"))
    assert guard.kernel(module, None, shape, CPU, SAMPLE) == guard.unprobed("the weights are offloaded")


def test_weights_that_were_replaced_are_not_compared_with_the_old_ones():
    module, shape = torch.nn.Module(), guard.Shape(HIDDEN, torch.bfloat16, 2, 1, range(2))
    module.w2_weight = torch.nn.Parameter(torch.ones(2, 2, 2))
    sample = guard.kernel(module, None, shape, CPU, SAMPLE).sample
    assert (sample.reference, "replaced the weights" in sample.why_not) == (None, True)


def test_the_advice_is_never_the_backend_that_failed():
    assert advice.advise("vllm", "fp8", "DeepGemmExperts") == "Pass --moe-backend triton."
    assert advice.advise("vllm", "fp8", "TritonExperts") == "Pass --moe-backend marlin."
    assert (
        advice.advise("sglang", "mxfp8", "deep_gemm", blackwell=True)
        == "Pass --moe-runner-backend flashinfer_trtllm."
    )
    assert "use vLLM" in advice.advise("sglang", "w4a8", "cutlass")
