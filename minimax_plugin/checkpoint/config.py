"""A checkpoint's `config.json` as typed settings.

M3 has two dialects: the published one, and the one that transformers saves. Both give the same settings.
"""

import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..common.limits import BLOCK_SIZE, MAX_EXPERTS, SCORING_FUNCS
from ..swiglu import SwigluParams, resolve_swiglu
from .config_file import ConfigError, read_json
from .quantization import Quantization, read_quantization
from .values import as_bool, as_choice, as_int, as_number, lookup

Family = Literal["m2", "m3"]
Config = Mapping[str, Any]
MAX_LAYERS = 10_000
DEFAULT_SCALES = {"m2": 1.0, "m3": 2.0}
"""Of the routed experts' weights, as in transformers."""
MODELOPT_FILE = "hf_quant_config.json"


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    scoring_func: str
    use_bias: bool
    renormalize: bool
    scale: float
    shared_experts: int
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Indexer:
    heads: int
    dim: int
    block_size: int
    top_k: int
    init_blocks: int
    local_blocks: int
    score_type: str
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelSettings:
    """`swiglu` and `indexer` are `None` for M2, and `quantization` for an unquantised checkpoint."""

    family: Family
    layers: int
    max_context: int | None
    routing: Routing
    swiglu: SwigluParams | None
    indexer: Indexer | None
    quantization: Quantization | None


def load_config(path: str | os.PathLike[str]) -> ModelSettings:
    """Read a checkpoint folder or its config file. Raises `ConfigError`, a `ValueError`, naming the cause."""
    file = config_path(path)
    return settings_of(read_config(file), file)


def read_config(file: Path) -> Config:
    """With ModelOpt's file, where that lies beside it and stands for its `quantization_config`."""
    config = read_json(file)
    modelopt = file.with_name(MODELOPT_FILE)
    if quant_config_of(config) is None and file.name == "config.json" and modelopt.is_file():
        config["quantization_config"] = {"quant_method": "modelopt", **_modelopt_keys(modelopt)}
    return config


def settings_of(config: Config, file: Path) -> ModelSettings:
    try:
        return parse_config(config)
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
    return {key: value for part in (config, _section(config, "text_config")) for key, value in _set(part)}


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
    layers = _int(text, "num_hidden_layers", low=1, high=MAX_LAYERS)
    quant = _section({"quantization_config": quant_config_of(config)}, "quantization_config")
    context = _int(text, "max_position_embeddings", low=1) if "max_position_embeddings" in text else None
    return ModelSettings(
        family=family,
        layers=layers,
        max_context=context,
        routing=_routing(text, family, layers),
        # A re-saved M3 says `hidden_act: silu` and is SwiGLU-OAI all the same.
        swiglu=_swiglu(quant, text) if family == "m3" else None,
        indexer=_indexer(text, layers) if family == "m3" else None,
        quantization=read_quantization(quant) if quant else None,
    )


def _swiglu(quant: Config, text: Config) -> SwigluParams:
    params = resolve_swiglu(quant, text)
    if params.alpha <= 0 or params.clamp == math.inf:
        raise ValueError(f"SwiGLU needs an alpha above 0 and a finite clamp, got {params}")
    return params


def _routing(text: Config, family: Family, layers: int) -> Routing:
    experts = _int(text, "num_local_experts", low=1, high=MAX_EXPERTS)
    top_k = _int(text, "num_experts_per_tok", low=1)
    if top_k > experts:
        raise ValueError(f"num_experts_per_tok is {top_k}, more than the {experts} of num_local_experts")
    scale = as_number("routed_scaling_factor", text.get("routed_scaling_factor", DEFAULT_SCALES[family]))
    if not 0 < scale < math.inf:
        raise ValueError(f"routed_scaling_factor must be finite and above 0, got {scale:g}")
    moe_layers = _layers(text, layers, "mlp_layer_types", ("dense", "sparse"), "moe_layer_freq")
    return Routing(
        experts=experts,
        top_k=top_k,
        scoring_func=as_choice("scoring_func", text.get("scoring_func", "sigmoid"), SCORING_FUNCS),
        use_bias=as_bool("use_routing_bias", text.get("use_routing_bias", True)),
        renormalize=True,
        scale=scale,
        shared_experts=_int(text, "n_shared_experts", low=0, high=MAX_EXPERTS, default=int(family == "m3")),
        layers=tuple(range(layers)) if moe_layers is None else moe_layers,
    )


def _indexer(text: Config, layers: int) -> Indexer | None:
    keys = {**text, **dict(_set(_section(text, "sparse_attention_config")))}
    if not as_bool("use_sparse_attention", keys.get("use_sparse_attention", True)):
        return None
    kinds = ("full_attention", "minimax_m3_sparse", "indexed_attention")
    sparse_layers = _layers(keys, layers, "layer_types", kinds, "sparse_attention_freq")
    if sparse_layers is None and "sparse_attention_config" in text:
        raise ValueError(
            "sparse_attention_config has no sparse_attention_freq to say which layers are sparse"
        )
    if not sparse_layers:
        return None
    indexer = Indexer(
        heads=_int(keys, "sparse_num_index_heads", "index_n_heads", low=1),
        dim=_int(keys, "sparse_index_dim", "index_head_dim", low=1),
        block_size=_int(keys, "sparse_block_size", "index_block_size", low=1, default=BLOCK_SIZE),
        top_k=_int(keys, "sparse_topk_blocks", "index_topk_blocks", low=1),
        init_blocks=_int(keys, "sparse_init_block", low=0, default=0),
        local_blocks=_int(keys, "sparse_local_block", "index_local_blocks", low=0, default=1),
        score_type=as_choice("sparse_score_type", keys.get("sparse_score_type", "max"), ("max", "lse")),
        layers=sparse_layers,
    )
    if indexer.init_blocks + indexer.local_blocks > indexer.top_k:
        raise ValueError(
            f"{indexer.init_blocks} initial and {indexer.local_blocks} local blocks are forced, "
            f"more than the top {indexer.top_k} that the indexer chooses"
        )
    return indexer


def _layers(
    config: Config, layers: int, types_key: str, types: tuple[str, ...], flags_key: str
) -> tuple[int, ...] | None:
    """The layers marked by any but the first of `types` in one list, or by a true flag in the other."""
    key = types_key if types_key in config else flags_key
    if key not in config:
        return None
    marks = config[key]
    if not isinstance(marks, list) or len(marks) < layers:
        raise ValueError(
            f"{key} must be a list with an entry for each of {layers} layers, got {reprlib.repr(marks)}"
        )
    if key == types_key:
        return tuple(i for i in range(layers) if as_choice(key, marks[i], types) != types[0])
    return tuple(i for i in range(layers) if as_bool(key, marks[i]))


def _int(config: Config, *spellings: str, low: int, high: int = 2**31, default: int | None = None) -> int:
    values = {key: as_int(key, config[key], low, high) for key in spellings if key in config}
    if len(set(values.values())) > 1:
        raise ValueError(
            " and ".join(f"{key} is {value}" for key, value in values.items()) + "; they must agree"
        )
    value = next(iter(values.values()), default)
    if value is None:
        raise ValueError(f"{' or '.join(spellings)} is missing")
    return value


def _section(config: Config, key: str) -> Config:
    section = config.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise ValueError(f"{key} must be an object, got {reprlib.repr(section)}")
    return section or {}


def _set(config: Config) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in config.items() if value is not None]


def _modelopt_keys(file: Path) -> Config:
    keys = read_json(file).get("quantization")
    if not isinstance(keys, Mapping):
        raise ConfigError(f"{file}: it has no quantization object")
    return keys
