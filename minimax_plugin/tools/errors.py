"""How a command says that it could not run."""

import importlib.metadata
import importlib.util
import shlex
from collections.abc import Iterable

from .terminal import one_line


class CannotRun(Exception):
    """Ends the command with exit code 2 and a one-line message, followed by any `quoted` lines of a log."""

    def __init__(self, message: str, quoted: Iterable[str] = ()) -> None:
        super().__init__("\n    | ".join(map(one_line, [message, *quoted])))


def reason(error: BaseException) -> str:
    """The error's message, made safe to print."""
    return str(error) if isinstance(error, CannotRun) else one_line(str(error))


def require(package: str, extra: str) -> None:
    """Stop if `package` is missing. The advice lists the extra's packages, so it works without a clone."""
    if not importlib.util.find_spec(package):
        listed = (line.partition(";") for line in importlib.metadata.requires("minimax-plugin") or ())
        wanted = [name.strip() for name, _, when in listed if f'extra == "{extra}"' in when]
        raise CannotRun(
            f"{package} is not installed here. It comes with minimax-plugin's {extra} extra; "
            f"run: pip install {shlex.join(wanted or [package])}"
        )


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
