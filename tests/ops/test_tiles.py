"""Every tile that `tune` can choose gives the right result."""

import pytest
import torch

from minimax_plugin import fused_experts
from minimax_plugin.kernels.common.device import Gpu, describe
from minimax_plugin.kernels.indexer import launch
from minimax_plugin.ops import select_blocks
from minimax_plugin.tuning import tiles

from ..attention_inputs import assert_close, make_attention
from ..expert_inputs import errors, make_call
from ..inputs import make_batch


@pytest.fixture
def use(kernel_device, monkeypatch):
    """Sets a tile, and on Hopper takes the portable kernels."""
    table = describe(torch.empty(0, device=kernel_device).device).tiles
    monkeypatch.setattr(Gpu, "takes_sm90", False)
    return lambda name, tile: monkeypatch.setitem(table, name, tile)


@pytest.mark.parametrize("index", range(5))
@pytest.mark.parametrize(
    "kind",
    [
        ("plain", "gate_up"),
        ("plain", "interleaved_32"),
        ("fp8_block", "gate_up"),
        ("mxfp8", "humming"),
        ("nvfp4", "humming"),
    ],
)
def test_the_experts(kernel_device, use, kind, index):
    humming = kind[1] == "humming"
    for kernel in ("up", "down"):
        use(tiles.gemv_name(kernel, kind[0], humming, 64), tiles.GEMV[kernel, humming][index])
    call = make_call(kernel_device, 1, *kind, width=64)
    assert errors(fused_experts(**call), call).max() < 0.005


def test_the_indexer_selects_the_same_blocks_with_each(kernel_device, use):
    batch, found = make_batch([(70, 450)], kernel_device), []
    for tile in tiles.INDEXER:
        use("indexer 16_bit", tile)
        select_blocks._OP.cache.clear()
        found.append(batch.ids(top_k=3))
    assert all(torch.equal(ids, found[0]) for ids in found)


@pytest.mark.parametrize(
    ("heads", "new", "shared"), [(1, 1, False), (4, 4, False), (1, 4, True), (4, 5, False)]
)
def test_the_indexers_decode_for_mma_sync(kernel_device, monkeypatch, heads, new, shared):
    """The last case has more rows than its tile, and is scored as a prefill."""
    monkeypatch.setattr(launch, "describe", lambda device: describe(device)._replace(has_only_mma_sync=True))
    batch = make_batch([(new, 2400), (new, 700), (new, 2600)], kernel_device, heads=heads)
    if shared:
        batch.block_table[2, :18] = batch.block_table[0, :18]
    assert torch.equal(batch.ids(top_k=4, max_query_len=new), batch.expected(top_k=4))


@pytest.mark.parametrize("tile", tiles.ATTENTION)
def test_the_attention(kernel_device, use, tile):
    use("attention", tile)
    batch = make_attention([(17, 300)], kernel_device)
    assert_close(batch.result(max_query_len=17), batch.exact())
