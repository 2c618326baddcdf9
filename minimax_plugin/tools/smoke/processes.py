"""Run a program in its own session, and stop it together with every process that it started."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from .. import signals
from ..errors import CannotRun
from . import watchdog

STOP_SECONDS = 15
LOG_LINES, LOG_BYTES = 30, 2**16


class Tree:
    def __init__(self, name: str, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        self.name, self.log = name, log
        self._id = uuid.uuid4().hex
        self._seen: set[psutil.Process] = set()
        ours = {watchdog.OWNER_VARIABLE: self._id, "PYTHONUNBUFFERED": "1"}
        with log.open("wb") as output:

            def start(command: Sequence[str], **how: Any) -> subprocess.Popen[bytes]:
                return subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **how)

            self._watchdog = start([sys.executable, "-P", watchdog.__file__, self._id], stdin=subprocess.PIPE)
            try:
                self._process = start(
                    command, stdin=subprocess.DEVNULL, env={**os.environ, **environment, **ours}
                )
            except (OSError, ValueError) as error:
                self._dismiss_watchdog()
                raise CannotRun(f"could not start {name}: {error}") from None
        os.write(self._watchdog.stdin.fileno(), b"%d" % self._process.pid)  # type: ignore[union-attr]

    def _dismiss_watchdog(self) -> None:
        with self._watchdog:
            self._watchdog.kill()

    def exit_code(self, within: float = 0) -> int | None:
        """`None` if it still runs after `within` seconds. Records its children, before any is orphaned."""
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
        """An error that says `what`, and quotes the end of the log."""
        with self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - LOG_BYTES))
            lines = log.read(LOG_BYTES).decode(errors="replace").splitlines()
        return CannotRun(f"{what}. Its log ends:", lines[-LOG_LINES:])

    def terminate(self) -> None:
        """Send SIGTERM without waiting, so that several programs shut down at once. `stop` must follow."""
        self.exit_code()
        self._process.terminate()

    def stop(self) -> None:
        """SIGTERM, then SIGKILL, then check that nothing is left. Touches only this tree's processes."""
        with signals.deferred():
            self.terminate()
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
            self._dismiss_watchdog()

    def _left_behind(self) -> str | None:
        pids = [process.pid for process in self._living()]
        return f"processes {pids}" if pids else None

    def _living(self) -> list[psutil.Process]:
        return watchdog.members(self._id, self._process.pid, self._seen)


def finished(name: str, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
    """Run a program until it exits, and raise `CannotRun` if it fails."""
    with contextlib.ExitStack() as stack:
        with signals.deferred():
            tree = Tree(name, command, log, environment)
            stack.callback(tree.stop)
        while (code := tree.exit_code(within=1)) is None:
            pass
        if code:
            raise tree.failure(f"{name} exited with code {code}")
