"""A MoE layer's routed experts as one operation: from the router's choice to each token's summed result."""

from functools import partial
from typing import Any

import torch

from .. import reference
from ..common.limits import EXPERTS_SCRATCH_BYTES, MAX_EXPERTS, MAX_SLOTS
from ..common.settings import Experts
from ..formats.stacked import width_of
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from ..swiglu import SwigluParams
from .checks import FLOATS, INTEGERS, check_finite, check_int, check_tensor, scratch_size
from .expert_weights import WEIGHT_NAMES, check_weights

HIDDEN_DTYPES = (torch.bfloat16, torch.float16)
INPUT_NAMES = ("hidden", "topk_weights", "topk_ids", "expert_map", *WEIGHT_NAMES)


def fused_experts(
    hidden: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    weight_format: str = "plain",
    weight_layout: str = "gate_up",
    w13_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    w13_global_scale: torch.Tensor | None = None,
    w2_global_scale: torch.Tensor | None = None,
    swiglu: SwigluParams | None = None,
    expert_map: torch.Tensor | None = None,
    scale: float = 1.0,
    out: torch.Tensor | None = None,
    scratch: torch.Tensor | int | None = None,
) -> torch.Tensor:
    """For each token, `scale` times the sum over its slots of `weight * w2[e] @ act(w13[e] @ hidden)`.

    The same call gives the same bits, and no token's result depends on the values of another.

    Args:
        hidden: `[tokens, hidden]` in bf16 or fp16.
        w13, w2: `[experts, 2 * width, hidden]` and `[experts, hidden, width]`. Nothing is cached from them.
        topk_weights, topk_ids: `[tokens, slots]`. An id of -1 adds nothing. An id that names no expert
            raises on the CPU, and makes its token's result NaN on a GPU.
        weight_format: `plain`, `fp8_block`, `mxfp8` or `nvfp4`. `docs/api.md` lists each one's scales.
        weight_layout: `gate_up`, as in a checkpoint, or an engine's: `up_gate`, `interleaved_32`, `humming`.
        swiglu: from `resolve_swiglu`, for SwiGLU-OAI. Without it, `act` is `silu(gate) * up`.
        expert_map: for each id, its index in `w13` and `w2`, or -1 for an expert of another rank.
        out: a contiguous tensor like `hidden`, to receive the result. It must not overlap another argument.
        scratch: a contiguous tensor to work in, or a limit in bytes on what is allocated. A batch that needs
            more is done in several passes.
    """
    if swiglu is not None and not isinstance(swiglu, SwigluParams):
        raise TypeError(f"swiglu must be the SwigluParams from resolve_swiglu, got {type(swiglu).__name__}")
    check_finite("scale", scale)
    for name, value in (("weight_format", weight_format), ("weight_layout", weight_layout)):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, got {type(value).__name__}")
    activation = (swiglu.alpha, swiglu.beta, swiglu.clamp) if swiglu else None
    settings = Experts(weight_format, weight_layout, activation, float(scale))
    given = (hidden, topk_weights, topk_ids, expert_map, w13, w2, w13_scale, w2_scale)
    inputs = dict(zip(INPUT_NAMES, (*given, w13_global_scale, w2_global_scale), strict=True))
    if not torch.compiler.is_compiling():
        return _run(settings, inputs, out, scratch)
    _check(settings, {**inputs, "out": out})
    result = torch.empty_like(hidden, memory_format=torch.contiguous_format) if out is None else out
    workspace = scratch if isinstance(scratch, torch.Tensor) else None
    limit = scratch_size(scratch, hidden.device, EXPERTS_SCRATCH_BYTES)
    detached = [each if each is None else each.detach() for each in inputs.values()]
    _fused_experts_op(
        detached, weight_format, weight_layout, activation, settings.scale, result, workspace, limit
    )
    return result


def _run(
    settings: Experts, inputs: dict[str, Any], out: torch.Tensor | None, scratch: torch.Tensor | int | None
) -> torch.Tensor:
    for name in ("hidden", "topk_weights", "topk_ids", "expert_map"):
        if isinstance(tensor := inputs[name], torch.Tensor) and not tensor.is_contiguous():
            inputs[name] = tensor.contiguous()
    if isinstance(hidden := inputs["hidden"], torch.Tensor) and hidden.data_ptr() % 16:
        inputs["hidden"] = hidden.clone()  # The kernels load it in vectors of 16 bytes.
    return _OP.run(settings, {**inputs, "out": out, "scratch": scratch})["out"]


def _check(settings: Experts, tensors: Values) -> None:
    hidden, ids, expert_map, out = (tensors[name] for name in ("hidden", "topk_ids", "expert_map", "out"))
    check_tensor("hidden", hidden, HIDDEN_DTYPES, tokens=None, hidden=None)
    (tokens, columns), device = hidden.shape, hidden.device
    check_tensor("topk_ids", ids, INTEGERS, device, tokens=tokens, slots=None)
    check_int("the number of slots in topk_ids", ids.shape[1], 1, MAX_SLOTS)
    check_tensor("topk_weights", tensors["topk_weights"], FLOATS, device, tokens=tokens, slots=ids.shape[1])
    check_weights(settings, tensors)
    check_int("the number of experts in w13", len(tensors["w13"]), 1, MAX_EXPERTS)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, INTEGERS, device, ids=None)
        check_int("the length of expert_map", len(expert_map), 1)
    if out is not None:
        check_tensor("out", out, (hidden.dtype,), device, tokens=tokens, hidden=columns)
        if not out.is_contiguous():
            raise ValueError(f"out must be contiguous, got the strides {out.stride()}")


def _prepare(settings: Experts, scratch: torch.Tensor | int | None, **tensors: Any) -> Program:
    _check(settings, tensors)
    hidden = tensors["hidden"]
    limit = scratch_size(scratch, hidden.device, EXPERTS_SCRATCH_BYTES)
    result = {"out": (hidden.shape, hidden.dtype)}
    if not runs_kernels(hidden) or len(hidden) == 0:
        return Program(partial(_in_torch, settings), result)
    from ..kernels.moe.experts.launch import plan
    from ..kernels.moe.experts.workspace import Shape

    w2 = tensors["w2"]
    width = width_of(w2, settings.weight_format, settings.weight_layout)
    shape = Shape(tensors["topk_ids"].shape[1], len(w2), hidden.shape[1], width)
    program = plan(settings, tensors, shape, limit)
    return program._replace(buffers={**result, **program.buffers})


def _in_torch(settings: Experts, values: Values) -> None:
    weight_format, weight_layout, activation, scale = settings
    if len(values["hidden"]):
        result = reference.fused_experts(
            **{name: values[name] for name in INPUT_NAMES},
            weight_format=weight_format,
            weight_layout=weight_layout,
            swiglu=SwigluParams(*activation) if activation else None,
            scale=scale,
        )
        values["out"].copy_(result)


_OP = Op(_prepare, writes=("out", "scratch"))


@custom_op("fused_experts", writes=("out", "scratch"))
def _fused_experts_op(
    inputs: list[torch.Tensor | None],
    weight_format: str,
    weight_layout: str,
    activation: list[float] | None,
    scale: float,
    out: torch.Tensor,
    scratch: torch.Tensor | None,
    limit: int,
) -> None:
    swiglu = (activation[0], activation[1], activation[2]) if activation else None
    named = dict(zip(INPUT_NAMES, inputs, strict=True))
    _run(
        Experts(weight_format, weight_layout, swiglu, scale),
        named,
        out,
        limit if scratch is None else scratch,
    )
