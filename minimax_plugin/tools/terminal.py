"""Text from a user, a server or a checkpoint, made safe to print."""

from ..checkpoint.values import printable
from .secrets import masked

LINE_CHARACTERS = 4000


def one_line(text: str, max_characters: int = LINE_CHARACTERS) -> str:
    """Mask secrets, escape control characters, and cut the text after `max_characters` characters."""
    return printable(masked(text[: max_characters + LINE_CHARACTERS])[:max_characters]) + (
        "..." if len(text) > max_characters else ""
    )
