"""SwiGLU-OAI, element by element, computed in fp32 and rounded once."""

import torch
import triton
import triton.language as tl

from ...runtime.launch import Launch
from ..common.device import widen

BLOCK_N = tl.constexpr(1024)


@triton.jit
def _clamped_swiglu(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, beta: tl.tensor, clamp: tl.tensor
) -> tl.tensor:
    # `tl.minimum` and `tl.maximum` would turn a NaN into the clamp, and hide it.
    gate = tl.where(gate > clamp, clamp, gate)
    up = tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up))
    return gate / (1.0 + tl.exp(-alpha * gate)) * (up + beta)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, SWIGLU: tl.constexpr) -> tl.tensor:
    """SwiGLU-OAI with the alpha, beta and clamp in `SWIGLU`, or `silu(gate) * up` if that is `None`."""
    if SWIGLU is None:
        return gate / (1.0 + tl.exp(-gate)) * up
    else:
        return _clamped_swiglu(gate, up, SWIGLU[0], SWIGLU[1], SWIGLU[2])


@triton.jit
def _swiglu_oai(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_row: tl.tensor,
    stride_column: tl.tensor,
    up_offset: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    clamp: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = column < width
    x_ptr += row * stride_row + column.to(tl.int64) * stride_column
    gate = widen(tl.load(x_ptr, mask=inside))
    up = widen(tl.load(x_ptr + up_offset, mask=inside))
    tl.store(out_ptr + row * width + column, _clamped_swiglu(gate, up, alpha, beta, clamp), mask=inside)


def plan(x: torch.Tensor, alpha: float, beta: float, clamp: float, interleaved: bool) -> Launch:
    """For a matrix `x`, and a contiguous `out`."""
    width, step = x.shape[1] // 2, x.stride(1)
    return Launch(
        _swiglu_oai,
        (len(x), triton.cdiv(width, BLOCK_N.value)),
        x.device,
        ("x", "out"),
        stride_row=x.stride(0),
        stride_column=2 * step if interleaved else step,
        up_offset=step if interleaved else width * step,
        width=width,
        alpha=alpha,
        beta=beta,
        clamp=clamp,
        enable_fp_fusion=True,
    )
