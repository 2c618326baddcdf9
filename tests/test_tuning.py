"""The tuned files: what the shipped ones choose, the default for other GPUs, and the reader of a user's."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from minimax_plugin import tuning
from minimax_plugin.engines.core.options import Choice
from minimax_plugin.engines.core.patching import Engine
from minimax_plugin.engines.core.publishing import publish
from minimax_plugin.engines.core.report import Report
from minimax_plugin.kernels.attention import configs as attention
from minimax_plugin.kernels.common.device import Gpu
from minimax_plugin.kernels.indexer import configs as indexer
from minimax_plugin.kernels.moe.experts import configs as experts
from minimax_plugin.tools.check.stacks import candidates
from minimax_plugin.tuning import schema, tiles

HOPPERS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA H20")
B200 = "NVIDIA B200"
OWN = {
    "format_version": 1,
    "gpu": B200,
    "tiles": {"attention": [64, 4, 2]},
    "parts": {"vllm m3 indexer": ["bfloat16"], "vllm m3 router": []},
    "experts": {"vllm m2 fp8_block gate_up tp": {"max_gemv_tokens": 2, "params_per_token": 1000}},
}
GEMV = {
    ("plain", "gate_up"): ((1, 8, 3), (8, 2, 3)),
    ("fp8_block", "up_gate"): ((4, 2, 3), (4, 2, 3)),
    ("mxfp8", "gate_up"): ((2, 4, 3), (4, 1, 3)),
    ("nvfp4", "gate_up"): ((2, 2, 3), (4, 1, 3)),
    ("mxfp8", "humming"): ((8, 8, 1), (8, 2, 3)),
    ("nvfp4", "humming"): ((16, 8, 3), (8, 2, 6)),
}
WIDE_UP = {("plain", "gate_up"): (2, 4, 3), ("mxfp8", "humming"): (16, 4, 3), ("nvfp4", "humming"): (8, 4, 3)}
SIZES = {
    "plain gate_up": ((4, None), (2, None), 36),
    "plain up_gate": ((2, None), (2, None), 36),
    "plain interleaved_32": ((8, None), (2, None), 36),
    "fp8_block gate_up": ((8, 1024), (4, 300), 29),
    "fp8_block up_gate": ((4, 1024), (4, 300), 29),
    "mxfp8 humming": ((4, None), (4, None), 29),
    "nvfp4 humming": ((4, None), (4, None), 57),
}
ON_THE_H200 = {"sglang plain gate_up": ((4, None), (4, None), 36)}
ON_THE_H100 = {
    "sglang plain gate_up": ((8, None), (8, None), 36),
    "plain interleaved_32": ((8, None), (4, None), 36),
    "mxfp8 humming": ((8, None), (8, None), 29),
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.FOLDER_VARIABLE, str(tmp_path))
    return tmp_path / "NVIDIA_B200.json"


def report(tuned, engine="vllm", family="m3", named=()):
    adapter = mock.Mock(distribution=engine) if engine else Engine("Pytest", "pytest", ())
    return Report(adapter, Choice(named), family, tuned=tuned)


@pytest.mark.parametrize("gpu", HOPPERS)
def test_what_hopper_takes_over(gpu):
    tuned = tuning.load(gpu, True)
    assert tuned.source == f"NVIDIA_{'H200' if 'H200' in gpu else 'H100_80GB_HBM3'}.json (shipped)"
    own = ON_THE_H200 if "H200" in gpu else ON_THE_H100
    sparse = ["router", "swiglu", "indexer", "attention"]
    for engine, m2, m3 in (
        ("vllm", ["router", "experts"], [*sparse, "experts"]),
        ("sglang", ["router", "gate", "experts"], [*sparse, "experts"]),
        ("transformers", ["router", "gate"], sparse),
    ):
        assert [report(tuned, engine, family).wanted for family in ("m2", "m3")] == [m2, m3]
        for kind, usual in SIZES.items():
            tp, ep, millions = own.get(f"{engine} {kind}") or own.get(kind, usual)
            found = [tuned.expert_sizes(f"{kind} {split}", engine, "m3") for split in ("tp", "ep")]
            assert [(each.max_gemv_tokens, each.min_gemm_tokens) for each in found] == [tp, ep]
            assert {each.params_per_token for each in found} == {millions * 10**6}
    for dtype in ("bfloat16", "float16", "float8_e4m3fn"):
        assert not any(tuned.held_back(part, "vllm", "m3", dtype) for part in ("indexer", "attention"))
        assert (tuned.held_back("gate", "sglang", "m2", dtype) is None) == (dtype == "bfloat16")
    m2 = [tuned.expert_sizes("fp8_block gate_up tp", engine, "m2") for engine in ("vllm", "sglang")]
    assert [each.min_gemm_tokens for each in m2] == [1024, 300 if "H200" in gpu else 1024]
    assert tuned.min_draft_rows("vllm") == 256


@pytest.mark.parametrize("name", HOPPERS)
def test_the_configs_that_hopper_launches(name, monkeypatch):
    gpu = Gpu(132, 227 * 1024, *[True] * 6, tiles=tuning.load(name, True).values.tiles)
    monkeypatch.setattr(experts, "_fitted", lambda config, *_: config)
    for (weight_format, layout), (up, down) in GEMV.items():
        for width in (384, 768, 1536):
            matrix = SimpleNamespace(format=weight_format, layout=layout, columns=width)
            own_up = WIDE_UP.get((weight_format, layout), up) if width == 1536 else up
            assert experts.gemv_configs(gpu, matrix, matrix, 4) == (own_up, down)
    assert [
        indexer.config_for(gpu, 999, 9, 128, size, sm90) for sm90 in (False, True) for size in (2, 1)
    ] == [
        (128, 8, 1, 4, 2, False, (), 1),
        (128, 8, 2, 4, 3, False, (), 1),
        (128, 8, 2, 4, 3, False, (128,), 1),
        (128, 8, 2, 4, 4, False, (128, 256), 2),
    ]
    assert attention.tile_for(gpu, 999, 16, 16) == ((128, 128, 8, 3, 1, 8, False), 8)
    assert attention.tile_for(gpu._replace(takes_gluon=False), 999, 16, 16)[0][:4] == (128, 128, 8, 2)


@pytest.mark.parametrize(("shared_kib", "stages"), [(99, [2, 3]), (163, [3, 3])])
def test_with_only_mma_sync_the_indexer_decodes_16_rows_with_two_programs_on_an_sm(shared_kib, stages):
    gpu = Gpu(shared_bytes=shared_kib * 1024, has_only_mma_sync=True)
    decodes = [indexer.config_for(gpu, 16, 999, 128, size, False) for size in (2, 1)]
    assert {(each.decode, each.block_m, each.occupancy) for each in decodes} == {(True, 16, 2)}
    assert [each.num_stages for each in decodes] == stages
    assert not indexer.config_for(gpu, 17, 999, 128, 2, False).decode


def test_another_gpu_runs_what_wins_on_the_stand_in_and_says_how_to_get_the_rest():
    tuned = tuning.load(B200, False)
    m2, m3 = (report(tuned, family=family) for family in ("m2", "m3"))
    assert (m2.wanted, m2.checks_config) == (["router", "experts"], True)
    assert m3.wanted == ["router", "swiglu", "indexer", "attention"]
    kept = {row.part: row.detail for row in m3.rows() if row.runs == "engine"}
    assert kept == dict.fromkeys(["gate", "experts"], tuning.UNTIMED)
    assert report(tuned, "sglang").wanted == ["router", "swiglu", "indexer", "attention", "experts"]
    assert "in float8_e4m3fn" in report(tuned, "sglang").held_back("attention", "float8_e4m3fn")
    named = report(tuned, named=("router", "gate", "experts"))
    assert (named.wanted, named.held_back("gate", "bfloat16")) == (["router", "gate", "experts"], None)
    assert tuned.values.tiles.keys() == tiles.CANDIDATES.keys()


def test_the_stand_in_is_a_gpu_without_wgmma_or_a_tuned_file(tmp_path):
    program = """
from unittest import mock
import torch
from tests.live import stand_in
stand_in.install()
from minimax_plugin import tuning
from minimax_plugin.kernels.common.device import describe
torch.cuda.is_available, torch.cuda.get_device_properties = lambda: True, mock.Mock()
gpu = describe(torch.device("cuda"))
print(gpu.takes_sm90, gpu.shared_bytes // 1024, tuning.current().source)
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0", tuning.FOLDER_VARIABLE: str(tmp_path)}
    root = Path(__file__).parents[1]
    said = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=root, text=True)
    assert said == "False 99 other.json (shipped)\n"


def test_a_users_file_counts_for_its_engine_model_and_dtype(file):
    file.write_text(json.dumps(OWN))
    tuned = tuning.load(B200, False)
    assert (tuned.source, tuned.problem) == (str(file), None)
    assert report(tuned).wanted == ["swiglu", "indexer", "attention"]
    assert report(tuned, family="m2").wanted == ["router", "experts"]
    assert tuned.expert_sizes("fp8_block gate_up tp", "vllm", "m2").max_gemv_tokens == 2
    assert tuned.expert_sizes("fp8_block gate_up tp", "sglang", "m2").max_gemv_tokens == 4
    assert report(tuned, "sglang").wanted == ["router", "swiglu", "indexer", "attention", "experts"]
    assert "in float8_e4m3fn" in report(tuned).held_back("indexer", "torch.float8_e4m3fn")
    assert attention.tile_for(Gpu(tiles=tuned.values.tiles), 999, 16, 16)[0][1:4] == (64, 4, 2)
    on_hopper = tuning.load(B200, True)
    assert report(on_hopper).wanted == ["swiglu", "indexer", "attention", "experts"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "the file is empty"),
        (json.dumps(OWN)[:60], "JSON at line 1"),
        ({"format_version": 2, "new": 1}, "its format is version 2, and this release reads 1"),
        ({"format_version": None}, "format_version is missing"),
        ({"gpu": "NVIDIA A100\x1b"}, r"tuned on another GPU, 'NVIDIA A100\x1b'"),
        ({"tile": {}}, "tile is not a known key"),
        ({"tiles": {"attention": [64, 4, 9]}}, "tiles.attention must be one of [128, 8, 2]"),
        ({"tiles": {"router": [1, 1, 1]}}, "tiles has the unknown key 'router'"),
        ({"parts": {"vllm indexer": []}}, "parts has the unknown key 'vllm indexer'"),
        ({"parts": {"indexer": ["int4"]}}, "parts.indexer must be 'float32'"),
        (
            {"experts": {"plain gate_up tp": {"max_gemv_tokens": 9, "params_per_token": 1}}},
            "max_gemv_tokens must be less than or equal",
        ),
    ],
)
def test_a_damaged_file_is_named_and_not_used(file, text, words):
    file.write_text(text if isinstance(text, str) else json.dumps(OWN | text))
    tuned = tuning.load(B200, False)
    assert tuned.problem.startswith(f"{file}: ")
    assert words in tuned.problem
    assert tuned.values == tuning.shipped(B200, False).values


def test_the_log_and_the_status_file_say_which_file_is_used(file, monkeypatch, caplog):
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(file.parent / "status"))

    def start():
        caplog.clear()
        with caplog.at_level(logging.INFO):
            publish(report(tuning.load(B200, False), None), logging.getLogger("test"))
        (status,) = (file.parent / "status").glob("*.json")
        found = json.loads(status.read_text())["tuning"]
        status.unlink()
        return found["file"], found["problem"]

    assert start() == ("other.json (shipped)", f"{tuning.FOLDER_VARIABLE} is set, but there is no {file}")
    assert [each.levelname for each in caplog.records if str(file) in each.message] == ["WARNING"]
    file.write_text(json.dumps(OWN))
    assert start() == (str(file), None)
    assert [each.levelname for each in caplog.records if str(file) in each.message] == ["INFO"]


@pytest.mark.parametrize(
    ("name", "same", "others"),
    [
        ("NVIDIA H100 80GB HBM3", ["H100", "8xH100 SXM5"], ["H800", "H100 NVL", "hopper", "sm_90"]),
        ("NVIDIA A100-SXM4-40GB", ["40GB A100"], ["A100", "A800 40GB"]),
        ("NVIDIA GeForce RTX 4090", ["rtx4090"], ["L4"]),
        ("NVIDIA GeForce RTX 5080", ["RTX 5080"], ["RTX 5070", "rtx blackwell"]),
        ("NVIDIA GB10", ["DGX Spark", "GB10"], ["RTX PRO 6000"]),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", ["RTX 6000 Pro"], ["RTX PRO 5000"]),
    ],
)
def test_check_reads_a_users_file_only_for_its_model_of_gpu(file, name, same, others):
    own = file.with_name(tuning.file_name(name))
    own.write_text(json.dumps({**OWN, "gpu": name}))
    read = [typed for typed in same + others if candidates("vllm", gpu=typed)[0].tuned().source == str(own)]
    assert read == same


def test_a_users_general_key_replaces_the_shipped_specific_ones(file):
    file.write_text(json.dumps({**OWN, "parts": {"gate": ["bfloat16"]}}))
    tuned = tuning.load(B200, True)
    assert [tuned.held_back("gate", "vllm", family) for family in ("m2", "m3")] == [None, None]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(file):
    old = schema.TunedFile(**OWN)
    schema.write(old, file)
    with mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        schema.write(old.model_copy(update={"parts": {}}), file)
    assert (list(file.parent.iterdir()), schema.read(file)) == ([file], old)
