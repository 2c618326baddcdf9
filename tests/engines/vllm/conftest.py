"""These tests run in an environment with the real vLLM: see `make test-engines`."""

import importlib.util
import json
import os

import pytest
import torch

from minimax_plugin.engines.vllm.compat import VLLM

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["*"]

if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
if VLLM.before("0.33") and not torch.cuda.is_available():  # It does not read that variable.
    from vllm.platforms import builtin_platform_plugins

    builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"


@pytest.fixture
def status(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIMAX_PLUGIN_STATUS_DIR", str(tmp_path / "status"))

    def rows(of_the_draft=False):
        (file,) = (tmp_path / "status").glob("*.json")
        written = json.loads(file.read_text())
        return [tuple(row.values()) for row in (written["drafts"][0] if of_the_draft else written)["parts"]]

    return rows
