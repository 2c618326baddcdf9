import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from minimax_plugin.tools.cli import main
from minimax_plugin.tools.tiny import configs


def compressed(**scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"targets": ["Linear"], **scheme}}}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """The exit code and the findings for the tiny M3's config, with these changes."""
    for name in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):
        monkeypatch.delenv(name, raising=False)

    def run(*flags, quant=None, sparse=None, **text):
        config = {**configs.m3(4), "quantization_config": quant}
        config["text_config"].update(text)
        config["text_config"]["sparse_attention_config"].update(sparse or {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        code = main(["check", str(tmp_path), "--json", *flags])
        findings = json.loads(capsys.readouterr().out)
        assert main(["check", str(tmp_path), *flags]) == code
        printed = " ".join(capsys.readouterr().out.split())
        assert all(trap["cure"] in printed for trap in findings["warnings"])
        return code, findings

    return run


def problems(findings):
    return "; ".join(trap["problem"] for trap in findings["warnings"])


def test_m3(check):
    code, findings = check("--tp", "2")
    assert (code, list(findings)) == (0, ["routing", "swiglu", "indexer", "quantization", "warnings"])
    assert (findings["routing"]["top_k"], findings["routing"]["layers"]) == (4, "1-2")
    assert findings["swiglu"]["source"] == {"alpha": "model", "beta": "default", "clamp": "model"}
    assert findings["indexer"]["heads_per_rank"] == 2
    assert findings["indexer"]["key_bytes_per_token"] == {"bf16": 512, "fp8": 256}
    assert (findings["quantization"], findings["warnings"]) == (None, [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "silu"}, "transformers saves an M3 config"),
        ({"swiglu_beta": 0}, "fix it at 1"),
        ({"quant": {"quant_method": "w4afp8"}}, "computes plain SiLU"),
    ],
)
def test_what_only_sglang_would_serve_wrongly(check, change, words):
    for flags, code, told in (
        ([], 0, True),
        (["--engine", "vllm"], 0, False),
        (["--engine", "sglang"], 1, True),
    ):
        got, findings = check(*flags, **change)
        assert (got, words in problems(findings)) == (code, told)


def test_ranks_that_cannot_share_the_heads(check):
    assert [check("--tp", tp)[0] for tp in ("3", "6", "8", "16")] == [1, 1, 0, 1]
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for tp, told in (("4", False), ("8", True)):
        assert (
            "whole blocks" in problems(check("--tp", tp, quant=blocks, intermediate_size=1536)[1])
        ) == told


@pytest.mark.parametrize(
    ("quant", "experts"),
    [
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "w4a8_awq"),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}},
            "mxfp4",
        ),
        (compressed(weights={"num_bits": "4", "type": "FLOAT", "group_size": "32"}), "mxfp4"),
        (compressed(weights={"num_bits": 4, "type": "int"}, input_activations={"num_bits": 8}), "w4a8"),
    ],
)
def test_the_experts_real_format(check, quant, experts):
    code, findings = check("--engine", "sglang", quant=quant)
    assert (code, findings["quantization"]["experts"]) == (int(experts.startswith("w4a8")), experts)


@pytest.mark.parametrize(
    ("quant", "words"),
    [
        (compressed(weights={"num_bits": 4, "type": "int"}), "names a flag that works"),
        ({"quant_method": "mxfp8"}, "--moe-runner-backend flashinfer_trtllm"),
    ],
)
def test_what_sglang_serves_on_some_kernels_is_a_warning(check, quant, words):
    code, findings = check("--engine", "sglang", quant=quant)
    assert (code, words in findings["warnings"][0]["cure"]) == (0, True)


def test_a_quantised_checkpoint(check):
    code, findings = check("--engine", "vllm", quant={"quant_method": "mxfp8", "gemm1_alpha": 1.5})
    assert (code, findings["swiglu"]["alpha"], findings["swiglu"]["source"]["alpha"]) == (0, 1.5, "quant")
    assert "route for itself" in problems(findings)
    assert "1.5 in the quant config and 1.702 in the model config" in problems(findings)


def test_an_indexer_that_stays_with_the_engine(check):
    indexer = check(sparse={"sparse_score_type": "lse"})[1]["indexer"]
    assert (indexer["runs"], indexer["reason"]) == ("engine", "it scores blocks by lse, not by max")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_bias_in_bf16(check, tmp_path, sharded):
    name, file = "layers.1.e_score_correction_bias", "part-2.safetensors" if sharded else "model.safetensors"
    if sharded:
        index = {"weight_map": {"embed": "part-1.safetensors", name: file}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for dtype in (torch.float32, torch.bfloat16):
        save_file({name: torch.zeros(4, dtype=dtype)}, tmp_path / file)
        assert ("stored in BF16" in problems(check()[1])) == (dtype == torch.bfloat16)
    (tmp_path / file).write_text("version https://git-lfs")
    assert check()[1]["warnings"] == []


@pytest.mark.parametrize(
    ("variable", "value", "out"),
    [
        ("VLLM_PLUGINS", "other,minimax", False),
        ("VLLM_PLUGINS", "other, minimax", True),
        ("VLLM_PLUGINS", "", True),
        ("SGLANG_PLUGINS", "other, minimax", False),
        ("SGLANG_PLUGINS", "", False),
        ("SGLANG_PLUGINS", "other", True),
    ],
)
def test_a_list_of_plugins_as_each_engine_reads_it(check, monkeypatch, variable, value, out):
    monkeypatch.setenv(variable, value)
    assert (f"{variable} leaves the plugin out" in problems(check()[1])) == out


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(configs.m3(4)).replace("7.0", '"inf"'),
        '{"model_type": "llama"}',
        '{"model_type": "minimax_m2", ',
        None,
    ],
)
def test_unreadable_input_gets_one_line(tmp_path, capsys, content):
    if content:
        (tmp_path / "config.json").write_text(content)
    assert main(["check", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / "config.json") in line


def test_a_name_on_the_hub_needs_no_torch_and_runs_no_remote_code(tmp_path):
    cached = tmp_path / "models--some--m2"
    snapshot = cached / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(snapshot.name)
    (snapshot / "config.json").write_text(
        json.dumps({**configs.m2(), "auto_map": {"AutoConfig": "own.Config"}})
    )
    (snapshot / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (snapshot / "own.py").write_text("raise SystemExit(9)")
    code = (
        "import sys; sys.modules['torch'] = None; from minimax_plugin.tools.cli import main; sys.exit(main())"
    )
    environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    found, absent = (
        subprocess.run(
            [sys.executable, "-c", code, "check", name], env=environment, capture_output=True, text=True
        )
        for name in ("some/m2", "some/other")
    )
    assert found.returncode == 0, found.stderr
    assert "nvfp4 (quant_method modelopt)" in found.stdout
    assert (absent.returncode, absent.stderr.count("\n")) == (2, 1)
