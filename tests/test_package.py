import subprocess
import sys

import pytest

import minimax_plugin


def test_the_engines_can_import_it_without_torch():
    modules = (
        "minimax_plugin, minimax_plugin.engines.vllm, minimax_plugin.engines.sglang, minimax_plugin.tools.cli"
    )
    code = f"import sys, {modules}; minimax_plugin.load_config; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "minimax_plugin.checkpoint.config" in loaded
    assert not {"torch", "triton", "vllm", "sglang", "transformers"} & set(loaded)


def test_public_names():
    assert [
        getattr(minimax_plugin, name).__name__ for name in minimax_plugin.__all__
    ] == minimax_plugin.__all__
    with pytest.raises(AttributeError, match="top_k"):
        minimax_plugin.top_k  # noqa: B018
