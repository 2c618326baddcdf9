"""The one thing that is read from the weights, where they lie beside the config: a header."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...config_file import ConfigError, read_json

BIAS = "e_score_correction_bias"


def bias_dtype(config_file: Path) -> str | None:
    """How the first router bias is stored, such as `F32`. `None` if the weights are not there to be read."""
    if config_file.name != "config.json":
        return None
    try:
        with safe_open(_shard(config_file.parent), framework="numpy") as shard:
            name = next((name for name in list(shard.keys()) if name.endswith(BIAS)), None)
            return name and str(shard.get_slice(name).get_dtype())
    except (OSError, SafetensorError, ConfigError):
        return None


def _shard(folder: Path) -> Path:
    index = folder / "model.safetensors.index.json"
    files = read_json(index).get("weight_map") if index.exists() else None
    holders = [file for name, file in files.items() if name.endswith(BIAS)] if isinstance(files, dict) else []
    return folder / str(holders[0] if holders else "model.safetensors")
