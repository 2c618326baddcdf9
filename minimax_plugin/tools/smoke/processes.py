"""A program in a process tree of its own, which is stopped with nothing left behind."""

import contextlib
import os
import subprocess
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from .. import signals
from ..errors import CannotRun

OWNER_VARIABLE = "MINIMAX_PLUGIN_SERVER_ID"
STOP_SECONDS = 15
LOG_LINES = 30


class Tree:
    def __init__(self, name: str, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        self.name, self.log = name, log
        self._id = uuid.uuid4().hex
        self._seen: set[psutil.Process] = set()
        with log.open("wb") as output:
            try:
                self._process = subprocess.Popen(
                    command,
                    env={**os.environ, **environment, OWNER_VARIABLE: self._id, "PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                raise CannotRun(f"could not start {name}: {error}") from None

    def exit_code(self, within: float = 0) -> int | None:
        """Also notes its children, while they can still be found by descent."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                self._seen.update([root, *root.children(recursive=True)])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(within)
        return self._process.returncode

    def require_alive(self, within: float = 0) -> None:
        if (code := self.exit_code(within)) is not None:
            raise self.failure(f"{self.name} exited with code {code}")

    def failure(self, what: str) -> CannotRun:
        lines = self.log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        return CannotRun("\n    ".join([f"{what}. Its log ends:", *lines]))

    def stop(self) -> None:
        """Ask, then insist, then verify. Touches only processes that descend from the one we started."""
        with signals.deferred():
            self.exit_code()
            self._process.terminate()
            self.exit_code(STOP_SECONDS)
            deadline = time.monotonic() + STOP_SECONDS
            while left := self._left_behind():
                if time.monotonic() > deadline:
                    raise CannotRun(f"{self.name} left {left}")
                for process in self._living():
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                time.sleep(0.1)
            self._process.wait()

    def _left_behind(self) -> str | None:
        pids = [process.pid for process in self._living()]
        return f"processes {pids}" if pids else None

    def _living(self) -> list[psutil.Process]:
        """Ours by descent, by session or by environment: engines daemonise, and overwrite their environ."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE and (
                    process in self._seen
                    or os.getsid(process.pid) == self._process.pid
                    or process.environ().get(OWNER_VARIABLE) == self._id
                ):
                    found.append(process)
        return found


def finished(name: str, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
    """Run a program to its end, which must be a success."""
    with contextlib.ExitStack() as stack:
        with signals.deferred():
            tree = Tree(name, command, log, environment)
            stack.callback(tree.stop)
        while (code := tree.exit_code(within=1)) is None:
            pass
        if code:
            raise tree.failure(f"{name} exited with code {code}")
