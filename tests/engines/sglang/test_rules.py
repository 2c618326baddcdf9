"""The rules that `check` and the worker share, against what SGLang makes of the same configs."""

import json
from types import SimpleNamespace

import pytest
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_overrides.minimax_m3 import _minimax_m3_overrides
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.server_args import ServerArgs

from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.sglang.compat import SGLANG
from minimax_plugin.engines.swiglu_guard import rules
from minimax_plugin.tools.check import checkpoint, methods, paths, stacks
from minimax_plugin.tools.tiny import configs

from ...tools.check.support import servers
from .test_experts import backends, model, one_rank  # noqa: F401

MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
FLASH = {**MXFP8, "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"}


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("family", "key"),
    [(family, key) for family in ("m2", "m3") for key in (None, *rules.NEEDED["sglang", family])],
)
def test_a_config_is_refused_where_sglangs_has_no_default(tmp_path, family, key):
    config = configs.m2() if family == "m2" else configs.m3(4)
    config.get("text_config", config).pop(key, None)
    live = ModelConfig(saved(tmp_path, config), trust_remote_code=False)
    assert bool(servers(tmp_path, "sglang")) == (key is None)
    if key is None:
        rules.enforce(SGLANG, live.hf_config)
    else:
        assert not hasattr(live.hf_text_config, key)
        with pytest.raises(PluginError, match=f"the config lacks {key}"):
            rules.enforce(SGLANG, live.hf_config)


def test_fp8_blocks_pass_where_sglang_builds_the_layer(tmp_path):
    quant = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = saved(tmp_path, {**configs.m2(), "intermediate_size": 1536, "quantization_config": quant})
    eight = {"tp_size": 8, "attn_tp_size": 8, "moe_tp_size": 8, "tp_group": SimpleNamespace(world_size=8)}
    with backends(), runtime_context.get_parallel().override(**eight):
        if servers(folder, "sglang", tp=8):
            assert model("fp8_block", width=1536).layers["3"].experts.w2_weight.shape[2] == 192
        else:
            with pytest.raises(ValueError, match="192 is not divisible"):
                model("fp8_block", width=1536)


@pytest.mark.parametrize(
    ("quant", "gpu"), [(None, "H100"), (None, "B200"), (MXFP8, "B200"), (FLASH, "H100"), (FLASH, "B200")]
)
def test_the_default_path_is_the_one_that_sglang_picks(tmp_path, quant, gpu):
    if quant == FLASH and SGLANG.version == "0.5.22":
        pytest.skip("M3.1 came with 0.5.23")
    folder = saved(tmp_path, {**configs.m3(4), "quantization_config": quant})
    (stack,) = stacks.candidates("sglang", gpu=gpu)
    ours, new = paths.default_path(checkpoint.read_checkpoint(folder), stack), gpu == "B200"
    arguments = ServerArgs(model_path="dummy", moe_a2a_backend="none")
    arguments._quantization_explicitly_unset = False
    config = SimpleNamespace(**configs.m3(4), quantization_config=quant)
    with runtime_context.override_platform(is_sm90=not new, is_sm100=new, is_blackwell=new):
        picked = _minimax_m3_overrides(arguments, config)
    assert (ours.runner, ours.all_to_all) == (
        picked["moe_runner_backend"],
        picked.get("moe_a2a_backend", "none"),
    )


def test_check_knows_every_quant_method():
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    assert set(QUANTIZATION_METHODS) <= methods.METHODS["sglang"]
