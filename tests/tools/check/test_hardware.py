"""`check` on the GPUs that it is given: their names, their memory and the KV cache's dtype."""

import json
import re

import pytest
from safetensors.torch import load_file

from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.tiny import configs, write_tiny

from .support import FLASH, MXFP8, problems, runs


def full_size(quant=None):
    """M3's published sizes: 427 billion parameters."""
    config = {**configs.m3(4, [0] * 3 + [1] * 57), "quantization_config": quant}
    config["text_config"].update(hidden_size=6144, vocab_size=200_064, num_attention_heads=64)
    config["text_config"].update(
        intermediate_size=3072, shared_intermediate_size=3072, dense_intermediate_size=12_288
    )
    return config


def test_m3_does_not_fit_one_rtx_3090(check):
    code, findings = check("--gpu", "RTX 3090", config=full_size())
    assert (code, "do not fit" in problems(findings)) == (1, True)
    assert findings["memory"]["weight_bytes"] == pytest.approx(2 * 427e9, rel=0.005)
    advice = findings["warnings"][0]["cure"]
    assert "40 such GPUs (--tp 8 --pp 5)" in advice
    assert check("--gpu", "RTX 3090", "--tp", 8, "--pp", 5, config=full_size())[1]["warnings"] == []


@pytest.mark.parametrize(
    ("quant", "flags", "code", "words"),
    [
        (None, "H100 --tp 8", 1, "do not fit"),
        (None, "H100 --tp 8 --pp 2", 0, ""),
        (None, "H200 --tp 8", 0, ""),
        (None, "8xH200", 0, ""),
        (None, "H200:8", 0, ""),
        (None, "8xH200 --tp 4", 1, "do not fit"),
        (None, "H200 --ep 8", 0, ""),
        (None, "hopper", 0, ""),
        (MXFP8, "H100 --tp 8", 0, ""),
        (MXFP8, "A100 --tp 8", 0, ""),
        (MXFP8, "A100-SXM4-40GB --tp 8", 1, "do not fit"),
        (FLASH["quant"], "H100 --tp 4", 0, ""),
        (FLASH["quant"], "H100 --tp 2", 1, "do not fit"),
        (FLASH["quant"], "RTX5090 --tp 8", 0, "little room"),
    ],
    ids=range(14),
)
def test_whether_the_weights_fit(check, quant, flags, code, words):
    got, findings = check("--engine", "vllm", "--gpu", *flags.split(), config=full_size(quant))
    assert (got, bool(findings["warnings"]), words in problems(findings)) == (code, bool(words), True)
    assert findings["memory"]["fits"] == (None if flags == "hopper" else not code)


@pytest.mark.parametrize(("family", "experts"), [("m2", "bf16"), ("m2", "int4"), ("m3", "nvfp4")])
def test_the_estimate_is_the_size_of_the_weights(run, tmp_path, family, experts):
    write_tiny(family, tmp_path / "tiny", experts=experts)
    estimate = json.loads(run(tmp_path / "tiny", "--json")[1])["memory"]["weight_bytes"]
    tensors = load_file(tmp_path / "tiny" / "model.safetensors")
    size = sum(
        each.nbytes
        for name, each in tensors.items()
        if re.search("model\\.|lm_head", name) and "vision" not in name
    )
    assert estimate == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize("gpu", ["MI355X", "AMD Instinct MI300X", "gfx950", "8xMI325X", "Radeon RX 7900 XTX"])
def test_on_amd_everything_stays_with_the_engine(check, gpu):
    code, findings = check("--gpu", gpu, "--tp", 1, quant=MXFP8)
    assert (code, [set(parts.values()) for parts in runs(findings)]) == (0, [{"engine"}] * 2)


@pytest.mark.parametrize(
    ("name", "architecture", "gib"),
    [
        ("H100SXM", "Hopper", 80),
        ("h100sxm5", "Hopper", 80),
        ("H100PCIe", "Hopper", 80),
        ("H100NVL", "Hopper", 94),
        ("H100,H100", "Hopper", 80),
        ("NVIDIA H100 80GB HBM3, 81920 MiB", "Hopper", 80),
        ("NVIDIA H20-3e", "Hopper", 141),
        ("HGXH200", "Hopper", 141),
        ("A100_40G", "Ampere", 40),
        ("RTX3090Ti", "Ampere", 24),
        ("NVIDIA RTX 6000 Ada Generation", "Ada", 48),
        ("RTX 6000 Pro", "RTX Blackwell", 96),
        ("DGX Spark", "RTX Blackwell", 128),
    ],
)
def test_a_gpu_and_its_memory(check, name, architecture, gib):
    findings = check("--gpu", name)[1]
    assert (findings["servers"][0]["gpu"], findings["memory"]["gpu_bytes"]) == (architecture, gib * 2**30)


@pytest.mark.parametrize("names", ["H100,B200", "H100 B200", "H100/H200", "A100 or sm_90", "H100 blackwell"])
def test_several_gpus_are_an_error(check, names):
    with pytest.raises(CannotRun, match="more than one kind of GPU"):
        check("--gpu", names)


@pytest.mark.parametrize(
    ("flags", "indexer", "attention"),
    [
        ("vllm --gpu sm_120", "engine", "engine"),
        ("vllm --gpu sm_120 --engine-version 0.34.0", "plugin", "plugin"),
        ("vllm --gpu sm_120 --kv-cache-dtype fp8_e5m2", "plugin", "engine"),
        ("vllm --gpu H100 --kv-cache-dtype fp8", "plugin", "plugin"),
        ("vllm --gpu H100 --kv-cache-dtype FP8_E5M2", "plugin", "engine"),
        ("sglang --gpu H100 --kv-cache-dtype fp8_e4m3", "plugin", "plugin"),
        ("sglang --gpu H100 --kv-cache-dtype fp8_e5m2", "plugin", "engine"),
        ("sglang --gpu A100", "engine", "engine"),  # Its pages hold one token there.
    ],
)
def test_the_takeover_follows_the_gpu_and_the_cache(check, flags, indexer, attention):
    (parts,) = runs(check("--engine", *flags.split())[1])
    assert (parts["indexer"], parts["attention"]) == (indexer, attention)


def test_vllm_keeps_plain_decode_on_a_16_bit_cache(check, run, tmp_path):
    check()
    flags = (tmp_path, "--engine", "vllm", "--gpu", "H100", "--kv-cache-dtype")
    assert ["decode" in run(*flags, dtype)[1] for dtype in ("auto", "bf16", "fp8")] == [True, True, False]


@pytest.mark.parametrize(
    ("flags", "model", "code"),
    [
        ("vllm --gpu H100 --kv-cache-dtype nvfp4", {}, 1),
        ("vllm --gpu B200 --kv-cache-dtype nvfp4", {}, 0),
        ("sglang --gpu B200 --kv-cache-dtype bf16", FLASH, 1),
        ("sglang --gpu B200 --kv-cache-dtype fp8_e4m3", FLASH, 0),
    ],
)
def test_a_cache_that_the_engine_refuses(check, flags, model, code):
    got, findings = check("--engine", *flags.split(), **model)
    assert (got, "KV cache" in problems(findings)) == (code, bool(code))
