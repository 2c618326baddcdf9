from typing import Any

import torch
from torch.nn import functional

from ..common.limits import MAX_WEIGHT, SCORING_FUNCS
from .order import best_first
from .shapes import require_shape


def expert_scores(logits: torch.Tensor, scoring_func: str) -> torch.Tensor:
    """fp32 scores, rounded from fp64. On a CPU, torch's fp32 `exp` depends on a value's place in its row."""
    logits = logits.double()
    if scoring_func == "sigmoid":
        return 1 / (1 + (-logits).exp().float())
    if scoring_func == "softmax":
        return logits.softmax(-1).float()
    if scoring_func == "sqrtsoftplus":
        return functional.softplus(logits).float().sqrt()
    raise ValueError(f"scoring_func must be one of {', '.join(SCORING_FUNCS)}, got {scoring_func!r}")


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring_func: str = "sigmoid",
    bias: torch.Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    padding: torch.Tensor | None = None,
    real_rows: torch.Tensor | None = None,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
    ids_dtype: torch.dtype = torch.int32,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be between 1 and {experts}, got {top_k}")
    require_shape("bias", bias, experts)
    require_shape("padding", padding, tokens)
    if real_rows is not None and (real_rows.ndim != 1 or not len(real_rows) or tokens % len(real_rows)):
        raise ValueError(f"real_rows must cut {tokens} tokens into equal slots, got {list(real_rows.shape)}")
    scores = expert_scores(logits, scoring_func)
    ids = best_first(scores if bias is None else scores + bias.float())[:, :top_k]
    weights = scores.gather(1, ids).nan_to_num(0.0).clamp(max=MAX_WEIGHT)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / torch.where(total > 0, total, 1.0)
    weights = functional.pad(weights * scale, (0, shared_experts), value=shared_weight)
    shared = torch.arange(experts, experts + shared_experts, device=ids.device)
    ids = torch.cat([ids, shared.expand(tokens, -1)], dim=1)

    is_padding = ids.new_zeros(tokens, dtype=torch.bool) if padding is None else padding
    if real_rows is not None:
        row_in_slot = torch.arange(tokens // len(real_rows), device=ids.device)
        is_padding = is_padding | (row_in_slot >= real_rows[:, None]).flatten()
    ids = ids.masked_fill(is_padding[:, None], -1)
    return weights.masked_fill(is_padding[:, None], 0.0), ids.to(ids_dtype)


def gate_route(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    top_k: int,
    *,
    logits: torch.Tensor | None = None,
    **routing: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits are computed in fp64, one token at a time, so that they cannot depend on the batch."""
    require_shape("logits", logits, len(hidden), len(weight))
    weight_fp64 = weight.double()
    product = hidden.new_empty((len(hidden), len(weight)), dtype=torch.float32)
    for token, row in enumerate(hidden):
        product[token] = weight_fp64 @ row.double()
    results = route(product, top_k, **routing)
    if logits is not None:
        logits.copy_(product)
    return results
