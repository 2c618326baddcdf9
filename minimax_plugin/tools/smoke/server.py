"""A server in a process tree of its own: started, awaited, and stopped with nothing left behind."""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from .. import signals
from ..errors import CannotRun

HOST = "127.0.0.1"
OWNER_VARIABLE = "MINIMAX_PLUGIN_SERVER_ID"
STOP_SECONDS = 15
LOG_LINES = 30


def free_port() -> int:
    """A low one: an engine's own sockets take higher ones while it starts, before it binds this."""
    for _ in range(1000):
        port = 10_000 + uuid.uuid4().int % 9000
        if port_is_free(port):
            return port
    raise CannotRun(f"found no free port on {HOST}")


def port_is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


class Server:
    def __init__(self, command: Sequence[str], port: int, log: Path, environment: Mapping[str, str]) -> None:
        if not port_is_free(port):
            raise CannotRun(f"port {port} is in use; the checks would reach another server")
        self.port, self.log = port, log
        self.url = f"http://{HOST}:{port}"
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
            except OSError as error:
                raise CannotRun(f"could not start {command[0]}: {error.strerror}") from None

    def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while time.monotonic() < deadline:
            self.require_alive()
            self._remember_children()
            with contextlib.suppress(OSError), direct.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise self.failure(f"the server was not ready after {seconds:g} s")

    def require_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            raise self.failure(f"the server exited with code {code}")

    def failure(self, what: str) -> CannotRun:
        lines = self.log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        return CannotRun("\n    ".join([f"{what}. Its log ends:", *lines]))

    def stop(self) -> None:
        """Ask, then insist, then verify. Touches only processes that descend from the one we started."""
        self._remember_children()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_SECONDS)
        deadline = time.monotonic() + STOP_SECONDS
        while (living := self._living()) or not port_is_free(self.port):
            if time.monotonic() > deadline:
                left = (
                    f"processes {[process.pid for process in living]}"
                    if living
                    else f"port {self.port} taken"
                )
                raise CannotRun(f"the server left {left}")
            for process in living:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.1)
        self._process.wait()

    def _remember_children(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(self._process.pid)
                self._seen.update([root, *root.children(recursive=True)])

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


@contextlib.contextmanager
def running(
    command: Sequence[str], port: int, log: Path, environment: Mapping[str, str], seconds: float
) -> Iterator[Server]:
    server = Server(command, port, log, environment)
    try:
        server.wait_until_ready(seconds)
        yield server
    finally:
        with signals.deferred():
            server.stop()
