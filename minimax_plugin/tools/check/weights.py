"""What `check` reads from the weights beside the config: tensor names, a dtype and NVFP4's global scales."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...checkpoint.config_file import ConfigError, read_json

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
BIAS = "e_score_correction_bias"
GLOBAL_SCALES = (".weight_scale_2", ".weight_global_scale")
"""As ModelOpt and compressed-tensors name them."""


@dataclass
class Header:
    names: set[str] = field(default_factory=set)
    bias_dtypes: set[str] = field(default_factory=set)
    """How the routers' biases are stored, such as `F32`."""
    global_scales: dict[str, float] = field(default_factory=dict)
    unreadable: str | None = None
    """Why the index could not be read."""


def read_header(folder: Path) -> Header:
    """Reads whichever files are there. A download without its shards still has their index."""
    try:
        files = read_json(folder / INDEX).get("weight_map") if (folder / INDEX).exists() else {}
    except ConfigError as error:
        return Header(unreadable=str(error))
    if not isinstance(files, dict):
        return Header(unreadable=f"{folder / INDEX}: it has no weight_map object")
    header = Header(set(files))
    for name in set(map(str, files.values())) or {SINGLE_FILE}:
        with contextlib.suppress(OSError, SafetensorError, ValueError):  # It is not fully downloaded.
            if (folder / name).is_file():
                _read_shard(folder / name, header)
    return header


def _read_shard(file: Path, header: Header) -> None:
    with safe_open(file, framework="numpy") as shard:
        header.names.update(names := shard.keys())
        for name in (name for name in names if name.endswith((BIAS, *GLOBAL_SCALES))):
            view = shard.get_slice(name)
            if name.endswith(BIAS):
                header.bias_dtypes.add(view.get_dtype())
            elif view.get_dtype() == "F32" and set(view.get_shape()) <= {1}:
                header.global_scales[name] = shard.get_tensor(name).item()
