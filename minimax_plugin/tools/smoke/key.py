"""The user's API key, which goes to their server and is never printed."""

import os

KEY_VARIABLE = "OPENAI_API_KEY"
TELLING_LENGTH = 8


def users_key() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None


def without_key(text: str) -> str:
    """A server may quote the key back, and a message may then cut it short."""
    key = users_key() or ""
    length = min(len(key), TELLING_LENGTH)
    starts = (at for at in range(len(text) - length + 1) if text[at : at + length] in key)
    hidden = {at + offset for at in starts for offset in range(length)}
    return "".join("*" if at in hidden else character for at, character in enumerate(text))
