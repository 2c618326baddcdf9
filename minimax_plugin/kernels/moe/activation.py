"""SwiGLU-OAI, element by element, computed in fp32 and rounded once."""

import torch
import triton
import triton.language as tl

from ..common.device import widen
from ..common.launcher import Launch

TILE = tl.constexpr(1024)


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
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < width
    x_ptr += row * stride_row + column.to(tl.int64) * stride_column
    gate = widen(tl.load(x_ptr, mask=inside))
    up = widen(tl.load(x_ptr + up_offset, mask=inside))
    # Comparisons, unlike minimum and maximum, let a NaN through.
    gate = tl.where(gate > clamp, clamp, gate)
    up = tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up))
    tl.store(out_ptr + row * width + column, gate / (1.0 + tl.exp(-alpha * gate)) * (up + beta), mask=inside)


def plan(x: torch.Tensor, alpha: float, beta: float, clamp: float, interleaved: bool) -> Launch:
    """Its pointers are a matrix like `x`, and a contiguous result."""
    rows, width, step = len(x), x.shape[1] // 2, x.stride(1)
    stride_column, up_offset = (2 * step, step) if interleaved else (step, width * step)
    scalars = (x.stride(0), stride_column, up_offset, width, alpha, beta, clamp)
    return Launch(
        _swiglu_oai, (rows, triton.cdiv(width, TILE.value)), x.device, scalars, enable_fp_fusion=True
    )
