"""Seeded checkpoints in the published format, small enough for one GPU or for none."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ...checkpoint.config import Family
from ..errors import CannotRun
from ..seeded import MARK
from . import configs, quantized, tokenizer, weights


def write_tiny(
    family: Family, folder: Path, *, seed: int = 0, index_heads: int = 4, experts: str = "bf16"
) -> None:
    """Write a checkpoint to a new or empty `folder`. It appears whole or not at all.

    `experts` is their format: `"bf16"`, or one of `quantized.FORMATS`.
    """
    if experts != "bf16" and experts not in quantized.FORMATS:
        raise ValueError(f"experts must be one of bf16, {', '.join(quantized.FORMATS)}, got {experts!r}")
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CannotRun(f"{folder} exists and is not an empty folder; name a new one")
    config = configs.m2() if family == "m2" else configs.m3(index_heads)
    tensors = weights.draw(config, seed)
    if experts != "bf16":
        config, tensors = quantized.quantize(experts, config, tensors)
    try:
        _write(config, tensors, seed, folder)
    except (OSError, SafetensorError) as error:
        raise CannotRun(f"cannot write to {folder}: {getattr(error, 'strerror', None) or error}") from None


def _write(config: dict[str, Any], tensors: dict[str, torch.Tensor], seed: int, folder: Path) -> None:
    """A folder that exists is kept: it may be a mount, a working directory, or all that is writable."""
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder if exists else folder.parent, prefix=".tiny-") as holder:
        draft = Path(holder) / "checkpoint"
        draft.mkdir()
        write_settings(config, draft)
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        (draft / MARK).write_text(json.dumps({"seed": seed}) + "\n")
        (draft / "model.safetensors").chmod((draft / "config.json").stat().st_mode)  # It is written private.
        if exists:
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(folder / file.name)
        else:
            draft.rename(folder)


def write_settings(config: dict[str, Any], folder: Path) -> None:
    """All of a checkpoint but its weights."""
    (folder / "tokenizer.json").write_text(tokenizer.build().to_str(pretty=True), "utf-8")
    files = {
        "config.json": config,
        "generation_config.json": configs.TOKEN_IDS,
        "tokenizer_config.json": tokenizer.SETTINGS,
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
