"""The plugin's activation in the experts and the dense layers of transformers' M3."""

from functools import partial
from typing import Any

import torch

from ...checkpoint.config import quant_config_of
from ...ops.swiglu_oai import swiglu_oai
from ...swiglu import SwigluParams, resolve_swiglu
from ..core.install import Replacement
from . import targets


class Installer(targets.ModuleInstaller):
    MODULES = (targets.MLP, targets.EXPERTS)

    def replacement(self, layer: int, module: Any) -> Replacement:
        params = resolve_swiglu(quant_config_of(self.worker.config), self.worker.config.get_text_config())
        if type(module).__name__ == targets.MLP:
            return Replacement(str(params), targets.patch(module, "forward", partial(_mlp, module, params)))
        activation = partial(swiglu_oai, params=params)
        return Replacement(str(params), targets.patch(module, targets.EXPERT_ACTIVATION, activation))


def _mlp(mlp: Any, params: SwigluParams, hidden_states: torch.Tensor) -> Any:
    return mlp.down_proj(swiglu_oai(mlp.gate_up_proj(hidden_states), params))
