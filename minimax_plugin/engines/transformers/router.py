"""The plugin's router in transformers' M2 and M3."""

from functools import partial
from typing import Any

import torch

from ...ops.gate_route import gate_route
from ...ops.route import route
from ..core.install import Replacement
from . import targets


class Installer(targets.ModuleInstaller):
    MODULES = targets.ROUTERS

    def replacement(self, layer: int, module: Any) -> Replacement:
        scoring_func = scoring_func_of(self.worker)
        patch = targets.patch(module, "forward", partial(forward, module, scoring_func, False))
        return Replacement(f"{scoring_func}, top {module.top_k}", patch)


def scoring_func_of(model: Any) -> str:
    return str(getattr(model.config.get_text_config(), "scoring_func", None) or "sigmoid").lower()


def forward(
    router: Any, scoring_func: str, with_gate: bool, hidden_states: Any, e_score_correction_bias: Any = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """M2's block passes the bias in, M3's router holds it, and M3's block applies the scale."""
    bias = router.e_score_correction_bias if e_score_correction_bias is None else e_score_correction_bias
    hidden = hidden_states.flatten(0, -2)
    settings: dict[str, Any] = {"scoring_func": scoring_func, "bias": bias, "ids_dtype": torch.int64}
    if with_gate:
        logits = hidden.new_empty((len(hidden), len(router.weight)), dtype=torch.float32)
        return logits, *gate_route(hidden, router.weight, router.top_k, logits=logits, **settings)
    logits = hidden.to(router.weight.dtype) @ router.weight.T
    return logits, *route(logits, router.top_k, **settings)
