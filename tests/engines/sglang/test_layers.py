"""Our router and indexer, called through the functions that SGLang's layers call."""

import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.minimax_sparse_ops import minimax_sparse
from sglang.srt.layers.moe import topk as stock

from minimax_plugin import Layout, reference
from minimax_plugin.engines.core import options
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import compat, indexer, moe, router, sparse, swiglu, targets

from ... import sabotage
from ...inputs import BLOCK, FP8, make_batch, seeded

pytestmark = pytest.mark.window


def gate_call(device, marked, **changes):
    seeded(0)
    logits, bias = torch.randn(6, 128, device=device), torch.randn(128, device=device) / 10
    setattr(bias, moe.ROUTING_STATE, moe.RoutingState() if marked else None)
    return {
        "hidden_states": logits,
        "gating_output": logits,
        "correction_bias": bias,
        "topk": 5,
        "renormalize": True,
        "scoring_func": "sigmoid",
        "num_fused_shared_experts": 1,
        "routed_scaling_factor": 2.0,
        "num_token_non_padded": None,
        "apply_routed_scaling_factor_on_output": True,
        **changes,
    }


@pytest.mark.parametrize("scaled_here", [True, False])
def test_gate_scales_once_and_adds_the_shared_column(kernel_device, scaled_here):
    call = gate_call(kernel_device, True, apply_routed_scaling_factor_on_output=scaled_here)
    with targets.ROUTING_KERNEL.wrapped(router.routing_kernel):
        weights, ids = stock.biased_topk_jit_kernel_impl(**call)
    routed = reference.route(call["gating_output"], 4, bias=call["correction_bias"], scale=2.0)
    later = 1.0 if scaled_here else 2.0
    assert torch.equal(ids[:, :4], routed[1])
    torch.testing.assert_close(weights[:, :4] * later, routed[0])
    assert (ids[:, 4] == 128).all()
    assert (weights[:, 4] * later == 1).all()


@pytest.mark.parametrize(
    ("scoring_func", "padding", "counts", "dead"),
    [("sigmoid", "dp_real_rows", [1, 2], [1, 2, 5]), ("sqrtsoftplus", "num_token_non_padded", [4], [4, 5])],
)
def test_gate_masks_padding(kernel_device, scoring_func, padding, counts, dead):
    counts = torch.tensor(counts, dtype=torch.int32, device=kernel_device)
    weights, ids = router.routing_kernel(
        None, **gate_call(kernel_device, True, scoring_func=scoring_func, **{padding: counts})
    )
    assert (ids < 0).all(1).nonzero().flatten().tolist() == dead
    assert (weights == 0).all(1).nonzero().flatten().tolist() == dead


def test_gate_passes_other_models_by():
    assert router.routing_kernel(lambda **call: "stock", **gate_call("cpu", False)) == "stock"


@pytest.mark.gpu
def test_gate_equals_sglangs_in_one_launch():
    theirs = stock.biased_topk_jit_kernel_impl(**gate_call("cuda", False))
    call = gate_call("cuda", True)
    with targets.ROUTING_KERNEL.wrapped(router.routing_kernel):
        stock.biased_topk_jit_kernel_impl(**call)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            ours = stock.biased_topk_jit_kernel_impl(**call)
            torch.cuda.synchronize()
    torch.testing.assert_close(ours, theirs)
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["_route"]


def indexer_call(batch):
    slots = (batch.block_table[..., None] * BLOCK + torch.arange(BLOCK).to(batch.block_table)).flatten(1)
    return {
        "q": batch.query,
        "k_cache": batch.key_pages.flatten(0, 1)[:, None],
        "sink": None,
        "req_to_token": slots.flip(0),
        "slot_ids": torch.arange(len(slots), device=slots.device).flip(0),
        "seq_lens": batch.seq_lens,
        "topk": 16,
        "init_blocks": 0,
        "local_blocks": 1,
        "disable_index_value": True,
    }


def prefill(batch):
    indexer.hook()
    bounds = {"max_seqlen_q": len(batch.query), "max_seqlen_k": int(batch.seq_lens.max())}
    call = indexer_call(batch)
    return minimax_sparse.flash_prefill_with_topk_index(**call, cu_seqlens=batch.query_start, **bounds)[1]


def decode(batch, each):
    """Through SGLang's own decode step, with one row a token, as it sends both decode and verification."""
    indexer.hook()
    call = indexer_call(batch)
    rows, keys = call["slot_ids"].repeat_interleave(each), call["k_cache"]
    lengths = (batch.seq_lens[:, None] + torch.arange(1 - each, 1, device=keys.device)).flatten()
    attention = (batch.query, None, *[keys.expand(-1, batch.query.shape[1], -1)] * 2)
    index = (batch.query, None, keys, None, call["req_to_token"], rows, lengths, int(lengths.max()))
    with mock.patch.object(minimax_sparse, "flash_decode_with_gqa_share_sparse") as attend:
        minimax_sparse.minimax_sparse_decode(
            *attention, *index, 1, BLOCK, 16, 0, 1, disable_index_value=True, packed_queries=each
        )
    return attend.call_args.kwargs["topk_idx"]


def test_verification_reads_each_requests_keys_once(kernel_device):
    with mock.patch.object(indexer, "SelectBlocksPlan", wraps=indexer.SelectBlocksPlan) as plan:
        decode(make_batch([(3, 300), (3, 200)], kernel_device), 3)
    assert plan.call_args.args[0].seq_lens.tolist() == [300, 200]


@pytest.mark.parametrize("key_dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("heads", "each"), [(1, 1), (4, 2)])
def test_indexer_is_head_major_in_every_phase(kernel_device, key_dtype, heads, each):
    seeded(0)
    batch = make_batch([(each, 2305), (each, each)], kernel_device, heads=heads, key_dtype=key_dtype)
    expected = reference.select_blocks(*batch, layout=Layout.HEAD_MAJOR).tensor
    for ids in (prefill(batch), decode(batch, each)):
        assert ids.is_contiguous()
        assert torch.equal(ids, expected)


def test_ties_go_to_the_lowest_blocks_in_every_phase(kernel_device):
    batch = make_batch([(1, 40 * BLOCK)], kernel_device, fill=torch.ones)
    assert prefill(batch).tolist() == decode(batch, 1).tolist() == [[[*range(15), 39]]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"page_size": 1}, "the page size is 1; pass --page-size 128"),
        ({"score_type": "lse"}, "it scores blocks by lse, not by max"),
        ({"keys": object()}, "its keys are object, not bf16, fp16 or fp8 e4m3"),
        ({"use_dense_sparse_decode": True}, "dense sparse decode needs SGLang's page tables"),
        ({"disable_value_layer_ids": set()}, "the layer's index has values as well as keys"),
    ],
)
def test_what_is_not_covered_stays_with_sglang(change, reason):
    report = install(options.Choice(), **change)
    assert (report.rows()[2].runs, report.rows()[2].detail) == ("engine", reason)
    with pytest.raises(PluginError, match="asked for by name"):
        install(options.Choice(("indexer",)), **change)


def test_the_indexer_is_installed_where_sglang_calls_it(monkeypatch):
    for target in targets.INDEXER:  # As SGLang has them, whatever other tests have done.
        monkeypatch.setattr(minimax_sparse, target.path.partition(":")[2], inspect.unwrap(target.get()))
    row = install(options.Choice(("indexer",))).rows()[2]
    assert (row.runs, row.layers, row.detail) == ("plugin", "1", "top 16 blocks, bfloat16 keys, head-major")
    monkeypatch.setattr(indexer, "hook", lambda: None)
    batch = make_batch([(1, 40 * BLOCK)], "cpu", fill=torch.ones)
    assert prefill(batch).tolist() == decode(batch, 1).tolist() == [[[*range(15), 39]]]


def test_an_indexer_that_fails_its_self_test_is_not_hooked(monkeypatch, self_tests, kernel_device):
    monkeypatch.setattr(indexer, "hook", mock.Mock())
    keys = torch.zeros(128, 1, 128, dtype=torch.bfloat16, device=kernel_device)
    with sabotage.uncompilable("indexer"):
        row = install(options.Choice(), keys=keys).rows()[2]
    assert (row.runs, row.detail.startswith("its self-test failed: it did not compile")) == ("engine", True)
    assert not indexer.hook.called


def test_with_speculation_the_hosts_length_bounds_nothing(monkeypatch):
    monkeypatch.setattr(sparse, "_worker", sparse._Worker())
    install(options.Choice(), speculation="EAGLE")
    batch = make_batch([(1, 40 * BLOCK)], "cpu", fill=torch.ones)
    stale = {"cu_seqlens": batch.query_start, "max_seqlen_q": 1, "max_seqlen_k": 20 * BLOCK}
    ids = minimax_sparse.flash_prefill_with_topk_index(**indexer_call(batch), **stale)[1]
    assert ids.tolist() == [[[*range(15), 39]]]


def install(choice, speculation=None, **change):
    """On SGLang's backend class, with what its constructor would settle on a GPU."""
    backend = sparse_backend_class().__new__(sparse_backend_class())
    vars(backend).update(page_size=128, score_type="max", use_dense_sparse_decode=False, indexer_cp=None)
    vars(backend).update(use_msa=False, fp8_attn_gemm=False)
    vars(backend).update(block_size_k=128, topk_blocks=16, idx_head_dim=128, disable_value_layer_ids={1})
    vars(backend).update(init_blocks=0, local_blocks=1, req_to_token=torch.zeros(2, 8192))
    vars(backend).update({"keys": torch.zeros(128, 1, 128).bfloat16(), **change})
    pool = backend.kv_pool = SimpleNamespace(
        sparse_layer_id_mapping={1: 0}, get_index_k_buffer=lambda _: backend.keys
    )
    runner = SimpleNamespace(attn_backend=SimpleNamespace(sparse=backend), token_to_kv_pool=pool)
    runner.model, runner.model_config = torch.nn.Module(), SimpleNamespace(dtype=torch.bfloat16)
    runner.model.num_idx_heads, runner.server_args = 1, SimpleNamespace(speculative_algorithm=speculation)
    report = Report(compat.SGLANG, choice, "m3")
    indexer.Installer(runner, report).finish()
    return report


def sparse_backend_class():
    try:
        from sglang.srt.layers.attention.minimax_sparse import MiniMaxBF16SparseAttnBackend as Backend
    except ImportError:
        from sglang.srt.layers.attention.minimax_sparse_backend import MiniMaxSparseAttnBackend as Backend
    return Backend


def test_swiglu_takes_the_quant_config_first_and_refuses_what_sglang_would_get_wrong():
    text = SimpleNamespace(hidden_act="swigluoai", swiglu_alpha=None, swiglu_limit=7.0)
    swiglu.configure({"quantization_config": {"gemm1_alpha": 1.5}}, text)
    assert (text.swiglu_alpha, text.swiglu_limit) == (1.5, 7.0)
    with pytest.raises(PluginError, match="fix beta at 1"):
        swiglu.configure({"quantization_config": {"gemm1_beta": 0.0}}, text)
    text.hidden_act = "silu"
    with pytest.raises(PluginError, match="saved by transformers"):
        swiglu.configure({}, text)
