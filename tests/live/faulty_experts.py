"""An engine in which our experts lose half of their result, once the self-test and the probe have passed."""

import importlib
import os

from minimax_plugin.engines.core import expert_layer
from minimax_plugin.engines.core.install import Installation

from .wrong_activation import COMMANDS, VARIABLE

FACTOR = 0.5


def faulty(*args, right=expert_layer.fused_experts, **kwargs):
    return right(*args, **kwargs).mul_(FACTOR)


def finish(*args, original=Installation.finish, **kwargs):
    """Both engines capture their graphs later."""
    original(*args, **kwargs)
    expert_layer.fused_experts = faulty


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    Installation.finish = finish

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[VARIABLE]]).main()
