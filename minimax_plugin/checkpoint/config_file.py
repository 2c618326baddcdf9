"""Read a JSON config as editors save it, and say in one line why a file is not one."""

import json
import reprlib
from pathlib import Path
from typing import Any

from .values import printable

MAX_BYTES = 64 * 2**20
LFS_POINTER = b"version https://git-lfs"


class ConfigError(ValueError):
    """A config that cannot be read. The message names the file and the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"over {MAX_BYTES // 2**20} MiB, which is too large for a config")
    if not data.strip():
        raise ValueError("the file is empty")
    if data.startswith(LFS_POINTER):
        raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        config = json.loads(data, object_pairs_hook=_without_conflicts)  # It detects the encoding.
    except RecursionError:
        raise ValueError("nested more than Python can read, which no config is") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"not UTF-8 or UTF-16 text (byte {error.start})") from None
    except json.JSONDecodeError as error:
        cut_short = not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated")
        kind = "truncated JSON" if cut_short else "not valid JSON"
        hint = "" if cut_short else "; JSON has no comments, trailing commas or text around it"
        raise ValueError(f"{kind} at line {error.lineno}, column {error.colno} ({error.msg}){hint}") from None
    if not isinstance(config, dict):
        raise ValueError(f"a config is a JSON object, but this is a {type(config).__name__}")
    return config


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in pairs:
        if key in config and config[key] != value:
            raise ValueError(f"the key {reprlib.repr(key)} appears twice, with different values")
        config[key] = value
    return config
