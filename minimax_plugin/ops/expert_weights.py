"""Checks on the experts' weights and scales. They read shapes, dtypes and strides only."""

import torch

from ..common.limits import MAX_EXPERT_WIDTH
from ..common.settings import Experts
from ..formats import fp8_block, humming
from ..formats.stacked import FORMATS, width_of
from ..runtime.launch import Values
from .checks import FLOATS, check_int, check_tensor

WEIGHT_NAMES = ("w13", "w2", "w13_scale", "w2_scale", "w13_global_scale", "w2_global_scale")
FP8 = torch.float8_e4m3fn
VALUE_DTYPES = {"fp8_block": FP8, "mxfp8": FP8, "nvfp4": torch.uint8}
SCALE_DTYPES = {"fp8_block": torch.float32, "mxfp8": torch.uint8, "nvfp4": FP8}
MIN_BLOCK_COLUMNS = 16
"""A thread loads this many fp8 weights at once, and gives them one scale."""


def check_weights(settings: Experts, tensors: Values) -> None:
    """`tensors` holds those of `WEIGHT_NAMES`, and `hidden`, which has been checked."""
    name, layout, hidden = settings.weight_format, settings.weight_layout, tensors["hidden"]
    if name not in FORMATS:
        raise ValueError(f"weight_format must be one of {', '.join(FORMATS)}, got {name!r}")
    if layout not in (layouts := FORMATS[name].layouts):
        raise ValueError(f"weight_layout must be one of {', '.join(layouts)} for {name}, got {layout!r}")
    for scale in WEIGHT_NAMES[2:]:
        needed = name == "nvfp4" if "global" in scale else name != "plain"
        if needed == (tensors[scale] is None):
            raise ValueError(f"weight_format={name!r} {'needs' if needed else 'takes no'} {scale}")

    dtype = torch.int32 if layout == "humming" else VALUE_DTYPES.get(name, hidden.dtype)
    check_tensor("w2", w2 := tensors["w2"], (dtype,), hidden.device, experts=None, hidden=None, width=None)
    experts, width = len(w2), width_of(w2, name, layout)
    step = humming.TILE_ROWS if layout == "humming" else 32
    for what, size in (("the width of hidden", hidden.shape[1]), ("the experts' width in w2", width)):
        check_int(what, size, step, MAX_EXPERT_WIDTH)
        if size % step:
            raise ValueError(f"{what} must be a multiple of {step}, got {size}")
    _check_matrix(settings, tensors, "w2", dtype, (experts, hidden.shape[1], width))
    _check_matrix(settings, tensors, "w13", dtype, (experts, 2 * width, hidden.shape[1]))
    if name == "fp8_block":
        _check_unambiguous(width, tensors["w13_scale"].shape[1])
    if name == "nvfp4":
        device = hidden.device
        check_tensor(
            "w13_global_scale", tensors["w13_global_scale"], FLOATS, device, experts=experts, halves=2
        )
        check_tensor("w2_global_scale", tensors["w2_global_scale"], FLOATS, device, experts=experts)


def _check_matrix(
    settings: Experts, tensors: Values, name: str, dtype: torch.dtype, shape: tuple[int, int, int]
) -> None:
    values, scales, device = tensors[name], tensors[f"{name}_scale"], tensors["hidden"].device
    (experts, rows, columns), (bits, group, _) = shape, FORMATS[settings.weight_format]
    repacked = settings.weight_layout == "humming"
    if repacked:
        axes = {"column_tiles": columns // humming.TILE_COLUMNS, "words": rows * bits // 2}
    else:
        axes = {"rows": rows, "columns": columns * bits // (8 * dtype.itemsize)}
    check_tensor(name, values, (dtype,), device, experts=experts, **axes)
    _check_aligned(name, values)
    if scales is None:
        return
    dtypes, name = (SCALE_DTYPES[settings.weight_format],), f"{name}_scale"
    if group and repacked:
        check_tensor(name, scales, dtypes, device, experts=experts, groups=columns // group, rows=rows)
        _check_aligned(name, scales)
    elif group:
        check_tensor(name, scales, dtypes, device, experts=experts, rows=rows, groups=columns // group)
    else:
        check_tensor(name, scales, dtypes, device, experts=experts, row_blocks=None, column_blocks=None)
        for size, count, least in ((rows, scales.shape[1], 1), (columns, scales.shape[2], MIN_BLOCK_COLUMNS)):
            block = fp8_block.block_size(size, max(count, 1))
            if block < least or -(-size // block) != count:
                raise ValueError(
                    f"{name} must have one scale for each block of the {rows} by {columns} weights, where a "
                    f"block's sides are powers of two and it has at least {MIN_BLOCK_COLUMNS} columns, "
                    f"got {list(scales.shape)}"
                )


def _check_unambiguous(width: int, row_blocks: int) -> None:
    """Blocks tile `w13` as a whole. Scales that could as well tile gate and up apart might be misread."""
    block = fp8_block.block_size(2 * width, row_blocks)
    if width % block and row_blocks == 2 * -(-width // block):
        raise ValueError(
            f"w13_scale's blocks of {block} rows must divide the experts' width, {width}, since its shape "
            "does not show where up's scales begin; repeat the scales for smaller blocks"
        )


def _check_aligned(name: str, tensor: torch.Tensor) -> None:
    """The weights are too large to copy, so the kernels must be able to load them in vectors as they lie."""
    address = 0 if torch.compiler.is_compiling() else tensor.data_ptr()
    offsets = (address, *(stride * tensor.element_size() for stride in tensor.stride()[:2]))
    if tensor.stride(2) != 1 or any(offset % 16 for offset in offsets):
        raise ValueError(
            f"{name} must have contiguous rows that start on multiples of 16 bytes, "
            f"got the strides {tensor.stride()}"
        )
