"""A caller's mistake with `topk`, the router or the activation gets an error or the right result."""

import pytest
import torch

import minimax_plugin
from minimax_plugin import GateRoutePlan, RoutePlan, SwigluParams, gate_route, reference, swiglu_oai, topk

from ..inputs import INF, seeded

M3 = SwigluParams(1.702, 1, 7)


@pytest.mark.parametrize("k", [4, 100])
@pytest.mark.parametrize("other", ["scores", "starts", "ends"])
def test_topk_refuses_an_out_that_overlaps_an_input(device, k, other):
    """After a call with the same shapes and strides, so that the launch is already cached."""
    memory = torch.zeros(2, 3, 128, dtype=torch.int32, device=device)
    inputs = {"scores": torch.ones(3, 128, device=device)}
    inputs[other] = memory[0].view(torch.float32) if other == "scores" else memory[0, :, k - 1]
    topk(k=k, out=memory[1, :, :k], **inputs)
    with pytest.raises(ValueError, match=f"out must not overlap {other}"):
        topk(k=k, out=memory[0, :, :k], **inputs)
    assert not memory[0].any()


def test_topk_takes_an_out_that_only_interleaves_with_its_scores(device):
    seeded(0)
    memory = torch.randn(3, 44, device=device)
    scores, out = memory[:, :40], memory[:, 40:].view(torch.int32)
    assert torch.equal(topk(scores, 4, out=out), reference.topk(scores, 4))


@pytest.mark.parametrize("other", ["hidden", "weight", "bias", "padding", "real_rows"])
def test_gate_route_refuses_logits_that_overlap_an_input(device, other):
    logits = torch.zeros(4, 4, device=device)
    inputs = {"hidden": logits.bfloat16(), "weight": logits.clone()}
    inputs[other] = {
        "hidden": logits.view(torch.bfloat16)[:, :4],
        "weight": logits,
        "bias": logits[3],
        "padding": logits.view(torch.bool)[:, 0],
        "real_rows": logits.view(torch.int32)[1, :1],
    }[other]
    plan = GateRoutePlan(2)
    plan.run(logits=logits.clone(), **inputs)
    with pytest.raises(ValueError, match=f"logits must not overlap {other}"):
        plan.run(logits=logits, **inputs)
    with pytest.raises(ValueError, match=f"logits must not overlap {other}"):
        gate_route(top_k=2, logits=logits, **inputs)


def test_the_reference_reads_its_inputs_before_it_writes_the_logits():
    seeded(0)
    hidden, weight, logits = torch.randn(3, 8).bfloat16(), torch.randn(16, 8), torch.randn(3, 16)
    expected = reference.gate_route(hidden, weight, 4, bias=logits[0].clone())
    torch.testing.assert_close(
        reference.gate_route(hidden, weight, 4, logits=logits, bias=logits[0]), expected
    )


@pytest.mark.parametrize("kind", [RoutePlan, GateRoutePlan])
@pytest.mark.parametrize("name", ["top_k", "scale", "routing"])
def test_a_plans_settings_cannot_be_reassigned(kind, name):
    plan = kind(2)
    with pytest.raises(AttributeError):
        setattr(plan, name, 4)
    assert plan.routing.top_k == 2


@pytest.mark.parametrize(
    ("operation", "change", "words"),
    [
        ("route", {"scoring_func": "tanh"}, "scoring_func must be one of"),
        ("route", {"top_k": 5}, "top_k must be between 1 and 4"),
        ("route", {"top_k": -1}, "top_k must be"),
        ("route", {"bias": torch.zeros(1)}, "bias must have shape"),
        ("route", {"padding": torch.tensor([True])}, "padding must have shape"),
        ("route", {"real_rows": torch.tensor([[0, 2]])}, "real_rows must"),
        ("route", {"logits": torch.zeros(3, 4), "real_rows": torch.tensor([1, 1])}, "real_rows must cut 3"),
        ("gate_route", {"top_k": 5}, "top_k must be between 1 and 4"),
        ("gate_route", {"logits": torch.zeros(3, 4)}, "logits must have shape"),
        ("topk", {"k": -1}, "k must be at least 1"),
        ("topk", {"starts": torch.tensor([1])}, "starts must have shape"),
        ("topk", {"ends": torch.tensor([1])}, "ends must have shape"),
        ("topk", {"out": torch.zeros(3, 2, 2, dtype=torch.int32)}, "out must have shape"),
        ("swiglu_oai", {"x": torch.zeros(2, 3)}, "x must end in an axis of even size"),
    ],
)
def test_the_reference_refuses_what_it_would_broadcast_or_cut(operation, change, words):
    valid = {
        "route": {"logits": torch.zeros(2, 4), "top_k": 2},
        "gate_route": {"hidden": torch.zeros(2, 8).bfloat16(), "weight": torch.zeros(4, 8), "top_k": 2},
        "topk": {"scores": torch.zeros(2, 4), "k": 2},
        "swiglu_oai": {"params": M3},
    }[operation]
    for module in (minimax_plugin, reference):
        with pytest.raises(ValueError, match=words):
            getattr(module, operation)(**valid | change)


def test_a_clamp_beyond_fp32_clamps_nothing(device):
    x = torch.tensor([30.0, -9, 50, -60], device=device)
    assert torch.equal(swiglu_oai(x, SwigluParams(1, 1, 1e39)), swiglu_oai(x, SwigluParams(1, 1, INF)))
