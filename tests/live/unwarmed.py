"""An engine in which the plugin compiles nothing ahead, to show that a late compile would be seen."""

import importlib
import os

from .plain_silu import COMMANDS, VARIABLE

if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    importlib.import_module("minimax_plugin.ops.select_blocks").warm_select_blocks = lambda *_, **__: None

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[VARIABLE]]).main()
