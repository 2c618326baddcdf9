"""Run a command with a Hopper GPU standing in for one that has no WGMMA and 99 KiB of shared memory.

    python -m tests.live.stand_in bench attention

It takes any command of `minimax-plugin`, or `pytest` and its arguments. Triton avoids WGMMA in the engines'
kernels too, and the plugin sees an sm_120 card for which no tuned file is shipped. The caches, the bandwidth
and the engines' choice of kernels remain Hopper's.
"""

import importlib
import os
import sys

from minimax_plugin.common import card

NAME = "Stand-in"


def card_of(device=None, real=card.card_of):
    return real(device)._replace(name=NAME, capability=(12, 0), shared_bytes=99 * 1024)


def install():
    """Call it before the plugin's kernels or its tuned files are imported."""
    os.environ["DISABLE_MMA_V3"] = "1"
    card.card_of = card_of


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    install()

if __name__ == "__main__" and sys.argv[1:2] == ["pytest"]:
    sys.exit(importlib.import_module("pytest").main(sys.argv[2:]))

if __name__ == "__main__":
    from .wrong_activation import COMMANDS, VARIABLE

    command = COMMANDS[os.environ[VARIABLE]] if sys.argv[1:2] == ["serve"] else "minimax_plugin.tools.cli"
    sys.exit(importlib.import_module(command).main())
