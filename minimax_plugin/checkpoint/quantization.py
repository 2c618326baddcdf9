"""A checkpoint's `quantization_config`, and the format of its routed experts."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, model_validator

from .values import Lenient, lookup, parse, without_nulls

BIT_WIDTH_METHODS = "awq|gptq|round|wna16|^inc$"
"""The methods whose `bits` is the width of a plain integer or float. In EXL3, for one, it is an average."""
UNQUANTIZED = "unquantized"


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


Name = Annotated[str, Lenient]
Size = Annotated[int, Field(ge=-1, le=2**31), Lenient]
"""A group size of -1 means one scale for each row."""
Sizes = Annotated[list[Size], BeforeValidator(as_list)]


@dataclass(frozen=True)
class Quantization:
    method: str
    """The `quant_method`, which picks the engine's loader."""
    experts: str
    """The format that the routed experts are really in, such as `fp8`, `mxfp8`, `nvfp4` or `int4`."""


class _Section(BaseModel):
    _unset = model_validator(mode="before")(without_nulls)


class Format(_Section):
    """A number format, under the keys that the various quantisers use for it."""

    quant_algo: Name = ""
    bits: Size = Field(default=0, validation_alias=AliasChoices("num_bits", "bits", "w_bit"))
    act_bits: Size = 16
    dtype: Name = Field(default="", validation_alias=AliasChoices("data_type", "type", "dtype"))
    group_size: Sizes = Field(default=[], validation_alias=AliasChoices("group_size", "q_group_size"))
    block: Sizes = Field(default=[], validation_alias=AliasChoices("weight_block_size", "block_structure"))

    @property
    def name(self) -> str | None:
        """AWQ and GPTQ store integers. auto-round has a `data_type`, such as `fp8`, `mx_fp` or `nv_fp4`."""
        if self.bits >= 16:
            return UNQUANTIZED
        if self.bits <= 0:
            return None
        if floating := re.match(r"(?:block)?(mx|nv|)(fp|float)", self.dtype.replace("_", "")):
            return f"{floating[1]}fp{self.bits}"
        return f"w{self.bits}a{self.act_bits}" if 0 < self.act_bits < 16 else f"int{self.bits}"


class Group(_Section):
    """One of compressed-tensors' `config_groups`."""

    targets: Annotated[list[str], BeforeValidator(as_list)] = []
    weights: Format = Format()
    input_activations: Format = Format()

    @property
    def name(self) -> str:
        bits, activations = self.weights.bits, self.input_activations.bits
        if not bits:
            return UNQUANTIZED
        if self.weights.dtype == "float":
            return {16: "nv", 32: "mx"}.get(max(self.weights.group_size, default=0), "") + f"fp{bits}"
        return f"w{bits}a{activations}" if activations else f"int{bits}"


class QuantConfig(Format):
    quant_method: Name = ""
    moe_quant_algo: Name = ""
    """M3.1-Flash's routed experts. Its `quant_method` describes the other weights."""
    quantized_layers: dict[str, Format] = {}
    """ModelOpt's mixed precision."""
    config_groups: dict[str, Group] = {}
    extra_config: dict[str, Format] = {}
    """auto-round's overrides, by module."""
    quark: Annotated[list[Format], BeforeValidator(as_list)] = Field(
        default=[], validation_alias=AliasPath("global_quant_config", "weight")
    )
    """One format for each stage of quantisation. The weights are stored in the last."""

    def overridden(self, override: Format) -> Format:
        return self.model_copy(update=override.model_dump(exclude_unset=True))


def parse_quant_config(quant: Any) -> QuantConfig:
    if not re.search(BIT_WIDTH_METHODS, str(lookup(quant, "quant_method")).strip().lower()):
        quant = {key: value for key, value in quant.items() if key != "bits"}
    return parse(QuantConfig, quant, "quantization_config")


def read_quantization(keys: Any) -> Quantization:
    quant = parse_quant_config(keys)
    method = quant.quant_method or ("modelopt" if quant.quant_algo else "")
    if not method:
        raise ValueError("quantization_config has no quant_method")
    return Quantization(method, "+".join(sorted({name or method for name in _expert_formats(quant)})))


def _expert_formats(quant: QuantConfig) -> list[str | None]:
    """`None` stands for a format that only the method's name describes."""
    if quant.moe_quant_algo:
        return [quant.moe_quant_algo]
    if layers := [layer for name, layer in quant.quantized_layers.items() if ".experts" in name]:
        return [layer.quant_algo for layer in layers]
    if quant.quant_algo:
        return [quant.quant_algo]
    if groups := list(quant.config_groups.values()):
        return [group.name for group in [each for each in groups if "experts" in str(each.targets)] or groups]
    if quant.quark:
        dtype, group_size = quant.quark[-1].dtype.partition("_")[0], quant.quark[-1].group_size
        return [f"mx{dtype}" if dtype.startswith("fp") and group_size == [32] else dtype]
    overrides = [keys for name, keys in quant.extra_config.items() if re.search("(?<!shared_)experts", name)]
    return [quant.overridden(keys).name for keys in overrides] or [quant.name]
