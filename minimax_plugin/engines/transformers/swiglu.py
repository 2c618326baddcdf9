"""Our activation in the experts and the dense layers of transformers' M3."""

from functools import partial
from typing import Any

import torch

from ...checkpoint.config import quant_config_of
from ...ops.swiglu_oai import swiglu_oai
from ...swiglu import SwigluParams, resolve_swiglu
from ..core.install import BaseInstaller
from . import targets


class Installer(BaseInstaller):
    def after_load(self) -> None:
        params = resolve_swiglu(quant_config_of(self.worker.config), self.worker.config.get_text_config())
        for layer, module in targets.modules(self.worker, targets.MLP, targets.EXPERTS):
            if type(module).__name__ == targets.MLP:
                targets.replace(module, "forward", partial(_mlp, module, params))
            else:
                targets.replace(module, targets.EXPERT_ACTIVATION, partial(swiglu_oai, params=params))
            self.report.installed("swiglu", layer, str(params))


def _mlp(mlp: Any, params: SwigluParams, hidden_states: torch.Tensor) -> Any:
    return mlp.down_proj(swiglu_oai(mlp.gate_up_proj(hidden_states), params))
