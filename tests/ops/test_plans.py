"""A plan gives what one call gives, whatever changes between its runs."""

import gc
import weakref

import pytest
import torch

from minimax_plugin import (
    Layout,
    Requests,
    RoutePlan,
    SelectBlocksPlan,
    SwigluParams,
    reference,
    route,
    swiglu_oai,
    topk,
)
from minimax_plugin.common.settings import Selection
from minimax_plugin.ops.select_blocks import step_plan
from minimax_plugin.runtime.op import MAX_PROGRAMS, BoundedCache

from ..inputs import make_batch, seeded, small_integers


def plan_for(batch, layout=Layout.TOKEN_MAJOR, **bounds):
    requests = Requests(batch.block_table, batch.seq_lens, batch.query_start, **bounds)
    return SelectBlocksPlan(requests, layout=layout, top_k=3)


def placed(tensor, how):
    """The same values in other memory."""
    if how == "unaligned":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    if how == "strided":
        return torch.stack([tensor, tensor], -1)[..., 1]
    return tensor.clone()


PLACES = ("fresh", "fresh", "unaligned", "unaligned", "strided", "fresh")


@pytest.mark.parametrize("layout", Layout)
def test_layers_share_a_plan_and_each_step_has_its_own(device, layout):
    seeded(0)
    for requests in ([(1, 700), (40, 600)], [(1, 701), (1, 601)], [(1, 400), (1, 500)]):
        step = make_batch(requests, device, heads=2, room=8)
        plan = plan_for(step, layout, max_query_len=requests[1][0])
        for _ in range(2):
            query, keys = (small_integers(*each.shape).to(each) for each in (step.query, step.key_pages))
            ids, layer = plan.run(query, keys), step.but(query=query, key_pages=keys)
            assert ids.layout is layout
            assert torch.equal(ids.view(Layout.TOKEN_MAJOR), layer.ids(top_k=3))
            assert torch.equal(ids.view(Layout.TOKEN_MAJOR), layer.expected(top_k=3))


@pytest.mark.parametrize("new", [1, 70])
def test_alignment_and_strides_may_change_between_runs(kernel_device, new):
    seeded(0)
    batch = make_batch([(new, 600)], kernel_device)
    plan, expected = plan_for(batch), batch.expected(top_k=3)
    for how in PLACES:
        out = placed(torch.zeros_like(expected), how)
        plan.run(placed(batch.query, how), placed(batch.key_pages, how), out=out)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("new", [1, 70])
def test_each_layer_of_a_mixed_step_gets_its_own_ids(device, new):
    seeded(0)
    for length in (600, 900):
        step = make_batch([(1, 500), (new, length)], device)
        table, lengths, starts = step.block_table, step.seq_lens, step.query_start
        phases = [
            (Requests(table[:1], lengths[:1], starts[:2], max_query_len=1), slice(1)),
            (Requests(table[1:], lengths[1:], starts[1:] - 1), slice(1, 1 + new)),
        ]
        out = torch.empty_like(step.expected(top_k=3))
        plan = step_plan(phases, Selection(3, 0, 1), out, None)
        for how in PLACES[: 6 if device == "cuda" else 2]:
            query, keys = (
                placed(small_integers(*each.shape).to(each), how) for each in (step.query, step.key_pages)
            )
            plan.run({"query": query, "key_pages": keys})
            assert torch.equal(out, step.but(query=query, key_pages=keys).expected(top_k=3))


def test_the_other_operations_follow_alignment_and_strides(kernel_device):
    seeded(0)
    plan, params = RoutePlan(4, scale=2.0), SwigluParams(1.702, 1, 7)
    for how in PLACES:
        scores, bias = (placed(torch.randn(shape, device=kernel_device), how) for shape in ((2, 128), (128,)))
        weights, ids = plan.run(scores, bias=bias)
        assert torch.equal(ids, reference.route(scores, 4, bias=bias)[1])
        assert torch.equal(weights, route(scores.clone(), 4, bias=bias.clone(), scale=2.0)[0])
        for k in (3, 65):
            assert torch.equal(topk(scores, k), reference.topk(scores, k))
        torch.testing.assert_close(swiglu_oai(scores, params), reference.swiglu_oai(scores, params))


def test_a_plan_reads_the_lengths_as_they_are_now(device):
    seeded(0)
    batch = make_batch([(1, 900)], device)
    plan = plan_for(batch)
    for length in (900, 520, 0):
        batch.seq_lens.fill_(length)
        assert torch.equal(plan.run(batch.query, batch.key_pages).tensor, batch.expected(top_k=3))


def test_a_run_still_checks_what_it_has_not_met(device):
    batch = make_batch([(2, 300)], device)
    plan = plan_for(batch)
    plan.run(batch.query, batch.key_pages, scratch=64)
    with pytest.raises(TypeError, match="key_pages must be torch"):
        plan.run(batch.query, batch.key_pages.half(), scratch=64)
    with pytest.raises(TypeError, match="query must be a tensor, got list"):
        plan.run([], batch.key_pages, scratch=64)
    with pytest.raises(TypeError, match="must be an int, got float"):
        plan.run(batch.query, batch.key_pages, scratch=64.0)
    with pytest.raises(TypeError, match="requests must be a Requests, got tuple"):
        SelectBlocksPlan(tuple(plan.requests), layout=Layout.TOKEN_MAJOR)


def test_kept_plans_hold_no_tensor(kernel_device):
    batch = make_batch([(70, 600)], kernel_device)
    for _ in range(2):
        batch.ids(top_k=3)
    tensors = [weakref.ref(tensor) for tensor in batch]
    del batch
    gc.collect()
    assert [tensor() for tensor in tensors] == [None] * 5


def test_kept_plans_are_bounded():
    plans = BoundedCache()
    for key in range(2 * MAX_PROGRAMS + 1):
        plans.keep(key, key)
    assert 0 < len(plans) <= MAX_PROGRAMS


@pytest.mark.gpu
def test_later_runs_go_round_tritons_launcher_and_follow_the_stream(monkeypatch):
    import triton

    seeded(0)
    batch = make_batch([(200, 9000)], "cuda")
    plan, expected = plan_for(batch), batch.expected(top_k=3)
    plan.run(batch.query, batch.key_pages)
    monkeypatch.delattr(triton.JITFunction, "run")
    query = torch.zeros_like(batch.query)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A launch on any other stream would read the zeros.
        ids = plan.run(query.copy_(batch.query), batch.key_pages).tensor
    torch.cuda.synchronize()
    assert torch.equal(ids, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_plan_follows_its_tensors_to_another_gpu():
    plan, logits = RoutePlan(4), torch.randn(9, 128)
    for device in ("cuda:0", "cuda:1") * 2:
        assert torch.equal(plan.run(logits.to(device))[1].cpu(), reference.route(logits, 4)[1])
