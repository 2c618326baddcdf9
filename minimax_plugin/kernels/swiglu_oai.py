"""SwiGLU-OAI, element by element, computed in fp32 and rounded once."""

import torch
import triton
import triton.language as tl

from .device import widen

TILE = tl.constexpr(1024)


@triton.jit
def _swiglu_oai(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    up_offset: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    clamp: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = column < width
    x += row * row_stride + column.to(tl.int64) * column_stride
    gate = widen(tl.load(x, mask=inside))
    up = widen(tl.load(x + up_offset, mask=inside))
    # Comparisons, unlike minimum and maximum, let a NaN through.
    gate = tl.where(gate > clamp, clamp, gate)
    up = tl.where(up > clamp, clamp, tl.where(up < -clamp, -clamp, up))
    tl.store(out + row * width + column, gate / (1.0 + tl.exp(-alpha * gate)) * (up + beta), mask=inside)


def swiglu_oai(
    x: torch.Tensor, alpha: float, beta: float, clamp: float, interleaved: bool, out: torch.Tensor
) -> None:
    rows, width = out.shape
    step = x.stride(1)
    column_stride, up_offset = (2 * step, step) if interleaved else (step, width * step)
    grid = (rows, triton.cdiv(width, TILE.value))
    _swiglu_oai[grid](x, x.stride(0), column_stride, up_offset, out, width, alpha, beta, clamp)
