"""The router GEMM and top-k routing as one operation: from a token's hidden state to its experts."""

from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.limits import MAX_EXPERTS, MAX_HIDDEN
from ..common.settings import Routing
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from .checks import check_int, check_tensor, check_writable
from .route import RoutingPlan, call_custom_op, check_routing, result_buffers, run_reference

HIDDEN_DTYPES = (torch.bfloat16, torch.float16)
WEIGHT_DTYPES = (torch.float32, torch.bfloat16)


def gate_route(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    top_k: int,
    *,
    logits: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    padding: torch.Tensor | None = None,
    real_rows: torch.Tensor | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`route(hidden @ weight.T, ...)`. A token's logits and experts have the same bits in any batch.

    Args:
        hidden: `[tokens, width]` in bf16 or fp16.
        weight: `[experts, width]` in fp32 or bf16. Nothing is cached from it, so it may change.
        logits: fp32 `[tokens, experts]`, to receive the product, which is as accurate as an fp32 GEMM.
            It must not overlap another argument.

    It also takes every keyword of `route`, and gives the same results.
    """
    plan = GateRoutePlan(top_k, **settings)
    return plan.run(hidden, weight, logits=logits, bias=bias, padding=padding, real_rows=real_rows)


class GateRoutePlan(RoutingPlan):
    """`gate_route` with its settings checked once."""

    __slots__ = ()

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
        """`early_weight` lets `weight` load during the previous kernel, which must then not write it."""
        tensors: dict[str, Any] = {"hidden": hidden, "weight": weight, "logits": logits}
        tensors |= {"bias": bias, "padding": padding, "real_rows": real_rows}
        if torch.compiler.is_compiling():
            _check(self._routing, tensors)
            return call_custom_op(_gate_route_op, self._routing, tensors, hidden)
        values = _OP.run((self._routing, bool(early_weight)), tensors)
        return values["weights"], values["ids"]


def _check(routing: Routing, tensors: Values) -> None:
    hidden, weight, logits = tensors["hidden"], tensors["weight"], tensors["logits"]
    check_tensor("hidden", hidden, HIDDEN_DTYPES, tokens=None, width=None)
    (tokens, width), device = hidden.shape, hidden.device
    check_int("the width of hidden", width, 1, MAX_HIDDEN)
    check_tensor("weight", weight, WEIGHT_DTYPES, device, experts=None, width=width)
    check_int("the number of experts in weight", weight.shape[0], 1, MAX_EXPERTS)
    if logits is not None:
        check_tensor("logits", logits, (torch.float32,), device, tokens=tokens, experts=weight.shape[0])
        check_writable("logits", logits)
    check_routing(routing, tensors, tokens, weight.shape[0], device)


def _prepare(settings: tuple[Routing, bool], **tensors: Any) -> Program:
    (routing, early_weight), hidden = settings, tensors["hidden"]
    _check(routing, tensors)
    results = result_buffers(routing, len(hidden))
    if not runs_kernels(hidden) or len(hidden) == 0:
        return Program(partial(run_reference, reference.gate_route, routing), results)
    from ..kernels.moe.gate_route import plan

    program = plan(routing, tensors, early_weight)
    return program._replace(buffers={**results, **program.buffers})


_OP = Op(_prepare, writes=("logits",))


@custom_op("gate_route", writes=("logits", "weights", "ids"))
def _gate_route_op(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    logits: torch.Tensor | None,
    bias: torch.Tensor | None,
    padding: torch.Tensor | None,
    real_rows: torch.Tensor | None,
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
    tensors: dict[str, Any] = {"hidden": hidden, "weight": weight, "logits": logits}
    tensors |= {"bias": bias, "padding": padding, "real_rows": real_rows}
    _OP.run((routing, False), {**tensors, "weights": weights, "ids": ids})
