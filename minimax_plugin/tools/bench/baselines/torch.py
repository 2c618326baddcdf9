"""Plain torch, with `torch.topk`."""

import torch

from ..problems import Calls, RouterProblem, TopkProblem
from ..shapes import Problem


def calls(p: Problem) -> dict[str, Calls]:
    if isinstance(p, TopkProblem):
        return {"": [lambda: p.scores.topk(p.k, sorted=False).indices]}
    if type(p) is not RouterProblem:
        return {}

    def route() -> tuple[torch.Tensor, torch.Tensor]:
        scores = p.logits.sigmoid()
        ids = (scores + p.bias).topk(p.top_k, sorted=False).indices
        weights = scores.gather(1, ids)
        weights = weights / weights.sum(1, keepdim=True)
        return weights if p.scale == 1 else weights * p.scale, ids

    return {"": [route]}
