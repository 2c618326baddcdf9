"""The flag in SGLang's real parser, and the failures that SGLang would otherwise swallow."""

import argparse
import os
import re
import subprocess
import sys
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt import plugins
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.server_args import ServerArgs, prepare_server_args

from minimax_plugin.engines.core.parts import PARTS
from minimax_plugin.engines.core.patching import PluginError, Target
from minimax_plugin.engines.sglang import compat, register, targets
from minimax_plugin.tools.smoke.launch import launch
from minimax_plugin.tools.smoke.recipe import Recipe

from .. import recipes


@pytest.fixture
def load_plugins(monkeypatch):
    def load():
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        plugins.load_plugins()

    return load


@pytest.fixture
def parse(tiny, load_plugins):
    load_plugins()
    return lambda *flags: prepare_server_args(["--model-path", str(tiny["m2"]), *map(str, flags)])


def test_the_entry_point_loads():
    assert entry_points(group="sglang.srt.plugins")["minimax"].load() is register


@pytest.mark.window
def test_every_target_matches():
    listed = [value for value in (vars(targets) | vars(compat)).values() if isinstance(value, Target)]
    groups = [listed, *(import_module(f"{register.__module__}.{part}").Installer.TARGETS for part in PARTS)]
    assert [target.problem() for group in groups for target in group if target.problem()] == []
    assert compat.SGLANG.notice is None


@pytest.mark.window
def test_the_flag_sets_the_variable_that_workers_inherit(parse):
    parse()
    assert "MINIMAX_PLUGIN" not in os.environ
    parse("--plugin", "minimax:indexer,router")
    assert os.environ["MINIMAX_PLUGIN"] == "minimax:router,indexer"


@pytest.mark.window
def test_a_setting_that_another_flag_turns_on_is_read_as_on(parse):
    from sglang.srt.arg_groups.attention_hook import handle_deterministic_inference

    runner = SimpleNamespace(
        server_args=parse("--rl-on-policy-target", "fsdp", "--attention-backend", "triton")
    )
    with mock.patch.dict(os.environ):
        handle_deterministic_inference(runner.server_args)
    assert not runner.server_args.enable_deterministic_inference
    assert compat.server_arg(runner, "enable_deterministic_inference")


def test_no_part_reads_the_unresolved_settings():
    sources = {file.name: file.read_text() for file in Path(compat.__file__).parent.glob("*.py")}
    assert [name for name, text in sources.items() if re.search(r'runner(\.|, ")server_args', text)] == [
        "compat.py"
    ]


@pytest.mark.window
def test_the_settings_that_workers_read_exist(parse):
    names = (
        "elastic_ep_backend",
        "speculative_algorithm",
        "enable_torch_compile",
        "enable_deterministic_inference",
    )
    settings = parse()
    assert not any(compat.SGLANG.read(settings, name) for name in names)
    assert (settings.pp_size, settings.dcp_size) == (1, 1)


def test_the_flag_comes_from_yaml(parse, tmp_path):
    (tmp_path / "serve.yaml").write_text("plugin: minimax:router\n")
    parse("--config", tmp_path / "serve.yaml")
    assert os.environ["MINIMAX_PLUGIN"] == "minimax:router"


@pytest.mark.parametrize("name", recipes.names_for("sglang"))
def test_every_recipe_parses(name, tmp_path, load_plugins):
    load_plugins()
    parser = argparse.ArgumentParser(allow_abbrev=False)
    ServerArgs.add_cli_args(parser)
    for plan in recipes.launches(name, tmp_path):
        args = parser.parse_args(plan.arguments[1:])
        assert (args.plugin, args.port) == ("minimax", plan.port)
        assert args.reasoning_parser in (None, *ReasoningParser.DetectorMap)
        assert args.tool_call_parser in (None, *FunctionCallParser.ToolCallParserEnum)


def test_sglang_serve_lists_the_right_names(tiny):
    command = launch(Recipe(engine="sglang", model=str(tiny["m2"]), plugin="minimax:router")).command
    command = [word.replace("minimax:router", "minimax:rooter") for word in command]  # A recipe refuses it.
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 2
    assert "unknown part 'rooter' of plugin minimax; its parts are router, swiglu, indexer" in done.stderr


def test_ray_is_refused_unless_the_plugin_is_switched_off(parse, monkeypatch):
    with pytest.raises(PluginError, match="Ray workers load no plugins"):
        parse("--plugin", "minimax", "--use-ray")
    monkeypatch.setenv("MINIMAX_PLUGIN_DISABLE", "1")
    assert parse("--plugin", "minimax", "--use-ray").use_ray


def test_a_renamed_worker_target_stops_only_a_server_that_asked(parse, load_plugins, monkeypatch):
    monkeypatch.delattr("sglang.srt.model_executor.model_runner.ModelRunner.load_model")
    load_plugins()
    parse()
    words = rf"SGLang {compat.SGLANG.version}: .*load_model is missing.* SGLang 0.5.22, 0.5.23, 1.0.1"
    with pytest.raises(PluginError, match=words):
        parse("--plugin", "minimax")
    with pytest.raises(SystemExit, match=words):  # The variable is set now, as for `sglang.Engine`.
        load_plugins()


def test_a_renamed_parser_stops_only_a_server_that_asked(load_plugins, monkeypatch):
    monkeypatch.delattr("sglang.srt.server_args.ServerArgs.from_cli_args")
    load_plugins()
    monkeypatch.setattr(sys, "argv", ["sglang", "serve", "--plugin", "minimax"])
    with pytest.raises(SystemExit, match="from_cli_args is missing"):
        load_plugins()


def test_a_mistyped_override_shows_before_any_weights_load(parse, monkeypatch):
    monkeypatch.setenv("MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU", "ja")
    parse()
    with pytest.raises(ValueError, match="MINIMAX_PLUGIN_ALLOW_WRONG_SWIGLU must be 1 or 0"):
        parse("--plugin", "minimax")


def test_a_mistyped_variable_is_not_swallowed(load_plugins, monkeypatch):
    monkeypatch.setenv("MINIMAX_PLUGIN", "minmax")
    with pytest.raises(SystemExit, match="MINIMAX_PLUGIN must be 1, 0 or a value of --plugin"):
        load_plugins()
