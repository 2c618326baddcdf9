"""Config values as people and engines write them: in mappings or objects, as numbers or as text."""

import reprlib
from collections.abc import Mapping
from typing import Any


def lookup(config: object, key: str) -> Any:
    """The value of `key` in a mapping or an object, or `None`."""
    return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)


def as_number(key: str, value: Any) -> float:
    """`7`, `7.0` and `"7.0"` alike, or a backend's tensor with a copy of it for each expert."""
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


def as_int(key: str, value: Any, low: int, high: int = 2**31) -> int:
    number = as_number(key, value)
    if not number.is_integer() or not low <= number <= high:
        wanted = f"of at least {low}" if high == 2**31 and not number > high else f"from {low} to {high}"
        raise ValueError(f"{key} must be a whole number {wanted}, got {reprlib.repr(value)}")
    return int(number)


def as_bool(key: str, value: Any) -> bool:
    spellings = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
    text = str(value).strip().lower()
    if text not in spellings:
        raise ValueError(f"{key} must be true or false, got {reprlib.repr(value)}")
    return spellings[text]


def as_choice(key: str, value: Any, choices: tuple[str, ...]) -> str:
    text = str(value).strip().lower()
    if text not in choices:
        raise ValueError(f"{key} must be one of {', '.join(choices)}, got {reprlib.repr(value)}")
    return text


def printable(text: str) -> str:
    """With line breaks, and whatever else would steer a terminal, spelt as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
