"""The formats in which checkpoints store a weight matrix, one in each file.

Each file has `quantize`, from a matrix `[rows, columns]` to its stored tensors, and `dequantize`, back to
fp32. The tensors are keyed as in a checkpoint, by what follows the module's name.
"""

import torch

from . import awq, fp8_block, gptq, int4, mxfp4, mxfp8, nvfp4
from .packing import Tensors as Tensors, UnknownFormat as UnknownFormat

VALUE_NAMES, SCALE_NAMES = ("weight", "weight_packed"), ("weight_scale", "weight_scale_inv")
"""Exporters and engines use either name of each pair, and mean the same by both."""
UNUSED_BY_DEQUANTIZE = ("input_scale", "input_global_scale", "weight_shape")


def dequantize(stored: Tensors) -> torch.Tensor:
    """The matrix that the tensors stand for. Their names and dtypes say which format it is."""
    dtypes = tuple(stored[name].dtype for name in (*VALUE_NAMES, *SCALE_NAMES) if name in stored)
    others = stored.keys() - {*VALUE_NAMES, *SCALE_NAMES, *UNUSED_BY_DEQUANTIZE}
    if not dtypes and others - {"qzeros"} == {"qweight", "scales"}:
        packed_along_rows = stored["qweight"].shape[1] != stored["scales"].shape[1]
        return awq.dequantize(stored) if packed_along_rows else gptq.dequantize(stored)
    aliased = dict(stored)
    for names in (VALUE_NAMES, SCALE_NAMES):
        aliased |= {alias: stored[name] for name in names if name in stored for alias in names}
    match dtypes:
        case (torch.bfloat16 | torch.float16 | torch.float32,) if "weight" in stored and not others:
            return stored["weight"].float()
        case (torch.float8_e4m3fn, torch.uint8) if not others:
            return mxfp8.dequantize(aliased)
        case (torch.float8_e4m3fn, torch.float32 | torch.bfloat16 | torch.float16) if not others:
            return fp8_block.dequantize(aliased)
        case (torch.uint8, torch.uint8) if not others:
            return mxfp4.dequantize(aliased)
        case (torch.uint8, torch.float8_e4m3fn) if others in ({"weight_scale_2"}, {"weight_global_scale"}):
            return nvfp4.dequantize(aliased)
        case (torch.int32, _) if others <= {"weight_zero_point"}:
            return int4.dequantize(aliased)
    listed = ", ".join(f"{name} in {str(each.dtype).removeprefix('torch.')}" for name, each in stored.items())
    raise UnknownFormat(f"no known format has {listed}")


def dequantize_checkpoint(checkpoint: Tensors) -> Tensors:
    """Every quantised matrix becomes one fp32 `weight`. The other tensors stay as they are."""
    modules: dict[str, Tensors] = {}
    for key, tensor in checkpoint.items():
        module, _, name = key.rpartition(".")
        modules.setdefault(module, {})[name] = tensor
    plain = {}
    for module, stored in modules.items():
        quantized = any(name.startswith(("weight_scale", "scales")) for name in stored)
        for name, tensor in ({"weight": dequantize(stored)} if quantized else stored).items():
            plain[f"{module}.{name}"] = tensor
    return plain
