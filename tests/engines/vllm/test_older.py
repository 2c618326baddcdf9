"""A vLLM from before the window, such as that of the official M2.5 image."""

from unittest import mock

import pytest

from minimax_plugin.engines.core.patching import PluginError
from minimax_plugin.engines.vllm import compat, targets

from .support import IdleWorker, config_for

pytestmark = pytest.mark.skipif(not compat.VLLM.before("0.33"), reason="needs an older vLLM")


def load(folder, plugin):
    worker = IdleWorker(config_for(folder, "--plugin", plugin), 0, 0, "")
    with mock.patch.object(targets, "PLATFORM"):
        worker.load_model()
    return worker


def test_the_model_loads_and_the_table_says_what_is_off(tiny, status):
    assert load(tiny["m2"], "minimax").loaded
    part, runs, _, why = status()[0]
    assert (part, runs) == ("router", "engine")
    assert why.startswith("vllm.model_executor.layers.fused_moe.router")


def test_a_named_part_stops_the_start(tiny):
    with pytest.raises(
        PluginError, match=f"cannot run in vLLM {compat.VLLM.version}.* tested with vLLM 0.33"
    ):
        load(tiny["m2"], "minimax:router")
