"""Turn Ctrl-C and SIGTERM into an exception, so that a command cleans up, and hold them while it does."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.exit_code = 128 + number


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    # A signal that is already ignored, as under nohup, stays ignored.
    before = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def unwinding() -> contextlib.AbstractContextManager[None]:
    """Inside, a stop signal raises `Stopped`."""

    def stop(number: int, _: Any) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside, a stop signal is held back. It is delivered on leaving."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])
