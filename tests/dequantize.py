"""The weights that a quantised checkpoint stands for, read without the code that wrote it."""

import torch


def dequantize(stored):
    weights = {}
    for key, value in stored.items():
        module, _, part = key.rpartition(".")
        if value.dtype == torch.float8_e4m3fn:
            weights[key] = value.float() * stored[f"{module}.weight_scale"]
        elif part == "weight_packed":
            levels = (value[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
            weights[f"{module}.weight"] = levels * stored[f"{module}.weight_scale"].float().repeat_interleave(
                32, 1
            )
        elif part not in ("weight_scale", "weight_shape"):
            weights[key] = value
    return weights
