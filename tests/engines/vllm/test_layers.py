"""The parts in vLLM's real M2 and M3 layers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.models.minimax_m3.common import indexer as stock, sparse_attention as attention

from minimax_plugin import reference, tuning
from minimax_plugin.engines.core import attending
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.vllm import compat, router, targets
from minimax_plugin.engines.vllm.attention import DECODE_FALLBACK
from minimax_plugin.swiglu import SwigluConflictWarning

from ...attention_inputs import assert_close, make_attention
from ...inputs import FP8, make_batch, seeded
from .support import DEVICE, IdleWorker, build, config_for, edited, profile

pytestmark = pytest.mark.window


@pytest.fixture(scope="module")
def m3(tiny):
    return build(config_for(tiny["m3"], "--plugin", "minimax"))


def ours_in(model):
    """The modules whose class, or one of whose own attributes, comes from the plugin."""

    def from_plugin(value):
        return str(getattr(getattr(value, "func", value), "__module__", "")).startswith("minimax_plugin")

    holders = [
        *model.modules(),
        *(m.router for m in model.modules() if hasattr(m, "router")),  # No module before 0.34.
        *(m.quant_method for m in model.modules() if getattr(m, "quant_method", None)),
    ]
    return [
        holder
        for holder in dict.fromkeys(holders)
        if any(map(from_plugin, [type(holder), *vars(holder).values()]))
    ]


PLAIN_SIZES = "1 to 4 tokens"


def test_a_gpu_without_a_tuned_file_runs_the_guard_and_the_stand_ins_winners(tiny, status, tuned_as):
    tuned_as(hopper=False)
    build(config_for(tiny["m3"], "--plugin", "minimax"))
    assert [row[:2] for row in status() if row[1] != "engine"] == [
        ("router", "plugin"),
        ("swiglu", "plugin"),
        ("indexer", "plugin"),
        ("attention", "plugin"),
        ("probe", "confirmed"),
    ]
    assert {row[3] for row in status() if row[1] == "engine"} == {tuning.UNTIMED}


def test_a_part_runs_only_in_the_dtypes_in_which_it_won(tiny, status, tuned_as):
    tuned_as(hopper=False, parts={"vllm m3 indexer": ["float8_e4m3fn"], "vllm m3 attention": ["bfloat16"]})
    build(config_for(tiny["m3"], "--plugin", "minimax"))
    indexer, attention = status()[2:4]
    assert (indexer[1], "to win in bfloat16" in indexer[3], attention[1]) == ("engine", True, "plugin")


def test_the_table(tiny, status):
    build(config_for(tiny["m3"], "--plugin", "minimax"))
    source = "model" if compat.BEFORE_0_34 else "default"  # Its config class has one.
    assert status() == [
        ("router", "plugin", "1-2", "sigmoid, top 4"),
        ("swiglu", "plugin", "0-2", f"alpha 1.702 (model), beta 1 ({source}), clamp 7 (model)"),
        ("indexer", "plugin", "1-2", "top 16 blocks, bfloat16 keys, token-major"),
        ("attention", "plugin", "1-2", "2 heads a KV head, bfloat16 cache" + DECODE_FALLBACK),
        ("gate", "engine", "-", "for M3, ours is slower in some batches; name the part to run it"),
        ("experts", "plugin", "1-2", f"bfloat16 weights in the gate_up layout, for {PLAIN_SIZES}"),
        ("probe", "confirmed", "1-2", "TritonExperts: it matches the dequantised weights"),
        ("probe", "confirmed", "1-2", "minimax_plugin's kernels: it matches the dequantised weights"),
    ]


def test_without_the_flag_only_vllms_code_runs(tiny, m3):
    # In two layers: router, the experts and their quant method, indexer, and the attention's two hooks.
    assert len(ours_in(m3)) == (10 if compat.BEFORE_0_34 else 12)
    assert ours_in(build(config_for(tiny["m3"]))) == []
    assert len(ours_in(build(config_for(tiny["m3"], "--plugin", "minimax:router")))) == 2


@pytest.mark.parametrize("indices_type", [None, torch.int64, torch.uint32])
@pytest.mark.parametrize(("family", "top_k", "scale"), [("m2", 8, 1.0), ("m3", 4, 2.0)])
def test_router(tiny, family, top_k, scale, indices_type):
    model = build(config_for(tiny[family], "--plugin", "minimax:router"))
    moe = model.model.layers[1].block_sparse_moe
    seeded(0)
    logits = torch.randn(3, len(moe.e_score_correction_bias), device=DEVICE)
    moe.e_score_correction_bias.data = moe.e_score_correction_bias.data.flip(0)  # As a weight update would.
    padding = torch.tensor([False, False, True], device=DEVICE)
    with override_forward_context(SimpleNamespace(is_padding=padding)):
        weights, ids = moe.experts.router.select_experts(logits, logits, indices_type)
    expected = reference.route(
        logits, top_k, bias=moe.e_score_correction_bias.data, scale=scale, padding=padding
    )
    assert ids.dtype == (indices_type or torch.int32)
    assert torch.equal(ids.view(torch.int32) if indices_type == torch.uint32 else ids.int(), expected[1])
    torch.testing.assert_close(weights, expected[0])


@pytest.mark.parametrize("skips", ["0", "1"])
@pytest.mark.parametrize("rows", [None, 2, 3, 4])
def test_the_padding_mask_is_vllms_own(monkeypatch, skips, rows):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", skips)
    ours, its = router.padding_masks(), compat.PADDING_MASK.get()
    assert ours(3) is None  # Outside a step.
    with override_forward_context(SimpleNamespace(is_padding=rows and torch.arange(rows) > 1)):
        torch.testing.assert_close(ours(3), its(3))


@pytest.mark.parametrize("each", [1, 4])
def test_indexer_fills_the_token_major_buffer(tiny, each):
    m3 = build(config_for(tiny["m3"], "--plugin", "minimax:indexer"))
    seeded(0)
    batch = make_batch([(each, 2500), (each, 0), (5, 2400), (3, 100)], DEVICE, heads=4, room=64)
    indexer, decoded, tokens = m3.model.layers[1].self_attn.indexer, 2 * each, len(batch.query)
    lengths, table, starts = batch.seq_lens, batch.block_table, batch.query_start[2:] - decoded
    step = stock.MiniMaxM3IndexerMetadata(
        *(lengths, 2500, None, tokens, 2, decoded, 2, 8),
        prefill=stock.MiniMaxM3IndexerPrefillMetadata(starts, lengths[2:], None, table[2:], 5, 2500),
        decode=stock.MiniMaxM3IndexerDecodeMetadata(lengths[:2], table[:2], 2500, each, each),
    )
    buffer = indexer.impl.topk_indices_buffer = torch.full((20, 4, 16), 99, dtype=torch.int32, device=DEVICE)
    profile(m3.model.layers[1].self_attn)
    workspace = targets.WORKSPACE.get()()
    assert len(workspace._current_workspaces[0]) == 512 * 4 * 64 * 4
    workspace.lock()
    for layer in (batch, batch.but(query=-batch.query, key_pages=batch.key_pages.flip(2))):
        indexer.index_cache.kv_cache = layer.key_pages
        with override_forward_context(SimpleNamespace(attn_metadata={indexer.index_cache.prefix: step})):
            indexer(torch.nn.functional.pad(layer.query.flatten(1), (0, 0, 0, 2)))
        assert torch.equal(buffer[:tokens], layer.expected())
    assert (buffer[tokens:] == 99).all()


@pytest.mark.parametrize(("each", "cache"), [(1, "auto"), (4, "fp8")])
def test_attention_reads_vllms_cache_and_buffer_in_place(tiny, each, cache):
    config = config_for(tiny["m3"], "--plugin", "minimax", "--kv-cache-dtype", cache)
    layer = build(config).model.layers[1].self_attn
    seeded(0)
    requests, dtype = [(each, 300), (each, 0), (18, 200)], FP8 if cache == "fp8" else None
    batch = make_attention(requests, DEVICE, group=2, kv_heads=4, cache=dtype)
    decoded, tokens, lengths, table = 2 * each, len(batch.query), batch.seq_lens, batch.block_table
    step = attention.MiniMaxM3SparseMetadata(
        *(lengths, 300, None, tokens, 2, decoded, 1, 18),
        prefill=attention.MiniMaxM3SparsePrefillMetadata(
            batch.query_start[2:] - decoded, None, lengths[2:], None, table[2:], 18, 300, 2
        ),
        decode=attention.MiniMaxM3SparseDecodeMetadata(lengths[:2], table[:2], each),
    )
    scales = {"k_scale": 0.5, "v_scale": 2.0} if dtype else {}
    layer._k_scale_float, layer._v_scale_float = 0.5, 2.0
    layer.topk_indices_buffer[:tokens] = batch.ids
    profile(layer)
    targets.WORKSPACE.get()().lock()
    later = batch.but(query=-batch.query, key_pages=batch.value_pages, value_pages=batch.key_pages)
    for each in (batch, later):  # On a GPU, the second repeats the first one's launches.
        pages = [half.view(torch.uint8) if dtype else half for half in (each.key_pages, each.value_pages)]
        layer.bind_kv_cache(torch.cat(pages, 3))
        query = torch.nn.functional.pad(each.query.flatten(1), (0, 0, 0, 2))
        with override_forward_context(SimpleNamespace(attn_metadata={layer.layer_name: step})):
            output = layer.impl.forward(layer, query, layer.kv_cache, torch.full_like(query, 99))
        assert_close(output[:tokens].view_as(batch.query), each.exact(**scales))
        assert (output[tokens:] == 99).all()


def test_attention_steps_aside_for_batch_invariance(tiny, status, monkeypatch):
    monkeypatch.setattr(targets, "BATCH_INVARIANT", SimpleNamespace(get=lambda: True))
    build(config_for(tiny["m3"], "--plugin", "minimax"))
    assert status()[3] == ("attention", "engine", "1-2", attending.NOT_INVARIANT)


def test_swiglu_values_reach_every_consumer(tiny, tmp_path, status):
    folder = edited(tiny["m3"], tmp_path / "m3", lambda config: config["text_config"].update(swiglu_beta=0.5))
    config = config_for(folder, "--plugin", "minimax:swiglu")
    config.model_config.hf_config.quantization_config = {"gemm1_alpha": 1.5}
    with pytest.warns(SwigluConflictWarning):
        layers = build(config).model.layers
    assert ("swiglu", "plugin", "0-2", "alpha 1.5 (quant), beta 0.5 (model), clamp 7 (model)") in status()
    for mlp in (layers[0].mlp, layers[1].block_sparse_moe.shared_experts):
        assert (mlp.act_fn.alpha, mlp.act_fn.beta, mlp.act_fn.swiglu_limit) == (1.5, 0.5, 7)
    experts = layers[1].block_sparse_moe.experts.routed_experts
    with pytest.warns(SwigluConflictWarning):
        run_time = experts.quant_method.get_fused_moe_quant_config(experts)
    assert (run_time.gemm1_alpha, run_time.gemm1_beta, run_time.gemm1_clamp_limit) == (1.5, 0.5, 7)
    applied = ApplyMoEActivationConfig.from_configs(experts.moe_config, run_time)
    assert (applied.alpha, applied.beta, applied.clamp_limit) == (1.5, 0.5, 7)


def test_a_kernel_that_fuses_routing_is_left(tiny, status, monkeypatch):
    monkeypatch.setattr(
        "vllm.model_executor.layers.fused_moe.runner.moe_runner.MoERunner.is_monolithic", True
    )
    assert ours_in(build(config_for(tiny["m2"], "--plugin", "minimax"))) == []
    assert status()[0] == ("router", "engine", "0-1", "the MoE kernel routes for itself")
    with pytest.raises(PluginError, match="asked for by name: in layer 0, the MoE kernel routes for itself"):
        build(config_for(tiny["m2"], "--plugin", "minimax:router"))


def test_a_named_part_that_the_model_lacks_stops_the_start(tiny):
    with pytest.raises(PluginError, match="indexer, which was asked for by name: M2 has none"):
        IdleWorker(config_for(tiny["m2"], "--plugin", "minimax:indexer"), 0, 0, "").load_model()


@pytest.mark.parametrize(
    ("each", "cache", "stock_runs"),
    [(1, "auto", True), (15, "auto", True), (16, "auto", False), (1, "fp8", False)],
)
def test_vllm_keeps_plain_decode_and_few_drafts_on_16_bits(tiny, monkeypatch, each, cache, stock_runs):
    """With four KV heads, 16 drafts reach this threshold."""
    monkeypatch.setitem(tuning.current().values.min_draft_rows, "vllm m3 attention", 64)
    stock_forward = mock.create_autospec(attention.MiniMaxM3SparseTritonImpl.forward)
    monkeypatch.setattr(attention.MiniMaxM3SparseTritonImpl, "forward", stock_forward)
    config = config_for(tiny["m3"], "--plugin", "minimax", "--kv-cache-dtype", cache)
    layer = build(config).model.layers[1].self_attn
    batch = make_attention([(each, 300)], DEVICE, group=2, kv_heads=4, cache=FP8 if cache == "fp8" else None)
    decode = attention.MiniMaxM3SparseDecodeMetadata(batch.seq_lens, batch.block_table, each)
    step = attention.MiniMaxM3SparseMetadata(batch.seq_lens, 300, None, each, 1, each, 0, 0, decode=decode)
    layer.topk_indices_buffer[:each] = batch.ids
    packed = torch.cat([pages.view(torch.uint8) for pages in (batch.key_pages, batch.value_pages)], 3)
    query = batch.query.flatten(1)
    with override_forward_context(SimpleNamespace(attn_metadata={layer.layer_name: step})):
        output = layer.impl.forward(layer, query, packed, torch.full_like(query, 99))
    assert stock_forward.called == (output == 99).all() == stock_runs
