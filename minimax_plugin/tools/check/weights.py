"""What `check` reads from the weights beside the config: their names, one dtype and NVFP4's global scales."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ...checkpoint.config_file import ConfigError, read_json

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
BIAS = "e_score_correction_bias"
GLOBAL_SCALES = (".weight_scale_2", ".weight_global_scale")
"""As ModelOpt and compressed-tensors name them."""


class Header(NamedTuple):
    names: list[str]
    bias_dtype: str | None
    """How the first router bias is stored, such as `F32`."""
    global_scales: dict[str, float]
    """By tensor name, as stored."""
    unreadable: str | None = None
    """Why the index could not be read."""


def read_header(config_file: Path) -> Header:
    """Reads whichever files are there. A download without its shards still has their index."""
    folder = config_file.parent
    try:
        files = _files_by_tensor(folder) if config_file.name == "config.json" else {}
    except ConfigError as error:
        return Header([], None, {}, str(error))
    bias = [name for name in files if name.endswith(BIAS)][:1]
    wanted = [*bias, *(name for name in files if name.endswith(GLOBAL_SCALES))]
    bias_dtype, scales = None, {}
    for shard, name in _tensors(folder, files, wanted):
        view = shard.get_slice(name)
        if name in bias:
            bias_dtype = str(view.get_dtype())
        elif view.get_dtype() == "F32" and set(view.get_shape()) <= {1}:
            scales[name] = shard.get_tensor(name).item()
    return Header(list(files), bias_dtype, scales)


def _files_by_tensor(folder: Path) -> dict[str, str]:
    if (folder / INDEX).exists():
        files = read_json(folder / INDEX).get("weight_map")
        if not isinstance(files, dict):
            raise ConfigError(f"{folder / INDEX}: it has no weight_map object")
        return {name: str(file) for name, file in files.items()}
    with _opened(folder / SINGLE_FILE) as shard:
        return dict.fromkeys(shard.keys() if shard else (), SINGLE_FILE)


def _tensors(folder: Path, files: dict[str, str], names: Iterable[str]) -> Iterator[tuple[Any, str]]:
    """Each of the names that is really stored, with its open shard. A shard is opened once."""
    by_file = defaultdict(set)
    for name in names:
        by_file[files[name]].add(name)
    for file, wanted in by_file.items():
        with _opened(folder / file) as shard:
            yield from ((shard, name) for name in (shard.keys() if shard else ()) if name in wanted)


def _opened(file: Path) -> contextlib.AbstractContextManager[Any]:
    """Gives `None` for a shard that has not been downloaded, or not in full."""
    with contextlib.suppress(OSError, SafetensorError, ValueError):
        if file.is_file():
            return safe_open(file, framework="numpy")
    return contextlib.nullcontext()
