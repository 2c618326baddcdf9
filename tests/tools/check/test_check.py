import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from minimax_plugin.engines.core import expert_sizes
from minimax_plugin.engines.core.patching import Engine, PluginError
from minimax_plugin.engines.swiglu_guard import rules
from minimax_plugin.tools.check import gpus, stacks
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.errors import CannotRun
from minimax_plugin.tools.tiny import configs, write_tiny
from minimax_plugin.tuning import UNTIMED

from .support import BLOCKS, FLASH, INT4, MXFP8, compressed, m2, problems, runs


def test_m3(check):
    code, findings = check("--tp", "2")
    assert (code, list(findings)[:5]) == (0, ["routing", "swiglu", "indexer", "quantization", "warnings"])
    assert [findings[part]["runs"] for part in ("routing", "swiglu", "indexer")] == ["plugin"] * 3
    assert (findings["routing"]["top_k"], findings["routing"]["layers"]) == (4, "1-2")
    assert findings["swiglu"]["source"] == {"alpha": "model", "beta": "default", "clamp": "model"}
    assert findings["indexer"]["heads_per_rank"] == 2
    assert findings["indexer"]["key_bytes_per_token"] == {"bf16": 512, "fp8": 256}
    assert (findings["quantization"], findings["warnings"]) == (None, [])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "silu"}, "saved by transformers"),
        ({"swiglu_beta": 0}, "fix beta at 1"),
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


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--engine sglang --tp 4", 0),
        ("--engine sglang --tp 8", 1),
        ("--engine sglang --tp 8 --ep 2", 0),
        ("--engine sglang --tp 8 --engine-version 0.5.22", 1),
        ("--engine sglang --tp 8 --engine-version 1.0.1", 0),
        ("--engine vllm --tp 8", 0),
    ],
)
def test_fp8_blocks_that_the_ranks_cut_through(check, flags, code):
    got, findings = check(*flags.split(), "--gpu", "H200", config=m2(quantization_config=BLOCKS))
    assert (got, ["whole blocks" in trap["problem"] for trap in findings["warnings"]]) == (
        code,
        [True] * code,
    )


def test_blocks_that_no_engine_refines(check):
    quant = compressed(weights={"num_bits": 8, "type": "float", "block_structure": ["128", 128]})
    assert [check("--tp", "8", "--ep", ep, config=m2(quantization_config=quant))[0] for ep in "18"] == [1, 0]
    assert check("--tp", "8", config=m2(quantization_config=BLOCKS, intermediate_size=128))[0] == 1


@pytest.mark.parametrize(
    ("tp", "ep", "experts", "engines"),
    [
        (4, 4, 128, ["vllm", "sglang"]),
        (4, 2, 128, ["sglang"]),
        (2, 8, 128, ["vllm"]),
        (4, 3, 128, []),
        (4, 4, 126, ["vllm"]),
        (8, 8, 4, []),
    ],
)
def test_expert_parallelism_as_each_engine_has_it(check, tp, ep, experts, engines):
    findings = check("--tp", tp, "--ep", ep, "--gpu", "h100", num_local_experts=experts)[1]
    assert [server["engine"] for server in findings["servers"]] == engines


def test_mxfp8_on_sglang_has_one_answer_for_each_gpu(check, run, tmp_path):
    code, findings = check("--engine", "sglang", "--gpu", "H200", quant=MXFP8)
    assert (code, problems(findings)) == (1, "it loads MXFP8 only on Blackwell")
    code, findings = check("--engine", "sglang", "--gpu", "B200", quant=MXFP8)
    assert (code, findings["warnings"]) == (0, [])
    assert runs(findings) == [
        {"router": "plugin", "swiglu": "plugin", "indexer": "either", "attention": "either"}
        | {"gate": "engine", "experts": "engine"}
    ]
    code, findings = check("--engine", "sglang", quant=MXFP8)
    assert (code, [(trap["gpus"], trap["fatal"]) for trap in findings["warnings"]]) == (
        0,
        [(["Hopper"], False)],
    )
    assert run(tmp_path, "--engine", "sglang")[1].endswith(
        "It can be served by SGLang 0.5.23 on Blackwell.\n"
    )


@pytest.mark.parametrize(
    ("gpu", "indexer", "attention"),
    [("A100", "plugin", "plugin"), ("H100", "plugin", "plugin"), ("B200", "engine", "engine")],
)
def test_the_takeover_follows_the_gpu(check, gpu, indexer, attention):
    findings = check("--engine", "vllm", "--gpu", gpu)[1]
    (parts,) = runs(findings)
    assert (parts["indexer"], findings["indexer"]["runs"], parts["attention"]) == (
        indexer,
        indexer,
        attention,
    )


@pytest.mark.parametrize(
    ("sm", "names"),
    [
        (80, "A100|NVIDIA A100-SXM4-80GB|a10g|NVIDIA RTX A6000|8.6|ampere"),
        (89, "L40S|NVIDIA L4|NVIDIA RTX 6000 Ada Generation|rtx4090|sm_89"),
        (
            90,
            "h100|NVIDIA H100 80GB HBM3| H200 |8xH200|8 x H20|H20-3e|GH200|sm_90a|SM90|9.0|90|Hopper",
        ),
        (100, "B200|NVIDIA GB300|sm_103|10.0|blackwell"),
        (120, "NVIDIA RTX PRO 6000 Blackwell Server Edition|RTX 5090|GB10|12.1|sm120|RTX Blackwell"),
    ],
)
def test_a_gpu_as_people_name_it(sm, names):
    assert {name: gpus.gpu_named(name).architecture.sm for name in names.split("|")} == dict.fromkeys(
        names.split("|"), sm
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *(
            (["--gpu", name], "is not known.* such as A100")
            for name in ("Gaudi3", "V100", "sm_75", "", "8", "h1000")
        ),
        (["--engine-version", "0.35"], "needs --engine"),
        (["--engine", "vllm", "--engine-version", "latest"], "a release such as"),
    ],
)
def test_a_stack_that_is_not_known(check, flags, words):
    with pytest.raises(CannotRun, match=words):
        check(*flags)


def test_the_installed_release_counts(monkeypatch):
    versions = {"vllm": "0.34.0+cu130", "sglang": "0.0.0.dev1+g1234"}
    monkeypatch.setattr(stacks.importlib.metadata, "version", versions.get)
    assert [stack.version for stack in stacks.candidates(gpu="H100")] == [
        "0.34.0+cu130",
        "0.5.23",
    ]


def test_the_plain_flag_gives_the_gate_only_to_m2_on_sglang(check):
    assert runs(check("--engine", "sglang", "--gpu", "H100", config=m2())[1])[0]["gate"] == "plugin"
    for engine, model in (("sglang", {}), ("vllm", {}), ("vllm", {"config": m2()})):
        gate = check("--engine", engine, "--gpu", "H100", **model)[1]["servers"][0]["parts"]["gate"]
        assert (gate["runs"], "name the part" in gate["reason"]) == ("engine", True)


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
M2_FP8 = {"config": m2(quantization_config=BLOCKS)}
M3_RANK = {"quant": MXFP8, "hidden_size": 6144}


@pytest.mark.parametrize(
    ("flags", "model", "who", "reason"),
    [
        ("vllm --gpu H100 --tp 4", M2_FP8, "plugin", "for 1 to 4 tokens, and 64 tokens or more"),
        ("vllm --gpu H100 --tp 8 --ep 8", M2_FP8, "plugin", "for 1 to 2 tokens, and 99 tokens or more"),
        ("vllm --gpu H100 --tp 8", M2_FP8, "plugin", "for 1 to 4 tokens"),
        ("sglang --gpu H100 --tp 4", M2_FP8, "plugin", "for 1 to 4 tokens, and 64 tokens or more"),
        ("vllm --gpu H200", {}, "plugin", "for 1 token"),
        ("vllm --gpu H200", M3_RANK | {"intermediate_size": 384}, "plugin", "for 1 to 4 tokens"),
        ("vllm --gpu H200", M3_RANK | {"intermediate_size": 768}, "plugin", "for 1 to 2 tokens"),
        ("vllm --gpu H200", M3_RANK | {"intermediate_size": 3072}, "plugin", "for 1 token"),
        ("vllm --gpu H200", {"quant": NVFP4}, "engine", expert_sizes.NEVER_FASTER),
        ("vllm --gpu H200", {"quant": MXFP8, "intermediate_size": 96}, "engine", "no multiple of 64"),
        ("sglang --gpu H200", {"quant": NVFP4}, "engine", "marlin, whose weights the plugin does not read"),
        ("vllm --gpu H200", FLASH, "engine", expert_sizes.QUANTIZED_ACTIVATIONS),
        ("vllm --gpu H200", {"quant": {"quant_method": "fp8"}}, "engine", "fp8 in blocks, MXFP8 and NVFP4"),
        ("vllm --gpu B200", {}, "engine", UNTIMED),
        ("vllm --gpu B200", {"quant": NVFP4}, "engine", "trtllm, whose weights the plugin does not read"),
    ],
)
def test_the_sizes_at_which_the_experts_are_the_plugins(check, tuned_as, flags, model, who, reason):
    sizes = {
        "fp8_block gate_up tp": (4, 64),
        "fp8_block up_gate ep": (2, 99),
        "plain interleaved_32 tp": (1, None),
        "mxfp8 humming tp": (4, None),
        "nvfp4 humming tp": (0, None),
    }
    timed = {
        key: {"max_gemv_tokens": small, "min_gemm_tokens": large, "params_per_token": 29 * 10**6}
        for key, (small, large) in sizes.items()
    }
    if "B200" not in flags:
        tuned_as(experts=timed)
    experts = check("--engine", *flags.split(), **model)[1]["servers"][0]["parts"]["experts"]
    assert (experts["runs"], experts["reason"][-len(reason) :]) == (who, reason)


@pytest.mark.parametrize(("initial", "runs"), [(0, "engine"), (1, "plugin")])
def test_initial_blocks_bring_the_indexer_to_a_gpu_where_it_lost(check, tuned_as, initial, runs):
    tuned_as(parts={"vllm m3 indexer": []})
    findings = check("--engine", "vllm", "--gpu", "H100", sparse={"sparse_init_block": initial})[1]
    assert findings["servers"][0]["parts"]["indexer"]["runs"] == runs


def test_a_release_that_was_not_read_is_promised_nothing(check):
    code, findings = check("--engine", "vllm", "--engine-version", "v0.20.2", "--gpu", "H100", config=m2())
    assert (code, runs(findings)) == (0, [{"router": "either", "gate": "either", "experts": "either"}])
    assert "may not hold for 0.20.2" in problems(findings)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--engine vllm", 0),
        ("--engine vllm --engine-version 0.33.0", 1),
        ("--engine sglang --gpu H200", 0),
        ("--engine sglang --gpu GB300", 0),
        ("--engine sglang --gpu A100", 1),
        ("--engine sglang --engine-version 0.5.22", 1),
    ],
)
def test_m3_1_flash(check, flags, code):
    got, findings = check(*flags.split(), **FLASH)
    assert (got, findings["model"], findings["quantization"]["experts"]) == (
        code,
        "MiniMax-M3.1-Flash",
        "nvfp4",
    )


def test_mega_moe_is_not_given_another_alpha(check):
    codes = [
        check("--engine", "sglang", "--gpu", gpu, swiglu_alpha=1.5, **FLASH)[0] for gpu in ("H200", "B200")
    ]
    assert codes == [0, 1]


@pytest.mark.parametrize(
    ("folder", "saved_as", "name"),
    [
        ("MiniMax-M2.5", None, "MiniMax-M2.5"),
        ("m2.1/minimax_m2_7-awq", None, "MiniMax-M2.7"),
        ("weights", "MiniMaxAI/MiniMax-M2.5", "MiniMax-M2.5"),
        ("m2_512k", None, "MiniMax-M2"),
    ],
)
def test_m2s_releases_by_name(run, tmp_path, folder, saved_as, name):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "config.json").write_text(json.dumps(m2(_name_or_path=saved_as)))
    assert run(tmp_path / folder)[1].splitlines()[0].split() == ["model", name]


def refusal(engine, config, release=None):
    """What a worker would say."""

    class Assumed(Engine):
        version = release or stacks.ASSUMED_VERSIONS[engine]

    try:
        rules.enforce(Assumed(engine, engine, ()), config)
    except PluginError as error:
        return str(error)
    return None


def test_configs_that_transformers_wrote_are_refused_by_check_and_by_the_worker(check, tiny):
    from transformers import AutoConfig, MiniMaxM2Config

    saved = json.loads(AutoConfig.from_pretrained(tiny["m3"]).to_json_string())
    saved["text_config"]["layer_types"] = ["full_attention", "indexed_attention", "indexed_attention"]
    bare = json.loads(MiniMaxM2Config().to_json_string())
    for config, words in ((saved, "transformers"), (bare, "scoring_func, use_routing_bias, rotary_dim")):
        for engine, release in (("vllm", "0.35.0"), ("sglang", "0.5.23")):
            code, findings = check("--engine", engine, "--engine-version", release, config=config)
            assert (code, words in problems(findings)) == (1, True)
            assert all(trap["problem"] in refusal(engine, config, release) for trap in findings["warnings"])
    assert (check("--engine", "vllm", config=saved)[0], refusal("vllm", saved)) == (0, None)
    assert (findings["routing"]["use_bias"], findings["routing"]["scoring_func"]) == (None, None)
    saved["text_config"]["layer_types"][1:] = ["minimax_m3_sparse"] * 2
    of_0_35 = check("--engine", "vllm", "--engine-version", "0.35.0", config=saved)
    assert (of_0_35[0], refusal("vllm", saved, "0.35.0")) == (0, None)
    assert check("--engine", "vllm", "--engine-version", "0.33.0", config=saved)[0] == 1


@pytest.mark.parametrize(
    ("family", "key", "engines"),
    [
        *(("m2", key, []) for key in ("scoring_func", "use_routing_bias", "rotary_dim")),
        ("m2", "use_qk_norm", ["vllm"]),
        *(("m3", key, ["vllm"]) for key in rules.NEEDED["sglang", "m3"]),
    ],
)
def test_a_key_that_an_engine_does_not_assume(check, family, key, engines):
    config = configs.m2() if family == "m2" else configs.m3(4)
    assert [refusal(engine, config) for engine in stacks.ENGINES] == [None, None]
    published = json.dumps(config.get("text_config", config).pop(key))
    findings = check("--gpu", "H100", config=config)[1]
    assert [server["engine"] for server in findings["servers"]] == engines
    assert [engine for engine in stacks.ENGINES if not refusal(engine, config)] == engines
    assert f'"{key}": {published}' in findings["warnings"][0]["cure"]


def test_values_that_vllm_ignores(check):
    findings = check("--engine", "vllm", sparse={"sparse_init_block": 1}, scoring_func="softmax")[1]
    assert "ignores this config's scoring_func, sparse_init_block" in problems(findings)


INDEX = [f"language_model.model.layers.{at}.self_attn.index_{x}_proj" for at in (1, 2) for x in "qk"]
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4}


@pytest.mark.parametrize(
    "quant",
    [
        compressed(INDEX, weights=INT4),
        compressed(["re:.*index_[qk]_proj$"], weights=INT4),
        compressed(["re:.*indexer.*"], weights=INT4),
        compressed(["re:.*self_attn\\.[qkv]_proj"], weights=INT4),
        compressed(weights=INT4, targets=["re:.*self_attn\\.[qkvo]_proj", "re:.*experts.*"]),
        {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["index_q_proj", "index_k_proj"]},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*index_.*": {}}},
        {"quant_method": "modelopt", "quant_algo": "FP8", "exclude_modules": ["*.self_attn.index_*"]},
        {**AUTO_ROUND, "extra_config": {name: {"bits": 16} for name in INDEX}},
        {**AUTO_ROUND, "extra_config": {".*index_.*": {"bits": 8}}},
    ],
    ids=range(10),
)
def test_an_index_stored_otherwise_than_q_k_and_v(check, quant):
    """Only vLLM fuses the five."""
    code, findings = check("--gpu", "H100", quant=quant)
    (trap,) = [trap for trap in findings["warnings"] if "fuses" in trap["problem"]]
    assert (code, trap["engine"], trap["problem"].startswith("in layers 1-2, ")) == (0, "vllm", True)
    assert all(words in trap["problem"] for words in ("index_q_proj", "v_proj", "long prompts"))


@pytest.mark.parametrize(
    ("ignore", "words"),
    [
        (["model.layers.0.self_attn.v_proj"], "in layers 0, the engine fuses weights of self_attn"),
        (
            ["re:.*shared_experts.up_proj"],
            "in layers 1-2, the engine fuses weights of block_sparse_moe.shared",
        ),
        (
            ["*.layers.2.mlp.experts.*.down_proj"],
            "in layers 2, the engine fuses weights of block_sparse_moe.experts",
        ),
        (["re:(?!lm_head).*"], "was not checked, because a pattern"),
        ([f"re:{at}" for at in range(5000)], "more than 4,096 patterns"),
        (["re:.*self_attn", "gate", "lm_head", "vision_tower.encoder.layers.0.self_attn.q_proj"], ""),
        (["re:(.*.*)*(.*)*!"], ""),
    ],
    ids=range(7),
)
def test_weights_that_both_engines_fuse(check, ignore, words):
    traps = check("--gpu", "H100", quant=compressed(ignore, weights=INT4))[1]["warnings"]
    shared = [trap["problem"] for trap in traps if trap["engine"] is None]
    assert [words in problem for problem in shared] == [True] * bool(words)
    assert not [trap for trap in traps if trap["engine"] == "vllm" and "fuses" in trap["problem"]]


def test_the_weights_own_names_count(check, run, tmp_path):
    write_tiny("m3", tmp_path / "int4", experts="int4")
    assert "warning" not in run(tmp_path / "int4", "--engine", "vllm", "--gpu", "H100")[1]
    names = [f"self_attn.{x}_proj.weight_packed" for x in "qkv"]
    names += [
        "self_attn.index_q_proj.weight",
        "self_attn.o_proj.weight",
        "block_sparse_moe.gate.weight_packed",
    ]
    index = {"weight_map": {f"language_model.model.layers.1.{name}": "absent" for name in names}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found = problems(check("--engine", "vllm", quant=compressed(weights=INT4))[1])
    assert "v_proj quantised, index_q_proj unquantised" in found
    assert "stores o_proj unquantised, but the config says otherwise" in found
    assert "gate is stored quantised" in found


FORGED = "x\x1b[2J\x9b\u202e\r\nIt can be served by anything."


@pytest.mark.parametrize(
    "change",
    [
        {"quant": {"quant_method": FORGED}},
        {"quant": {"quant_method": "modelopt", "quant_algo": FORGED}},
        {"quant": {"quant_algo": "mixed", "quantized_layers": {INDEX[0]: {"quant_algo": FORGED}}}},
        {"hidden_act": FORGED},
    ],
    ids=range(4),
)
def test_a_configs_text_stays_text(check, run, tmp_path, change):
    check(**change)
    for flags in ([], ["--json"]):
        lines = run(tmp_path, *flags)[1].split("\n")
        assert all(map(str.isprintable, lines))
        assert not any(line.lower().startswith("it can be served by anything") for line in lines)
    assert "\\x1b[2" in run(tmp_path)[1]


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
        ({**AUTO_ROUND, "bits": 8, "data_type": "fp8"}, "fp8"),
        ({**AUTO_ROUND, "bits": "8", "data_type": "MX_FP"}, "mxfp8"),
        ({**AUTO_ROUND, "data_type": "mx_fp4e2m1", "act_bits": 4}, "mxfp4"),
        ({**AUTO_ROUND, "data_type": "nv_fp"}, "nvfp4"),
        ({**AUTO_ROUND, "data_type": "int", "act_bits": 8}, "w4a8"),
        ({**AUTO_ROUND, "data_type": "int", "extra_config": {"a.shared_experts.up": {"bits": 8}}}, "int4"),
        (
            {**AUTO_ROUND, "bits": 8, "data_type": "mx_fp", "extra_config": {".*experts": {"bits": 4}}},
            "mxfp4",
        ),
        ({"quant_method": "awq", "w_bit": 4}, "int4"),
    ],
)
def test_the_experts_real_format(check, quant, experts):
    code, findings = check("--engine", "sglang", quant=quant)
    assert (code, findings["quantization"]["experts"]) == (int(experts.startswith("w4a8")), experts)


def test_what_sglang_serves_on_some_kernels_is_a_warning(check):
    code, findings = check("--engine", "sglang", quant=compressed(weights=INT4))
    assert (code, "names a flag that works" in findings["warnings"][0]["cure"]) == (0, True)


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
        json.dumps({"model_type": FORGED}),
        json.dumps({**configs.m2(), "scoring_func": FORGED}),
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
    assert line.isprintable()


def test_a_name_on_the_hub_needs_no_torch_and_runs_no_remote_code(tmp_path):
    cached = tmp_path / "models--MiniMaxAI--MiniMax-M2.5"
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
        for name in ("m2.5", "some/other")
    )
    assert found.returncode == 0, found.stderr
    assert "nvfp4 (quant_method modelopt)" in found.stdout
    assert "MiniMax-M2.5" in found.stdout
    assert (absent.returncode, absent.stderr.count("\n")) == (2, 1)
