"""The file that `--plot` writes. It is always a new one, and is either whole or absent."""

import io
from pathlib import Path
from typing import Any

from . import signals
from .errors import CannotRun, require


def check_plot_path(file: Path) -> None:
    """Call this first, so that a bad name is refused before minutes of timing."""
    require("matplotlib", "plot")
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CannotRun(f"--plot takes a .png, .svg or .pdf file, got {file}")
    if file.exists():
        raise CannotRun(f"{file} exists; name a new file")
    if not file.parent.is_dir():
        raise CannotRun(f"{file.parent} is not a folder")


def save_plot(figure: Any, file: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=file.suffix[1:].lower(), dpi=100)
    with signals.deferred():
        output = file.open("xb")
        try:
            with output:
                output.write(picture.getvalue())
        except OSError as error:
            file.unlink()
            raise CannotRun(f"could not write {file}: {error.strerror}") from None
