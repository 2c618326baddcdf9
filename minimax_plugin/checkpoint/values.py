"""Pydantic types for config values as people write them, so that `7`, `7.0` and `"7.0"` are the same."""

import reprlib
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, conint

Lenient = BeforeValidator(lambda x: str(x).strip().lower() if isinstance(x, str | bool) else x)
"""Ignores case and surrounding spaces. It turns a bool into text, so that `true` is not read as 1."""
Count = Annotated[int, Field(ge=1, le=2**31), Lenient]
CountOrZero = Annotated[int, Field(ge=0, le=2**31), Lenient]
Flag = Annotated[bool, Lenient]
_adapter = cache(TypeAdapter)


def parse(kind: Any, value: Any, *path: str) -> Any:
    """Validate `value`, which lies under the keys in `path`. A `ValueError` names the key and the cause."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = ".".join(part for part in (*path, *error["loc"]) if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        raise ValueError(f"{key} is not a known key")
    if error["type"] == "missing" or error["input"] is None:
        raise ValueError(f"{key} is missing")
    wanted = error["msg"].removeprefix("Input should be ")
    if wanted.startswith("a valid "):  # The rest of pydantic's message describes the value, or our classes.
        wanted = wanted.partition(",")[0].partition(" or instance")[0]
    raise ValueError(f"{key} must be {wanted}, got {reprlib.repr(error['input'])}")


def as_int(key: str, value: Any, low: int, high: int = 2**31) -> int:
    return int(parse(Annotated[conint(ge=low, le=high), Lenient], value, key))


def lookup(config: object, key: str) -> Any:
    """The value of `key` in a mapping or an object, or `None`."""
    return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)


def as_number(key: str, value: Any) -> float:
    """A number, or a tensor with a copy of it for each expert. Plain Python, so `torch.compile` traces it."""
    if hasattr(value, "flatten"):
        copies = set(value.flatten().tolist())
        if len(copies) != 1:
            raise ValueError(f"{key} must be one number, got {len(copies)} different ones")
        (value,) = copies
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{key} must be a number, got {reprlib.repr(value)}")


def without_nulls(keys: Any) -> Any:
    """In a config, `null` means unset. Anything but a mapping is left for pydantic to refuse."""
    return {k: v for k, v in keys.items() if v is not None} if isinstance(keys, Mapping) else keys


def printable(text: str) -> str:
    """Escape line breaks and every other character that could control a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
