"""A worker's start, through the two methods of SGLang's `ModelRunner` that are hooked."""

import json
from types import SimpleNamespace

import pytest
import torch
from sglang.srt import runtime_context

from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.sglang import targets, worker
from minimax_plugin.tools.tiny import configs

M2, DENSE_M3 = configs.m2(), {"model_type": "minimax_m3_dspark"}


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Takes a target's config and its draft's. Their models have no layers."""
    kind = targets.LOAD_MODEL._place()[0]
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path))
    for name in ("load_model", "init_attention_backends"):
        monkeypatch.setattr(kind, name, lambda self: None)

    def runner(config, is_draft, stage):
        text = SimpleNamespace(num_hidden_layers=2)
        config = SimpleNamespace(**config, to_dict=lambda config=config: config)
        return SimpleNamespace(
            is_draft_worker=is_draft,
            device="cpu",
            model=torch.nn.Module(),
            model_config=SimpleNamespace(hf_config=config, hf_text_config=text, context_len=1024),
            server_args=SimpleNamespace(pp_size=2 if stage else 1, enable_torch_compile=False),
            layer_info=stage and SimpleNamespace(start_layer=stage[0], end_layer=stage[1]),
            attn_backend=None,
            token_to_kv_pool=None,
        )

    def start(plugin, *configs, stage=None):
        monkeypatch.setenv("MINIMAX_PLUGIN", plugin)
        worker.hook()
        runners = [runner(config, bool(number), stage) for number, config in enumerate(configs)]
        with runtime_context.get_context().override_server_args():
            for name in filter(vars(kind).get, ("load_model", "init_attention_backends")):
                for each in runners:
                    getattr(kind, name)(each)
        (file,) = tmp_path.glob("*.json")
        return json.loads(file.read_text())

    return start


def test_a_dense_draft_with_a_minimax_type_has_its_own_rows_and_stops_nothing(start, tiny):
    first_stage = json.loads((tiny["m3"] / "config.json").read_text())
    (draft,) = start("minimax:router,indexer", first_stage, DENSE_M3, stage=(0, 1))["drafts"]
    assert [row["runs"] for row in draft["parts"]] == [
        "nothing",
        "engine",
        "nothing",
        "engine",
        "engine",
        "engine",
    ]


def test_a_draft_that_swiglu_would_refuse_stops_nothing(start):
    (draft,) = start("minimax", M2, DENSE_M3)["drafts"]
    assert (draft["model"], draft["parts"][1]["runs"]) == ("m3", "engine")


def test_a_stage_with_such_layers_must_reach_a_named_hook(start, tiny):
    with pytest.raises(PluginError, match="without reaching the hook for router"):
        start("minimax:router", json.loads((tiny["m3"] / "config.json").read_text()), stage=(1, 3))


def test_an_older_sglang_starts_and_the_table_says_what_is_off(start, monkeypatch):
    monkeypatch.delattr(targets.LOAD_MODEL._place()[0], "init_attention_backends")
    row = start("minimax", M2)["parts"][0]
    assert (row["runs"], "init_attention_backends is missing" in row["detail"]) == ("engine", True)
