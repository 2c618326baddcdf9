"""What one GPU cannot show of a direct launch: that it goes to its own device, on that device's stream."""

import contextlib
from unittest import mock

import pytest
import torch

from minimax_plugin.kernels.common import launcher


@pytest.mark.parametrize("hooks", [[], ["a profiler"]])
def test_a_launch_runs_on_its_own_device_whichever_is_current(monkeypatch, hooks):
    current, seen = [0], []

    @contextlib.contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    compiled = mock.MagicMock(function="function", packed_metadata="metadata")
    compiled.run = lambda *arguments: seen.append((current[-1], *arguments))
    compiled.__getitem__.return_value = lambda *arguments, stream: seen.append(
        (current[-1], stream, *arguments)
    )

    def through_triton(*arguments, **options):
        seen.append((current[-1], options))
        return compiled

    kernel = mock.MagicMock(arg_names=["x_ptr", "y_ptr", "size", "FLAG"])
    kernel.__getitem__.return_value = through_triton
    monkeypatch.setattr(launcher, "INTERPRETED", False)
    triton = mock.Mock(**{"runtime.driver.active.get_current_stream": "stream of {}".format})
    triton.knobs.runtime.launch_enter_hook.calls, triton.knobs.runtime.launch_exit_hook.calls = hooks, []
    monkeypatch.setattr(launcher, "triton", triton)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    launch, x = (
        launcher.Launch(kernel, (3,), torch.device("cuda:1"), (7,), enable_fp_fusion=False, FLAG=True),
        torch.zeros(1),
    )
    launch(x, None)
    launch(x, None)
    how = ["stream of 1"] if hooks else [3, 1, 1, "stream of 1", "function", "metadata", None, None, None]
    assert seen == [
        (1, {"FLAG": True, "enable_fp_fusion": False}),
        (1, *how, x.data_ptr(), None, 7, True),
    ]
    assert current == [0]
