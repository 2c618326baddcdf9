"""What release 0.1.0 offered. Things may be added to it, and nothing here may change."""

import dataclasses
import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import threading
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

import minimax_plugin
from minimax_plugin.engines.transformers import apply
from minimax_plugin.tools.cli import main
from minimax_plugin.tools.smoke.recipe import load_recipe

from ..tools.fake_server import Fake

HERE = Path(__file__).parent
TOPK = "scores, k, *, starts=None, ends=None, out=None"
ROUTE = (
    "logits, top_k, *, scoring_func='sigmoid', bias=None, renormalize=True, scale=1.0, padding=None, "
    "real_rows=None, shared_experts=0, shared_weight=1.0, ids_dtype=torch.int32"
)
SELECT_BLOCKS = (
    "query, key_pages, block_table, seq_lens, query_start, *, layout, top_k=16, init_blocks=0, "
    "local_blocks=1, out=None, max_query_len=None, max_seq_len=None, scratch=None, table_rows=None, "
    "slot_table=False"
)
SWIGLU_OAI = "x, params, *, interleaved=False"
SIGNATURES = {
    ":topk": TOPK,
    ":route": ROUTE,
    ":select_blocks": SELECT_BLOCKS,
    ":swiglu_oai": SWIGLU_OAI,
    ":resolve_swiglu": "quant, model",
    ":load_config": "path",
    ":BlockIds": "tensor, layout",
    ":BlockIds.view": "self, layout",
    ":BlockIds.validate": "self",
    ":SwigluParams": "alpha, beta, clamp, source=dataclasses._HAS_DEFAULT_FACTORY",
    ":ModelSettings": "family, layers, max_context, routing, swiglu, indexer, quantization",
    ".reference:topk": TOPK,
    ".reference:route": ROUTE,
    ".reference:select_blocks": SELECT_BLOCKS,
    ".reference:swiglu_oai": SWIGLU_OAI,
    ".reference:expert_scores": "logits, scoring_func",
    ".reference:block_scores": "query, keys, positions",
    ".ops.topk:topk": TOPK,
    ".ops.topk:warm_topk": "dtype, k, device",
    ".ops.route:route": ROUTE,
    ".ops.select_blocks:select_blocks": SELECT_BLOCKS,
    ".ops.select_blocks:scratch_bytes": "tokens, heads, max_seq_len, limit=2**28",
    ".ops.swiglu_oai:swiglu_oai": SWIGLU_OAI,
    ".tools.tiny:write_tiny": "family, folder, *, seed=0, index_heads=4, experts='bf16'",
    ".engines.transformers:apply": "model, plugin='minimax'",
}
FLAGS = {
    "check": "--engine --tp --json",
    "tiny": "--seed --index-heads --experts",
    "smoke": "--list --model --context --untrained --answer-timeout --json --engine --timeout --head "
    "--node-rank --dry-run --plugin --url --status-dir",
    "bench": "--only --json --plot",
}


def described(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    released = described(
        eval(f"lambda {SIGNATURES[name]}: None", {"torch": torch, "dataclasses": dataclasses})
    )
    now = described(pkgutil.resolve_name(f"minimax_plugin{name}"))
    assert now[: len(released)] == released
    assert all(default is not inspect.Parameter.empty for _, _, default in now[len(released) :])


def test_names():
    assert {name[1:].partition(".")[0] for name in SIGNATURES if name[0] == ":"} < {*minimax_plugin.__all__}
    layouts = {layout.name: layout.value for layout in minimax_plugin.Layout}
    assert layouts == {"HEAD_MAJOR": "head_major", "TOKEN_MAJOR": "token_major"}
    assert issubclass(pkgutil.resolve_name("minimax_plugin.swiglu:SwigluConflictWarning"), UserWarning)


def test_entry_points():
    for group, name, target in (
        ("vllm.general_plugins", "minimax", "minimax_plugin.engines.vllm:register"),
        ("sglang.srt.plugins", "minimax", "minimax_plugin.engines.sglang:register"),
        ("console_scripts", "minimax-plugin", "minimax_plugin.tools.cli:main"),
    ):
        assert entry_points(group=group)[name].value == target
        assert callable(pkgutil.resolve_name(target))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_suites(capsys):
    assert main(["bench", "router", "decode", "prefill", "topk", "serve", "--only", "none such"]) == 2
    labels = capsys.readouterr().err.strip().partition("are: ")[2].split("; ")
    assert {"M2 64", "bf16 1,1,2K", "fp8 1,8K,1M", "8,1K,16", "vLLM M3", "SGLang M3", "vLLM M2"} <= {*labels}


def test_the_scratch_variable(tiny, monkeypatch, capsys):
    monkeypatch.setenv("MINIMAX_PLUGIN_SCRATCH_MIB", "64")
    assert main(["check", str(tiny["m3"]), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["indexer"]["scratch_limit_bytes"] == 2**26


@pytest.mark.parametrize("variable", ["MINIMAX_PLUGIN", "MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU"])
def test_the_variables_that_reach_an_engine(variable, monkeypatch):
    from minimax_plugin.engines import vllm

    monkeypatch.setenv("MINIMAX_PLUGIN", "1")
    monkeypatch.setenv(variable, "perhaps")
    with pytest.raises(ValueError, match=f"{variable} must be 1"):
        vllm._create_config(None, type("Arguments", (), {"additional_config": {}}))


def test_the_transformers_adapter_and_the_status_that_it_writes(tiny, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path))
    model = apply(transformers.AutoModelForCausalLM.from_pretrained(tiny["m2"]), "minimax:router")
    assert re.search(r"router +plugin +0-1", str(model.minimax_report))
    (written,) = (json.loads(file.read_text()) for file in tmp_path.glob("*.json"))
    stored = json.loads((HERE / "status.json").read_text())
    assert set(stored) <= set(written)
    assert set(stored["process"]) <= set(written["process"])
    assert set(stored["parts"][0]) <= set(written["parts"][0])


def test_the_transformers_server_is_a_module():
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "minimax_plugin.engines.transformers.serve", "--help"]
    assert "--port" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_stored_status_file(tmp_path, capsys):
    shutil.copy(HERE / "status.json", tmp_path)
    with Fake(0, "none") as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        main(["smoke", "--url", server.url, "--status-dir", str(tmp_path), "--json"])
        server.shutdown()
    ran = json.loads(capsys.readouterr().out)["checks"][0]
    assert (ran["name"], ran["verdict"]) == ("plugin ran", "passed")
    assert all(part in ran["detail"] for part in ("router", "swiglu", "indexer"))


def test_a_stored_recipe():
    recipe = load_recipe(str(HERE / "recipe.toml"))
    assert (recipe.engine, recipe.model, recipe.plugin) == ("vllm", "some/name", "minimax:router,indexer")
    assert (recipe.about, recipe.has_run) == ("Stored by an operator.", "Yes.")
    assert (recipe.nodes, recipe.ready_seconds, recipe.context, recipe.trained) == (2, 600, 4096, False)
    assert recipe.environment == {"NCCL_DEBUG": "WARN", "SOME_SWITCH": "1"}
    assert recipe.flags.items() >= {"tensor-parallel-size": 4, "language-model-only": False}.items()
    assert (recipe.flags["block-size"], recipe.flags["cudagraph-capture-sizes"]) == (128, [1, 2])
    assert recipe.flags["attention-config"] == {"indexer_kv_dtype": "fp8"}
    assert vars(recipe.accuracy) == {
        **{"task": "gsm8k_cot", "metric": "exact_match,strict-match", "shots": 0},
        **{"limit": 50, "published": 0.92, "task_folder": str(HERE)},
    }
