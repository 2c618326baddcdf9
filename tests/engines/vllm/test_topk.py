"""Our top-k through vLLM's `SparseIndexerTopk`, installed by a worker that builds vLLM's real indexer."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import LlamaConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import sparse_attn_indexer as stock
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk, get_indexer_topk
from vllm.v1.worker.worker_base import WorkerBase
from vllm.v1.worker.workspace import init_workspace_manager

from minimax_plugin import reference
from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.vllm import compat, targets, topk

from ..token_scores import DEVICE, WIDTH, K, ints, replayed, scores, values
from .support import as_if_on_cuda, config_for

pytestmark = pytest.mark.window
from_0_35 = pytest.mark.skipif(compat.BEFORE_0_35, reason="vLLM 0.35 brought it")
STOCK_DECODE, STOCK_PREFILL = SparseIndexerTopk.forward, targets.TOPK_PREFILL.get()
THEIRS = ["per_row", "persistent", "cooperative"] if DEVICE == "cuda" else ["torch"]
LENGTHS = [WIDTH, K + 1, K, 5, 0, WIDTH // 2 + 3]


class Worker(WorkerBase):
    kind = stock.SparseAttnIndexer

    def load_model(self):
        """The indexer asks for DeepGEMM, which only its scoring needs."""
        with set_current_vllm_config(self.vllm_config), mock.patch.object(stock, "has_deep_gemm"):
            layers = [
                self.kind(None, 128, "ue8m0", K, 128, 8192, 8192, None) for _ in range(2 if self.kind else 0)
            ]
        self.model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)})

    def get_model(self):
        return self.model


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=8192).save_pretrained(folder)
    config = config_for(folder, "--skip-tokenizer-init", "--plugin", "minimax:topk")
    config.kernel_config.enable_jit_warmup = False
    with mock.patch.object(type(config.model_config), "using_transformers_backend", return_value=False):
        yield config


@pytest.fixture
def start(other_model):
    def start(kind=stock.SparseAttnIndexer):
        with as_if_on_cuda():
            worker = Worker(other_model, 0, 0, "")
            worker.kind = kind
            worker.load_model()
        return get_indexer_topk("auto")

    init_workspace_manager(torch.device(DEVICE))
    with contextlib.ExitStack() as undo:
        for target in (targets.TOPK_DECODE, targets.TOPK_PREFILL, compat.BYPASSES_SELECTOR):
            undo.enter_context(target.wrapped(lambda original, *args: original(*args)))
        yield start


def buffer(rows):
    return torch.full((rows + 1, K + 8), 7, dtype=torch.int32, device=DEVICE)


def test_the_table(start, status):
    start()
    assert status()[-1] == ("topk", "plugin", "0-1", f"top {K} tokens, in place of SparseIndexerTopk")


def test_it_is_off_unless_named(start, other_model, monkeypatch):
    monkeypatch.setitem(other_model.additional_config, "minimax_plugin", "minimax")
    before = SparseIndexerTopk.forward
    start()
    assert SparseIndexerTopk.forward is before


@pytest.mark.parametrize("backend", THEIRS)
@pytest.mark.parametrize(("next_n", "each_row"), [(1, True), (3, False), (3, True)])
def test_decode_selects_what_vllm_does(start, backend, next_n, each_row):
    lengths = ints(LENGTHS).clamp(min=next_n - 1)
    ends = lengths[:, None] - torch.arange(next_n - 1, -1, -1).to(lengths)
    logits, rows = scores(ends.numel()), ends.numel()
    ours, theirs = buffer(rows), buffer(rows)[:rows, :K].contiguous()
    start()(logits, ends if each_row else lengths, next_n, ours[:rows, :K], K, WIDTH)
    assert torch.equal(ours[:rows, :K], reference.topk(logits, K, ends=ends.flatten()))
    assert (ours[rows:] == 7).all()
    assert (ours[:, K:] == 7).all()
    STOCK_DECODE(SparseIndexerTopk(backend), logits, ends if each_row else lengths, next_n, theirs, K, WIDTH)
    assert values(logits, ours[:rows, :K]) == values(logits, theirs)


def test_a_padding_request_chooses_nothing(start):
    out = buffer(3)[:, :K]
    start()(scores(4), ints([[0], [1]]), 2, out, K, WIDTH)
    assert out.tolist() == [[-1] * K] * 3 + [[0] + [-1] * (K - 1)]


@pytest.mark.skipif(not compat.BEFORE_0_35, reason="from 0.35, prefill goes through the selector")
def test_the_prefill_of_earlier_versions(start):
    starts = ints([0, 3, 101, WIDTH - 5, 9, 17])
    logits, ends, ours = scores(6), ints(LENGTHS) + starts, buffer(6)
    start()
    stock.ops.top_k_per_row_prefill(logits, starts, ends, ours[:6, :K], 6, *logits.stride(), K)
    assert torch.equal(ours[:6, :K], reference.topk(logits, K, starts=starts, ends=ends))
    assert compat.BEFORE_0_34 or stock.is_deep_select_supported(logits, K) is False


@from_0_35
@pytest.mark.parametrize("windows", [False, True])
def test_prefill_selects_what_vllm_does(start, windows):
    starts = ints([0, 3, 101, WIDTH - 5, 9, 17]) if windows else None
    ends = ints(LENGTHS) + (starts if windows else 0)
    logits, ours = scores(6), buffer(6)
    selector = start()
    selector.forward_prefill(logits, starts, ends, ours[:6, :K], K)
    assert torch.equal(ours[:6, :K], reference.topk(logits, K, starts=starts, ends=ends))
    if DEVICE == "cuda":
        theirs = torch.empty(6, K, dtype=torch.int32, device=DEVICE)
        STOCK_PREFILL(selector, logits, starts, ends, theirs, K)
        assert values(logits, ours[:6, :K], starts) == values(logits, theirs, starts)


@from_0_35
def test_bf16_scores_reach_ours_in_both_phases(start):
    selector, logits, out = start(), scores(2, dtype=torch.bfloat16), buffer(1)[:, :K]
    with (
        mock.patch.object(selector, "_prefill_deep_select", True),
        mock.patch("vllm.model_executor.layers.indexer_topk.is_deep_select_supported"),
    ):
        assert not selector.prefill_takes_bf16_logits(logits, K, 1)
    selector(logits, ints([[WIDTH], [K + 9]]), 1, out, K, WIDTH)
    assert torch.equal(out, reference.topk(logits, K, ends=ints([WIDTH, K + 9])))


@pytest.mark.gpu
def test_a_graph_replays_with_longer_rows(start):
    selector, logits, lengths, out = start(), scores(4), ints([[2], [2]]), buffer(3)[:, :K]
    replayed(lambda: selector(logits, lengths, 2, out, K, 2), lambda: lengths.copy_(ints([[WIDTH], [3000]])))
    assert torch.equal(out, reference.topk(logits, K, ends=ints([WIDTH - 1, WIDTH, 2999, 3000])))


def test_a_model_without_such_an_indexer_stops_the_start(start):
    with pytest.raises(PluginError, match=r"cannot install topk.* no token indexer"):
        start(None)


@from_0_35
def test_an_indexer_that_would_pass_it_by_stops_the_start(start, other_model, monkeypatch):
    with pytest.raises(PluginError, match="Special has kernels of its own"):
        start(type("Special", (stock.SparseAttnIndexer,), {}))
    fused = "vllm.model_executor.kernels.attention.dsa.fused_mqa_topk"
    with mock.patch(f"{fused}.fused_mqa_topk_available"), mock.patch(f"{fused}.FUSED_MQA_TOPK_TOPKS", (K,)):
        with pytest.raises(PluginError, match="set VLLM_USE_FUSED_MQA_TOPK=0"):
            start()
        monkeypatch.setenv(targets.FUSED_TOPK_VARIABLE, "0")
        start()
    monkeypatch.setattr(other_model.parallel_config, "decode_context_parallel_size", 2)
    monkeypatch.setattr(stock, "get_dcp_group", mock.Mock())
    with pytest.raises(PluginError, match="context parallelism"):
        start()


@from_0_35
def test_the_other_indexers_k():
    from vllm.models.glm5next.nvidia.sparse_indexer import SparseAttnIndexerKpool
    from vllm.models.hy_v4_flash.nvidia.compressed_indexer import FlashCompressedIndexer

    config = SimpleNamespace(model_config=SimpleNamespace(hf_text_config=SimpleNamespace(index_kpool=4)))
    for kind, held in (
        (SparseAttnIndexerKpool, {"topk_tokens": 2048}),
        (FlashCompressedIndexer, {"group_budget": 512}),
    ):
        indexer = object.__new__(kind)
        vars(indexer).update(held)
        assert topk.tokens_chosen_by(indexer, config) == 512
