"""The one thing that is read from the weights, where they lie beside the config: their names and a dtype."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ...checkpoint.config_file import read_json

BIAS = "e_score_correction_bias"


class Header(NamedTuple):
    names: list[str]
    bias_dtype: str | None
    """How the first router bias is stored, such as `F32`."""


def read_header(config_file: Path) -> Header:
    """As much as is there to be read. A download without its shards still has their index."""
    names: list[str] = []
    if config_file.name != "config.json":
        return Header(names, None)
    try:
        index = config_file.with_name("model.safetensors.index.json")
        files = read_json(index).get("weight_map") if index.exists() else None
        shard = "model.safetensors"
        if isinstance(files, dict):
            names = list(files)
            shard = next((str(file) for name, file in files.items() if name.endswith(BIAS)), shard)
        if not (config_file.parent / shard).is_file():
            return Header(names, None)
        with safe_open(config_file.parent / shard, framework="numpy") as opened:
            held = list(opened.keys())
            bias = next((name for name in held if name.endswith(BIAS)), None)
            return Header(names or held, bias and str(opened.get_slice(bias).get_dtype()))
    except (OSError, SafetensorError, ValueError):
        return Header(names, None)
