import argparse
import json

import pytest

from minimax_plugin.tools import check as command
from minimax_plugin.tools.check import stacks
from minimax_plugin.tools.tiny import configs


@pytest.fixture
def run(capsys, monkeypatch):
    """The exit code and the output, as on a machine with no engine."""
    for name in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(stacks, "_installed", stacks.ASSUMED_VERSIONS.get)
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return lambda *argv: (command.run(parser.parse_args(list(map(str, argv)))), capsys.readouterr().out)


@pytest.fixture
def check(tmp_path, run):
    """The exit code and the findings for the tiny M3's config with these changes, or for `config`.

    Whatever the input, the code, the warnings, the takeover and the last line must agree.
    """

    def checked(*flags, config=None, quant=None, sparse=None, **text):
        if config is None:
            config = {**configs.m3(4), "quantization_config": quant}
            config["text_config"].update(text)
            config["text_config"]["sparse_attention_config"].update(sparse or {})
        (tmp_path / "config.json").write_text(json.dumps(config))
        (code, stated), (again, printed) = run(tmp_path, "--json", *flags), run(tmp_path, *flags)
        findings, flat = json.loads(stated), " ".join(printed.split())
        assert all(trap["cure"] in flat for trap in findings["warnings"])
        serving = {server["engine"] for server in findings["servers"]}
        stopped = {
            engine
            for engine in findings["versions"]
            if any(trap["fatal"] and trap["engine"] in (None, engine) for trap in findings["warnings"])
        }
        assert serving == set(findings["versions"]) - stopped
        assert code == again == int(not serving)
        assert (
            ("takes over" in flat)
            == ("It can be served" in flat)
            == (findings["routing"]["runs"] != "nothing")
            == (code == 0)
        )
        return code, findings

    return checked
