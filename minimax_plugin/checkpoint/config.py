"""A checkpoint's `config.json` as typed settings.

M3 has two dialects: the published one, and the one that transformers saves. Both give the same settings.
"""

import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from ..common.limits import BLOCK_SIZE, MAX_EXPERTS, SCORING_FUNCS
from ..swiglu import SwigluParams, resolve_swiglu
from .config_file import ConfigError, read_json
from .quantization import QuantConfig, Quantization, read_quantization
from .values import Count, CountOrZero, Flag, Lenient, as_int, lookup, parse, without_nulls

Family = Literal["m2", "m3"]
Config = Mapping[str, Any]
MAX_LAYERS = 10_000
MODELOPT_FILE = "hf_quant_config.json"
DEFAULTS = {
    "m2": {"routed_scaling_factor": 1.0, "n_shared_experts": 0},
    "m3": {"routed_scaling_factor": 2.0, "n_shared_experts": 1},
}
"""As in transformers."""
INDEXER_DEFAULTS = {
    "index_block_size": BLOCK_SIZE,
    "index_local_blocks": 1,
    "sparse_init_block": 0,
    "sparse_score_type": "max",
}
RENAMED = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
}
"""From the published keys to those that transformers saves."""


def _key(name: str, **limits: Any) -> Any:
    """Marks a field as read from this key of the config, in either dialect."""
    return Field(validation_alias=AliasChoices(name, RENAMED.get(name, name)), **limits)


@dataclass(frozen=True)
class RoutingConfig:
    experts: Annotated[Count, _key("num_local_experts", le=MAX_EXPERTS)]
    top_k: Annotated[Count, _key("num_experts_per_tok")]
    scoring_func: Annotated[Literal[SCORING_FUNCS], Lenient]  # type: ignore[valid-type]
    use_bias: Annotated[Flag, _key("use_routing_bias")]
    renormalize: bool
    scale: Annotated[float, _key("routed_scaling_factor", gt=0, allow_inf_nan=False), Lenient]
    shared_experts: Annotated[CountOrZero, _key("n_shared_experts", le=MAX_EXPERTS)]
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Indexer:
    heads: Annotated[Count, _key("sparse_num_index_heads")]
    dim: Annotated[Count, _key("sparse_index_dim")]
    block_size: Annotated[Count, _key("sparse_block_size")]
    top_k: Annotated[Count, _key("sparse_topk_blocks")]
    init_blocks: Annotated[CountOrZero, _key("sparse_init_block")]
    local_blocks: Annotated[CountOrZero, _key("sparse_local_block")]
    score_type: Annotated[Literal["max", "lse"], _key("sparse_score_type"), Lenient]
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelSettings:
    """`swiglu` and `indexer` are `None` for M2, and `quantization` for an unquantised checkpoint."""

    family: Family
    layers: int
    max_context: int | None
    routing: RoutingConfig
    swiglu: SwigluParams | None
    indexer: Indexer | None
    quantization: Quantization | None


def load_config(path: str | os.PathLike[str]) -> ModelSettings:
    """Read a checkpoint folder or its config file. Raises `ConfigError`, a `ValueError`, naming the cause."""
    return read_config(config_path(path))[1]


def read_config(file: Path) -> tuple[Config, ModelSettings]:
    """If the config has no `quantization_config`, ModelOpt's file beside it supplies one."""
    config, modelopt = read_json(file), file.with_name(MODELOPT_FILE)
    if quant_config_of(config) is None and file.name == "config.json" and modelopt.is_file():
        keys: Any = read_json(modelopt).get("quantization")
        try:
            parse(QuantConfig, keys, "quantization")
        except ValueError as error:
            raise ConfigError(f"{modelopt}: {error}") from None
        config["quantization_config"] = {"quant_method": "modelopt", **keys}
    try:
        return config, parse_config(config)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None


def config_path(path: str | os.PathLike[str]) -> Path:
    return Path(path) / "config.json" if Path(path).is_dir() else Path(path)


def family_of(config: object) -> Family | None:
    """Which MiniMax model a config, as a mapping or an object, describes. `None` for any other."""
    architectures = lookup(config, "architectures")
    name = lookup(config, "model_type") or (isinstance(architectures, list) and architectures[:1]) or ""
    name = str(name).lower().replace("_", "")
    return "m2" if "minimaxm2" in name else "m3" if "minimaxm3" in name else None


def quant_config_of(config: object) -> Any:
    """The checkpoint's `quantization_config`, wherever this config keeps it."""
    key = "quantization_config"
    return lookup(config, key) or lookup(lookup(config, "text_config"), key) or None


def text_keys(config: Config) -> Config:
    """The language model's keys that are set, whether `text_config` is nested or flattened."""
    return {**without_nulls(config), **_section("text_config", config.get("text_config"))}


def parse_config(config: Config) -> ModelSettings:
    family = family_of(config)
    if family is None:
        if "quantization" in config and "producer" in config:
            raise ValueError(
                "ModelOpt's quantisation file, not a model config; give the config.json beside it"
            )
        found = config.get("model_type") or config.get("architectures")
        what = f"this one is for {reprlib.repr(found)}" if found else "it has no model_type or architectures"
        raise ValueError(f"not a MiniMax-M2 or M3 config: {what}")
    text = text_keys(config)
    layers = as_int("num_hidden_layers", text.get("num_hidden_layers"), 1, MAX_LAYERS)
    quant = _section("quantization_config", quant_config_of(config))
    return ModelSettings(
        family=family,
        layers=layers,
        max_context=parse(Count | None, text.get("max_position_embeddings"), "max_position_embeddings"),
        routing=_routing(text, family, layers),
        # An M3 that transformers saved says `hidden_act: silu`, but it still uses SwiGLU-OAI.
        swiglu=_swiglu(quant, text) if family == "m3" else None,
        indexer=_indexer(text, layers) if family == "m3" else None,
        quantization=read_quantization(quant) if quant else None,
    )


def _swiglu(quant: Config, text: Config) -> SwigluParams:
    params = resolve_swiglu(quant, text)
    if params.alpha <= 0 or params.clamp == math.inf:
        raise ValueError(f"SwiGLU needs an alpha above 0 and a finite clamp, got {params}")
    return params


def _routing(text: Config, family: Family, layers: int) -> RoutingConfig:
    moe_layers = _layers(text, layers, "mlp_layer_types", ("dense", "sparse"), "moe_layer_freq")
    keys = {"scoring_func": "sigmoid", "use_routing_bias": True, **DEFAULTS[family], **text}
    keys |= {"renormalize": True, "layers": range(layers) if moe_layers is None else moe_layers}
    routing: RoutingConfig = parse(RoutingConfig, keys)
    if routing.top_k > routing.experts:
        raise ValueError(f"num_experts_per_tok is {routing.top_k}, more than the {routing.experts} experts")
    return routing


def _indexer(text: Config, layers: int) -> Indexer | None:
    keys = {**text, **_section("sparse_attention_config", text.get("sparse_attention_config"))}
    if not parse(Flag, keys.get("use_sparse_attention", True), "use_sparse_attention"):
        return None
    kinds = ("full_attention", "minimax_m3_sparse", "indexed_attention")
    sparse_layers = _layers(keys, layers, "layer_types", kinds, "sparse_attention_freq")
    if sparse_layers is None and "sparse_attention_config" in text:
        raise ValueError("sparse_attention_config has no sparse_attention_freq to mark the sparse layers")
    if not sparse_layers:
        return None
    for spellings in RENAMED.items():
        if len({as_int(key, keys[key], 0) for key in spellings if key in keys}) > 1:
            raise ValueError(" and ".join(f"{key} is {keys[key]}" for key in spellings) + "; they must agree")
    indexer: Indexer = parse(Indexer, {**INDEXER_DEFAULTS, **keys, "layers": sparse_layers})
    if indexer.init_blocks + indexer.local_blocks > indexer.top_k:
        raise ValueError(
            f"{indexer.init_blocks} initial and {indexer.local_blocks} local blocks are forced, "
            f"more than the top {indexer.top_k} that the indexer chooses"
        )
    return indexer


def _layers(
    config: Config, layers: int, types_key: str, types: tuple[str, ...], flags_key: str
) -> tuple[int, ...] | None:
    """The sparse layers. A config lists each layer's type, with `types[0]` for dense, or a flag for each."""
    key = types_key if types_key in config else flags_key
    if key not in config:
        return None
    marks = parse(list, config[key], key)[:layers]
    if len(marks) < layers:
        raise ValueError(f"{key} must have an entry for each of {layers} layers, but has {len(marks)}")
    kind, dense = (Annotated[Literal[types], Lenient], types[0]) if key == types_key else (Flag, False)
    return tuple(i for i, mark in enumerate(marks) if parse(kind, mark, key) != dense)


def _section(key: str, section: object) -> Config:
    return without_nulls(parse(dict | None, section, key) or {})
