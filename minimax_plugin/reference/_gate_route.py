from typing import Any

import torch

from ._route import route


def gate_route(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    top_k: int,
    *,
    logits: torch.Tensor | None = None,
    **routing: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The product is rounded from fp64, and taken a token at a time so that no batch can change it."""
    wide = weight.double()
    product = hidden.new_empty((len(hidden), len(weight)), dtype=torch.float32) if logits is None else logits
    for token, row in enumerate(hidden):
        product[token] = wide @ row.double()
    return route(product, top_k, **routing)
