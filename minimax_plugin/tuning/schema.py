"""What a tuned file holds, and how it is read and written."""

import json
import os
import re
import reprlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..checkpoint.config_file import ConfigError, read_json
from ..checkpoint.values import Count, CountOrZero, parse
from ..common.limits import MAX_GEMV_TOKENS
from .tiles import CANDIDATES

FORMAT_VERSION = 1
EXPERT_KINDS = (
    *(("plain", layout) for layout in ("gate_up", "up_gate", "interleaved_32")),
    *(("fp8_block", layout) for layout in ("gate_up", "up_gate")),
    *((weight_format, "humming") for weight_format in ("mxfp8", "nvfp4")),
)
"""The weights' formats and layouts that the adapters read."""
TIMED_PARTS = ("router", "gate", "indexer", "attention")
SCOPE = re.compile(r"^((vllm|sglang) )?m[23] ")
"""A key may start with a model, or with an engine and a model. The most specific key counts."""
Dtype = Literal["float32", "bfloat16", "float16", "float8_e4m3fn"]
Unusable = Literal["failed", "unsupported"]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Measured(_Closed):
    how: str
    versions: dict[str, str]


class ExpertSizes(_Closed):
    max_gemv_tokens: Annotated[CountOrZero, Field(le=MAX_GEMV_TOKENS)]
    """Our GEMV kernels win from 1 token up to this many."""
    min_gemm_tokens: Annotated[Count, Field(gt=MAX_GEMV_TOKENS)] | None = None
    """Our grouped GEMMs win from this many tokens on."""
    params_per_token: Count
    """A token's active expert parameters, on the rank that was timed."""

    @property
    def any_win(self) -> bool:
        return bool(self.max_gemv_tokens or self.min_gemm_tokens)


class TunedFile(_Closed):
    format_version: Count
    gpu: str
    measured: dict[str, Measured] = {}
    tiles: dict[str, tuple[Count, Count, Count]] = {}
    parts: dict[str, list[Dtype]] = {}
    """The dtypes in which each part wins: those of the logits, hidden states, index keys or KV cache."""
    min_draft_rows: dict[str, Count | None] = {}
    """On a 16-bit cache, our attention wins vLLM's draft batches if tokens times KV heads is this or more."""
    experts: dict[str, ExpertSizes] = {}
    """By `experts_key`."""
    unusable: dict[str, Unusable | None] = {}
    """For each part that `tune` tried: why it lost, if that was not for its speed."""

    def updated(self, newer: "TunedFile") -> "TunedFile":
        """A newer key also replaces its more specific ones: `gate` replaces `vllm m2 gate`."""

        def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
            endings = tuple(f" {key}" for key in new)
            return {key: value for key, value in old.items() if not key.endswith(endings)} | new

        tables = {name: merged(getattr(self, name), new) for name, new in newer if isinstance(new, dict)}
        return newer.model_copy(update=tables)


def experts_key(weight_format: str, weight_layout: str, expert_parallel: bool) -> str:
    return f"{weight_format} {weight_layout} {'ep' if expert_parallel else 'tp'}"


def file_name(gpu: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]+", "_", gpu).strip("_") + ".json"


def read(path: Path) -> TunedFile:
    """Raises `ConfigError` if the file is damaged, or is not for the GPU that it is named after."""
    keys = read_json(path)
    try:
        if (version := parse(Count, keys.get("format_version"), "format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format is version {version}, and this release reads {FORMAT_VERSION}")
        file: TunedFile = parse(TunedFile, keys)
        _check_names(file)
        if file_name(file.gpu) != path.name:
            raise ValueError(f"it was tuned on another GPU, {file.gpu[:80]!r}")
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return file


def _check_names(file: TunedFile) -> None:
    kinds = [experts_key(*kind, parallel) for kind in EXPERT_KINDS for parallel in (False, True)]
    tables = {"parts": TIMED_PARTS, "min_draft_rows": ["attention"], "experts": kinds}
    for table, known in (tables | {"unusable": [*TIMED_PARTS, "experts"]}).items():
        for key in getattr(file, table):
            if SCOPE.sub("", key) not in known:
                raise ValueError(f"{table} has the unknown key {key[:80]!r}")
    for name, tile in file.tiles.items():
        if name not in CANDIDATES:
            raise ValueError(f"tiles has the unknown key {reprlib.repr(name)}")
        if tile not in CANDIDATES[name]:
            known_tiles = ", ".join(str(list(each)) for each in CANDIDATES[name])
            raise ValueError(f"tiles.{name} must be one of {known_tiles}, got {list(tile)}")


def write(file: TunedFile, path: Path) -> None:
    """A reader sees the old file or the whole new one."""
    partial = path.with_suffix(f".{os.getpid()}.part")
    try:
        with partial.open("w", encoding="utf-8") as stream:
            stream.write(_as_text(file.model_dump()))
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _as_text(keys: dict[str, Any]) -> str:
    """JSON with one line for each entry of a table, so that two files are easy to compare."""

    def table(value: Any) -> str:
        if not (value and isinstance(value, dict)):
            return json.dumps(value)
        lines = (f"    {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
        return "{\n" + ",\n".join(lines) + "\n  }"

    return "{\n" + ",\n".join(f'  "{key}": {table(value)}' for key, value in keys.items()) + "\n}\n"
