"""Files that must not outlive the process that wrote them, however it ends.

Engines end their workers with SIGTERM or SIGKILL, so exit handlers do not run. Instead, a small watchdog
process removes the file once its writer is gone. If the watchdog dies too, as when a whole container is
killed, the next writer in that folder removes the file: it can tell, because a writer keeps its files locked.
"""

import contextlib
import fcntl
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

WATCHDOG = 'trap "" HUP INT TERM; exec 3<&0; { read -r line <&3; rm -f -- "$1"; } &'
"""Waits until the pipe on its standard input closes. It runs in the background of a shell that exits at once,
so it is not a child of the worker, and survives when the engine kills the worker's process tree."""

_pipes: dict[Path, BinaryIO] = {}
_locks: dict[Path, BinaryIO] = {}


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path to write. It then replaces `file` atomically, until this process ends."""
    file = file.absolute()
    temporary = file.with_name(f"{file.name}.part")
    with contextlib.ExitStack() as on_error:
        lock = on_error.enter_context(temporary.open("wb"))
        on_error.callback(temporary.unlink, missing_ok=True)
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield temporary
        if file not in _pipes:
            _pipes[file] = _start_watchdog(file)
        temporary.replace(file)
        on_error.pop_all()
    if file in _locks:
        _locks[file].close()
    _locks[file] = lock


def remove_abandoned(files: Iterable[Path]) -> None:
    """Remove those of `files` that no process has locked."""
    for file in files:
        with contextlib.suppress(OSError), file.open("rb") as opened:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(opened.fileno()), file.stat()):  # Its writer may have replaced it.
                file.unlink()


def _start_watchdog(file: Path) -> BinaryIO:
    """Returns the pipe's write end, which the kernel closes when this process ends."""
    read_end, write_end = os.pipe()
    pipe = os.fdopen(write_end, "wb")
    with os.fdopen(read_end, "rb") as stdin:
        subprocess.run(
            ["/bin/sh", "-c", WATCHDOG, "minimax-plugin-watchdog", file],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
            check=True,
        )
    return pipe


def _close_inherited() -> None:
    """A forked child would otherwise keep its parent's files alive."""
    for opened in (_pipes, _locks):
        while opened:
            opened.popitem()[1].close()


os.register_at_fork(after_in_child=_close_inherited)
