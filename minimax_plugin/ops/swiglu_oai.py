"""SwiGLU-OAI, the activation of M3's experts."""

from functools import partial

import torch

from .. import reference
from ..runtime.launch import Values
from ..runtime.op import Op, Program, custom_op, runs_kernels
from ..swiglu import SwigluParams
from .checks import FLOATS, check_tensor


def swiglu_oai(x: torch.Tensor, params: SwigluParams, *, interleaved: bool = False) -> torch.Tensor:
    """`g * sigmoid(alpha * g) * (u + beta)`, with `g = min(gate, clamp)` and `u = clip(up, -clamp, clamp)`.

    Args:
        x: `[..., 2 * width]` in fp32, bf16 or fp16: gate then up as halves, or alternating if `interleaved`.
        params: from `resolve_swiglu`.

    Returns:
        `[..., width]` in the dtype of `x`, computed in fp32. It carries no gradient.
    """
    check_tensor("x", x, FLOATS)
    *leading, columns = x.shape or (1,)  # A scalar has no axis of even size either.
    if columns % 2:
        raise ValueError(f"x must end in an axis of even size, holding gate and up, got {list(x.shape)}")
    if not isinstance(params, SwigluParams):
        raise TypeError(f"params must be the SwigluParams from resolve_swiglu, got {type(params).__name__}")
    out = x.new_empty((*leading, columns // 2))
    fill, x = (_swiglu_oai_op, x.detach()) if torch.compiler.is_compiling() else (_swiglu_oai, x)
    fill(x, params.alpha, params.beta, params.clamp, bool(interleaved), out)
    return out


def _swiglu_oai(
    x: torch.Tensor, alpha: float, beta: float, clamp: float, interleaved: bool, out: torch.Tensor
) -> None:
    if x.numel():
        _OP.run((alpha, beta, clamp, interleaved), {"x": x.reshape(-1, x.shape[-1]), "out": out})


def _prepare(settings: tuple[float, float, float, bool], x: torch.Tensor, out: torch.Tensor) -> Program:
    alpha, beta, clamp, interleaved = settings
    if not runs_kernels(x):
        return Program(partial(_in_torch, SwigluParams(alpha, beta, clamp), interleaved))
    from ..kernels.moe.activation import plan

    return Program([plan(x, alpha, beta, clamp, interleaved)])


def _in_torch(params: SwigluParams, interleaved: bool, values: Values) -> None:
    out = values["out"]
    out.copy_(reference.swiglu_oai(values["x"], params, interleaved=interleaved).view_as(out))


_OP = Op(_prepare)
_swiglu_oai_op = custom_op("swiglu_oai", writes=("out",))(_swiglu_oai)
