"""Our gate in transformers' M2 and M3. It supplies the logits, in fp32."""

from functools import partial
from typing import Any

import torch

from ...ops.gate_route import gate_route
from ..core import gating
from ..core.install import BaseInstaller
from . import targets
from .router import scoring_func_of


class Installer(BaseInstaller):
    def after_load(self) -> None:
        scoring_func = scoring_func_of(self.worker.config.get_text_config())
        for layer, module in targets.modules(self.worker, *targets.ROUTERS):
            if reason := gating.uncovered(self.report, layer, self.worker.dtype, module.weight):
                self.report.left("gate", layer, reason)
            else:
                targets.replace(module, "forward", partial(_gate_route, module, scoring_func))
                self.report.installed("gate", layer, gating.describe(module.weight))


def _gate_route(
    router: Any,
    scoring_func: str,
    hidden_states: torch.Tensor,
    e_score_correction_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    bias = router.e_score_correction_bias if e_score_correction_bias is None else e_score_correction_bias
    hidden = hidden_states.flatten(0, -2)
    logits = hidden.new_empty((len(hidden), len(router.weight)), dtype=torch.float32)
    options: dict[str, Any] = {"scoring_func": scoring_func, "bias": bias, "ids_dtype": torch.int64}
    return logits, *gate_route(hidden, router.weight, router.top_k, logits=logits, **options)
