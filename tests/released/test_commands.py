"""The commands, flags, entry points and environment variables."""

import argparse
import json
import pkgutil
import re
import shlex
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from minimax_plugin.engines.core import options
from minimax_plugin.tools.cli import main

COMMAND_LINES = [
    "check /models/m3 --engine vllm --gpu H200 --tp 8",
    "check M3.1-Flash --engine sglang --engine-version 0.5.23 --gpu B200 --tp 4 --ep 4 --json",
    "selftest --json",
    "tiny m3 tiny-m3 --seed 1 --index-heads 2 --experts fp8",
    "tiny m2 tiny-m2 --experts int4",
    "smoke",
    "smoke --list",
    "smoke --engine sglang --model m2 --timeout 60",
    "smoke m3-mxfp8-vllm --dry-run --plugin minimax --head 10.0.0.1 --node-rank 1",
    "smoke m3-mxfp8-vllm --model /my/copy -- --max-num-seqs 64",
    "smoke --url http://canary:8000 --model NAME --context 4096 --untrained --answer-timeout 9 --json",
    "smoke --url http://canary:8000 --status-dir /run/minimax --require router,swiglu,indexer,attention",
    "smoke --url http://canary:8000 --status-dir /run/minimax --require none --workers 8",
    "compare http://stock:8000 http://canary:8000 --plot canary.png --json --prompts prompts.txt",
    "compare http://stock:8000 http://canary:8000 --longest 8192 --model NAME --rounds 8 --concurrency 8",
    "compare http://stock:8000 http://canary:8000 --answer-timeout 9",
    "bench serve host router decode prefill topk attention gate",
    "bench --only 'M2 64' --json --plot plot.png --compare docs/performance.json",
]
CHECK_KEYS = "model versions routing swiglu indexer quantization servers warnings"


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_command_line_parses(line, monkeypatch):
    """It is stopped once it has parsed, so nothing is contacted or written."""

    class Parsed(BaseException):
        pass

    def parse_and_stop(*args, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(parse(*args))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed):
        main(shlex.split(line))


def test_the_recipes_that_the_docs_name(capsys):
    assert main(["smoke", "--list"]) == 0
    names = {"m3-mxfp8-vllm", "m3-mxfp8-sglang", "m3-bf16-sglang", "gsm8k-m2.7-vllm"}
    assert names <= set(capsys.readouterr().out.split())


def test_the_labels_of_bench(capsys):
    assert main(["bench", "router", "decode", "prefill", "topk", "serve", "--only", "none such"]) == 2
    labels = capsys.readouterr().err.strip().partition("are: ")[2].split("; ")
    assert {"M2 64", "bf16 1,1,2K", "fp8 1,8K,1M", "8,1K,16", "vLLM M3", "SGLang M3", "vLLM M2"} <= {*labels}


def test_the_json_of_check_and_the_scratch_variable(tiny, monkeypatch, capsys):
    monkeypatch.setenv("MINIMAX_PLUGIN_SCRATCH_MIB", "64")
    assert main(["check", str(tiny["m3"]), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert set(CHECK_KEYS.split()) <= set(result)
    assert {"engine", "gpu", "parts"} <= set(result["servers"][0])
    assert result["indexer"]["scratch_limit_bytes"] == 2**26


def test_entry_points():
    for group, name in (
        ("vllm.general_plugins", "minimax"),
        ("sglang.srt.plugins", "minimax"),
        ("console_scripts", "minimax-plugin"),
    ):
        assert callable(pkgutil.resolve_name(entry_points(group=group)[name].value))


def test_the_transformers_server_is_a_module():
    pytest.importorskip("transformers")
    command = [sys.executable, "-m", "minimax_plugin.engines.transformers.serve", "--help"]
    assert "--port" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("variable", ["MINIMAX_PLUGIN", "MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU"])
def test_the_variables_that_reach_an_engine(variable, monkeypatch):
    from minimax_plugin.engines import vllm

    monkeypatch.setenv("MINIMAX_PLUGIN", "1")
    monkeypatch.setenv(variable, "perhaps")
    with pytest.raises(ValueError, match=f"{variable} must be 1"):
        vllm._create_config(None, type("Arguments", (), {"additional_config": {}}))


def test_the_names_of_the_parts_and_the_rank_timeout(monkeypatch):
    parts = {"router", "swiglu", "indexer", "attention", "gate", "topk"}
    monkeypatch.setenv("MINIMAX_PLUGIN", f"minimax:{','.join(parts)}")
    monkeypatch.setenv("MINIMAX_PLUGIN_RANK_TIMEOUT", "86400")
    assert (set(options.from_environment().named), options.rank_timeout()) == (parts, 86_400)


@pytest.mark.parametrize(
    ("value", "runs"), [("1", "engine"), ("all", "engine"), ("router,indexer", "engine"), ("0", "plugin")]
)
def test_the_variable_that_switches_parts_off(tiny, value, runs, monkeypatch):
    from minimax_plugin.engines.transformers import apply

    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(tiny["m2"])
    monkeypatch.setenv("MINIMAX_PLUGIN_DISABLE", value)
    assert re.search(f"router +{runs}", str(apply(model, "minimax:router").minimax_report))
