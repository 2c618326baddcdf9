"""How a command says that it could not run."""

import importlib.util


class CannotRun(Exception):
    """Shown as a message without a traceback. The command exits with 2."""


def require(package: str, extra: str) -> None:
    if not importlib.util.find_spec(package):
        how = f'in the plugin\'s folder, run: pip install ".[{extra}]"'
        raise CannotRun(f"{package} is not installed here; {how}")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
