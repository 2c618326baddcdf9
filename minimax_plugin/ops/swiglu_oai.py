"""M3's activation."""

from collections.abc import Callable

import torch

from .. import reference
from ..swiglu import SwigluParams
from .checks import FLOATS, check_tensor
from .dispatch import Plans, custom_op, runs_kernels, signature

_PLANS = Plans[Callable[..., None]]()


def swiglu_oai(x: torch.Tensor, params: SwigluParams, *, interleaved: bool = False) -> torch.Tensor:
    """`g * sigmoid(alpha * g) * (u + beta)`, with `g = min(gate, clamp)` and `u = clip(up, -clamp, clamp)`.

    Args:
        x: `[..., 2 * width]` in fp32, bf16 or fp16: gate then up as halves, or alternating if `interleaved`.
        params: from `resolve_swiglu`.

    Returns:
        `[..., width]` in the dtype of `x`, computed in fp32. It carries no gradient.
    """
    check_tensor("x", x, FLOATS)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x must end in an axis of even size, holding gate and up, got {list(x.shape)}")
    if not isinstance(params, SwigluParams):
        raise TypeError(f"params must be the SwigluParams from resolve_swiglu, got {type(params).__name__}")
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    fill = _swiglu_oai_op if torch.compiler.is_compiling() else _swiglu_oai
    fill(x.detach(), params.alpha, params.beta, params.clamp, bool(interleaved), out)
    return out


def _swiglu_oai(
    x: torch.Tensor, alpha: float, beta: float, clamp: float, interleaved: bool, out: torch.Tensor
) -> None:
    if not runs_kernels(x) or x.numel() == 0:
        out.copy_(reference.swiglu_oai(x, SwigluParams(alpha, beta, clamp), interleaved=interleaved))
        return
    x = x.reshape(-1, x.shape[-1])
    key = (signature(x), signature(out), alpha, beta, clamp, interleaved)
    if not (run := _PLANS.get(key)):
        from ..kernels.moe.activation import plan

        run = _PLANS.keep(key, plan(x, alpha, beta, clamp, interleaved))
    run(x, out)


_swiglu_oai_op = custom_op("swiglu_oai", writes=("out",))(_swiglu_oai)
