"""Top-k routing: each token's experts and their weights, from the router's logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.limits import MAX_EXPERTS, SCORING_FUNCS
from ..common.settings import Routing
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from .checks import FLOATS, INTEGERS, check_finite, check_int, check_tensor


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

    Ids are always distinct and weights finite: a NaN score ranks last and gets weight 0.

    Args:
        logits: `[tokens, experts]` in fp32, bf16 or fp16, with at most 1,024 experts.
        scoring_func: `"sigmoid"`, `"softmax"` or `"sqrtsoftplus"`, computed in fp32.
        bias: `[experts]`. It affects which experts are chosen, but not their weights.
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
    """The settings that `RoutePlan` and `GateRoutePlan` share. One plan can serve every layer and batch."""

    __slots__ = ("__weakref__", "_routing")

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
        self._routing = Routing(
            top_k,
            scoring_func,
            bool(renormalize),
            float(scale),
            shared_experts,
            float(shared_weight),
            ids_dtype,
        )

    @property
    def routing(self) -> Routing:
        """The settings. They are read-only, because only the constructor checks them."""
        return self._routing


class RoutePlan(RoutingPlan):
    """`route` with its settings checked once."""

    __slots__ = ()

    def run(
        self,
        logits: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        padding: torch.Tensor | None = None,
        real_rows: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The checks and the choice of a launch are cached by the tensors' shapes, strides and dtypes."""
        tensors = {"logits": logits, "bias": bias, "padding": padding, "real_rows": real_rows}
        if torch.compiler.is_compiling():
            _check(self._routing, tensors)
            return call_custom_op(_route_op, self._routing, tensors, logits)
        values = _OP.run(self._routing, tensors)
        return values["weights"], values["ids"]


def result_buffers(routing: Routing, tokens: int) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    shape = (tokens, routing.top_k + routing.shared_experts)
    return {"weights": (shape, torch.float32), "ids": (shape, routing.ids_dtype)}


def call_custom_op(
    op: Callable[..., None], routing: Routing, tensors: Values, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `torch.compile` traces. The results get a row for each of `rows`, and its device."""
    weights, ids = (
        rows.new_empty(shape, dtype=dtype) for shape, dtype in result_buffers(routing, rows.shape[0]).values()
    )
    detached = {name: tensor if tensor is None else tensor.detach() for name, tensor in tensors.items()}
    op(**detached, **routing._asdict(), weights=weights, ids=ids)
    return weights, ids


def _check(routing: Routing, tensors: Values) -> None:
    logits = tensors["logits"]
    check_tensor("logits", logits, FLOATS, tokens=None, experts=None)
    check_int("the number of experts in logits", logits.shape[1], 1, MAX_EXPERTS)
    check_routing(routing, tensors, logits.shape[0], logits.shape[1], logits.device)


def check_routing(routing: Routing, tensors: Values, tokens: int, experts: int, device: torch.device) -> None:
    """That `top_k`, the bias and the padding masks fit logits of this shape."""
    check_int("top_k", routing.top_k, 1, experts)
    if (bias := tensors["bias"]) is not None:
        check_tensor("bias", bias, FLOATS, device, experts=experts)
    if (padding := tensors["padding"]) is not None:
        check_tensor("padding", padding, (torch.bool,), device, tokens=tokens)
    if (real_rows := tensors["real_rows"]) is not None:
        check_tensor("real_rows", real_rows, INTEGERS, device, slots=None)
        slots = real_rows.shape[0]
        if slots == 0 or tokens % slots:
            raise ValueError(f"real_rows must cut {tokens} tokens into equal slots, got {slots} slots")


def run_reference(function: Callable[..., Any], routing: Routing, values: Values) -> None:
    inputs = dict(values)
    weights, ids = inputs.pop("weights"), inputs.pop("ids")
    if len(ids):
        weights[:], ids[:] = function(**inputs, **routing._asdict())


def _prepare(routing: Routing, **tensors: Any) -> Program:
    _check(routing, tensors)
    logits = tensors["logits"]
    results = result_buffers(routing, len(logits))
    if not runs_kernels(logits) or len(logits) == 0:
        return Program(partial(run_reference, reference.route, routing), results)
    from ..kernels.moe.routing import plan

    return Program([plan(routing, tensors, *logits.shape)], results)


_OP = Op(_prepare)


@custom_op("route", writes=("weights", "ids"))
def _route_op(
    logits: torch.Tensor,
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
    tensors = {"logits": logits, "bias": bias, "padding": padding, "real_rows": real_rows}
    _OP.run(routing, {**tensors, "weights": weights, "ids": ids})
