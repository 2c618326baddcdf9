"""API keys. One is sent only to a server that the user named it for, with a flag."""

import os

from . import secrets
from .errors import CannotRun

KEY_FLAG = "--api-key-env"


def read_key(variable: str | None, flag: str = KEY_FLAG) -> str | None:
    """The key in the environment variable that the user named with `flag`, if they named one."""
    if variable is None:
        return None
    value = os.environ.get(variable, "").strip()
    if not value:  # The message leaves out what was typed, which may be the key itself.
        raise CannotRun(f"{flag} takes the name of a variable that holds the key; that one is unset or empty")
    secrets.remember({"key": value}, ())
    if not (value.isascii() and value.isprintable()):
        raise CannotRun(f"{variable} holds characters that no key has")
    return value
