"""Where vLLM's MoE backends keep a layer's weights. Any other backend or format is left alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ...formats import humming, stacked
from ..core.expert_layer import BIASES, Tensors
from .compat import VLLM

LAYOUTS = {
    "TritonExperts": "gate_up",
    "FlashInferExperts": "up_gate",
    "FlashInferCuteDSLSm90Experts": "interleaved_32",
    "HummingIndexedExperts": "humming",
    "HummingGroupedExperts": "humming",
}
"""By the kernel's class name, since importing one would import its library."""
HUMMING_FORMATS = {("float8e4m3", "float8e8m0", 32): "mxfp8", ("float4e2m1", "float8e4m3", 16): "nvfp4"}
"""By the dtypes of the weights and of their scales, and the weights that share a scale."""
HUMMING_OTHER_LAYOUTS = (
    "use_native_dequant",
    "use_raw_weight",
    "use_flat_weight",
    "use_packed_k_layout",
    "use_block_scaled_mma",
    "use_fused_e8m0_scale",
    "use_int_weight_scale",
    "should_apply_bs_on_c",
)
"""Flags of Humming's `LayerConfig` that reorder the weights or the scales. Older versions lack some."""
SCALE_FIELDS = {
    "w13_scale": "w1_scale",
    "w2_scale": "w2_scale",
    "w13_global_scale": "g1_alphas",
    "w2_global_scale": "g2_alphas",
}
"""The arguments of `fused_experts`, and the fields of vLLM's run-time quant config that hold them."""


class Weights(NamedTuple):
    weight_format: str
    weight_layout: str
    tensors: Callable[[], Tensors]


def find(layer: Any, kernel: Any) -> Weights | str:
    """The weights of a `RoutedExperts` whose experts run on `kernel`, or why we cannot read them."""
    name, quant = type(kernel).__name__, VLLM.read(kernel, "quant_config")
    if (layout := LAYOUTS.get(name)) is None:
        return f"vLLM picks {name}, whose weights we do not read"
    if any(VLLM.read(quant, field) is not None for field in ("w1_bias", "w2_bias")):
        return BIASES
    if any(VLLM.read(quant, field) is not None for field in ("w1_zp", "w2_zp")):
        return "its weights have zero points"
    if layout == "humming" and (reason := _other_humming_layout(quant)):
        return reason
    weight_format = _humming_format(quant) if layout == "humming" else _format(layer, quant)
    if weight_format is None:
        known = "mxfp8 or nvfp4" if layout == "humming" else "in 16 bits or in fp8 blocks"
        return f"its weights on {name} are not {known}"
    attributes = {"w13": "w13_weight", "w2": "w2_weight"}
    for argument, field in SCALE_FIELDS.items():
        if (scales := VLLM.read(quant, field)) is not None:
            if (attribute := _attribute_holding(layer, scales)) is None:
                return "its kernel reads scales that the layer does not hold"
            attributes[argument] = attribute
    if VLLM.read(layer, "expert_map") is not None:
        attributes["expert_map"] = "expert_map"
    read = partial(_read, layer, attributes)
    if layout != "humming":
        return Weights(weight_format, layout, read)
    sizes = (
        VLLM.read(layer, f"moe_config.{size}") for size in ("hidden_dim", "intermediate_size_per_partition")
    )
    return Weights(weight_format, layout, partial(_without_padding, read, weight_format, *sizes))


def _format(layer: Any, quant: Any) -> str | None:
    dtype, block = VLLM.read(layer, "w13_weight.dtype"), VLLM.read(quant, "block_shape")
    if VLLM.read(quant, "w1_scale") is None:
        return "plain" if VLLM.read(quant, "quant_dtype") is None else None
    in_blocks = dtype == torch.float8_e4m3fn and block and quant.w1_scale.dtype == torch.float32
    return "fp8_block" if in_blocks else None


def _humming_configs(quant: Any) -> list[Any]:
    return [VLLM.read(quant, f"{matrix}_humming_config") for matrix in ("w1", "w2")]


def _humming_format(quant: Any) -> str | None:
    first, second = (
        (str(read("b_dtype")), str(read("bs_dtype")), read("weight_scale_group_size"))
        for read in (partial(VLLM.read, config) for config in _humming_configs(quant))
    )
    return HUMMING_FORMATS.get(first) if first == second else None


def _other_humming_layout(quant: Any) -> str | None:
    if any((VLLM.read(quant, f"{matrix}_hadamard_block_size") or 1) > 1 for matrix in ("w1", "w2")):
        return "Humming rotates its activations"
    for config in _humming_configs(quant):
        if (activations := str(VLLM.read(config, "a_dtype"))) not in ("bfloat16", "float16"):
            return f"Humming has laid its weights out for {activations} activations"
        if (activations, _humming_format(quant)) == ("float16", "mxfp8"):
            return "Humming has encoded its scales for float16 activations"
        for flag in HUMMING_OTHER_LAYOUTS:
            if getattr(config, flag, False):
                return f"Humming has laid its weights out with {flag}"
    return None


def _attribute_holding(layer: Any, tensor: torch.Tensor) -> str | None:
    """A reload writes to the layer's parameters, so we read those, and not the quant config's references."""
    place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    held = layer.named_parameters(recurse=False, remove_duplicate=False)
    return next((name for name, p in held if (p.data_ptr(), p.shape, p.stride(), p.dtype) == place), None)


def _read(layer: Any, attributes: dict[str, str]) -> Tensors:
    return {argument: getattr(layer, attribute) for argument, attribute in attributes.items()}


def _without_padding(read: Callable[[], Tensors], weight_format: str, hidden: int, width: int) -> Tensors:
    """Humming pads each matrix at the end of its rows and of its columns. These are views of the rest."""
    tensors, (bits, group, _) = read(), stacked.FORMATS[weight_format]
    assert group
    for name, (rows, columns) in {"w13": (2 * width, hidden), "w2": (hidden, width)}.items():
        tensors[name] = tensors[name][:, : columns // humming.TILE_COLUMNS, : rows * bits // 2]
        scales = tensors[f"{name}_scale"][:, : columns // group, :rows]
        # Triton has no dtype for Humming's e8m0.
        tensors[f"{name}_scale"] = scales.view(torch.uint8) if weight_format == "mxfp8" else scales
    if weight_format == "nvfp4":
        scales = tensors["w13_global_scale"]
        # Where gate's and up's differ, it has one for each row, which it reorders only within 32 rows.
        by_row = scales.ndim == 2
        tensors["w13_global_scale"] = (
            scales[:, : 2 * width : width] if by_row else scales[:, None].expand(-1, 2)
        )
    return tensors
