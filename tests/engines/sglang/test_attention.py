"""Our attention, called through the functions that SGLang's sparse layers call."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.minimax_sparse_ops import minimax_sparse

from minimax_plugin.engines.core import attending
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.report import Report
from minimax_plugin.engines.sglang import attention, compat, indexer, targets

from ... import sabotage
from ...attention_inputs import assert_close, make_attention
from ...inputs import BLOCK, FP8, seeded
from .test_layers import sparse_backend_class

pytestmark = pytest.mark.window


@pytest.fixture(autouse=True)
def as_sglang_has_them(monkeypatch):
    for target in targets.ATTENTION:
        monkeypatch.setattr(minimax_sparse, target.path.partition(":")[2], inspect.unwrap(target.get()))


def install(keys, deterministic=False, **change):
    backend = sparse_backend_class().__new__(sparse_backend_class())
    vars(backend).update(page_size=128, use_dense_sparse_decode=False, block_size_k=128, topk_blocks=16)
    vars(backend).update(
        {
            "hisparse_coordinator": None,
            "fp8_attn_gemm": False,
            "use_msa": False,
            "kv_is_nvfp4": False,
            **change,
        }
    )
    pool = backend.kv_pool = SimpleNamespace(
        sparse_layer_id_mapping={1: 0}, get_kv_buffer=lambda _: (keys, keys)
    )
    runner = SimpleNamespace(attn_backend=SimpleNamespace(sparse=backend), token_to_kv_pool=pool)
    runner.model, runner.model_config = torch.nn.Module(), SimpleNamespace(dtype=torch.bfloat16)
    runner.server_args = SimpleNamespace(
        enable_deterministic_inference=deterministic, speculative_algorithm=None
    )
    vars(runner.model).update(num_idx_heads=2, num_heads=8)
    report = Report(compat.SGLANG, Choice(), "m3")
    attention.Installer(runner, report).finish()
    return report.rows()[3]


@pytest.mark.parametrize(("each", "cache"), [(1, None), (3, FP8)])
def test_prefill_decode_and_verification(kernel_device, each, cache):
    seeded(0)
    batch = make_attention([(each, 300), (each, 130)], kernel_device, group=4, kv_heads=2, cache=cache)
    keys, values = (pages.transpose(1, 2).flatten(0, 1) for pages in (batch.key_pages, batch.value_pages))
    assert install(keys).runs == "plugin"
    slots = (
        (batch.block_table[..., None] * BLOCK + torch.arange(BLOCK).to(batch.block_table)).flatten(1).flip(0)
    )
    rows, index = torch.tensor([1, 0], device=kernel_device), (batch.query[:, :2], None, None, None)
    scales = {"k_scale": 0.5, "v_scale": 2.0} if cache else {}
    chosen = {"cached_topk_idx": batch.ids.transpose(0, 1).contiguous(), **scales}
    lengths = (batch.query_start, batch.seq_lens, batch.seq_lens - each, each, 300)
    tiles = {"cu_seqblocks_q": batch.query_start, "max_seqblock_q": each, "all_seqblock_q": 2 * each}
    prefilled = minimax_sparse.minimax_sparse_prefill(
        batch.query, keys, values, None, *index, slots, rows, *lengths, 1, BLOCK, 16, 0, 1, **tiles, **chosen
    )
    by_row = (batch.seq_lens[:, None] + torch.arange(1 - each, 1, device=kernel_device)).flatten()
    step = (slots, rows.repeat_interleave(each), by_row, 300)
    decoded = minimax_sparse.minimax_sparse_decode(
        batch.query, None, keys, values, *index, *step, 1, BLOCK, 16, 0, 1, packed_queries=each, **chosen
    )
    for _, result in (prefilled, decoded):
        assert_close(result, batch.exact(**scales))


@pytest.mark.parametrize(
    ("dtype", "change", "reason"),
    [
        (torch.bfloat16, {"deterministic": True}, attending.NOT_INVARIANT),
        (torch.bfloat16, {"page_size": 64}, "the page size is 64"),
        (torch.bfloat16, {"hisparse_coordinator": object()}, "HiSparse"),
        (torch.bfloat16, {"use_msa": True}, "Blackwell"),
        (FP8, {"fp8_attn_gemm": True}, "its queries are torch.float8_e4m3fn"),
        (torch.float8_e5m2, {}, "its cache is torch.float8_e5m2"),
    ],
)
def test_what_is_not_covered_stays_with_sglang(dtype, change, reason):
    row = install(torch.zeros(128, 2, 128).to(dtype), **change)
    assert (row.runs, reason in row.detail) == ("engine", True)
    assert not hasattr(minimax_sparse.flash_decode_with_gqa_share_sparse, "minimax_wrapper")


def test_an_attention_that_fails_its_self_test_is_not_hooked(self_tests, kernel_device):
    with sabotage.wrong("attention"):
        row = install(torch.zeros(128, 2, 128, dtype=torch.bfloat16, device=kernel_device))
    assert (row.runs, "the results of decode differ from the reference" in row.detail) == ("engine", True)
    assert not hasattr(minimax_sparse.flash_decode_with_gqa_share_sparse, "minimax_wrapper")


def test_sglangs_decode_step_compiles_into_one_graph_with_our_hooks(reference_device, monkeypatch):
    monkeypatch.setattr(minimax_sparse, "flash_decode_with_topk_idx", targets.DECODE.get())
    attention.hook()
    targets.DECODE.wrap(indexer._decode)
    seeded(0)
    query, keys = torch.randn(2, 4, 128).bfloat16(), torch.randn(20 * BLOCK, 1, 128).bfloat16()
    table, rows = torch.arange(len(keys), dtype=torch.int32)[None], torch.zeros(2, dtype=torch.int64)
    lengths = torch.tensor([len(keys) - 1, len(keys)])

    def step():
        main, index = (query, None, keys, keys), (query[:, :1], None, keys, None)
        batch = (table, rows, lengths, len(keys), 1, BLOCK, 16, 0, 1)
        return minimax_sparse.minimax_sparse_decode(
            *main, *index, *batch, disable_index_value=True, packed_queries=2
        )[1]

    assert torch.equal(torch.compile(step, backend="eager", fullgraph=True)(), step())
