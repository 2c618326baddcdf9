"""A later layer gets what its own call would have launched."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from minimax_plugin import BlockIds, Layout, Requests, SparseAttentionPlan
from minimax_plugin.kernels.common.launcher import Launch
from minimax_plugin.ops.replay import Replays

from ..attention_inputs import make_attention
from ..inputs import seeded
from .test_plans import placed


@pytest.fixture
def layer(kernel_device):
    """Work whose one launch only notes its arguments."""
    noted = SimpleNamespace(launches=[], calls=0, table=torch.zeros(4, device=kernel_device))
    launch = Launch(None, (1,), noted.table.device, (), enable_fp_fusion=False)
    launch._direct = noted.launches.append

    def work(query, cache, scale):
        noted.calls += 1
        launch(query[1:], cache[:, 2:], noted.table, None, scale)
        return "result"

    noted.work, noted.tensors = work, lambda: [torch.zeros(3, 4, device=kernel_device) for _ in range(2)]
    return noted


def test_later_layers_launch_at_their_own_addresses(layer):
    replays, step, layers = Replays(4), object(), [layer.tensors() for _ in range(3)]
    assert [replays.run(step, layer.work, tensors, 0.5) for tensors in layers] == ["result"] * 3
    assert layer.calls == 1
    assert layer.launches == [
        [query.data_ptr() + 16, cache.data_ptr() + 8, layer.table.data_ptr(), None, 0.5]
        for query, cache in layers
    ]


@pytest.mark.parametrize("change", ["step", "shared", "shape", "dtype", "unaligned", "strided"])
def test_anything_else_that_changes_calls_the_work(layer, change):
    replays, step, (query, cache) = Replays(4), object(), layer.tensors()
    replays.run(step, layer.work, (query, cache), 0.5)
    other = {"shape": query[:2], "dtype": query.int()}.get(change, placed(query, change))
    replays.run(
        object() if change == "step" else step, layer.work, (other, cache), 0.5 + (change == "shared")
    )
    assert layer.calls == 2


def test_tensors_that_interleave_are_never_replayed(layer):
    replays, step = Replays(4), object()
    for _ in range(2):
        replays.run(step, layer.work, torch.cat(layer.tensors(), 1).chunk(2, 1), 0.5)
    assert layer.calls == 2


def test_it_keeps_what_stays_for_a_few_steps_and_nothing_of_a_layer(layer):
    replays, tensors = Replays(2), layer.tensors()
    replays.run(object(), layer.work, tensors, 0.5)
    held = [weakref.ref(tensor) for tensor in (*tensors, layer.table)]
    del tensors
    layer.table = layer.table.clone()
    gc.collect()
    assert [each() is None for each in held] == [True, True, False]
    for _ in range(2):
        replays.run(object(), layer.work, layer.tensors(), 0.5)
    assert held[2]() is None


@pytest.mark.parametrize("requests", [[(1, 300), (1, 200)], [(20, 200)]])
def test_the_attention_replayed(device, requests):
    seeded(0)
    replays, step = Replays(4), make_attention(requests, device)
    plan = SparseAttentionPlan(Requests(step.block_table, step.seq_lens, step.query_start))

    def attend(query, cache, out, v_scale):
        plan.run(query, *cache.chunk(2, 3), BlockIds(step.ids, Layout.TOKEN_MAJOR), v_scale=v_scale, out=out)

    layers = [
        step.but(query=torch.randn_like(step.query), value_pages=step.value_pages * n) for n in (1, 2, 3)
    ]
    tensors = [
        (each.query, torch.cat([each.key_pages, each.value_pages], 3), torch.empty_like(each.query))
        for each in layers
    ]
    for each, (query, cache, out), v_scale in zip(layers, tensors, (1.0, 1.0, 2.0), strict=True):
        replays.run(step, attend, (query, cache, out), v_scale)
        assert torch.equal(out, each.result(v_scale=v_scale))
