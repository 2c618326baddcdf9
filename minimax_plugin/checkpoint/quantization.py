"""What a checkpoint's `quantization_config` says about its routed experts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .values import as_int, lookup

BIT_WIDTH_METHODS = "awq|gptq|round|wna16|^inc$"
"""The methods whose `bits` is the width of a plain integer or float. In EXL3, for one, it is an average."""


@dataclass(frozen=True)
class Quantization:
    method: str
    """The `quant_method`, which picks the engine's loader."""
    experts: str
    """The format that the routed experts are really in, such as `fp8`, `mxfp8`, `nvfp4` or `int4`."""


def read_quantization(quant: Mapping[str, Any]) -> Quantization:
    method = str(quant.get("quant_method") or ("modelopt" if quant.get("quant_algo") else "")).strip().lower()
    if not method:
        raise ValueError("quantization_config has no quant_method")
    return Quantization(method, _expert_format(quant, method).strip().lower())


def _expert_format(quant: Mapping[str, Any], method: str) -> str:
    if quant.get("moe_quant_algo"):
        return str(quant["moe_quant_algo"])
    by_layer = _entries(quant, "quantized_layers")
    formats = {str(lookup(layer, "quant_algo")).lower() for name, layer in by_layer if ".experts" in name}
    if formats:
        return "+".join(sorted(formats))
    if quant.get("quant_algo"):
        return str(quant["quant_algo"])
    groups = [group for _, group in _entries(quant, "config_groups")]
    groups = [group for group in groups if "experts" in str(lookup(group, "targets"))] or groups
    if groups:
        return "+".join(sorted({scheme_format(group) for group in groups}))
    if quark := lookup(quant.get("global_quant_config"), "weight"):
        dtype = str(lookup(quark, "dtype")).lower().partition("_")[0]
        return f"mx{dtype}" if dtype.startswith("fp") and _whole(quark, "group_size") == 32 else dtype
    if not re.search(BIT_WIDTH_METHODS, method):
        return method
    overrides = [
        layer for name, layer in _entries(quant, "extra_config") if re.search(r"(?<!shared_)experts", name)
    ]
    layers = [{**quant, **layer} for layer in overrides if isinstance(layer, Mapping)] or [{**quant}]
    return "+".join(sorted({_bits_format(layer) or method for layer in layers}))


def _bits_format(scheme: Mapping[str, Any]) -> str | None:
    """AWQ's and GPTQ's are integers. auto-round has a `data_type`, such as `fp8`, `mx_fp` or `nv_fp4`."""
    bits = _whole(scheme, "bits") or _whole(scheme, "w_bit")
    if not bits:
        return None
    if bits >= 16:
        return "unquantized"
    kind = str(scheme.get("data_type")).strip().lower().replace("_", "")
    if floating := re.match(r"(mx|nv|)(fp|float)", kind.removeprefix("block")):
        return f"{floating[1]}fp{bits}"
    activations = _whole(scheme, "act_bits") or 16
    return f"int{bits}" if activations >= 16 else f"w{bits}a{activations}"


def _entries(quant: Mapping[str, Any], key: str) -> list[tuple[str, Any]]:
    section = quant.get(key) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"{key} in quantization_config must be an object, got a {type(section).__name__}")
    return list(section.items())


def _whole(section: object, key: str) -> int | None:
    value = lookup(section, key)
    return None if value is None else as_int(key, value, -1)


def scheme_format(scheme: object) -> str:
    """The usual name of a compressed-tensors scheme."""
    weights = lookup(scheme, "weights")
    bits, group = _whole(weights, "num_bits"), _whole(weights, "group_size")
    if bits is None:
        return "unquantized"
    if str(lookup(weights, "type")).strip().lower() == "float":
        return f"nvfp{bits}" if group == 16 else f"mxfp{bits}" if group == 32 else f"fp{bits}"
    activations = _whole(lookup(scheme, "input_activations"), "num_bits")
    return f"int{bits}" if activations is None else f"w{bits}a{activations}"
