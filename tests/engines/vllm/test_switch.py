"""The flag, from vLLM's real parser to a worker in another process."""

import json
import multiprocessing
import pickle
import sys
from importlib import import_module
from importlib.metadata import entry_points

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from minimax_plugin.engines.core.parts import PARTS
from minimax_plugin.engines.core.patching import PluginError, Target
from minimax_plugin.engines.vllm import compat, register, targets

from .. import recipes
from .support import IdleWorker, config_for, parse


def serve_arguments(*argv):
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser.parse_args(["serve", *map(str, argv)])


def test_the_entry_point_loads():
    assert entry_points(group="vllm.general_plugins")["minimax"].load() is register


@pytest.mark.window
def test_every_target_matches():
    listed = [value for value in vars(targets).values() if isinstance(value, Target)]
    groups = [
        targets.SWITCH,
        targets.WORKER,
        targets.BUILD_EXPERTS.values(),
        *(import_module(f"{register.__module__}.{part}").Installer.TARGETS for part in PARTS),
    ]
    assert [target.problem() for group in (listed, *groups) for target in group if target.problem()] == []
    assert compat.VLLM.notice is None


@pytest.mark.window
def test_the_flag_joins_the_users_additional_config():
    register()  # Again, as vLLM may.
    args = parse("--plugin", "minimax:swiglu,router", "--additional-config", '{"mine": 1}')
    assert args.additional_config == {"mine": 1, "minimax_plugin": "minimax:router,swiglu"}
    assert parse().additional_config == {}


def test_the_flag_comes_from_yaml(tmp_path):
    (tmp_path / "serve.yaml").write_text("plugin: minimax:router\n")
    assert serve_arguments("model", "--config", tmp_path / "serve.yaml").plugin == "minimax:router"


@pytest.mark.parametrize(
    ("value", "words"), [("minmax", "'minimax'"), ("minimax:rooter", "router, swiglu, indexer")]
)
def test_unknown_names_list_the_right_ones(value, words, capsys):
    with pytest.raises(SystemExit):
        serve_arguments("model", "--plugin", value)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("name", recipes.names_for("vllm"))
def test_every_recipe_parses(name, tmp_path):
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    for plan in recipes.launches(name, tmp_path):
        args = serve_arguments(*plan.arguments[1:])
        ServeSubcommand().validate(args)
        assert (args.plugin, args.port) == ("minimax", plan.port)
        assert args.reasoning_parser in ("", *ReasoningParserManager.list_registered())
        assert args.tool_call_parser in (None, *ToolParserManager.list_registered())


def test_the_variable_switches_it_on_and_the_flag_wins(tiny, monkeypatch):
    monkeypatch.setenv("MINIMAX_PLUGIN", "1")
    assert config_for(tiny["m2"]).additional_config == {"minimax_plugin": "minimax"}
    assert config_for(tiny["m2"], "--plugin", "minimax:router").additional_config == {
        "minimax_plugin": "minimax:router"
    }


def start_worker(pickled_config):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    wrapper = WorkerWrapperBase()
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": ""}
    wrapper.init_worker([{"vllm_config": pickle.loads(pickled_config), "shared_worker_lock": None, **place}])
    wrapper.load_model()


def test_the_choice_reaches_a_worker_process(tmp_path, monkeypatch):
    from transformers import LlamaConfig

    LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=8192).save_pretrained(tmp_path)
    flags = [
        "--plugin",
        "minimax",
        "--skip-tokenizer-init",
        "--worker-cls",
        f"{IdleWorker.__module__}.IdleWorker",
    ]
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path / "status"))
    worker = multiprocessing.get_context("spawn").Process(
        target=start_worker, args=[pickle.dumps(config_for(tmp_path, *flags))]
    )
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    (status,) = (tmp_path / "status").glob("*.json")
    assert f"-{worker.pid}-" in status.name
    rows = json.loads(status.read_text())["parts"]
    assert {(row["runs"], row["detail"]) for row in rows} == {("engine", "the model is not MiniMax-M2 or M3")}


def test_a_renamed_target_stops_only_a_server_that_asked(monkeypatch):
    monkeypatch.delattr("vllm.engine.arg_utils.EngineArgs.create_engine_config")
    register()
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "--plugin=minimax"])
    with pytest.raises(
        PluginError, match=rf"vLLM {compat.VLLM.version}: .*create_engine_config is missing.*with vLLM 0\.33"
    ):
        register()
    monkeypatch.setenv("MINIMAX_PLUGIN_DISABLE", "1")
    register()
    assert serve_arguments("model", "--plugin", "minimax").plugin == "minimax"
