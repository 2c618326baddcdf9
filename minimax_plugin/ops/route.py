"""The router: which experts a token visits, and what each weighs."""

from collections.abc import Callable
from functools import partial

import torch

from .. import reference
from ..common.limits import MAX_EXPERTS, SCORING_FUNCS
from ..common.settings import Routing
from .checks import FLOATS, INTEGERS, check_finite, check_int, check_tensor
from .dispatch import Plans, custom_op, runs_kernels, signature

Given = torch.Tensor | None
_PLANS = Plans[Callable[..., None]]()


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
    plan = RoutePlan(
        top_k,
        scoring_func=scoring_func,
        renormalize=renormalize,
        scale=scale,
        shared_experts=shared_experts,
        shared_weight=shared_weight,
        ids_dtype=ids_dtype,
    )
    return plan.run(logits, bias=bias, padding=padding, real_rows=real_rows)


class RoutingPlan:
    """Settings that are checked once. Layers and batches of any size can share them."""

    def __init__(
        self,
        top_k: int,
        *,
        scoring_func: str = "sigmoid",
        renormalize: bool = True,
        scale: float = 1.0,
        shared_experts: int = 0,
        shared_weight: float = 1.0,
        ids_dtype: torch.dtype = torch.int32,
    ) -> None:
        check_int("top_k", top_k, 1)
        check_int("shared_experts", shared_experts, 0, MAX_EXPERTS)
        check_finite("scale", scale)
        check_finite("shared_weight", shared_weight)
        if scoring_func not in SCORING_FUNCS:
            raise ValueError(f"scoring_func must be one of {', '.join(SCORING_FUNCS)}, got {scoring_func!r}")
        if ids_dtype not in INTEGERS:
            raise TypeError(f"ids_dtype must be torch.int32 or torch.int64, got {ids_dtype}")
        self.routing = Routing(
            top_k,
            scoring_func,
            bool(renormalize),
            float(scale),
            shared_experts,
            float(shared_weight),
            ids_dtype,
        )


class RoutePlan(RoutingPlan):
    """`route` with its settings checked once."""

    def run(
        self,
        logits: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
        real_rows: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Tensors are checked, and the launch fixed, when their shapes, strides or dtypes are first met."""
        routing = self.routing
        if torch.compiler.is_compiling():
            _check(logits, bias, padding, real_rows, routing)
            results = new_results(logits, routing)
            _route_op(
                logits.detach(),
                bias if bias is None else bias.detach(),
                padding,
                real_rows,
                *routing,
                *results,
            )
        else:
            run = _planned(logits, bias, padding, real_rows, routing)
            results = new_results(logits, routing)
            run(logits, bias, padding, real_rows, *results)
        return results


def new_results(logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """`torch.empty` with plain sizes is a fifth quicker than `new_empty`, and this is paid in every layer."""
    rows, columns, device = logits.shape[0], routing.top_k + routing.shared_experts, logits.device
    return (
        torch.empty(rows, columns, dtype=torch.float32, device=device),
        torch.empty(rows, columns, dtype=routing.ids_dtype, device=device),
    )


def _check(logits: torch.Tensor, bias: Given, padding: Given, real_rows: Given, routing: Routing) -> None:
    check_tensor("logits", logits, FLOATS, tokens=None, experts=None)
    check_int("the number of experts in logits", logits.shape[1], 1, MAX_EXPERTS)
    check_choice(logits.shape[0], logits.shape[1], logits.device, (bias, padding, real_rows), routing)


def check_choice(
    tokens: int, experts: int, device: torch.device, vectors: tuple[Given, ...], routing: Routing
) -> None:
    bias, padding, real_rows = vectors
    check_int("top_k", routing.top_k, 1, experts)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, device, experts=experts)
    if padding is not None:
        check_tensor("padding", padding, (torch.bool,), device, tokens=tokens)
    if real_rows is not None:
        check_tensor("real_rows", real_rows, INTEGERS, device, slots=None)
        slots = real_rows.shape[0]
        if slots == 0 or tokens % slots:
            raise ValueError(f"real_rows must cut {tokens} tokens into equal slots, got {slots} slots")


def _planned(
    logits: torch.Tensor, bias: Given, padding: Given, real_rows: Given, routing: Routing
) -> Callable[..., None]:
    key = (signature(logits), signature(bias), signature(padding), signature(real_rows), routing)
    if run := _PLANS.get(key):
        return run
    _check(logits, bias, padding, real_rows, routing)
    if not runs_kernels(logits) or len(logits) == 0:
        return partial(_in_torch, routing)
    from ..kernels.moe.routing import plan

    return _PLANS.keep(key, plan(logits, (bias, padding, real_rows), routing))


@torch.no_grad()
def _in_torch(
    routing: Routing,
    logits: torch.Tensor,
    bias: Given,
    padding: Given,
    real_rows: Given,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    if len(logits):
        weights[:], ids[:] = reference.route(
            logits, bias=bias, padding=padding, real_rows=real_rows, **routing._asdict()
        )


@custom_op("route", writes=("weights", "ids"))
def _route_op(
    logits: torch.Tensor,
    bias: Given,
    padding: Given,
    real_rows: Given,
    top_k: int,
    scoring_func: str,
    renormalize: bool,
    scale: float,
    shared_experts: int,
    shared_weight: float,
    ids_dtype: torch.dtype,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    routing = Routing(top_k, scoring_func, renormalize, scale, shared_experts, shared_weight, ids_dtype)
    _planned(logits, bias, padding, real_rows, routing)(logits, bias, padding, real_rows, weights, ids)
