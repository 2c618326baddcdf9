"""`fused_experts`, on the layout that it reads in the engine's server."""

from functools import partial

import torch

from ....formats import Tensors, humming, stacked
from ....ops.fused_experts import fused_experts
from ..problems import Calls
from .layer import Layer
from .problem import ExpertsProblem, Setup


class Experts(Layer):
    def __init__(self, setup: Setup, backend: str, weights: Tensors) -> None:
        self.kernel = f"fused_experts on {setup.layout}"
        self.options = setup.options(str(weights["w2"].device))
        self.options["weight_layout"] = setup.layout
        self.options |= {name: _laid_out(setup, name, each) for name, each in weights.items()}

    def calls(self, problem: ExpertsProblem) -> Calls:
        run = partial(fused_experts, **self.options)
        return [partial(run, x, topk_weights=weights, topk_ids=ids) for x, weights, ids in problem.batches]


def _laid_out(setup: Setup, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if "global" in name:
        return tensor
    if setup.layout == "humming":
        bits = stacked.FORMATS[setup.weight_format].bits
        return humming.pack_scales(tensor) if "scale" in name else humming.pack(tensor, bits)
    if name.startswith("w2"):
        return tensor
    order = torch.cat(stacked.gate_and_up_rows(str(setup.layout), tensor.shape[1] // 2)).argsort()
    return tensor.view(torch.uint8)[:, order].view(tensor.dtype)
