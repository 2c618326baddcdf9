"""A tiny checkpoint in a quantised format: which matrices are quantised, and what its config says of them.

`fp8_block`, `mxfp8` and `nvfp4` follow the published checkpoints, most of which quantise other layers too.
`fp8` and `int4` are compressed-tensors' formats, for the routed and shared experts alone.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...formats import Tensors, fp8_block, fp8_channel, int4, mxfp8, nvfp4

Quantized = tuple[dict[str, Any], dict[str, Tensors]]
"""A `quantization_config`, and the tensors of each module that it quantises."""

ROUTED_EXPERT = r"\.experts\.\d+\.w\d$"
EXPERT = r"\.(experts\.\d+|shared_experts)\.\w+$"
TEXT_LINEAR = r"model\.layers\..*(_proj|\.w\d)$"
"""Patterns of module names. The last is every linear layer of the language model but the routers."""

LARGEST_INPUT, LARGEST_ACTIVATION = 8.0, 256.0
"""What calibration would find before an expert, and inside one whose activation has no clamp."""
LARGEST_CLAMPED_ACTIVATION = 56.0
"""Inside one of M3's: a gate of 7, times an up of 7 plus beta."""


def quantize(name: str, config: dict[str, Any], weights: Tensors) -> tuple[dict[str, Any], Tensors]:
    """The config and the tensors of the same model in one of `FORMATS`."""
    description, quantized = FORMATS[name](config, weights)
    stored = {key: each for key, each in weights.items() if key.removesuffix(".weight") not in quantized}
    for module, tensors in quantized.items():
        stored |= {f"{module}.{key}": each for key, each in tensors.items()}
    return {**config, "quantization_config": description}, stored


def modules(weights: Tensors, pattern: str) -> list[str]:
    """The modules whose names match, if they hold a `weight`."""
    names = [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]
    return [name for name in names if re.search(pattern, name)]


def _each(weights: Tensors, pattern: str, how: Callable[[torch.Tensor], Tensors]) -> dict[str, Tensors]:
    return {module: how(weights[f"{module}.weight"]) for module in modules(weights, pattern)}


def _unquantized(config: dict[str, Any], weights: Tensors) -> list[str]:
    vision = ["vision_tower", "multi_modal_projector", "patch_merge_mlp"] if "vision_config" in config else []
    return ["lm_head", "model.embed_tokens", *vision, *modules(weights, r"\.gate$")]


def _fp8_block(config: dict[str, Any], weights: Tensors) -> Quantized:
    kept = ["gate", "e_score_correction_bias", "lm_head"]
    description = {
        "quant_method": "fp8",
        "fmt": "float8_e4m3fn",
        "activation_scheme": "dynamic",
        "weight_block_size": [fp8_block.BLOCK, fp8_block.BLOCK],
        "modules_to_not_convert": _unquantized(config, weights) if "vision_config" in config else kept,
    }
    return description, _each(weights, TEXT_LINEAR, fp8_block.quantize)


def _mxfp8(config: dict[str, Any], weights: Tensors) -> Quantized:
    description = {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [1, mxfp8.GROUP],
        "ignored_layers": _unquantized(config, weights),
    }
    return description, _each(weights, TEXT_LINEAR, mxfp8.quantize)


def _nvfp4(config: dict[str, Any], weights: Tensors) -> Quantized:
    """ModelOpt's. M2 has only its experts quantised, and M3 has its other linear layers in MXFP8."""
    is_m3 = "text_config" in config
    routed = {module: _nvfp4_matrix(weights, module, is_m3) for module in modules(weights, ROUTED_EXPERT)}
    if not is_m3:
        scheme = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": nvfp4.GROUP}
        attention = [f"model.layers.{layer}.self_attn*" for layer in range(config["num_hidden_layers"])]
        return {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "config_groups": {
                "group_0": {"input_activations": scheme, "weights": scheme, "targets": ["Linear"]}
            },
            "ignore": ["lm_head", *modules(weights, r"\.gate$"), *attention],
        }, routed
    others = _each(weights, f"^(?!.*{ROUTED_EXPERT}).*{TEXT_LINEAR}", mxfp8.quantize)
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": None,
        "exclude_modules": _unquantized(config, weights),
        "quantized_layers": {
            **{module: {"quant_algo": "MXFP8"} for module in others},
            **{module: {"quant_algo": "NVFP4", "group_size": nvfp4.GROUP} for module in routed},
        },
    }, others | routed


def _nvfp4_matrix(weights: Tensors, module: str, clamped: bool) -> Tensors:
    """Gate (`w1`) and up (`w3`) share their global scale, as they do in the published checkpoints."""
    expert, _, matrix = module.rpartition(".")
    sharing = ["w2"] if matrix == "w2" else ["w1", "w3"]
    largest = max(weights[f"{expert}.{each}.weight"].abs().max().item() for each in sharing)
    activation = LARGEST_CLAMPED_ACTIVATION if clamped else LARGEST_ACTIVATION
    input_scale = torch.tensor((activation if matrix == "w2" else LARGEST_INPUT) / nvfp4.RANGE)
    return {**nvfp4.quantize(weights[f"{module}.weight"], largest), "input_scale": input_scale}


def _compressed_tensors(
    storage: str, how: Callable[[torch.Tensor], Tensors], scheme: dict[str, Any], _: object, weights: Tensors
) -> Quantized:
    # These are patterns, because the engines fuse and rename the modules.
    kept = ("self_attn", r"\.mlp\.(gate|up|gate_up|down)_proj$", r"\.gate$", "lm_head")
    description = {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": [f"re:.*{pattern}" for pattern in (*kept, "vision", "projector", "patch_merge")],
    }
    return description, _each(weights, EXPERT, how)


_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FP8_SCHEME = {
    "weights": {**_FP8, "strategy": "channel"},
    "input_activations": {**_FP8, "strategy": "token", "dynamic": True},
}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True}
_INT4_SCHEME = {
    "weights": {**_INT4, "strategy": "group", "group_size": int4.GROUP},
    "input_activations": None,
}
FORMATS: dict[str, Callable[[dict[str, Any], Tensors], Quantized]] = {
    "fp8": partial(_compressed_tensors, "float-quantized", fp8_channel.quantize, _FP8_SCHEME),
    "int4": partial(_compressed_tensors, "pack-quantized", int4.quantize, _INT4_SCHEME),
    "fp8_block": _fp8_block,
    "mxfp8": _mxfp8,
    "nvfp4": _nvfp4,
}
