"""An engine in which our router and attention give wrong results, and our indexer does not compile."""

import contextlib
import importlib
import os

from .. import sabotage
from .cases import SPOILED_PARTS
from .wrong_activation import COMMANDS, VARIABLE

for_good = contextlib.ExitStack()

if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    for part, fault in SPOILED_PARTS.items():
        for_good.enter_context(sabotage.FAULTS[fault](part))

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[VARIABLE]]).main()
