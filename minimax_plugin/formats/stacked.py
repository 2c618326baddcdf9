"""A layer's experts as a kernel takes them: stacked, and in the order that an engine's backend leaves them.

| Layout | `w13` and its scales |
|---|---|
| `gate_up` | gate's rows, then up's, as in a checkpoint |
| `up_gate` | up's rows first, as FlashInfer's CUTLASS kernels want |
| `interleaved_32` | 32 rows of up, then 32 of gate, and so on, as FlashInfer's CuTe-DSL kernels want |
| `humming` | gate then up. `w2` too is repacked into tensor-core fragments: see `humming.py` |
"""

from typing import NamedTuple

import torch

from . import fp8_block, humming, mxfp8, nvfp4

INTERLEAVE = 32


class Format(NamedTuple):
    bits: int
    """Of one weight."""
    group: int | None
    """The adjacent weights of a row that share a scale, where the format fixes that."""
    layouts: tuple[str, ...]


FORMATS = {
    "plain": Format(16, None, ("gate_up", "up_gate", "interleaved_32")),
    "fp8_block": Format(8, None, ("gate_up", "up_gate")),
    "mxfp8": Format(8, mxfp8.GROUP, ("gate_up", "up_gate", "humming")),
    "nvfp4": Format(4, nvfp4.GROUP, ("gate_up", "up_gate", "humming")),
}


def width_of(w2: torch.Tensor, weight_format: str, layout: str) -> int:
    """The experts' intermediate size."""
    bits = FORMATS[weight_format].bits
    return (
        humming.shape_of(w2, bits)[1] if layout == "humming" else w2.shape[2] * 8 * w2.element_size() // bits
    )


def gate_and_up_rows(layout: str, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows of `w13` that hold gate, and those that hold up."""
    column = torch.arange(width)
    if layout == "interleaved_32":
        up = column + column // INTERLEAVE * INTERLEAVE
        return up + INTERLEAVE, up
    return (column + width, column) if layout == "up_gate" else (column, column + width)


def dequantize(
    weight_format: str, layout: str, values: torch.Tensor, scales: torch.Tensor | None
) -> torch.Tensor:
    """One expert's matrix in fp32, with its rows in their stored order and without NVFP4's global scale."""
    if scales is None:
        return values.float()
    if layout == "humming":
        values, scales = humming.unpack(values, FORMATS[weight_format].bits), humming.unpack_scales(scales)
    if weight_format == "nvfp4":
        return nvfp4.dequantize({"weight": values, "weight_scale": scales, "weight_scale_2": torch.ones(())})
    values = values.view(torch.float8_e4m3fn)
    if weight_format == "mxfp8":
        return mxfp8.dequantize({"weight": values, "weight_scale_inv": scales.view(torch.uint8)})
    return fp8_block.dequantize({"weight": values, "weight_scale_inv": scales})


def quantize(
    gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor, weight_format: str, layout: str = "gate_up"
) -> dict[str, torch.Tensor]:
    """The weights and scales that `fused_experts` takes, by name, from three stacks of matrices."""
    order = torch.cat(gate_and_up_rows(layout, gate.shape[1])).argsort().to(gate.device)
    if weight_format == "plain":
        return {"w13": torch.cat([gate, up], 1)[:, order], "w2": down}
    halves = [_quantize_stack(each, weight_format) for each in (gate, up)]
    stored = {
        "w13": [
            torch.cat(pair[::-1] if layout == "up_gate" else pair, 1) for pair in zip(*halves, strict=True)
        ],
        "w2": _quantize_stack(down, weight_format),
    }
    tensors: dict[str, torch.Tensor] = {}
    for name, (values, scales, *_) in stored.items():
        if layout == "humming":
            values, scales = humming.pack(values, FORMATS[weight_format].bits), humming.pack_scales(scales)
        tensors |= {name: values, f"{name}_scale": scales}
    if weight_format == "nvfp4":
        tensors["w13_global_scale"] = torch.cat([half[2] for half in halves], 1)
        tensors["w2_global_scale"] = stored["w2"][2].flatten()
    return tensors


def _quantize_stack(matrices: torch.Tensor, weight_format: str) -> list[torch.Tensor]:
    """The values, the scales, and for NVFP4 the global scales as `[experts, 1]`."""
    quantizer = {"fp8_block": fp8_block, "mxfp8": mxfp8, "nvfp4": nvfp4}[weight_format].quantize
    each_expert = [[torch.atleast_1d(each) for each in quantizer(matrix).values()] for matrix in matrices]
    return [torch.stack(tensors) for tensors in zip(*each_expert, strict=True)]
