"""Text from a user, a server or a checkpoint, made fit to print."""

from ..checkpoint.values import printable
from .secrets import masked

LINE_CHARACTERS = 4000


def one_line(text: str, most: int = LINE_CHARACTERS) -> str:
    """Printable, without secrets, and cut after `most` characters."""
    return printable(masked(text[: most + LINE_CHARACTERS])[:most]) + ("..." if len(text) > most else "")
