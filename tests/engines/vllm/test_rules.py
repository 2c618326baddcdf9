"""The rules that `check` and the worker share, against what vLLM makes of the same configs."""

from types import SimpleNamespace

import pytest
from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape
from vllm.models.minimax_m3.nvidia.model import _sparse_attention_layer_ids

from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.swiglu_guard import rules
from minimax_plugin.engines.vllm.compat import VLLM
from minimax_plugin.tools.check.methods import METHODS

from ...tools.check.support import servers
from .support import config_for, edited


def verdicts(folder):
    """vLLM's own config, and whether `check` and a worker each pass it."""
    config = config_for(folder).model_config.hf_config
    try:
        rules.enforce(VLLM, config)
    except PluginError:
        return config, bool(servers(folder, "vllm")), False
    return config, bool(servers(folder, "vllm")), True


@pytest.mark.window
@pytest.mark.skipif(VLLM.before("0.34"), reason="it ignores layer_types")
@pytest.mark.parametrize("word", [None, "minimax_m3_sparse", "indexed_attention"])
def test_m3_is_refused_exactly_where_vllm_builds_other_sparse_layers(tiny, tmp_path, word):
    def edit(config):
        if word:
            sparse = config["text_config"].pop("sparse_attention_config")
            config["text_config"].update(index_n_heads=4, index_head_dim=128, index_topk_blocks=16)
            marks = sparse["sparse_attention_freq"]
            config["text_config"]["layer_types"] = [word if mark else "full_attention" for mark in marks]

    config, *passed = verdicts(edited(tiny["m3"], tmp_path / "edited", edit))
    assert passed == [_sparse_attention_layer_ids(config.text_config) == {1, 2}] * 2


@pytest.mark.parametrize("key", [None, *rules.NEEDED["vllm", "m2"]])
def test_m2_is_refused_where_vllms_config_has_no_default(tiny, tmp_path, key):
    config, *passed = verdicts(edited(tiny["m2"], tmp_path / "edited", lambda config: config.pop(key, None)))
    assert passed == [key is None] * 2
    assert not hasattr(config, str(key))


@pytest.mark.parametrize("width", [1536, 128])
def test_fp8_blocks_pass_where_vllm_refines_them(tiny, tmp_path, width):
    quant = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = edited(
        tiny["m2"],
        tmp_path / "edited",
        lambda config: config.update(quantization_config=quant, intermediate_size=width),
    )
    layer = SimpleNamespace(intermediate_size_per_partition=width // 8, tp_size=8, hidden_dim=256)
    assert bool(servers(folder, "vllm", tp=8)) == bool(refine_fp8_moe_block_shape(layer, [128, 128]))


def test_check_knows_every_quant_method():
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    assert set(QUANTIZATION_METHODS) <= METHODS["vllm"]


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_e5m2"])
def test_the_indexer_on_sm_120_is_left_where_vllm_picks_flashinfers(tiny, monkeypatch, cache):
    from vllm.models.minimax_m3.common import sparse_attention as stock

    if not hasattr(stock, "minimax_m3_use_flashinfer_msa"):
        pytest.skip("FlashInfer's indexer came with 0.35")
    sm_120 = SimpleNamespace(
        is_cuda=lambda: True,
        is_device_capability=lambda sm: sm == 120,
        is_device_capability_family=lambda sm: sm == 120,
    )
    monkeypatch.setattr(stock, "current_platform", sm_120)
    for name in ("has_flashinfer_msa_packed_kv", "has_flashinfer_msa_per_token_topk"):
        monkeypatch.setattr(stock, name, lambda: True)
    sizes = {"topk_blocks": 16, "num_heads": 8, "num_kv_heads": 4}
    picked = stock.minimax_m3_use_flashinfer_msa(
        **sizes, kv_cache_dtype=cache, indexer_kv_dtype="bf16", model_dtype=None
    )
    (server,) = servers(tiny["m3"], "vllm", gpu="sm_120", kv_cache_dtype=cache)
    assert server["parts"]["indexer"]["runs"] == ("engine" if picked else "plugin")
