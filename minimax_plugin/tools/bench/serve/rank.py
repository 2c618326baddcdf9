"""`python -m ...rank serve ...` runs an engine's command with a model that takes little GPU memory.

All layers share one set of experts, and `weights.py` is loaded over the dummy weights. The servers with and
without the plugin both start this way.
"""

import importlib
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ....engines.core.patching import Target
from .models import ENGINE_VARIABLE, MAY_LOAD_VARIABLE, MODEL_VARIABLE
from .weights import shrink_quantized, steering

COMMANDS = {"vllm": "vllm.entrypoints.cli.main", "sglang": "sglang.cli.main"}
FILLS = {
    "vllm": Target("vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights"),
    "sglang": Target("sglang.srt.model_loader.loader:initialize_dummy_weights"),
}
EXPERT_WEIGHTS = ("w13_weight", "w2_weight")


def install() -> Any:
    """Returns a handle that removes torch's hook."""
    first: dict[tuple[str, torch.Size], torch.Tensor] = {}

    def share(module: torch.nn.Module, name: str, weight: torch.Tensor | None) -> None:
        if name in EXPERT_WEIGHTS and weight is not None:
            if not first:  # Only now is it safe to import the engine's loader.
                _wait_for_turn_to_load()
                FILLS[os.environ[ENGINE_VARIABLE]].wrap(_fill)
            weight.data = first.setdefault((name, weight.shape), weight.data)

    return torch.nn.modules.module.register_module_parameter_registration_hook(share)


def _wait_for_turn_to_load() -> None:
    file = os.environ.get(MAY_LOAD_VARIABLE)
    while file and not Path(file).exists():
        time.sleep(0.1)


def _fill(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    model: Any = next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.nn.Module))
    shrink_quantized(model)
    model.load_weights(steering(json.loads(Path(os.environ[MODEL_VARIABLE], "config.json").read_text())))
    _keep_sharing([each for each in model.modules() if hasattr(each, EXPERT_WEIGHTS[0])])


def _keep_sharing(layers: list[Any]) -> None:
    """A backend may repack each layer's experts, in place or into new memory.

    So each layer starts from the loaded values, and ends with the first layer's repacked tensors.
    """
    loaded = {name: getattr(layers[0], name).data.clone() for name in EXPERT_WEIGHTS}
    repacked: dict[str, torch.Tensor] = {}

    def process(original: Callable[[Any], None], layer: Any) -> None:
        layer.quant_method.process_weights_after_loading = (
            original  # After the last layer, `loaded` is freed.
        )
        for name, values in loaded.items():
            getattr(layer, name).data.copy_(values)
        original(layer)
        for name in EXPERT_WEIGHTS:
            weight = getattr(layer, name)
            weight.data = repacked.setdefault(name, weight.data)

    for method in (layer.quant_method for layer in layers):
        method.process_weights_after_loading = partial(process, method.process_weights_after_loading)


if __name__ in ("__main__", "__mp_main__"):  # A spawned worker imports this under the second name.
    install()

if __name__ == "__main__":
    importlib.import_module(COMMANDS[os.environ[ENGINE_VARIABLE]]).main()
