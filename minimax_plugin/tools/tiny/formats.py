"""The tiny models' experts, routed and shared, in two of compressed-tensors' formats. The rest stays bf16."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Weights = dict[str, torch.Tensor]
EXPERT = re.compile(r"\.(experts\.\d+|shared_experts)\.\w+\.weight$")
KEPT = (
    "self_attn",
    r"\.mlp\.(gate|up|gate_up|down)_proj$",
    r"\.gate$",
    "lm_head",
    "vision",
    "projector",
    "patch_merge",
)
"""As patterns, because the engines fuse and rename these modules."""
INT4_GROUP = 32
INT4_LARGEST = 7


def _fp8(weight: torch.Tensor) -> Weights:
    scales = weight.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return {"weight": (weight / scales).to(torch.float8_e4m3fn), "weight_scale": scales}


def _int4(weight: torch.Tensor) -> Weights:
    """Eight values a word, each plus 8, the first in the lowest bits."""
    groups = weight.unflatten(1, (-1, INT4_GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / INT4_LARGEST).bfloat16()
    nibbles = ((groups / scales).round() + 8).to(torch.uint8).view(len(weight), -1, 2)
    words = (nibbles[..., 0] | nibbles[..., 1] << 4).view(torch.int32)
    return {
        "weight_packed": words,
        "weight_scale": scales[..., 0],
        "weight_shape": torch.tensor(weight.shape),
    }


@dataclass(frozen=True)
class Format:
    name: str
    pack: Callable[[torch.Tensor], Weights]
    weights: dict[str, Any]
    activations: dict[str, Any] | None = None


_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True}
FORMATS = {
    "fp8": Format(
        "float-quantized",
        _fp8,
        {**_FP8, "strategy": "channel"},
        {**_FP8, "strategy": "token", "dynamic": True},
    ),
    "int4": Format("pack-quantized", _int4, {**_INT4, "strategy": "group", "group_size": INT4_GROUP}),
}


def quantize(name: str, config: dict[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    form = FORMATS[name]
    stored = {key: weight for key, weight in weights.items() if not EXPERT.search(key)}
    for key in filter(EXPERT.search, weights):
        module = key.removesuffix("weight")
        stored |= {module + part: value for part, value in form.pack(weights[key].float()).items()}
    scheme = {"targets": ["Linear"], "weights": form.weights, "input_activations": form.activations}
    described = {
        "quant_method": "compressed-tensors",
        "format": form.name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": [f"re:.*{pattern}" for pattern in KEPT],
    }
    return {**config, "quantization_config": described}, stored
