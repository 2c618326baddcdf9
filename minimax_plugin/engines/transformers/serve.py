"""`python -m minimax_plugin.engines.transformers.serve MODEL ...` is `transformers serve` with the plugin on.

`MINIMAX_PLUGIN` picks the parts, or switches it off.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from ..core import options
from . import apply, logger, targets


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    choice = options.from_environment() if options.VARIABLE in os.environ else options.Choice()
    model = original(*args, **kwargs)
    logger.setLevel(logging.INFO)
    return apply(model, str(choice)) if choice else model


# The server may load the model in a spawned process, which imports this module under the second name.
if __name__ in ("__main__", "__mp_main__"):
    targets.TRANSFORMERS.check([targets.LOAD, targets.COMMAND])
    targets.LOAD.wrap(_load)

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    targets.COMMAND.get()()
