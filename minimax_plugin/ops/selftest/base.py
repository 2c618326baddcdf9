"""An operation's one list of cases, and the warm-up and the self-test that run it.

A subclass of `SelfTest` yields a `Case` for each kernel variant that a server can reach. `warm` only runs
them, which compiles those variants. `run` runs each twice and compares both results with the reference: first
through Triton's launcher, where a failure fails the test, and then directly, where a failure only switches
direct launches off.
"""

import os
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from ...runtime.launch import stop_direct_launches, tritons_launcher
from ...runtime.op import runs_kernels

LONGEST_REASON = 200


class Differs(Exception):
    """A kernel's result is not the reference's."""


class Expected(NamedTuple):
    what: str
    """The subject of "... differ from the reference"."""
    values: torch.Tensor
    """On the CPU, and as long as the result or a whole fraction of it, where the inputs repeat."""
    tolerance: float = 0.0
    """For each row, as a share of its norm."""


class Case(NamedTuple):
    """Both functions are called before the next case is asked for, so they may use a loop's variables."""

    run: Callable[[], Sequence[torch.Tensor]]
    """Calls the operation. Each call must write into fresh outputs."""
    expected: Callable[[], Sequence[Expected]]
    """Calls the reference, for each of those results. A warm-up does not call it."""


class Outcome(NamedTuple):
    seconds: float
    """Compiling included."""
    failure: str = ""
    """In one line."""
    traceback: str = ""
    checksum: int = 0
    """Of the results' bits."""

    def summary(self) -> dict[str, object]:
        verdict = "failed" if self.failure else "passed"
        return {"verdict": verdict, "detail": self.failure, "seconds": round(self.seconds, 2)}


@dataclass(frozen=True)
class SelfTest:
    """Equal settings make equal tests, so a model's layers share one run."""

    device: torch.device
    SAME_BITS: ClassVar[bool] = False
    """Whether ranks must get the very same bits, as they must where each makes the same choice."""

    def cases(self, draw: "Draw") -> Iterator[Case]:
        """Tensors are made on the CPU unless a device is named."""
        raise NotImplementedError

    @property
    def runs_kernels(self) -> bool:
        """If not, the operation is its reference, and there is nothing to test."""
        return runs_kernels(torch.empty(0, device=self.device))

    @property
    def on_gpu(self) -> bool:
        """The interpreter is slow, and gets smaller inputs."""
        return self.device.type == "cuda"

    def warm(self) -> None:
        """Compile every variant that a server can reach."""
        with torch.device("cpu"), torch.no_grad():
            for case in self.cases(Draw()):
                case.run()

    def run(self) -> Outcome:
        start, checksum = time.monotonic(), 0
        try:
            with torch.device("cpu"), torch.no_grad():
                for case in self.cases(Draw()):
                    for result in self._check(case):
                        bits = result.cpu().contiguous().view(torch.uint8)
                        checksum = zlib.crc32(bits.numpy().tobytes(), checksum)
        except Differs as error:
            return Outcome(time.monotonic() - start, str(error))
        except Exception as error:
            failure = f"it did not compile or run ({type(error).__name__}: {_cause(error)})"
            return Outcome(time.monotonic() - start, failure, traceback.format_exc())
        return Outcome(time.monotonic() - start, checksum=checksum)

    def _check(self, case: Case) -> Sequence[torch.Tensor]:
        with tritons_launcher():
            results = case.run()
        expected = case.expected()
        _compare(results, expected)
        if os.environ.get("TRITON_INTERPRET") != "1":  # Triton's interpreter has no direct launch.
            # `results` is still alive, so a launch that writes nothing cannot find them in reused memory.
            try:
                _compare(case.run(), expected)
            except Differs as error:
                with tritons_launcher():  # A kernel that is only sometimes right must fail the test.
                    _compare(case.run(), expected)
                stop_direct_launches(str(error))
        return results


class Draw:
    """Whole numbers, which are the same on every processor. The engine's own random state is left alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def below(self, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(end, shape, generator=self._generator, dtype=torch.int32)

    def around_zero(self, most: int, *shape: int) -> torch.Tensor:
        """In fp32. Up to 16, every dtype holds them exactly."""
        return (self.below(2 * most + 1, *shape) - most).float()


def _compare(results: Sequence[torch.Tensor], expected: Sequence[Expected]) -> None:
    for result, (what, values, tolerance) in zip(results, expected, strict=True):
        copies = result.cpu().unflatten(0, (-1, len(values)))
        if tolerance:
            right = (copies.double() - values).norm(dim=-1) <= tolerance * values.double().norm(dim=-1)
        else:
            right = (copies == values).all(-1)
        if wrong := int((~right).sum()):
            raise Differs(f"{what} differ from the reference in {wrong} of {right.numel()} rows")


def _cause(error: Exception) -> str:
    """In one line. Triton's own errors begin with the kernel's source."""
    text = getattr(error, "error_message", None) or str(error.__cause__ or error)
    return " ".join(text.split())[:LONGEST_REASON]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
