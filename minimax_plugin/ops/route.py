"""The router: which experts a token visits, and what each weighs."""

import torch

from .. import reference
from ..limits import MAX_EXPERTS, SCORING_FUNCS
from .checks import FLOATS, INTEGERS, check_finite, check_int, check_tensor
from .dispatch import custom_op, runs_kernels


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
    """Choose the `top_k` of `scoring_func(logits) + bias`. Of equal scores, the lower id is better.

    Ids are always distinct and weights finite: a NaN score ranks last and weighs 0.

    Args:
        logits: `[tokens, experts]` in fp32, bf16 or fp16, with at most 1,024 experts.
        scoring_func: `"sigmoid"`, `"softmax"` or `"sqrtsoftplus"`, computed in fp32.
        bias: `[experts]`. It steers the choice and stays out of the weights.
        renormalize: divide the weights by their sum. A sum of 0 gives zeros.
        scale: multiplies the weights last.
        padding: bool `[tokens]`. A true row gets id -1 and weight 0 throughout.
        real_rows: `[slots]`. The tokens form that many equal slots, and the rows of slot `s` from
            `real_rows[s]` on are padding.
        shared_experts: columns to append, with ids from `experts` up and weight `shared_weight`.
        ids_dtype: int32 or int64.

    Returns:
        fp32 weights and ids, both `[tokens, top_k + shared_experts]`, best first.
    """
    check_tensor("logits", logits, FLOATS, tokens=None, experts=None)
    tokens, experts = logits.shape
    check_int("the number of experts in logits", experts, 1, MAX_EXPERTS)
    check_int("top_k", top_k, 1, experts)
    check_int("shared_experts", shared_experts, 0, MAX_EXPERTS)
    check_finite("scale", scale)
    check_finite("shared_weight", shared_weight)
    if scoring_func not in SCORING_FUNCS:
        raise ValueError(f"scoring_func must be one of {', '.join(SCORING_FUNCS)}, got {scoring_func!r}")
    if ids_dtype not in INTEGERS:
        raise TypeError(f"ids_dtype must be torch.int32 or torch.int64, got {ids_dtype}")
    if bias is not None:
        check_tensor("bias", bias, FLOATS, logits.device, experts=experts)
        bias = bias.detach()
    if padding is not None:
        check_tensor("padding", padding, (torch.bool,), logits.device, tokens=tokens)
    if real_rows is not None:
        check_tensor("real_rows", real_rows, INTEGERS, logits.device, slots=None)
        slots = real_rows.shape[0]
        if slots == 0 or tokens % slots:
            raise ValueError(f"real_rows must cut {tokens} tokens into equal slots, got {slots} slots")

    shape = (tokens, top_k + shared_experts)
    weights = logits.new_empty(shape, dtype=torch.float32)
    ids = logits.new_empty(shape, dtype=ids_dtype)
    settings = (top_k, scoring_func, bool(renormalize), float(scale), float(shared_weight))
    _route(logits.detach(), bias, padding, real_rows, *settings, weights, ids)
    return weights, ids


@custom_op("route", writes=("weights", "ids"))
def _route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    padding: torch.Tensor | None,
    real_rows: torch.Tensor | None,
    top_k: int,
    scoring_func: str,
    renormalize: bool,
    scale: float,
    shared_weight: float,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    if len(logits) == 0:
        return
    if runs_kernels(logits):
        from ..kernels.router import route as kernel

        settings = (top_k, scoring_func, renormalize, scale, shared_weight)
        kernel(logits, bias, padding, real_rows, *settings, weights, ids)
    else:
        weights[:], ids[:] = reference.route(
            logits,
            top_k,
            scoring_func=scoring_func,
            bias=bias,
            renormalize=renormalize,
            scale=scale,
            padding=padding,
            real_rows=real_rows,
            shared_experts=ids.shape[1] - top_k,
            shared_weight=shared_weight,
        )
