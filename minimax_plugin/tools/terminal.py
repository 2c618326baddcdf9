"""Text from a user, a server or a checkpoint, made fit to print."""

from .secrets import masked

LINE_CHARACTERS = 4000


def printable(text: str) -> str:
    """With line breaks and whatever else would steer a terminal spelt as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def one_line(text: str, most: int = LINE_CHARACTERS) -> str:
    """Printable, without secrets, and cut after `most` characters."""
    return printable(masked(text[: most + LINE_CHARACTERS])[:most]) + ("..." if len(text) > most else "")
