"""Our router in transformers' M2 and M3."""

from functools import partial
from typing import Any

import torch

from ...ops.route import route
from ..core.install import BaseInstaller
from . import targets


class Installer(BaseInstaller):
    def after_load(self) -> None:
        text = self.worker.config.get_text_config()
        scoring_func = scoring_func_of(text)
        for layer, module in targets.modules(self.worker, *targets.ROUTERS):
            targets.replace(module, "forward", partial(_route, module, scoring_func))
            self.report.installed("router", layer, f"{scoring_func}, top {text.num_experts_per_tok}")


def scoring_func_of(text_config: Any) -> str:
    return str(getattr(text_config, "scoring_func", None) or "sigmoid").lower()


def _route(
    router: Any,
    scoring_func: str,
    hidden_states: torch.Tensor,
    e_score_correction_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """M2's block passes the bias in, M3's router holds it, and M3's block applies the scale."""
    bias = router.e_score_correction_bias if e_score_correction_bias is None else e_score_correction_bias
    logits = hidden_states.flatten(0, -2).to(router.weight.dtype) @ router.weight.T
    return logits, *route(logits, router.top_k, scoring_func=scoring_func, bias=bias, ids_dtype=torch.int64)
