import json

import pytest

from minimax_plugin import load_config
from minimax_plugin.checkpoint.config import Indexer, RoutingConfig
from minimax_plugin.checkpoint.config_file import MAX_BYTES, ConfigError
from minimax_plugin.checkpoint.quantization import Quantization
from minimax_plugin.tools.tiny import configs


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "config.json").write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )
        return load_config(tmp_path)

    return load


def m3(**text):
    config = configs.m3(4)
    config["text_config"].update(text)
    return config


def test_m2(load):
    settings = load(configs.m2())
    assert settings.routing == RoutingConfig(256, 8, "sigmoid", True, True, 1.0, 0, (0, 1))
    assert (settings.family, settings.swiglu, settings.indexer, settings.quantization) == (
        "m2",
        None,
        None,
        None,
    )


def test_m3(load):
    settings = load(m3())
    assert settings.routing == RoutingConfig(128, 4, "sigmoid", True, True, 2.0, 1, (1, 2))
    assert settings.indexer == Indexer(4, 128, 128, 16, 0, 1, "max", (1, 2))
    assert str(settings.swiglu) == "alpha 1.702 (model), beta 1 (default), clamp 7 (model)"


def test_m3s_scale_is_transformers_where_the_config_has_none(load):
    from transformers import MiniMaxM3VLTextConfig

    assert load(m3(routed_scaling_factor=None)).routing.scale == MiniMaxM3VLTextConfig().routed_scaling_factor


def test_a_config_saved_by_transformers_reads_the_same(tiny, tmp_path):
    from transformers import AutoConfig

    AutoConfig.from_pretrained(tiny["m3"]).save_pretrained(tmp_path)
    assert "index_n_heads" in (tmp_path / "config.json").read_text()
    assert load_config(tmp_path / "config.json") == load_config(str(tiny["m3"]))


@pytest.mark.parametrize(
    "variant",
    [
        *(
            json.dumps(m3(), indent=1).replace("\n", "\r\n").encode(e)
            for e in ("utf-8-sig", "utf-16", "utf-16-be")
        ),
        m3(swiglu_limit="7.0", num_local_experts=128.0, scoring_func="Sigmoid", swiglu_beta=None),
        m3(mlp_layer_types=["dense", "sparse", "sparse"], moe_layer_freq=None, use_routing_bias="true"),
        m3(layer_types=["full_attention", "minimax_m3_sparse", "minimax_m3_sparse"]),
        m3()["text_config"],
        {**m3(), **m3()["text_config"], "text_config": None, "quantization_config": None},
    ],
    ids=range(8),
)
def test_as_people_save_it(load, variant):
    assert load(variant) == load(m3())


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ({"quant_method": "fp8"}, ("fp8", "fp8")),
        ({"quant_method": "awq", "bits": 4}, ("awq", "int4")),
        ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, ("mxfp8", "nvfp4")),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a.experts.0": {"quant_algo": "NVFP4"}, "b": {}},
            },
            ("modelopt", "nvfp4"),
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}},
            },
            ("compressed-tensors", "mxfp4"),
        ),
    ],
)
def test_the_experts_real_format(load, quant, expected):
    assert load({**m3(), "quantization_config": quant}).quantization == Quantization(*expected)


def test_modelopts_own_file_counts(load, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert load(configs.m2()).quantization == Quantization("modelopt", "nvfp4")


@pytest.mark.parametrize(("keys", "cause"), [(None, " is missing"), ({"group_size": "n/a"}, ".group_size")])
def test_a_mistake_in_modelopts_file_is_blamed_on_that_file(load, tmp_path, keys, cause):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": keys}))
    with pytest.raises(ConfigError, match=f"hf_quant_config.json: quantization{cause}"):
        load(configs.m2())


def test_swiglu_keys_in_the_quant_config_come_first(load):
    swiglu = load({**m3(), "quantization_config": {"quant_method": "fp8", "gemm1_beta": 0}}).swiglu
    assert (swiglu.beta, swiglu.source["beta"]) == (0, "quant")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (json.dumps(m3()).encode()[:200], "truncated JSON"),
        (b"{'a': 1}", "not valid JSON at line 1"),
        (b'{"a": 1,}', "no comments, trailing commas"),
        (b"\x80\x81\x82\x83", "not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"[]", "this is a list"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b"[" * 100_000, "nested more than"),
        (b'{"a":' * 100_000, "nested more than"),
        ({"model_type": "llama"}, "not a MiniMax-M2 or M3 config: this one is for 'llama'"),
        ({"model_type": "minimax"}, "not a MiniMax-M2 or M3 config"),
        ({**m3(), "text_config": 3}, "text_config must be a valid dictionary, got 3"),
        (m3(num_experts_per_tok=129), "more than the 128"),
        (m3(num_local_experts=None), "num_local_experts is missing"),
        (m3(num_hidden_layers=2.5), "num_hidden_layers must be a valid integer, got 2.5"),
        (m3(num_hidden_layers=4), "an entry for each of 4 layers"),
        (m3(swiglu_limit=-7), "swiglu_limit must be above 0"),
        (m3(scoring_func="tanh"), "scoring_func must be 'sigmoid', 'softmax' or 'sqrtsoftplus', got 'tanh'"),
        (m3(routed_scaling_factor=0), "routed_scaling_factor"),
        (m3(index_n_heads=2), "they must agree"),
        (m3(num_local_experts=True), "num_local_experts must be a valid integer, got 'true'"),
        (m3(num_local_experts=10**6), "num_local_experts must be less than or equal to"),
        (m3(routed_scaling_factor="inf"), "routed_scaling_factor must be a finite number"),
        (m3(quantization_config={"quant_method": "awq", "group_size": "big"}), "config.group_size must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_line_names_the_file_and_the_cause(load, tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        load(content)
    assert str(caught.value).startswith(f"{tmp_path / 'config.json'}: ")
    assert "\n" not in str(caught.value)


def test_keys_named_like_our_fields_are_not_read(load):
    assert load(m3(top_k=50, scale=3, heads=9, layers=[0], renormalize=False)) == load(m3())


def test_a_missing_and_a_huge_file(tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json: No such file"):
        load_config(tmp_path)
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ConfigError, match="over 64 MiB"):
        load_config(tmp_path)
