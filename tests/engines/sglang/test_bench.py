"""The benchmark's mixed step through our hooks on SGLang's real functions."""

import inspect

import torch

from minimax_plugin import BlockIds, Layout, reference
from minimax_plugin.engines.sglang import targets
from minimax_plugin.tools.bench.host import sglang, steps

from ...attention_inputs import assert_close


def test_the_host_suite_runs_our_indexer_and_attention(kernel_device, monkeypatch):
    caches = steps.key_caches(kernel_device)
    monkeypatch.setattr(sglang, "key_caches", lambda _: caches)
    monkeypatch.setattr(steps, "CONTEXT", 100)
    step, runners = steps.mixed_step(-295, kernel_device), dict(sglang.runners(kernel_device))
    batch, pages = (step.table, step.seq_lens, step.query_start), caches[3][:, None]
    expected = reference.select_blocks(step.query, caches[3], *batch, layout=Layout.HEAD_MAJOR).tensor
    with runners["indexer"](step, True) as layer:
        assert torch.equal(layer(3)[1], expected)
    blocks = BlockIds(expected, Layout.HEAD_MAJOR)
    with runners["attention"](step, True) as layer:
        assert_close(layer(3), reference.sparse_attention(step.heads.double(), pages, pages, blocks, *batch))


def test_the_host_suite_gives_sglangs_own_kernels_the_arguments_that_they_take(kernel_device):
    step, runners = steps.mixed_step(-295, kernel_device), dict(sglang.runners(kernel_device))
    for part, target in (("indexer", targets.PREFILL), ("attention", targets.ATTEND_PREFILL)):
        bind = target.wrapped(lambda original, **call: inspect.signature(original).bind(**call))
        with bind, runners[part](step, False) as layer:
            assert layer(0).arguments["max_seqlen_q"] == step.new
