"""Every layer of a step gets what its own call would have given."""

import gc
import weakref

import pytest
import torch

from minimax_plugin import Requests
from minimax_plugin.ops.sparse_attention import scale_arguments, step_plan
from minimax_plugin.runtime.op import Op, Program
from minimax_plugin.runtime.step import MAX_STEPS, Phase, StepPlan, StepPlans, View

from ..attention_inputs import make_attention
from ..inputs import FP8, seeded


def requests_of(batch, which=slice(None)):
    first, last = range(len(batch.seq_lens))[which][0], range(len(batch.seq_lens))[which][-1]
    starts = batch.query_start[first : last + 2]
    return Requests(batch.block_table[which], batch.seq_lens[which], starts - starts[0])


@pytest.fixture
def doubling():
    """A plan whose work is a torch operation, and the tensors that it was prepared for."""
    prepared = []

    def prepare(settings, requests, x, out):
        prepared.append(x.shape)
        return Program(lambda call: call["out"].copy_(call["x"] * call["factor"]))

    requests = requests_of(make_attention([(1, 1)], "cpu"))
    phases = [Phase(requests, None, rows=rows) for rows in (slice(1), slice(1, 3))]
    return StepPlan(Op(prepare, writes=("out",)), phases, per_token=("x", "out")), prepared


def test_torch_operations_run_in_every_layer_with_its_own_scalars(doubling):
    plan, prepared = doubling
    for factor in (2.0, 3.0, 4.0):
        x, out = torch.rand(4, 4), torch.zeros(4, 4)
        plan.run({"x": x, "out": out}, {"factor": factor})
        assert torch.equal(out, torch.cat([x[:3] * factor, torch.zeros(1, 4)]))
    assert prepared == [(1, 4), (2, 4)]


@pytest.mark.parametrize(
    "other",
    [torch.ones(3, 4), torch.ones(4, 4).int(), torch.ones(17)[1:].view(4, 4), torch.ones(4, 4).T],
    ids=["shape", "dtype", "unaligned", "strided"],
)
def test_a_layer_with_other_tensors_is_bound_anew(doubling, other):
    plan, _ = doubling
    for x in (torch.ones(4, 4), other):
        plan.run({"x": x, "out": (out := torch.zeros(4, 4))}, {"factor": 2})
        assert (out[:3] == 2).all()
    assert len(plan._layers) == 2


def test_a_view_that_computes_is_refused(doubling):
    plan, _ = doubling
    views = {"x": View("x", lambda x: x + 1), "out": View("out", lambda out: out)}
    with pytest.raises(ValueError, match="x must be a view"):
        StepPlan(plan._op, plan._phases, ("x", "out"), views).run({"x": torch.ones(4), "out": torch.ones(4)})


def test_a_plan_holds_nothing_of_a_layer(doubling):
    layer = {"x": torch.ones(4, 4), "out": torch.ones(4, 4)}
    doubling[0].run(layer, {"factor": 2})
    held = [weakref.ref(tensor) for tensor in layer.values()]
    del layer
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_plans_are_found_by_identity_and_kept_for_a_few_steps():
    plans, step, table = StepPlans(lambda *shared: list(shared)), object(), torch.zeros(4)
    first = plans.get(step, table, 1)
    assert plans.get(step, table, 1) is first
    for other in ((object(), table, 1), (step, table.clone(), 1), (step, table, 2)):
        assert plans.get(*other) is not first
    held = weakref.ref(table)
    del table, first, other
    assert held() is not None
    for _ in range(MAX_STEPS):
        plans.get(object())
    assert held() is None


def test_the_attention_of_a_mixed_step_in_layers_whose_fp8_scales_differ(device):
    seeded(0)
    step = make_attention([(1, 300), (1, 200), (20, 200)], device, cache=FP8, group=2)
    phases = [(requests_of(step, slice(2)), slice(2)), (requests_of(step, slice(2, 3)), slice(2, 22))]
    plan = step_plan(phases, step.ids, None)
    for k_scale, v_scale in ((1.0, 1.0), (0.5, 2.0), (0.25, 3.0)):
        layer = step.but(query=torch.randn_like(step.query), value_pages=step.value_pages.clone())
        tensors = {name: getattr(layer, name) for name in ("query", "key_pages", "value_pages")}
        plan.run(
            {**tensors, "out": (out := torch.empty_like(step.query))}, scale_arguments(0.1, k_scale, v_scale)
        )
        for requests, rows in phases:
            alone = layer.but(
                query=layer.query[rows],
                ids=layer.ids[rows],
                block_table=requests.block_table,
                seq_lens=requests.seq_lens,
                query_start=requests.query_start,
            )
            assert torch.equal(out[rows], alone.result(scale=0.1, k_scale=k_scale, v_scale=v_scale))
    assert len(plan._layers) == 1
