"""The gate and the router as one: from a token's hidden state to its experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.limits import MAX_EXPERTS, MAX_HIDDEN
from ..common.settings import Routing
from .checks import check_int, check_tensor, check_writable
from .dispatch import Plans, custom_op, runs_kernels, signature
from .route import Given, RoutingPlan, check_choice, new_results

HIDDEN_DTYPES = (torch.bfloat16, torch.float16)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16)
_PLANS = Plans[Callable[..., None]]()


def gate_route(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    top_k: int,
    *,
    logits: torch.Tensor | None = None,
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
    """`route(hidden @ weight.T, ...)`. A token's logits and experts have the same bits in any batch.

    Args:
        hidden: `[tokens, width]` in bf16 or fp16.
        weight: `[experts, width]` in fp32 or bf16. It is read anew in each call.
        logits: fp32 `[tokens, experts]`, to receive the product. That is as exact as one in fp32.

    The rest, and the results, are as in `route`.
    """
    plan = GateRoutePlan(
        top_k,
        scoring_func=scoring_func,
        renormalize=renormalize,
        scale=scale,
        shared_experts=shared_experts,
        shared_weight=shared_weight,
        ids_dtype=ids_dtype,
    )
    return plan.run(hidden, weight, logits=logits, bias=bias, padding=padding, real_rows=real_rows)


class GateRoutePlan(RoutingPlan):
    """`gate_route`, on the terms of `RoutePlan`."""

    def run(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        *,
        logits: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
        real_rows: torch.Tensor | None = None,
        early_weight: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`early_weight` lets `weight` be read during the kernel before, which must not write it."""
        routing, tensors = self.routing, (hidden, weight, logits, bias, padding, real_rows)
        if torch.compiler.is_compiling():
            _check(tensors, routing)
            results = new_results(hidden, routing)
            _gate_route_op(*(each if each is None else each.detach() for each in tensors), *routing, *results)
        else:
            run = _planned(tensors, routing, bool(early_weight))
            results = new_results(hidden, routing)
            run(*tensors, *results)
        return results


def _check(tensors: tuple[Any, ...], routing: Routing) -> None:
    hidden, weight, logits = tensors[:3]
    check_tensor("hidden", hidden, HIDDEN_DTYPES, tokens=None, width=None)
    (tokens, width), device = hidden.shape, hidden.device
    check_int("the width of hidden", width, 1, MAX_HIDDEN)
    check_tensor("weight", weight, WEIGHT_DTYPES, device, experts=None, width=width)
    check_int("the number of experts in weight", weight.shape[0], 1, MAX_EXPERTS)
    if logits is not None:
        check_tensor("logits", logits, (torch.float32,), device, tokens=tokens, experts=weight.shape[0])
        check_writable("logits", logits)
    check_choice(tokens, weight.shape[0], device, tensors[3:], routing)


def _planned(tensors: tuple[Any, ...], routing: Routing, early: bool = False) -> Callable[..., None]:
    key = (*map(signature, tensors), routing, early)
    if run := _PLANS.get(key):
        return run
    _check(tensors, routing)
    hidden, weight, logits = tensors[:3]
    if not runs_kernels(hidden) or len(hidden) == 0:
        return partial(_in_torch, routing)
    from ..kernels.moe.gate_route import plan

    return _PLANS.keep(key, plan(hidden, weight, logits, tensors[3:], routing, early))


@torch.no_grad()
def _in_torch(routing: Routing, hidden: torch.Tensor, weight: torch.Tensor, *rest: Any) -> None:
    *given, weights, ids = rest
    if len(hidden):
        named = dict(zip(("logits", "bias", "padding", "real_rows"), given, strict=True))
        weights[:], ids[:] = reference.gate_route(hidden, weight, **named, **routing._asdict())


@custom_op("gate_route", writes=("logits", "weights", "ids"))
def _gate_route_op(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    logits: Given,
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
    tensors = (hidden, weight, logits, bias, padding, real_rows)
    _planned(tensors, routing)(*tensors, weights, ids)
