"""The benchmark's model in SGLang's real loader, and its mixed step through our hooks."""

import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt import runtime_context

from minimax_plugin import BlockIds, Layout, reference
from minimax_plugin.engines.sglang import targets
from minimax_plugin.tools.bench.host import sglang, steps
from minimax_plugin.tools.bench.serve import models, rank, weights

from ...attention_inputs import assert_close
from ..bench_servers import assert_tiny, narrow_server
from .test_experts import RANKS, backends


def test_m2_in_fp8_shares_its_experts_and_gets_the_steering_weights(tmp_path, monkeypatch):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.model_loader.loader import DummyModelLoader

    config, recipe = narrow_server(models.Model("sglang", "m2", "fp8_block"), tmp_path, monkeypatch)
    for method in (fp8.Fp8LinearMethod, fp8.Fp8MoEMethod):  # Their repacking needs a GPU.
        monkeypatch.setattr(method, "process_weights_after_loading", mock.Mock())
    monkeypatch.setattr("sglang.srt.models.minimax_m2.get_rope", mock.Mock())
    alone = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    groups = {f"{name}_group": alone for name in ("tp", "pp", "attn_tp")}
    with (
        runtime_context.get_context().override_server_args(device="cpu"),
        runtime_context.get_parallel().override(**RANKS, **groups, pp_rank=0, attn_dp_rank=0, attn_cp_rank=0),
        backends(),
        rank.FILLS["sglang"].wrapped(lambda original, *args: original(*args)),
        rank.install(),
    ):
        loader, device = DummyModelLoader(LoadConfig("dummy")), SimpleNamespace(device="cpu")
        model = loader.load_model(model_config=ModelConfig(recipe.model), device_config=device).model
    first, second = (layer.block_sparse_moe for layer in model.layers)
    assert first.experts.w13_weight.data_ptr() == second.experts.w13_weight.data_ptr()
    assert fp8.Fp8MoEMethod.process_weights_after_loading.call_count == 2
    gate = dict(weights.steering(config))["model.layers.1.block_sparse_moe.gate.weight"]
    assert torch.equal(second.gate.weight, gate)
    assert_tiny(model.layers[1].self_attn.o_proj, "weight")
    assert_tiny(second.experts, "w13_weight", "w2_weight")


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
