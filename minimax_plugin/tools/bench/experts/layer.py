"""What the implementations share. Each is a module with a subclass of `Layer`, named `Experts`."""

import abc
import contextlib
import re
from typing import Any

import torch

from ....formats import Tensors, nvfp4
from ...tiny import quantized
from ..problems import Calls
from .problem import ExpertsProblem, Setup

DEFAULT = "default"
"""The name of the backend that an engine picks by itself."""
LARGEST_INPUT = 64
"""What NVFP4's activation scales are calibrated for."""


class Layer(abc.ABC):
    """Built from a set-up, a backend's name, and `Setup.weights`, which it leaves unchanged."""

    kernel: str
    """What runs, as the engine names it."""

    @abc.abstractmethod
    def calls(self, problem: ExpertsProblem) -> Calls:
        """One for each of the problem's batches."""

    def tune(self, problem: ExpertsProblem) -> None:  # noqa: B027
        """The autotuning that a server does for this size when it starts, if any."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """The context in which its calls are made and run."""
        return contextlib.nullcontext()


def quant_config(setup: Setup) -> tuple[str, dict[str, Any]]:
    """The engines' name for a quantised format, and a checkpoint's description of it."""
    config, _ = quantized.FORMATS[setup.weight_format]({"num_hidden_layers": 0}, {})
    return config["quant_method"].replace("modelopt", "modelopt_fp4"), config


def load(layer: torch.nn.Module, weights: Tensors) -> None:
    """Into an engine's layer, before it is processed. Both engines name its parameters alike."""
    for name, parameter in layer.named_parameters():
        ours = re.sub("_weight|_inv$", "", name).replace("scale_2", "global_scale")
        if ours in weights:
            parameter.data.copy_(weights[ours])
        elif name.endswith("input_scale"):
            parameter.data.fill_(LARGEST_INPUT / nvfp4.RANGE)
