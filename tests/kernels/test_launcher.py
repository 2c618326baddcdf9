"""What one GPU cannot show of a direct launch: that it goes to its own device, on that device's stream."""

import contextlib
from unittest import mock

import torch

from minimax_plugin.kernels.common import launcher


def test_a_launch_runs_on_its_own_device_whichever_is_current(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def switch(index):
        current.append(index)
        yield
        current.pop()

    def direct(*arguments, stream):
        seen.append((current[-1], stream, arguments))

    def through_triton(*arguments, **options):
        seen.append((current[-1], options))
        return {(3, 1, 1): direct}

    kernel = mock.MagicMock(arg_names=["x_ptr", "y_ptr", "size", "FLAG"])
    kernel.__getitem__.return_value = through_triton
    monkeypatch.setattr(launcher, "INTERPRETED", False)
    monkeypatch.setattr(
        launcher, "triton", mock.Mock(**{"runtime.driver.active.get_current_stream": "stream of {}".format})
    )
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    launch, x = (
        launcher.Launch(kernel, (3,), torch.device("cuda:1"), (7,), enable_fp_fusion=False, FLAG=True),
        torch.zeros(1),
    )
    launch(x, None)
    launch(x, None)
    assert seen == [
        (1, {"FLAG": True, "enable_fp_fusion": False}),
        (1, "stream of 1", (x.data_ptr(), None, 7, True)),
    ]
    assert current == [0]
