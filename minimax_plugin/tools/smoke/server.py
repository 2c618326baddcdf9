"""Start a server on loopback, wait until it is ready, and stop it with its port free again."""

import contextlib
import socket
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .. import signals
from ..client import Client, NoReply
from ..errors import CannotRun
from ..replies import BadReply
from .processes import Tree

HOST = "127.0.0.1"
REQUEST_SECONDS, HEALTH_SECONDS = 600, 5
REPLY_MIB = 256


def free_port() -> int:
    """A port below the ephemeral range, so that the engine's own sockets cannot take it during start-up."""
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


class Server(Tree):
    def __init__(self, command: Sequence[str], port: int, log: Path, environment: Mapping[str, str]) -> None:
        if not port_is_free(port):
            raise CannotRun(f"port {port} is in use; the checks would reach another server")
        self.port, self.url = port, f"http://{HOST}:{port}"
        self.client = Client(self.url, REQUEST_SECONDS, reply_mib=REPLY_MIB)
        super().__init__("the server", command, log, environment)

    def request(self, path: str, body: object = None, key: str | None = None) -> str:
        """GET a page such as `/metrics`. With a body, POST it as JSON."""
        return Client(self.url, REQUEST_SECONDS, key, REPLY_MIB).page(path, body)

    def wait_until_ready(self, seconds: float) -> None:
        deadline, client = time.monotonic() + seconds, Client(self.url, HEALTH_SECONDS)
        while time.monotonic() < deadline:
            self.require_alive(within=0.5)
            with contextlib.suppress(NoReply, BadReply):
                client.page("/health")
                return
        raise self.failure(f"the server was not ready after {seconds:g} s")

    def _left_behind(self) -> str | None:
        return super()._left_behind() or (None if port_is_free(self.port) else f"port {self.port} taken")


@contextlib.contextmanager
def started(command: Sequence[str], port: int, log: Path, environment: Mapping[str, str]) -> Iterator[Server]:
    with contextlib.ExitStack() as stack:
        with signals.deferred():
            server = Server(command, port, log, environment)
            stack.callback(server.stop)
        yield server


@contextlib.contextmanager
def running(
    command: Sequence[str], port: int, log: Path, environment: Mapping[str, str], seconds: float
) -> Iterator[Server]:
    with started(command, port, log, environment) as server:
        server.wait_until_ready(seconds)
        yield server
