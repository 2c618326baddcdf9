"""`check` on quantised checkpoints: groups that ranks cut, unknown methods and NVFP4's global scales."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from minimax_plugin.tools.tiny import configs

from .support import BLOCKS, FLASH, INT4, MXFP8, compressed, m2, problems, runs

GROUPS = compressed(weights={**INT4, "group_size": 128})
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
BOTH = ["vllm", "sglang"]


def engines(findings):
    return [server["engine"] for server in findings["servers"]]


@pytest.mark.parametrize(
    ("quant", "width", "served"),
    [
        (GROUPS, 1536, []),
        (compressed(weights={**INT4, "group_size": "64"}), 1536, BOTH),
        (compressed(weights={**INT4, "group_size": -1}), 1536, BOTH),
        (compressed(["re:.*experts.*"], weights={**INT4, "group_size": 128}), 1536, BOTH),
        (compressed(["re:(?!lm_head).*"], weights={**INT4, "group_size": 128}), 1536, []),
        (compressed(weights={**INT4, "group_size": 128}, targets=["MiniMaxM2Experts"]), 1536, []),
        (AWQ, 1536, BOTH),
        (AWQ, 128, []),
        ({**AWQ, "quant_method": "gptq"}, 1536, ["vllm"]),
        (NVFP4, 128, BOTH),
        (NVFP4, 192, []),
        (compressed(weights={"num_bits": 4, "type": "float", "group_size": 32}), 128, []),
        ({"quant_algo": "MIXED", "quantized_layers": {"mlp.experts": {"quant_algo": "MXFP8"}}}, 128, []),
    ],
    ids=range(13),
)
def test_a_group_of_the_experts_that_eight_ranks_cut(check, quant, width, served):
    config = m2(quantization_config=quant, intermediate_size=width)
    code, findings = check("--gpu", "hopper", "--tp", 8, config=config)
    assert (code, engines(findings)) == (int(not served), served)
    assert (f"{width // 8} columns a rank" in problems(findings)) == (served != BOTH)
    assert engines(check("--gpu", "hopper", "--tp", 8, "--ep", 8, config=config)[1]) == BOTH


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shared_intermediate_size": 192}, "the shared expert"),
        ({"dense_intermediate_size": 192}, "the dense MLP"),
        ({"head_dim": 48}, "the attention's o_proj"),
    ],
)
def test_expert_parallelism_still_splits_the_other_weights(check, change, words):
    whole = {"shared_intermediate_size": 512, "dense_intermediate_size": 512, "quant": GROUPS}
    flags = ("--engine", "vllm", "--tp", 4, "--ep", 4)
    assert check(*flags, **whole)[0] == 0
    code, findings = check(*flags, **whole | change)
    assert (code, words in problems(findings)) == (1, True)
    assert "expert-parallel" not in findings["warnings"][0]["cure"]


@pytest.mark.parametrize(
    ("quant", "served"),
    [
        ({"quant_method": "exl3", "bits": 2.15}, []),
        ({"quant_method": "exl3", "bits": 4}, []),
        ({"quant_method": "HQQ", "bits": "mixed"}, []),
        ({"quant_method": "gguf"}, ["sglang"]),
        ({"quant_method": "torchao"}, ["vllm"]),
    ],
)
def test_a_method_that_an_engine_does_not_have(check, quant, served):
    code, findings = check("--gpu", "H100", config=m2(quantization_config=quant))
    method = quant["quant_method"].lower()
    assert (code, engines(findings)) == (int(not served), served)
    assert findings["quantization"] == {"method": method, "experts": method}
    (trap,) = findings["warnings"]
    assert (method in trap["problem"], "another plugin" in trap["cure"]) == (True, True)


def test_an_engine_that_cannot_load_it_is_not_said_to_run_it_well(check, run, tmp_path):
    code, findings = check("--gpu", "B200", config=m2(quantization_config={"quant_method": "exl3"}))
    assert (code, "route for itself" in problems(findings)) == (1, False)
    assert "WRONG    vLLM and SGLang: " in run(tmp_path)[1]
    assert "SGLang" not in run(tmp_path, "--engine", "vllm", "--tp", 5)[1]


def save_scales(folder, scales, sharded):
    tensors = {f"model.layers.1.{name}": np.array(value, np.float32) for name, value in scales.items()}
    files = {
        name: f"part-{i}.safetensors" if sharded else "model.safetensors" for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    if sharded:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("gate", "up", "tensor", "value", "words"),
    [
        ("w1", "w3", "weight_scale_2", 20, "up's is 10 times the gate's"),
        ("gate_proj", "up_proj", "weight_scale_2", [1], "up's is 0.5 times the gate's"),
        ("w1", "w3", "weight_global_scale", 0.2, "up's is 10 times the gate's"),  # It stores 1 / scale.
        ("w1", "w3", "weight_scale_2", 2, None),
    ],
)
def test_nvfp4_with_different_global_scales(check, tmp_path, sharded, gate, up, tensor, value, words):
    scales = {f"block_sparse_moe.experts.{at}.{half}.{tensor}": 2 for at in (0, 5, 9) for half in (gate, up)}
    save_scales(tmp_path, scales | {f"block_sparse_moe.experts.5.{up}.{tensor}": value}, sharded)
    code, findings = check("--gpu", "H100", config=m2(quantization_config=NVFP4))
    assert (code, len(findings["warnings"])) == (0, bool(words))
    for trap in findings["warnings"]:
        assert all(each in trap["problem"] for each in (words, "1 of 3", "experts.5", "take the gate's"))
        assert all(each in trap["cure"] for each in ("into the block scales", "stops the start"))


def test_no_repair_is_promised_for_the_shared_expert(check, tmp_path):
    name = "block_sparse_moe.shared_experts.{}_proj.weight_scale_2"
    save_scales(tmp_path, {name.format("gate"): 1, name.format("up"): 3}, False)
    (trap,) = check("--gpu", "H100", quant=NVFP4)[1]["warnings"]
    assert ("3 times" in trap["problem"], "plugin" in trap["cure"]) == (True, False)


@pytest.mark.parametrize("content", ['{"weight_map": {"a": ', "version https://git-lfs", '{"weight_map": 3}'])
def test_an_unreadable_index_is_said_to_be_so(check, tmp_path, content):
    (tmp_path / "model.safetensors.index.json").write_text(content)
    code, findings = check()
    assert (code, "model.safetensors.index.json" in problems(findings)) == (0, True)


@pytest.mark.parametrize(
    ("family", "quant", "flags", "backends"),
    [
        ("m2", BLOCKS, "hopper --tp 4", ["triton", "triton"]),
        ("m2", BLOCKS, "hopper --tp 4 --ep 4", ["flashinfer_cutlass", "triton"]),
        ("m3", None, "hopper", ["flashinfer_cutedsl", "triton"]),
        ("m3", None, "sm_120", ["flashinfer_cutlass", "triton"]),
        ("m3", MXFP8, "hopper", ["humming"]),
        ("m3", MXFP8, "sm_120 --engine vllm", ["marlin"]),
        ("m3", NVFP4, "hopper", ["humming", "marlin"]),
        ("m2", NVFP4, "sm_120", ["flashinfer_cutlass", "flashinfer_cutlass"]),
        ("m2", NVFP4, "blackwell", ["flashinfer_trtllm", "flashinfer_trtllm_routed"]),
        ("m3", FLASH["quant"], "hopper --engine vllm --engine-version 0.36.0", ["emulation"]),
        ("m3", FLASH["quant"], "hopper --engine vllm --engine-version 0.35.0", ["humming"]),
        ("m2", AWQ, "hopper", ["humming", "marlin"]),
        ("m2", AWQ, "sm_120", ["marlin", "marlin"]),
    ],
    ids=range(13),
)
def test_the_default_moe_backend(check, family, quant, flags, backends):
    config = {**(m2() if family == "m2" else configs.m3(4)), "quantization_config": quant}
    findings = check("--gpu", *flags.split(), config=config)[1]
    assert [server["moe_backend"] for server in findings["servers"]] == backends


def test_only_trtllm_routes_for_itself(check):
    """Its bf16 kernel has no SwiGLU-OAI, so vLLM does not pick it for M3."""
    flags = ("--engine", "vllm", "--gpu", "B200")
    assert [runs(check(*flags, config=each)[1])[0]["router"] for each in (m2(), None)] == ["either", "plugin"]
